"""Selects the runs and candidates whose artifacts cleanup must keep."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

from components.promotion.attempt_store import AttemptStore
from components.promotion.attempts import AttemptSummary
from components.registry.registry import Registry
from components.storage.buckets import StoragePath
from components.storage.metadata_store import open_metadata_store
from components.storage.run_store import RunMetadata, RunStore
from components.storage.workspace import RESULT_FILE_NAME, Workspace

# Applies to unfinished runs, checkpoints, cache entries and downloads.
RETENTION_PERIOD = timedelta(days=7)


def list_unpruned_runs(workspace: Workspace) -> list[RunMetadata]:
    """Returns all the runs of each model whose latest run with a verdict turned pruning off."""
    run_store = RunStore(workspace)
    runs = run_store.list_runs()
    prune_setting_by_model = {run.name: run.prune for run in runs if run_store.has_verdict(run)}
    return [run for run in runs if not prune_setting_by_model.get(run.name, run.prune)]


def has_finished(workspace: Workspace, run: RunMetadata) -> bool:
    """Returns whether `run` has a result or was meant to stop without one, so that it will not be resumed."""
    return run.stopped_early or (workspace.get_run_directory(run.id) / RESULT_FILE_NAME).exists()


def list_retained_runs(workspace: Workspace) -> list[RunMetadata]:
    """Returns each model's latest finished run with a verdict, and the unfinished runs that may be resumed.

    An unfinished run expires once it is older than RETENTION_PERIOD and a later run of its model has failed or
    reached a verdict.
    """
    run_store = RunStore(workspace)
    retained_runs = []
    models_with_later_run = set()
    models_with_later_verdict = set()
    for run in reversed(run_store.list_runs()):
        if not has_finished(workspace, run):
            if run.name not in models_with_later_run or datetime.now(UTC) - run.started < RETENTION_PERIOD:
                retained_runs.append(run)
            models_with_later_run.add(run.name)
        elif run.name not in models_with_later_verdict and run_store.has_verdict(run):
            retained_runs.append(run)
            models_with_later_verdict.add(run.name)
            models_with_later_run.add(run.name)
    return retained_runs


def list_run_outputs(workspace: Workspace, runs: list[RunMetadata]) -> Iterator[Path]:
    """Yields the directory of every artifact that `runs` produced or consumed, according to ML Metadata."""
    context_names_by_database = defaultdict(list)
    for run in runs:
        context_names_by_database[run.mysql].extend(run.context_names)
    for mysql, context_names in context_names_by_database.items():
        with open_metadata_store(workspace, mysql) as metadata:
            for context_name in context_names:
                yield from metadata.list_artifact_directories(context_name)


def list_candidate_outputs(
    workspace: Workspace, serving_dir: StoragePath | None, max_candidates: int | None
) -> Iterator[Path]:
    """Yields the output directories that a manual promotion of an unreleased candidate needs.

    For each registry, it covers the newest `max_candidates` held candidates and as many failed ones. If
    `max_candidates` is None, it covers every held candidate and the latest failed one.
    """
    for (_, is_held), attempts in _group_promotable_attempts(workspace, serving_dir).items():
        model_directories = list(dict.fromkeys(attempt.model for attempt in reversed(attempts)))
        if max_candidates:
            model_directories = model_directories[:max_candidates]
        elif not is_held:
            model_directories = model_directories[:1]
        for model_directory in model_directories:
            # Every scheduled run repeats an unreleased candidate, each time with another evaluation directory.
            model_attempts = [attempt for attempt in attempts if attempt.model == model_directory]
            recent_attempts = model_attempts[-max_candidates:] if max_candidates else model_attempts
            yield Path(model_directory).parent
            for attempt in [model_attempts[0], *recent_attempts]:
                yield Path(attempt.evaluation)


def get_latest_start_time(workspace: Workspace) -> datetime | None:
    """Returns the start time of the latest run, or None if there is no run."""
    return max((run.started for run in RunStore(workspace).list_runs()), default=None)


def _group_promotable_attempts(
    workspace: Workspace, serving_dir: StoragePath | None
) -> dict[tuple[Registry, bool], list[AttemptSummary]]:
    """Returns the unreleased attempts against each current champion, oldest first, by registry and held status."""

    @cache
    def get_champion_version(registry: Registry) -> int:
        return max(registry.list_versions(), default=0)

    attempt_store = AttemptStore(workspace)
    groups = defaultdict(list)
    for attempt in attempt_store.list_attempts():
        if not attempt.is_promotable:
            continue
        default_registry = Registry((serving_dir or workspace.serving) / attempt.record.name)
        registry = attempt_store.find_registry(attempt) or default_registry
        if attempt.record.version > get_champion_version(registry):
            groups[registry, attempt.status == "held"].append(attempt)
    return groups
