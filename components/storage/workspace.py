"""The directory layout and the locks of a workspace."""

import errno
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from components.storage.bucket_cache import BucketCache
from components.storage.buckets import StoragePath
from components.storage.locks import acquire_file_lock
from trainer_module.errors import VisiongateError

WORKSPACE_MARKER = ".visiongate"
# These are files in a run's directory.
ATTEMPT_FILE_NAME = "attempt.json"
RESULT_FILE_NAME = "result.json"


@dataclass(frozen=True)
class Workspace:
    """The directory that holds the artifacts, metadata and caches of runs. Its properties create nothing."""

    root: Path

    @property
    def artifacts(self) -> Path:
        """TFX's pipeline root, with each output in NODE/OUTPUT/NAME."""
        return self.root / "artifacts"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def unpacked(self) -> Path:
        """The images extracted from archives and container files."""
        return self.root / "unpacked"

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    @property
    def log(self) -> Path:
        return self.root / "visiongate.log"

    @property
    def metadata(self) -> Path:
        """ML Metadata's SQLite database."""
        return self.root / "metadata.db"

    @property
    def serving(self) -> Path:
        """The default serving directory."""
        return self.root / "serving"

    @property
    def downloads(self) -> Path:
        return self.root / "downloads"

    @property
    def bucket_cache(self) -> BucketCache:
        return BucketCache(self.root / "buckets")

    @property
    def caches(self) -> Path:
        """Values cached by image content. Deleting a directory here costs only the time to recompute it."""
        return self.root / "caches"

    def get_run_directory(self, run_id: str) -> Path:
        return self.runs / run_id

    def get_ledger_directory(self, model_name: str) -> Path:
        """Returns the directory of the ledger, which records the split of each of the model's images."""
        return self.root / "splits" / model_name

    def make_relative_path(self, path: StoragePath) -> StoragePath:
        """Returns `path` relative to the workspace if it lies inside, so that both can move, and otherwise absolute."""
        if not isinstance(path, Path):
            return path
        absolute_path = path.absolute()
        absolute_root = self.root.absolute()
        if absolute_path.is_relative_to(absolute_root):
            return absolute_path.relative_to(absolute_root)
        return absolute_path

    def format_command(self, subcommand: str, *arguments: object) -> str:
        """Returns a shell-quoted visiongate command on this workspace, which works from any directory."""
        return shlex.join(
            ["visiongate", *subcommand.split(), *map(str, arguments), "--workspace", str(self.root.absolute())]
        )

    def format_full_disk_message(self, path: Path | str) -> str:
        """Returns the error message for ENOSPC on a write to `path`."""
        return (
            f"Cannot write to {path}: No space left on device. Free some space and run again to resume. "
            f"`{self.format_command('clean')}` removes what is no longer needed."
        )

    def create(self) -> None:
        """Creates the workspace if it is missing. Raises VisiongateError if it is not writable."""
        marker_file = self.root / WORKSPACE_MARKER
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            if not marker_file.exists():  # Rewriting it would make `clean` fail on a full disk.
                marker_file.write_text("visiongate workspace, format 1\n")
            elif not os.access(self.root, os.W_OK):
                raise PermissionError(errno.EACCES, "it is read-only")
        except OSError as error:
            raise VisiongateError(
                f"Cannot write to the workspace {self.root}: {error.strerror}.",
                path=self.root,
                remedy="Choose another with --workspace.",
            ) from error

    @contextmanager
    def lock_exclusively(self) -> Iterator[None]:
        """Excludes every run for the block. Raises WorkspaceLockedError if one is in progress."""
        self.create()
        with acquire_file_lock(self.root / ".lock", wait=False):
            yield

    @contextmanager
    def lock_for_run(self, model_name: str, wait: bool = False) -> Iterator[None]:
        """Excludes cleanup and other runs of `model_name` for the block. Runs of other models may proceed.

        Unless `wait` is set, raises WorkspaceLockedError if `model_name` has a run in progress.
        """
        self.create()
        with (
            acquire_file_lock(self.root / ".lock", wait=True, shared=True),
            acquire_file_lock(self.root / f".lock-{model_name}", wait),
        ):
            yield
