"""Reads and writes run.json, from which later commands learn the serving directory and services that a run used."""

import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, Field

from components.storage import format_1
from components.storage.buckets import StoragePath
from components.storage.config import Deployment, MySQLConfig
from components.storage.workspace import ATTEMPT_FILE_NAME, Workspace
from trainer_module.errors import translate_read_errors
from trainer_module.utils.files import save_json

CORRUPT_RUN_REMEDY = "Restore it, or delete its run's directory. No release depends on it."


class RunMetadata(BaseModel):
    """The schema of run.json."""

    id: str
    name: str  # The model's name.
    serving_dir: StoragePath  # Relative to the workspace if it lies inside, so that the two can move together.
    workspace: Path | None = None  # The workspace's path when the run began, which reveals a move or a copy.
    mysql: MySQLConfig | None = None
    deploy: Deployment | None = None
    prune: bool = True
    started: datetime = Field(default_factory=lambda: datetime.now(UTC))
    restarts: int = 0  # A run restarts its graph when an output is missing.
    stopped_early: bool = False  # It finished without a result because none was requested, as `check` does.

    @property
    def context_names(self) -> list[str]:
        """The run's ids in TFX, the current one last. Each restart needs a new id, as TFX runs a node once per id."""
        return [self.id, *(f"{self.id}.{restart + 1}" for restart in range(self.restarts))]


@dataclass(frozen=True)
class RunStore:
    """The metadata of every run in `workspace`."""

    workspace: Workspace

    def begin_run(self, run: RunMetadata) -> RunMetadata:
        """Saves `run` unless its id already has metadata, and returns the stored metadata."""
        return self.find_run(run.id) or self.save_run(run)

    def save_run(self, run: RunMetadata) -> RunMetadata:
        """Atomically writes `run`, replacing any earlier metadata, and returns it."""
        save_json(self._get_metadata_file(run.id), run)
        return run

    def find_run(self, run_id: str) -> RunMetadata | None:
        """Returns the metadata of `run_id`, or None. Raises CorruptDataError if it cannot be parsed."""
        metadata_file = self._get_metadata_file(run_id)
        if not metadata_file.exists():
            return self._migrate_format_1_run(run_id)
        with translate_read_errors(metadata_file, CORRUPT_RUN_REMEDY):
            return RunMetadata.model_validate_json(metadata_file.read_bytes())

    def list_runs(self) -> list[RunMetadata]:
        """Returns the metadata of every run, oldest first."""
        runs = (self.find_run(directory.name) for directory in self.workspace.runs.glob("*/"))
        return sorted(filter(None, runs), key=lambda run: run.started)

    def has_verdict(self, run: RunMetadata) -> bool:
        """Returns whether `run` reached the gate."""
        return (self.workspace.get_run_directory(run.id) / ATTEMPT_FILE_NAME).exists()

    def resolve_serving_dir(self, run: RunMetadata) -> StoragePath:
        """Returns the serving directory of `run`, which may since have moved or been copied with the workspace."""
        if not isinstance(run.serving_dir, Path):
            return run.serving_dir
        if run.workspace and run.serving_dir.is_absolute():
            relative_path = os.path.relpath(run.serving_dir, run.workspace)
            moved_directory = Path(os.path.abspath(self.workspace.root / relative_path))
            return moved_directory if (moved_directory / run.name).is_dir() else run.serving_dir
        return self.workspace.root / run.serving_dir

    def list_serving_dirs(self) -> dict[str, list[StoragePath]]:
        """Returns, by model name, the serving directories of the runs that reached the gate, the most recent last."""
        serving_dirs_by_name: dict[str, list[StoragePath]] = defaultdict(list)
        for run in filter(self.has_verdict, self.list_runs()):
            serving_dirs = serving_dirs_by_name[run.name]
            serving_dir = self.resolve_serving_dir(run)
            if serving_dir in serving_dirs:
                serving_dirs.remove(serving_dir)
            serving_dirs.append(serving_dir)
        return serving_dirs_by_name

    def belongs_to_original_workspace(self, serving_dir: StoragePath) -> bool:
        """Returns whether this workspace is a copy, and only the original's runs have used `serving_dir`."""
        roots = {run.workspace for run in self.list_runs() if run.serving_dir == serving_dir.absolute()}
        return bool(roots) and all(root and root.exists() and not root.samefile(self.workspace.root) for root in roots)

    def _get_metadata_file(self, run_id: str) -> Path:
        return self.workspace.get_run_directory(run_id) / "run.json"

    @cached_property
    def _format_1_reader(self) -> format_1.Format1RunReader:
        return format_1.Format1RunReader(self.workspace)

    def _migrate_format_1_run(self, run_id: str) -> RunMetadata | None:
        """Returns the metadata of a format 1 run, or None, and saves it as run.json."""
        with translate_read_errors(
            self.workspace.get_run_directory(run_id) / format_1.CONFIG_FILE_NAME, CORRUPT_RUN_REMEDY
        ):
            fields = self._format_1_reader.read_run_fields(run_id)
            if fields is None:
                return None
            run = RunMetadata(id=run_id, **fields)
        with suppress(OSError):  # A server may mount the workspace read-only.
            self.save_run(run)
        return run
