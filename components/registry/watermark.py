"""Detects a registry that has lost releases, from the highest version that the workspace has seen in it."""

import json
import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from components.registry.registry import Registry
from components.storage.buckets import StoragePath
from components.storage.checksums import compute_digest
from components.storage.run_store import RunMetadata, RunStore
from components.storage.workspace import ATTEMPT_FILE_NAME, RESULT_FILE_NAME, Workspace
from trainer_module.errors import VisiongateError, translate_read_errors
from trainer_module.utils.files import open_atomic


class RegistryBehindError(VisiongateError):
    """The registry's highest version is lower than one that the workspace has seen there."""


class Watermark(BaseModel):
    """The highest version that a workspace has seen in one registry."""

    registry: str  # Relative to the workspace if it lies inside, so that the two can move together.
    version: int


def check_registry(workspace: Workspace, registry: Registry, update_watermark: bool = True) -> None:
    """Raises RegistryBehindError if `registry` has lost its latest releases.

    With `update_watermark`, it also saves the highest version seen. Otherwise it saves no watermark, so the workspace
    may be missing or read-only.
    """
    # The watermark is read before the registry, so that a concurrent release cannot look like a loss.
    saved_version = _read_watermark(workspace, registry)
    expected_version = _infer_watermark(workspace, registry) if saved_version is None else saved_version
    actual_version = max(registry.list_versions(), default=0)
    highest_version = max(actual_version, expected_version)
    if update_watermark and highest_version != saved_version:
        _write_watermark(workspace, registry, highest_version)
    if actual_version < expected_version:
        state = f"its highest version is now {actual_version}" if actual_version else "it now has no release"
        raise RegistryBehindError(
            f"This workspace has seen version {expected_version} in {registry.directory}, but {state}. "
            "Nothing was released or deployed.",
            path=registry.directory,
            remedy="Check that the serving directory is mounted, or restore it. If the releases were removed on "
            f"purpose, run `{_format_reset_command(workspace, registry)}` and try again.",
        )


def raise_watermark(workspace: Workspace, registry: Registry, version: int) -> None:
    """Records that `version` exists in `registry`, unless a higher version is recorded."""
    if version > (_read_watermark(workspace, registry) or 0):
        _write_watermark(workspace, registry, version)


def reset_watermark(workspace: Workspace, registry: Registry) -> int:
    """Accepts the registry's current state, for this workspace and running servers. Returns its highest version."""
    version = max(registry.list_versions(), default=0)
    registry.add_reset()
    _write_watermark(workspace, registry, version)
    return version


def _format_reset_command(workspace: Workspace, registry: Registry) -> str:
    serving_dir = registry.serving_dir.absolute()
    return workspace.format_command("models reset", f"--name={registry.name}", "--serving-dir", serving_dir)


def _get_registry_key(workspace: Workspace, registry_directory: StoragePath) -> str:
    if not isinstance(registry_directory, Path):
        return str(registry_directory)
    normalized_workspace = Workspace(Path(os.path.abspath(workspace.root)))
    return str(normalized_workspace.make_relative_path(Path(os.path.abspath(registry_directory))))


def _get_watermark_file(workspace: Workspace, registry: Registry) -> Path:
    return workspace.root / "watermarks" / f"{compute_digest(_get_registry_key(workspace, registry.directory))}.json"


def _read_watermark(workspace: Workspace, registry: Registry) -> int | None:
    file = _get_watermark_file(workspace, registry)
    if not file.exists():
        return None
    remedy = f"Check the serving directory, then run `{_format_reset_command(workspace, registry)}`."
    with translate_read_errors(file, remedy):
        return Watermark.model_validate_json(file.read_bytes()).version


def _write_watermark(workspace: Workspace, registry: Registry, version: int) -> None:
    watermark = Watermark(registry=_get_registry_key(workspace, registry.directory), version=version)
    with open_atomic(_get_watermark_file(workspace, registry), unique_temp_name=True) as file:
        file.write(watermark.model_dump_json().encode())


def _infer_watermark(workspace: Workspace, registry: Registry) -> int:
    """Returns the last version that the workspace's runs and ML Metadata show in a registry without a watermark."""
    run_store = RunStore(workspace)
    registry_key = _get_registry_key(workspace, registry.directory)
    for run in reversed(run_store.list_runs()):
        if _get_registry_key(workspace, run_store.resolve_serving_dir(run) / run.name) != registry_key:
            continue
        version = _read_final_version(workspace.get_run_directory(run.id))
        if version is not None:
            return _find_last_manual_version(workspace, registry, run, version)
    return 0


def _read_final_version(run_directory: Path) -> int | None:
    """Returns the version that was serving after the run's Pusher, or None if its files are missing or damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        attempt = json.loads((run_directory / ATTEMPT_FILE_NAME).read_bytes())
        if attempt["status"] == "promoted":
            return int(attempt["record"]["version"])
        return json.loads((run_directory / RESULT_FILE_NAME).read_bytes())["version"] or 0
    return None


def _find_last_manual_version(workspace: Workspace, registry: Registry, run: RunMetadata, version: int) -> int:
    """Returns `version`, advanced past the manual promotions and rollbacks made since `run` started."""
    from components.storage.metadata_store import MetadataStoreUnavailableError, open_metadata_store

    # That run's MySQL server may have been replaced since, which must not block every later run.
    with suppress(MetadataStoreUnavailableError), open_metadata_store(workspace, run.mysql) as metadata:
        while True:
            artifacts = metadata.store.get_artifacts_by_uri(registry.get_version_uri(version + 1))
            timestamps = [artifact.custom_properties["when"].string_value for artifact in artifacts]
            if not any(timestamp and datetime.fromisoformat(timestamp) > run.started for timestamp in timestamps):
                break
            version += 1
    return version
