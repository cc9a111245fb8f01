"""The interface through which a registry reads and writes a local directory or a bucket."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from components.registry.bucket_store import BucketReleaseStore
from components.registry.local_store import LocalReleaseStore
from components.storage.buckets import StoragePath


class ReleaseStore(Protocol):
    """Stores entries, which are named directories that are committed atomically, and markers, which are single files.

    Every `name` is a directory relative to the store's root, and `paths` are relative to that directory. No method
    deletes a file that a release record or a staging manifest does not list, or deletes through a symbolic link.
    """

    def list_entries(self) -> list[str]:
        """Returns the sorted names of the committed entries. It may include directories that are not releases."""

    def list_children(self) -> Sequence[StoragePath]:
        """Returns the sorted paths directly below the root."""

    def list_pending_versions(self) -> list[int]:
        """Returns the versions whose commit is decided but unfinished, in ascending order."""

    def cache_listing(self) -> "ReleaseStore":
        """Returns a snapshot of this store that reads many entries with few requests."""

    def get_local_directory(self, name: str) -> Path:
        """Returns the local directory that has the entry's files after `fetch_entry`."""

    def fetch_record(self, name: str) -> None:
        """Updates only the release record in the entry's local directory."""

    def fetch_entry(self, name: str) -> None:
        """Updates every file in the entry's local directory."""

    def refetch_entry(self, name: str) -> bool:
        """Downloads the entry again, bypassing the cache, at most once per process. Returns whether it did."""

    def read_record(self, name: str) -> bytes:
        """Returns the JSON of the release record in `name`, or b"" if it is missing or behind a symbolic link."""

    def get_record_version(self, name: str) -> str:
        """Returns a value that changes when the entry's record is replaced, without reading the record."""

    def lock_for_writing(self) -> AbstractContextManager[None]:
        """Serializes writers where the store has locks. It commits nothing, and `commit_if_absent` is safe without."""

    def create_staging_directory(self, paths: Iterable[str]) -> AbstractContextManager[Path]:
        """Yields a local path that the caller creates and fills with the files `paths`. It is deleted on exit."""

    def commit_if_absent(self, staging_directory: Path, name: str) -> bool:
        """Atomically commits `staging_directory` as the entry `name`. Returns False if another writer did so first.

        `name` must be a version number higher than that of every other entry.
        """

    def finish_pending_commits(self) -> None:
        """Finishes each commit that was decided before its writer was killed."""

    def list_markers(self, namespace: str) -> list[str]:
        """Returns the sorted names of the markers in `namespace`."""

    def write_marker(self, namespace: str, marker_name: str, content: bytes = b"") -> None:
        """Atomically creates or replaces the file `.NAMESPACE/MARKER_NAME`."""

    def read_marker(self, namespace: str, marker_name: str) -> bytes:
        """Returns the content of a marker, or b"" if it does not exist."""

    def pin_entry(self, name: str, destination: str) -> None:
        """Copies the entry to the directory `destination`, unless it is already there."""

    def delete_pinned_copy(self, name: str) -> int:
        """Deletes the files that the record in `name` lists. Returns the bytes freed."""

    def can_retire(self, name: str, retired_name: str, paths: list[str]) -> bool:
        """Returns whether the assets among `paths` can move to `retired_name` without overwriting another file."""

    def retire_entry(self, name: str, retired_name: str, paths: list[str]) -> int:
        """Deletes the model files among `paths`, and moves the assets to `retired_name`. Returns the bytes freed."""

    def delete_residual_files(self, name: str, retired_name: str, paths: list[str]) -> int:
        """Deletes the files among `paths` that an interrupted retirement left. Returns the bytes freed."""


def create_release_store(root: StoragePath) -> ReleaseStore:
    """Returns the store for `root`, which is a local directory or a bucket prefix."""
    return LocalReleaseStore(root) if isinstance(root, Path) else BucketReleaseStore(root)
