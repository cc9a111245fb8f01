"""`visiongate clean` and automatic pruning: deletes the files that no later run, promotion or rollback needs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from components.promotion.creation_proofs import (
    is_decoded_image,
    is_feature_cache_file,
    list_checkpoints,
    list_output_entries,
    list_regular_files,
    list_system_entries,
    list_unjournaled_unpacked_files,
)
from components.promotion.retention import (
    RETENTION_PERIOD,
    get_latest_start_time,
    has_finished,
    list_candidate_outputs,
    list_retained_runs,
    list_run_outputs,
    list_unpruned_runs,
)
from components.registry.discovery import list_registries
from components.registry.retirement import delete_old_versions
from components.storage.buckets import StoragePath
from components.storage.locks import WorkspaceLockedError
from components.storage.metadata_store import MetadataStoreUnavailableError, open_metadata_store
from components.storage.ownership import (
    DIGEST_PATTERN,
    KEEP_MARKER,
    delete_entries,
    list_recorded_entries,
    list_subdirectories,
)
from components.storage.run_store import RunMetadata, RunStore
from components.storage.workspace import Workspace
from trainer_module.errors import VisiongateError
from trainer_module.utils import console

MAX_UNRELEASED_CANDIDATES = 3
# Pruning keeps the other nodes' outputs: predictions, reports, and whatever a user's nodes write.
_PRUNABLE_NODES = {
    "Ingest", "Ledger", "ImageAudit", "StatisticsGen", "SchemaGen", "Champion", "ExampleValidator", "DataGate",
    "Transform", "Trainer", "Evaluator", "Pusher",
}  # fmt: skip
_BUILT_IN_NODES = _PRUNABLE_NODES | {"Tuner", "Scorer", "LabelAudit", "Report"}
_SYSTEM_DIRECTORY_PATTERN = "executor_execution|driver_execution|stateful_working_dir"

# NODE, OUTPUT and NAME, which identify an output even after the workspace has moved.
_OutputKey = tuple[str, ...]


class _Deletion(NamedTuple):
    directory: Path
    entries: list[str]  # The relative paths in `directory` that visiongate is proven to have created.


def clean_workspace(workspace: Workspace, serving_dir: StoragePath | None, keep_count: int) -> int:
    """Deletes unused artifacts, caches, downloads and old models, and returns the bytes freed.

    It keeps `keep_count` versions before each champion. Raises WorkspaceLockedError if a run is in progress.
    """
    with workspace.lock_exclusively():
        try:
            deletions = _plan_deletions(workspace, serving_dir, list_retained_runs(workspace), is_pruning=False)
        except MetadataStoreUnavailableError as error:
            console.print_message(
                f"The workspace's artifacts were left, because only ML Metadata records which are in use. {error}"
            )
            deletions = []
        freed_bytes = _apply_deletions(deletions)
        _report_remaining_unpacked_files(workspace, deletions)
        freed_bytes += _clean_registries(workspace, serving_dir, keep_count)
        return freed_bytes + _delete_old_downloads(workspace)


def prune_workspace(workspace: Workspace) -> None:
    """Deletes the unused artifacts that can be rebuilt. It does nothing while another run is in progress.

    A failure is printed and not raised, because it must not fail the run that has just finished.
    """
    try:
        with workspace.lock_exclusively():
            retained_runs = [*list_retained_runs(workspace), *list_unpruned_runs(workspace)]
            _apply_deletions(_plan_deletions(workspace, None, retained_runs, is_pruning=True))
            _delete_old_downloads(workspace)
    except WorkspaceLockedError:
        return
    except (VisiongateError, OSError) as error:
        console.print_message(f"The workspace was not pruned. {error}")


def _clean_registries(workspace: Workspace, serving_dir: StoragePath | None, keep_count: int) -> int:
    freed_bytes = 0
    for registries in list_registries(workspace, serving_dir).values():
        for registry in registries:
            if serving_dir is None and RunStore(workspace).belongs_to_original_workspace(registry.serving_dir):
                console.print_message(
                    f"Skipped {registry.directory}, because this workspace is a copy. To clean it, give --serving-dir."
                )
            elif registry.list_versions():
                freed_bytes += delete_old_versions(registry, keep_count)
    return freed_bytes


def _delete_old_downloads(workspace: Workspace) -> int:
    latest_start_time = get_latest_start_time(workspace)
    return workspace.bucket_cache.delete_unused(latest_start_time - RETENTION_PERIOD) if latest_start_time else 0


def _apply_deletions(deletions: list[_Deletion]) -> int:
    return sum(delete_entries(deletion.directory, deletion.entries) for deletion in deletions)


def _report_remaining_unpacked_files(workspace: Workspace, deletions: list[_Deletion]) -> None:
    """Names each unused extraction directory that still exists, such as one that was extracted without a journal."""
    for directory in sorted({deletion.directory for deletion in deletions}):
        if directory.parent == workspace.unpacked and directory.exists() and not (directory / KEEP_MARKER).exists():
            console.print_message(
                f"{directory} is no longer used, but visiongate has no record of creating the files that remain in "
                "it. Delete it if they are not yours."
            )


def _plan_deletions(
    workspace: Workspace, serving_dir: StoragePath | None, retained_runs: list[RunMetadata], is_pruning: bool
) -> list[_Deletion]:
    """Returns the deletions, in a safe order, of what neither `retained_runs` nor an unreleased candidate needs.

    With `is_pruning`, it covers only the outputs that can be rebuilt, and limits the number of candidates.
    """
    max_candidates = MAX_UNRELEASED_CANDIDATES if is_pruning else None
    required_outputs = [
        *list_run_outputs(workspace, retained_runs),
        *list_candidate_outputs(workspace, serving_dir, max_candidates),
    ]
    required_keys = set(map(_get_output_key, required_outputs))
    unused_outputs = [
        output for output in _list_outputs(workspace, is_pruning) if _get_output_key(output) not in required_keys
    ]
    # Unpacked archives come first, because Ingest's outputs may be the only record of their files.
    deletions = list(_find_unused_unpacked_files(workspace, required_keys, unused_outputs))
    with ExitStack() as stack:
        databases = {run.mysql for run in retained_runs}
        metadata_clients = [stack.enter_context(open_metadata_store(workspace, mysql)) for mysql in databases]
        for directory in unused_outputs:
            deletions.append(_Deletion(directory, list_output_entries(directory, metadata_clients)))
        for directory in _list_system_directories(workspace, is_pruning):
            deletions.append(_Deletion(directory, list_system_entries(directory, metadata_clients)))
    return [*deletions, *_find_expired_checkpoints(workspace, retained_runs), *_find_expired_cache_entries(workspace)]


def _get_output_key(output_directory: Path) -> _OutputKey:
    return output_directory.parts[-3:]


def _list_node_directories(workspace: Workspace, node_ids: set[str] | None) -> list[Path]:
    """Returns `artifacts/NODE` for each of `node_ids`, or for every node if that is None.

    A built-in node's directory may be a symbolic link to another disk. No other link is followed.
    """
    directories = set(list_subdirectories(workspace.artifacts))
    directories.update(filter(Path.is_dir, (workspace.artifacts / node_id for node_id in _BUILT_IN_NODES)))
    return sorted(directory for directory in directories if node_ids is None or directory.name in node_ids)


def _list_outputs(workspace: Workspace, is_pruning: bool) -> Iterator[Path]:
    """Yields each `artifacts/NODE/OUTPUT/NAME`. Pruning does not list the directories that grow with every run."""
    for node_directory in _list_node_directories(workspace, _PRUNABLE_NODES if is_pruning else None):
        for output_directory in list_subdirectories(node_directory, "[^.].*"):
            if not (is_pruning and output_directory.name == "model_run"):
                yield from list_subdirectories(output_directory)


def _list_system_directories(workspace: Workspace, is_pruning: bool) -> Iterator[Path]:
    """Yields each `artifacts/NODE/.system/KIND/NUMBER`, which TFX creates for an execution."""
    for node_directory in _list_node_directories(workspace, _BUILT_IN_NODES if is_pruning else None):
        for system_directory in list_subdirectories(node_directory, r"\.system"):
            for kind_directory in list_subdirectories(system_directory, _SYSTEM_DIRECTORY_PATTERN):
                yield from list_subdirectories(kind_directory)


def _find_unused_unpacked_files(
    workspace: Workspace, required_keys: set[_OutputKey], unused_outputs: Sequence[Path]
) -> Iterator[_Deletion]:
    """Yields the extraction directories that no required output of Ingest refers to."""
    required_names = {_read_source_name(workspace.artifacts.joinpath(*key)) for key in required_keys}
    source_name_by_output = {output: _read_source_name(output) for output in unused_outputs}
    for directory in list_subdirectories(workspace.unpacked, DIGEST_PATTERN):
        if directory.name in required_names:
            continue
        for staging_directory in list_subdirectories(directory, "tmp.+"):  # A killed extraction leaves one.
            yield _Deletion(staging_directory, list_recorded_entries(staging_directory) or [])
            yield _Deletion(directory, ["."])
        entries = list_recorded_entries(directory)
        if entries is None:
            ingest_outputs = [output for output, name in source_name_by_output.items() if name == directory.name]
            entries = list_unjournaled_unpacked_files(directory, ingest_outputs)
        yield _Deletion(directory, entries)


def _read_source_name(output_directory: Path) -> str | None:
    """Returns the name of the directory in `unpacked` that an output of Ingest refers to, or None for any other."""
    source_file = output_directory / "source"
    with suppress(FileNotFoundError, ValueError):
        if _get_output_key(output_directory)[:2] == ("Ingest", "images") and source_file.is_file():
            return source_file.read_text()
    return None


def _find_expired_checkpoints(workspace: Workspace, retained_runs: list[RunMetadata]) -> list[_Deletion]:
    """Returns the old checkpoints except the newest. Only an interrupted training leaves any."""
    unfinished_start_times = [run.started for run in retained_runs if not has_finished(workspace, run)]
    cutoff_time = min([datetime.now(UTC) - RETENTION_PERIOD, *unfinished_start_times]).timestamp()
    directories = list_subdirectories(workspace.checkpoints, DIGEST_PATTERN)
    directories.sort(key=lambda directory: directory.stat().st_mtime)
    deletions = [_Deletion(directory, list_checkpoints(directory)) for directory in directories]
    nonempty_deletions = [deletion for deletion in deletions if deletion.entries]
    return [deletion for deletion in nonempty_deletions[:-1] if deletion.directory.stat().st_mtime < cutoff_time]


def _find_expired_cache_entries(workspace: Workspace) -> Iterator[_Deletion]:
    """Yields the cache entries that were last used more than RETENTION_PERIOD before the most recently used one.

    The cutoff does not depend on the current time, because a run with unchanged data uses no entry.
    """
    feature_directories = [
        directory
        for directory in list_subdirectories(workspace.caches, f"(features|scored)(-{DIGEST_PATTERN})+")
        if any(directory.glob("*.npy"))
    ]
    image_files = [
        file
        for cache_directory in list_subdirectories(workspace.caches, f"decoded-{DIGEST_PATTERN}")
        for shard_directory in list_subdirectories(cache_directory, "[0-9a-f]{2}")
        for file in list_regular_files(shard_directory)
        if re.fullmatch("[0-9a-f]{16}", file.name)
    ]
    last_use_times = {path: path.stat().st_mtime for path in [*feature_directories, *image_files]}
    cutoff_time = max(last_use_times.values(), default=0) - RETENTION_PERIOD.total_seconds()
    for directory in feature_directories:
        if last_use_times[directory] < cutoff_time:
            table_names = [file.name for file in list_regular_files(directory) if is_feature_cache_file(file)]
            yield _Deletion(directory, table_names)
    for file in image_files:
        if last_use_times[file] < cutoff_time and is_decoded_image(file):
            yield _Deletion(file.parents[1], [f"{file.parent.name}/{file.name}"])
