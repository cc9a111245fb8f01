"""A local cache of S3 and GCS objects, which downloads an object again only when it changes."""

import filecmp
import json
import os
import shutil
import stat
import tempfile
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from components.storage.buckets import StoragePath, get_filesystem, parse_bucket_url, translate_bucket_errors
from components.storage.downloader import Downloader
from trainer_module.errors import VisiongateError
from trainer_module.utils import console
from trainer_module.utils.files import open_atomic, remove_on_exit
from trainer_module.utils.progress import Progress

_MAX_CONCURRENT_DOWNLOADS = 16
_DOWNLOADS_PER_INDEX_SAVE = 5000
_PROTOCOLS = ("s3", "gs")
_STAGING_MARKER = ".visiongate-downloads"
# This version matches no object and no file size, so its file is never deleted.
_UNVERIFIED_VERSION = "-1 unverified"
# These are valid parts of an object key, but not valid file names.
_ESCAPED_KEY_PARTS = {"": "%2F", ".": "%2E", "..": "%2E%2E"}


class _IndexEntry(NamedTuple):
    version: str  # See `get_object_versions`.
    last_used_day: int  # As `datetime.toordinal` returns it.


_Index = dict[str, _IndexEntry]  # By object key, which starts with the bucket's name.


@dataclass(frozen=True)
class BucketCache:
    """Caches the object s3://name/key as the file ROOT/s3/name/key, and records its version in ROOT/s3.index.

    It deletes only the files that the index proves it downloaded, and moves any other to ROOT/quarantine.
    """

    root: Path

    @classmethod
    def find_enclosing_cache(cls, directory: Path) -> "BucketCache | None":
        """Returns the cache that contains `directory`, or None."""
        for parent in directory.parents:
            if parent.name in _PROTOCOLS and parent.with_suffix(".index").exists():
                return cls(parent.parent)
        return None

    def get_local_path(self, url: StoragePath | str) -> Path:
        """Returns where the object or prefix `url` is cached. It downloads nothing."""
        protocol, key = parse_bucket_url(url)
        return self.root.joinpath(protocol, *(_ESCAPED_KEY_PARTS.get(part, part) for part in key.split("/")))

    def replace_paths_with_urls(self, text: str) -> str:
        """Returns `text` with the path of each cached file replaced by the URL of its object."""
        return text.replace(f"{self.root}/s3/", "s3://").replace(f"{self.root}/gs/", "gs://")

    def sync_prefix(self, url: StoragePath | str, force_download: bool = False) -> Path:
        """Synchronizes the object `url`, or every object under that prefix, and returns its local path."""
        protocol, prefix = parse_bucket_url(url)
        with translate_bucket_errors(url):
            object_versions = get_object_versions(get_filesystem(url).find(prefix, detail=True))
            self.sync_listing(protocol, object_versions, lambda key: f"{key}/".startswith(f"{prefix}/"), force_download)
        return self.get_local_path(url)

    def sync_objects(self, urls: Iterable[str]) -> None:
        """Synchronizes the objects `urls`. It lists their prefixes, which takes far fewer requests than one each."""
        keys_by_protocol: dict[str, set[str]] = defaultdict(set)
        for protocol, key in map(parse_bucket_url, urls):
            keys_by_protocol[protocol].add(key)
        for protocol, keys in keys_by_protocol.items():
            listing: dict[str, dict[str, Any]] = {}
            for prefix in sorted({key.rpartition("/")[0] for key in keys}):
                prefix_url = f"{protocol}://{prefix}"
                with translate_bucket_errors(prefix_url):
                    children = _list_children(get_filesystem(prefix_url), prefix)
                listing |= {key: info for key, info in children.items() if key in keys}
            with translate_bucket_errors(prefix_url):
                self.sync_listing(protocol, get_object_versions(listing), keys.__contains__)

    def sync_listing(
        self,
        protocol: str,
        object_versions: dict[str, str],
        is_covered: Callable[[str], bool],
        force_download: bool = False,
    ) -> None:
        """Makes the cache match a listing of the bucket. Call it inside `translate_bucket_errors`.

        Args:
            protocol: "s3" or "gs".
            object_versions: The listing, from `get_object_versions`. New and changed objects are downloaded.
            is_covered: Whether the listing would include a key if its object existed. A cached file whose key is
                covered but not listed is removed.
            force_download: Downloads unchanged objects too.
        """
        self.root.mkdir(parents=True, exist_ok=True)
        index_file = self._get_index_file(protocol)
        today = _get_current_day()
        with filelock.FileLock(self.root / ".lock"):
            stored_index = _load_index(index_file)
            index = self._rebuild_index(protocol) if stored_index is None else dict(stored_index)
            deleted_keys = [key for key in index if key not in object_versions and is_covered(key)]
            files = {key: self.get_local_path(f"{protocol}://{key}") for key in [*object_versions, *deleted_keys]}
            pending_versions = {}
            for key, version in object_versions.items():
                is_current = key in index and index[key].version == version
                if is_current and not force_download and _has_size(files[key], _parse_size(version)):
                    index[key] = _IndexEntry(version, today)
                else:
                    pending_versions[key] = version

            stale_keys = [*deleted_keys, *pending_versions]
            self._reject_symlinks({files[key].parent for key in stale_keys})
            for key in stale_keys:
                if key in index and _has_size(files[key], _parse_size(index[key].version)):
                    files[key].unlink()
                    del index[key]
            try:
                self._discard_keys(deleted_keys, files, index)
                if pending_versions:
                    missing_keys = self._download_objects(protocol, pending_versions, files, index)
                    self._discard_keys(missing_keys, files, index)
            finally:
                if index != stored_index:
                    _save_index(index_file, index)

    def delete_unused(self, since: datetime) -> int:
        """Deletes the cached files that were last used before the day of `since`. Returns the bytes freed."""
        freed_bytes = 0
        for protocol in _PROTOCOLS:
            index_file = self._get_index_file(protocol)
            if not index_file.is_file():
                continue
            with filelock.FileLock(self.root / ".lock"):
                index = _load_index(index_file) or {}
                expired_keys = [
                    key
                    for key, entry in index.items()
                    if entry.last_used_day < since.toordinal() and entry.version != _UNVERIFIED_VERSION
                ]
                for key in expired_keys:
                    size = _parse_size(index[key].version)
                    file = self.get_local_path(f"{protocol}://{key}")
                    if self._find_symlink(file.parent):
                        continue
                    if _has_size(file, size):
                        file.unlink()
                        freed_bytes += size
                    if not os.path.lexists(file):
                        del index[key]
                        self._remove_empty_parents(file)
                if expired_keys:
                    _save_index(index_file, index)
        return freed_bytes

    def _get_index_file(self, protocol: str) -> Path:
        return self.root / f"{protocol}.index"

    def _download_objects(
        self, protocol: str, object_versions: dict[str, str], files: dict[str, Path], index: _Index
    ) -> list[str]:
        """Downloads each object to its file and adds it to `index`. Returns the keys deleted since the listing."""
        for directory in {files[key].parent for key in object_versions}:
            directory.mkdir(parents=True, exist_ok=True)
        downloader = Downloader(protocol, object_versions)
        today = _get_current_day()
        missing_keys: list[str] = []

        def download_object(key: str) -> None:
            partial_file = staging_directory / str(threading.get_ident())
            if not downloader.download_object(key, _parse_size(object_versions[key]), partial_file):
                missing_keys.append(key)
                return
            if not _has_same_content(files[key], partial_file):
                self._quarantine_file(files[key])
            partial_file.replace(files[key])
            index[key] = _IndexEntry(object_versions[key], today)

        with ExitStack() as stack:
            staging_directory = stack.enter_context(self._create_staging_directory())
            pool = ThreadPoolExecutor(_MAX_CONCURRENT_DOWNLOADS)
            stack.callback(pool.shutdown, cancel_futures=True)
            progress = stack.enter_context(Progress("Downloading", len(object_versions)))
            for download_count, _ in enumerate(pool.map(download_object, object_versions), 1):
                progress.advance()
                if download_count % _DOWNLOADS_PER_INDEX_SAVE == 0:
                    _save_index(self._get_index_file(protocol), index)
        return missing_keys

    def _discard_keys(self, keys: Iterable[str], files: dict[str, Path], index: _Index) -> None:
        """Removes `keys` from `index`, and quarantines any file that is still at their paths."""
        for key in keys:
            self._quarantine_file(files[key])
            self._remove_empty_parents(files[key])
            index.pop(key, None)

    def _rebuild_index(self, protocol: str) -> _Index:
        """Returns an index that lists each local file as unverified, so that none is taken for a current object."""
        console.print_message(
            f"{self._get_index_file(protocol)} is damaged, so the bucket's objects will be downloaded again."
        )
        protocol_directory = self.root / protocol
        paths = (Path(directory, name) for directory, _, names in os.walk(protocol_directory) for name in names)
        unverified_entry = _IndexEntry(_UNVERIFIED_VERSION, _get_current_day())
        return {str(path.relative_to(protocol_directory)): unverified_entry for path in paths}

    def _find_symlink(self, directory: Path) -> Path | None:
        """Returns a symbolic link between `root` and `directory`, if there is one. `root` itself may be a link."""
        relative_path = directory.relative_to(self.root)
        paths = (self.root / ancestor for ancestor in (relative_path, *relative_path.parents) if ancestor.name)
        return next((path for path in paths if path.is_symlink()), None)

    def _reject_symlinks(self, directories: Iterable[Path]) -> None:
        for link in filter(None, map(self._find_symlink, directories)):
            raise VisiongateError(
                f"{link} is a symbolic link, and downloads never write or delete through one.",
                path=link,
                remedy=f"Remove it, or link {self.root} itself.",
            )

    def _quarantine_file(self, file: Path) -> None:
        """Moves `file` out of the cached tree, if it exists. The index does not prove that it was downloaded."""
        if file.is_symlink() or file.is_file():
            destination = self.root / "quarantine" / uuid.uuid4().hex / file.name
            destination.parent.mkdir(parents=True)
            file.rename(destination)
            console.print_message(
                f"Moved {file} to {destination}: it matches neither the bucket nor the download index."
            )

    def _remove_empty_parents(self, file: Path) -> None:
        """An empty directory would be read as a class without images."""
        with suppress(OSError):  # The first directory that is not empty ends the loop.
            for parent in file.relative_to(self.root).parents[:-1]:
                (self.root / parent).rmdir()

    @contextmanager
    def _create_staging_directory(self) -> Iterator[Path]:
        """Yields a directory for partial downloads, after removing any that a killed process left. Needs the lock."""
        for marker in self.root.glob(f".partial-*/{_STAGING_MARKER}"):
            if not marker.parent.is_symlink():
                shutil.rmtree(marker.parent)
        with remove_on_exit(Path(tempfile.mkdtemp(prefix=".partial-", dir=self.root))) as directory:
            (directory / _STAGING_MARKER).touch()
            yield directory


def get_object_versions(listing: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Returns "SIZE ETAG" by key for each object of a detailed fsspec `listing`, without directory markers."""
    prefixes = {key[:index] for key in listing for index, character in enumerate(key) if character == "/"}
    return {
        key: f"{info['size']} {info.get('ETag') or info.get('etag')}"
        for key, info in listing.items()
        if info["type"] == "file" and not key.endswith("/") and key not in prefixes
    }


def _list_children(filesystem: Any, prefix: str) -> dict[str, dict[str, Any]]:
    """Returns the entries directly under `prefix`. fsspec's `find` would report a denied request as no entries."""
    try:
        return {info["name"]: info for info in filesystem.ls(prefix, detail=True)}
    except FileNotFoundError:
        bucket = prefix.partition("/")[0]
        if not filesystem.exists(bucket):
            raise
        return {}


def _get_current_day() -> int:
    return datetime.now(UTC).toordinal()


def _parse_size(version: str) -> int:
    return int(version.partition(" ")[0])


def _has_size(file: Path, size: int) -> bool:
    """Returns whether `file` is a regular file, not a symbolic link, of `size` bytes."""
    with suppress(OSError):
        status = file.lstat()
        return stat.S_ISREG(status.st_mode) and status.st_size == size
    return False


def _has_same_content(file: Path, downloaded_file: Path) -> bool:
    return _has_size(file, downloaded_file.stat().st_size) and filecmp.cmp(file, downloaded_file, shallow=False)


def _load_index(index_file: Path) -> _Index | None:
    """Returns the entries of `index_file`, which are empty if it does not exist, or None if it is damaged."""
    if not index_file.exists():
        return {}
    try:
        stored_entries = json.loads(index_file.read_bytes())
        index = {key: _IndexEntry(version, int(day)) for key, (version, day) in stored_entries.items()}
        return index if all(_parse_size(entry.version) >= -1 for entry in index.values()) else None
    except (ValueError, TypeError, AttributeError):
        return None


def _save_index(index_file: Path, index: _Index) -> None:
    snapshot = dict(index)  # Download threads may be adding entries.
    with open_atomic(index_file) as file:
        file.write(json.dumps(snapshot).encode())
