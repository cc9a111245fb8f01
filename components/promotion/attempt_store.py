"""Saves and lists a workspace's attempts, each of which is a file in its run's directory."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, ValidationError

from components.promotion.attempts import Attempt, AttemptSummary
from components.registry.registry import Registry
from components.storage.run_store import CORRUPT_RUN_REMEDY, RunStore
from components.storage.workspace import ATTEMPT_FILE_NAME, Workspace
from trainer_module.errors import ConfigError, CorruptDataError, translate_read_errors
from trainer_module.utils import console
from trainer_module.utils.files import open_atomic

_INDEX_FILE_NAME = ".visiongate-attempts.json"


class _IndexEntry(BaseModel):
    signature: tuple[int, int, int]  # The size, mtime and ctime of the attempt's file.
    summary: AttemptSummary


class _AttemptIndex(BaseModel):
    """A cache of attempt summaries by run id. The run directories are the source of truth, so it may be deleted."""

    entries: dict[str, _IndexEntry] = {}

    @classmethod
    def load(cls, path: Path) -> "_AttemptIndex":
        """Returns an empty index if `path` is missing or invalid."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            return cls()

    def save(self, path: Path) -> None:
        # A read-only workspace or a full disk must not stop a reader.
        with suppress(OSError), open_atomic(path, unique_temp_name=True) as file:
            file.write(self.model_dump_json().encode())


@dataclass(frozen=True)
class AttemptStore:
    """The attempts of every model in `workspace`."""

    workspace: Workspace

    def add_attempt(self, attempt: Attempt, model_directory: Path, evaluation_directory: Path) -> None:
        """Saves `attempt` with the current time and the two directories that a manual promotion needs."""
        updated_fields = {
            "model": str(self.workspace.make_relative_path(model_directory)),
            "evaluation": str(self.workspace.make_relative_path(evaluation_directory)),
            "when": datetime.now(UTC),
        }
        attempt.model_copy(update=updated_fields).save(self.workspace.get_run_directory(attempt.run_id))

    def load_attempt(self, run_id: str) -> Attempt:
        """Returns the attempt of `run_id`. Raises CorruptDataError if it is missing or damaged."""
        return Attempt.load(self.workspace.get_run_directory(run_id))

    def list_attempts(self, skip_damaged: bool = False) -> list[AttemptSummary]:
        """Returns the summary of each attempt, oldest first.

        It parses only the attempts that are new or modified since the index was saved, and then updates the index.
        A damaged attempt raises CorruptDataError, or prints a warning if `skip_damaged` is set.
        """
        index_path = self.workspace.root / _INDEX_FILE_NAME
        stored_index = _AttemptIndex.load(index_path)
        index = _AttemptIndex()
        for file in self.workspace.runs.glob(f"*/{ATTEMPT_FILE_NAME}"):
            run_id = file.parent.name
            try:
                index.entries[run_id] = _refresh_entry(file, stored_index.entries.get(run_id))
            except CorruptDataError as error:
                if not skip_damaged:
                    raise
                console.print_message(f"Warning: {error}")
        if index != stored_index:
            index.save(index_path)
        summaries = (entry.summary for entry in index.entries.values())
        return sorted(summaries, key=lambda summary: summary.when or summary.record.when)

    def find_registry(self, attempt: Attempt | AttemptSummary) -> Registry | None:
        """Returns the registry that the attempt's run used, or None if the run has no metadata."""
        run_store = RunStore(self.workspace)
        run = run_store.find_run(attempt.run_id)
        return Registry(run_store.resolve_serving_dir(run) / run.name) if run else None

    def list_prior_attempts(self, registry: Registry, champion_version: int) -> list[AttemptSummary]:
        """Returns the attempts against `champion_version`, except damaged ones and those that repeat another run."""
        return [
            attempt
            for attempt in self.list_attempts(skip_damaged=True)
            if attempt.record.name == registry.name
            and attempt.record.version == champion_version + 1
            and attempt.record.run_id == attempt.run_id
            and self.find_registry(attempt) in (None, registry)
        ]

    def get_unreleased_attempt(self, name: str | None, run_id: str | None) -> Attempt:
        """Returns the attempt of `run_id`, or else the latest attempt of the model `name`, for a manual promotion.

        Raises ConfigError if that attempt is not promotable, or if `name` is None and there are several models.
        """
        if run_id is None:
            summaries = self.list_attempts()
        elif (self.workspace.get_run_directory(run_id) / ATTEMPT_FILE_NAME).exists():
            summaries = [self.load_attempt(run_id).summarize()]
        else:
            summaries = []
        matches = [
            summary
            for summary in summaries
            if name in (None, summary.record.name) and (summary.status != "unchanged" or summary.standing)
        ]
        model_names = sorted({summary.record.name for summary in matches})
        if len(model_names) > 1:
            raise ConfigError(f"Choose a model with --name: {self.workspace.root} has {', '.join(model_names)}.")
        if not matches or not matches[-1].is_promotable:
            raise ConfigError(
                f"No such candidate is waiting in {self.workspace.root}.", remedy="Run the pipeline to create one."
            )
        return self.load_attempt(run_id or matches[-1].run_id)


def _refresh_entry(file: Path, entry: _IndexEntry | None) -> _IndexEntry:
    """Returns `entry` if the attempt in `file` is unmodified, and otherwise a new entry. Raises CorruptDataError."""
    with translate_read_errors(file, CORRUPT_RUN_REMEDY):
        status = file.stat()
    signature = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if entry and entry.signature == signature:
        return entry
    return _IndexEntry(signature=signature, summary=Attempt.load(file.parent).summarize())
