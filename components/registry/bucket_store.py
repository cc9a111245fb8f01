"""The ReleaseStore on S3 or GCS, which have no atomic rename.

A writer uploads an entry to a staging prefix, and then creates the claim `.claims/VERSION` with a conditional write.
The claim decides any race, and commits the entry: any writer that finds an unfinished claim copies the staged objects
to the entry's prefix. The model's graph is copied last, and an entry is complete only when it has the graph.
"""

import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import platformdirs

from components.registry.release_files import (
    GRAPH_FILE,
    RECORD_FILE,
    RETIRED_PREFIX,
    STAGING_PREFIX,
    is_asset,
    is_release_name,
    list_recorded_files,
)
from components.storage.bucket_cache import BucketCache, get_object_versions
from components.storage.buckets import (
    StoragePath,
    get_filesystem,
    get_s3_error_code,
    normalize_location,
    parse_bucket_url,
    translate_bucket_errors,
)
from components.storage.checksums import list_files
from trainer_module.errors import VisiongateError

_CLAIMS_PREFIX = ".claims"
_MAX_CLAIM_ATTEMPTS = 5
_CLAIM_RETRY_SECONDS = 0.2
_STAGING_PATTERN = re.compile(rf"{re.escape(STAGING_PREFIX)}(\d+)-[0-9a-f]{{32}}")
_refetched_entries: set[StoragePath] = set()


@dataclass(frozen=True)
class BucketReleaseStore:
    """Implements `store.ReleaseStore`, which documents the methods. Entries are read from the user's cache."""

    root: StoragePath
    # Set by `cache_listing`: for each entry name, the version (size and ETag) of each object by key.
    cached_listing: dict[str, dict[str, str]] | None = field(default=None, compare=False)

    def list_entries(self) -> list[str]:
        child_names = self._list_child_names()
        retired_names = {name for name in child_names if name.startswith(RETIRED_PREFIX)}
        # Only the retired versions and the highest ones can be incomplete, so the others cost no request.
        version_names = [
            name
            for name in sorted(filter(str.isdecimal, child_names), key=int)
            if f"{RETIRED_PREFIX}{name}" not in retired_names or self._is_complete(name)
        ]
        while version_names and not self._is_complete(version_names[-1]):
            version_names.pop()
        return sorted([*version_names, *retired_names])

    def list_children(self) -> list[StoragePath]:
        # The / operator would parse a name such as "data:a,b" as a URL with another protocol.
        protocol, _ = parse_bucket_url(self.root)
        child_keys = map(self._get_key, sorted(self._list_child_names()))
        return [normalize_location(f"{protocol}://{key}") for key in child_keys]

    def list_pending_versions(self) -> list[int]:
        staged_versions = self._list_staging_prefixes().items()
        return sorted(version for prefix, version in staged_versions if self._read_claim(str(version)) == prefix)

    def cache_listing(self) -> Self:
        with translate_bucket_errors(self.root):
            object_versions = get_object_versions(self._filesystem.find(self._root_key, detail=True))
        listing: dict[str, dict[str, str]] = {}
        for key, object_version in object_versions.items():
            listing.setdefault(self._get_child_name(key), {})[key] = object_version
        record_keys = {self._get_key(f"{name}/{RECORD_FILE}") for name in filter(is_release_name, listing)}
        record_versions = {key: object_versions[key] for key in record_keys & object_versions.keys()}
        self._sync_cache(record_versions, record_keys.__contains__)
        return replace(self, cached_listing=listing)

    def get_local_directory(self, name: str) -> Path:
        return self._cache.get_local_path(self.root / name)

    def fetch_record(self, name: str) -> None:
        if self.cached_listing is None:  # `cache_listing` downloads every record.
            self._cache.sync_prefix(self.root / name / RECORD_FILE)

    def fetch_entry(self, name: str) -> None:
        if self.cached_listing is None:
            self._cache.sync_prefix(self.root / name)
        else:
            prefix = self._get_key(f"{name}/")
            self._sync_cache(self.cached_listing.get(name, {}), lambda key: key.startswith(prefix))

    def refetch_entry(self, name: str) -> bool:
        entry_path = self.root / name
        if entry_path in _refetched_entries:  # `serve` retries a damaged release every few seconds.
            return False
        self._cache.sync_prefix(entry_path, force_download=True)
        _refetched_entries.add(entry_path)
        return True

    def read_record(self, name: str) -> bytes:
        return self._read_object(f"{name}/{RECORD_FILE}")

    def get_record_version(self, name: str) -> str:
        with translate_bucket_errors(self.root):
            listing = self._filesystem.find(self._get_key(f"{name}/{RECORD_FILE}"), detail=True)
            return str(get_object_versions(listing))

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        with translate_bucket_errors(self.root):  # A bucket has no locks.
            yield

    @contextmanager
    def create_staging_directory(self, paths: Iterable[str]) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            yield Path(temporary_directory, "staged")

    def commit_if_absent(self, staging_directory: Path, name: str) -> bool:
        prefix = f"{STAGING_PREFIX}{name}-{uuid.uuid4().hex}"
        staged_files = list_files(staging_directory)
        self._delete_obsolete_claim(name)
        # The record is uploaded first, because it lists the objects to delete if this process is killed.
        self._require_conditional_writes(f"{prefix}/{RECORD_FILE}", staged_files[RECORD_FILE].read_bytes())
        for path, file in staged_files.items():
            if path != RECORD_FILE:
                self._filesystem.put_file(str(file), self._get_key(f"{prefix}/{path}"))
        self._claim_version(name, prefix)
        claimed_prefix = self._finish_commit(name)
        if claimed_prefix != prefix:  # The winner may have deleted this record before the other files were uploaded.
            self._delete_objects(prefix, staged_files)
        self.finish_pending_commits()
        for other_prefix, version in self._list_staging_prefixes().items():
            if version <= int(name):  # That writer can no longer claim its version.
                self._delete_objects(other_prefix, list_recorded_files(self.read_record(other_prefix)))
        return claimed_prefix == prefix

    def finish_pending_commits(self) -> None:
        with translate_bucket_errors(self.root):
            # The highest version is finished first, so that a superseded version is never the champion.
            for version in reversed(self.list_pending_versions()):
                self._finish_commit(str(version))

    def list_markers(self, namespace: str) -> list[str]:
        return sorted(self._list_objects(f".{namespace}"))

    def write_marker(self, namespace: str, marker_name: str, content: bytes = b"") -> None:
        with translate_bucket_errors(self.root):
            self._filesystem.pipe_file(self._get_key(f".{namespace}/{marker_name}"), content)

    def read_marker(self, namespace: str, marker_name: str) -> bytes:
        return self._read_object(f".{namespace}/{marker_name}")

    def pin_entry(self, name: str, destination: str) -> None:
        missing_paths = set(self._list_objects(name)) - set(self._list_objects(destination))
        with translate_bucket_errors(self.root):
            self._copy_objects(name, destination, sorted(missing_paths, key=lambda path: path == GRAPH_FILE))

    def delete_pinned_copy(self, name: str) -> int:
        paths = list_recorded_files(self.read_record(name))
        return self._delete_and_evict(name, paths) if paths else 0

    def can_retire(self, name: str, retired_name: str, paths: list[str]) -> bool:
        if set(self._list_objects(retired_name)).isdisjoint(paths):
            return True
        return self.read_record(retired_name) == self.read_record(name)  # An interrupted copy of the same release.

    def retire_entry(self, name: str, retired_name: str, paths: list[str]) -> int:
        existing_paths = set(self._list_objects(name))
        asset_paths = [path for path in paths if path in existing_paths and is_asset(path)]
        # The record is copied first, because it identifies an interrupted copy.
        self._copy_objects(name, retired_name, reversed(asset_paths))
        freed_bytes = self._delete_and_evict(name, [path for path in paths if path not in asset_paths])
        self._delete_and_evict(name, asset_paths)
        return freed_bytes

    def delete_residual_files(self, name: str, retired_name: str, paths: list[str]) -> int:
        if self.read_record(name) != self.read_record(retired_name) or self._is_complete(name):
            return 0
        return self._delete_and_evict(name, paths)

    @property
    def _filesystem(self) -> Any:
        return get_filesystem(self.root)

    @property
    def _cache(self) -> BucketCache:
        return BucketCache(platformdirs.user_cache_path("visiongate") / "releases")

    @property
    def _root_key(self) -> str:
        return parse_bucket_url(self.root)[1]

    def _get_key(self, path: str) -> str:
        return f"{self._root_key}/{path}"

    def _get_child_name(self, key: str) -> str:
        """Returns the first component of `key` below the root."""
        return key.removeprefix(self._get_key("")).partition("/")[0]

    def _list_objects(self, name: str = "") -> list[str]:
        """Returns the relative path of every object below the directory `name`, which defaults to the root."""
        directory_key = self._get_key(name).rstrip("/")
        with translate_bucket_errors(self.root):
            keys = self._filesystem.find(directory_key)
        return [key.removeprefix(f"{directory_key}/") for key in keys if key.startswith(f"{directory_key}/")]

    def _list_child_names(self) -> set[str]:
        """Returns the prefixes directly below the root, with one request for each 1,000 of them."""
        with translate_bucket_errors(self.root):
            try:
                listing = self._filesystem.ls(self._root_key, detail=True)
            except FileNotFoundError:  # The prefix is empty, or the bucket is missing and `_list_objects` raises.
                return {path.partition("/")[0] for path in self._list_objects() if "/" in path}
        keys = (info["name"].rstrip("/") for info in listing if info["type"] == "directory")
        return {self._get_child_name(key) for key in keys if key.startswith(self._get_key(""))}

    def _list_staging_prefixes(self) -> dict[str, int]:
        """Returns the version that each staging prefix was uploaded for."""
        with translate_bucket_errors(self.root):
            keys = self._filesystem.find(self._root_key, prefix=STAGING_PREFIX)
        matches = (_STAGING_PATTERN.fullmatch(self._get_child_name(key)) for key in keys)
        return {match[0]: int(match[1]) for match in matches if match}

    def _is_complete(self, name: str) -> bool:
        return GRAPH_FILE in self._list_objects(name)

    def _read_object(self, path: str) -> bytes:
        """Returns the content of the object at `path` below the root, or b"" if there is none."""
        with translate_bucket_errors(self.root), suppress(FileNotFoundError):
            return self._filesystem.cat_file(self._get_key(path))
        return b""

    def _read_claim(self, name: str) -> str:
        """Returns the staging prefix that has claimed the version `name`, or "" if none has."""
        prefix = self._read_object(f"{_CLAIMS_PREFIX}/{name}").decode(errors="replace")
        return prefix if _STAGING_PATTERN.fullmatch(prefix) else ""

    def _claim_version(self, name: str, prefix: str) -> None:
        """Returns once the version `name` has a claim, which may be another writer's."""
        for remaining_attempts in reversed(range(_MAX_CLAIM_ATTEMPTS)):
            try:
                self._filesystem.pipe_file(self._get_key(f"{_CLAIMS_PREFIX}/{name}"), prefix.encode(), mode="create")
                return
            except OSError as error:
                # The write may have succeeded although its response was lost, so the claim's content decides the race.
                if name in self._list_objects(_CLAIMS_PREFIX):
                    return
                # S3 asks for a retry when another conditional write to the same key is still in progress.
                if not remaining_attempts or get_s3_error_code(error) != "ConditionalRequestConflict":
                    raise
            time.sleep(_CLAIM_RETRY_SECONDS)

    def _delete_obsolete_claim(self, name: str) -> None:
        """Deletes the claim of a version that a user has since removed, so that its number can be reused."""
        prefix = self._read_claim(name)
        if prefix and not self._list_objects(prefix) and not self._is_complete(name):
            self._delete_objects(_CLAIMS_PREFIX, [name])

    def _require_conditional_writes(self, path: str, content: bytes) -> None:
        """Creates the object `path`. Raises VisiongateError if the server lets it be created a second time."""
        key = self._get_key(path)
        self._filesystem.pipe_file(key, content, mode="create")
        try:
            self._filesystem.pipe_file(key, content, mode="create")
        except OSError as error:
            # s3fs raises FileExistsError only for Amazon's wording, and otherwise chains the client's error.
            if isinstance(error, FileExistsError) or get_s3_error_code(error) == "PreconditionFailed":
                return
            raise
        with suppress(FileNotFoundError):
            self._filesystem.rm_file(key)
        raise VisiongateError(
            f"The object store at {self.root} ignores conditional writes, so two runs could "
            "overwrite each other's release. Nothing was published.",
            remedy="Upgrade the object store, or set serving_dir to a directory on a volume.",
        )

    def _finish_commit(self, name: str) -> str:
        """Copies the claimed staging prefix to the entry `name`, then deletes it. Returns that prefix."""
        prefix = self._read_claim(name)
        paths = list_recorded_files(self.read_record(prefix)) if prefix else []
        # The graph is deleted first, so a staging prefix without it has been copied already.
        if paths and self._is_complete(prefix) and not self._is_complete(name):
            try:
                self._copy_objects(prefix, name, reversed(paths))
            except OSError:
                if not self._is_complete(name):  # Otherwise another writer finished it and deleted the source.
                    raise
        self._delete_objects(prefix, paths)
        return prefix

    def _copy_objects(self, source: str, destination: str, paths: Iterable[str]) -> None:
        for path in paths:
            self._filesystem.cp_file(self._get_key(f"{source}/{path}"), self._get_key(f"{destination}/{path}"))

    def _delete_objects(self, name: str, paths: Iterable[str]) -> None:
        for path in paths:
            with suppress(FileNotFoundError):
                self._filesystem.rm_file(self._get_key(f"{name}/{path}"))

    def _delete_and_evict(self, name: str, paths: list[str]) -> int:
        """Deletes the objects `paths` of `name` and their cached copies. Returns the bytes freed in the bucket."""
        with translate_bucket_errors(self.root):
            listing = self._filesystem.find(self._get_key(name), detail=True)
            existing_paths = [path for path in paths if self._get_key(f"{name}/{path}") in listing]
            self._delete_objects(name, existing_paths)
        deleted_keys = {self._get_key(f"{name}/{path}") for path in existing_paths}
        self._sync_cache({}, deleted_keys.__contains__)
        return sum(listing[key]["size"] for key in deleted_keys)

    def _sync_cache(self, object_versions: dict[str, str], is_covered: Callable[[str], bool]) -> None:
        """Downloads the changed objects of `object_versions`, and evicts every other key for which `is_covered`."""
        protocol, _ = parse_bucket_url(self.root)
        with translate_bucket_errors(self.root):
            self._cache.sync_listing(protocol, object_versions, is_covered)
