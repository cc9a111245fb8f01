"""The ReleaseStore on a file system, where an atomic POSIX rename commits an entry."""

import errno
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import filelock

from components.registry.release_files import (
    ASSETS_DIRECTORY,
    GRAPH_FILE,
    RECORD_FILE,
    RETIRED_PREFIX,
    STAGING_PREFIX,
    delete_files,
    has_symlink,
    is_asset,
    is_contained,
    is_regular_file,
    list_recorded_files,
)
from components.storage.checksums import compute_checksum, list_files
from components.storage.ownership import delete_empty_directory
from trainer_module.utils.files import open_atomic

_MANIFEST_PREFIX = ".manifest-"
_MANIFEST_KEY = "visiongate_staged_files"


@dataclass(frozen=True)
class LocalReleaseStore:
    """Implements `store.ReleaseStore`, which documents the methods. Entries are read in place, without a cache."""

    root: Path

    def list_entries(self) -> list[str]:
        names = {path.name for path in self.root.glob("[!.]*")}
        retired_names = {name for name in names if f"{RETIRED_PREFIX}{name}" in names}
        return sorted(names - {name for name in retired_names if self._is_partially_deleted(name)})

    def _is_partially_deleted(self, name: str) -> bool:
        """Returns whether `name` is a retired version's directory that remains because it has foreign files."""
        has_retired_record = (self.root / f"{RETIRED_PREFIX}{name}" / RECORD_FILE).exists()
        return has_retired_record and not (self.root / name / GRAPH_FILE).exists()

    def list_children(self) -> list[Path]:
        return sorted(self.root.glob("*"))

    def list_pending_versions(self) -> list[int]:
        return []  # A rename cannot be interrupted.

    def cache_listing(self) -> Self:
        return self

    def get_local_directory(self, name: str) -> Path:
        return self.root / name

    def fetch_record(self, name: str) -> None:
        pass

    def fetch_entry(self, name: str) -> None:
        pass

    def refetch_entry(self, name: str) -> bool:
        return False

    def read_record(self, name: str) -> bytes:
        path = f"{name}/{RECORD_FILE}"
        return (self.root / path).read_bytes() if is_regular_file(self.root, path) else b""

    def get_record_version(self, name: str) -> str:
        status = (self.root / name / RECORD_FILE).stat()
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        self.root.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.root / ".lock"):
            for manifest in self.root.glob(f"{_MANIFEST_PREFIX}*"):
                self._delete_stale_staging(manifest)
            yield

    def _delete_stale_staging(self, manifest: Path) -> None:
        """Deletes the files that a killed writer staged, unless `manifest` is not one that this class wrote."""
        try:
            paths = json.loads(manifest.read_bytes())[_MANIFEST_KEY]
        except (OSError, ValueError, KeyError, TypeError):
            return
        staging_directory = self.root / manifest.name.replace(_MANIFEST_PREFIX, STAGING_PREFIX)
        # Where locks do not work, the writer may be alive. The rename stops it from committing a partial directory.
        stale_directory = staging_directory.with_name(f"{staging_directory.name}-stale")
        with suppress(FileNotFoundError):
            staging_directory.rename(stale_directory)
        delete_files(self.root, stale_directory.name, filter(is_contained, paths))
        with suppress(FileNotFoundError):
            stale_directory.rename(staging_directory)  # It still exists only if it has foreign files.
        manifest.unlink(missing_ok=True)

    @contextmanager
    def create_staging_directory(self, paths: Iterable[str]) -> Iterator[Path]:
        staging_id = uuid.uuid4().hex
        staging_directory = self.root / f"{STAGING_PREFIX}{staging_id}"
        manifest = self.root / f"{_MANIFEST_PREFIX}{staging_id}"
        try:
            # The manifest is written first, so that the next writer can delete the files if this process is killed.
            manifest.write_text(json.dumps({_MANIFEST_KEY: list(paths)}))
            yield staging_directory
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
            manifest.unlink(missing_ok=True)

    def commit_if_absent(self, staging_directory: Path, name: str) -> bool:
        for path in [*staging_directory.rglob("*"), staging_directory]:
            _fsync_path(path)
        try:
            staging_directory.rename(self.root / name)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False
            raise
        _fsync_path(self.root)
        return True

    def finish_pending_commits(self) -> None:
        pass

    def list_markers(self, namespace: str) -> list[str]:
        return sorted(path.name for path in (self.root / f".{namespace}").glob("[!.]*"))

    def write_marker(self, namespace: str, marker_name: str, content: bytes = b"") -> None:
        with open_atomic(self.root / f".{namespace}" / marker_name, unique_temp_name=True) as file:
            file.write(content)

    def read_marker(self, namespace: str, marker_name: str) -> bytes:
        path = self.root / f".{namespace}" / marker_name
        return path.read_bytes() if path.exists() else b""

    def pin_entry(self, name: str, destination: str) -> None:
        source_directory = self.root / name
        pinned_directory = self.root / destination
        with self.lock_for_writing(), self.create_staging_directory(list_files(source_directory)) as staging_directory:
            if not pinned_directory.exists():
                shutil.copytree(source_directory, staging_directory, copy_function=os.link)  # Uses no disk space.
                pinned_directory.parent.mkdir(parents=True, exist_ok=True)
                staging_directory.rename(pinned_directory)

    def delete_pinned_copy(self, name: str) -> int:
        paths = list_recorded_files(self.read_record(name))
        if not paths:
            return 0
        freed_bytes = delete_files(self.root, name, paths)
        delete_empty_directory((self.root / name).parent)
        return freed_bytes

    def can_retire(self, name: str, retired_name: str, paths: list[str]) -> bool:
        assets_directory = f"{retired_name}/{ASSETS_DIRECTORY}"
        is_blocked_by_file = any((self.root / path).is_file() for path in (retired_name, assets_directory))
        if is_blocked_by_file or has_symlink(self.root, assets_directory):
            return False
        return not any(os.path.lexists(self.root / retired_name / path) for path in self._list_assets(name, paths))

    def retire_entry(self, name: str, retired_name: str, paths: list[str]) -> int:
        asset_paths = self._list_assets(name, paths)
        # The deletion comes first, so that this works on a full disk.
        freed_bytes = delete_files(self.root, name, [path for path in paths if path not in asset_paths])
        for path in asset_paths:
            destination = self.root / retired_name / path
            destination.parent.mkdir(parents=True, exist_ok=True)
            (self.root / name / path).rename(destination)
        return freed_bytes + delete_files(self.root, name, asset_paths)

    def delete_residual_files(self, name: str, retired_name: str, paths: list[str]) -> int:
        # A retired entry normally has no model files, so one must also match the record's checksum to be deleted.
        checksums = json.loads(self.read_record(retired_name)).get("checksums")
        remnant_paths = [
            path
            for path in paths
            if not is_asset(path)
            and is_regular_file(self.root, f"{retired_name}/{path}")
            and (not checksums or checksums[path] == compute_checksum(self.root / retired_name / path))
        ]
        return delete_files(self.root, retired_name, remnant_paths) if remnant_paths else 0

    def _list_assets(self, name: str, paths: list[str]) -> list[str]:
        return [path for path in paths if is_asset(path) and is_regular_file(self.root, f"{name}/{path}")]


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
