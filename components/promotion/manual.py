"""Manual promotions, rollbacks and deployments, and their lineage in ML Metadata."""

from pathlib import Path
from typing import TYPE_CHECKING

from components.promotion.attempt_store import AttemptStore
from components.promotion.attempts import Attempt
from components.promotion.kserve import DeploymentError, deploy_release
from components.registry.discovery import reject_inherited_registry
from components.registry.record import ReleaseRecord
from components.registry.registry import Registry
from components.registry.release_files import GRAPH_FILE, SCHEMA_FILE_NAME
from components.registry.rollback import publish_rollback
from components.registry.watermark import RegistryBehindError, check_registry, raise_watermark
from components.storage.buckets import StoragePath
from components.storage.checksums import compute_digest
from components.storage.config import Deployment
from components.storage.run_store import RunStore
from components.storage.workspace import Workspace
from trainer_module.errors import ConfigError, CorruptDataError, VisiongateError
from trainer_module.utils import console

if TYPE_CHECKING:
    from components.storage.metadata_store import MetadataClient


_LINEAGE_FIELDS = {"name", "version", "kind", "who", "when", "why", "run_id"}


def promote_candidate(
    workspace: Workspace, attempt: Attempt, serving_dir: StoragePath | None, reason: str
) -> tuple[Registry, ReleaseRecord]:
    """Publishes and deploys the candidate of `attempt`. `serving_dir` defaults to the one that its run used.

    Raises:
        ConfigError: `reason` is blank, the champion has changed since the run, or the model has been deleted.
        RegistryBehindError: The registry has lost releases.
        DeploymentError: The release was published but not deployed.
    """
    if not reason.strip():
        raise ConfigError("--reason must not be empty.")
    registry = Registry(serving_dir / attempt.record.name) if serving_dir else _get_run_registry(workspace, attempt)
    check_registry(workspace, registry)
    if not _was_compared_with_champion(attempt.record, registry):
        raise ConfigError(
            f"Run {attempt.run_id} was not gated against what is serving from {registry.serving_dir} now.",
            remedy="Run the pipeline again, so that its model is compared with the current champion.",
        )
    model_directory = workspace.root / attempt.model
    evaluation_directory = workspace.root / attempt.evaluation
    if not ((model_directory / GRAPH_FILE).exists() and (evaluation_directory / SCHEMA_FILE_NAME).exists()):
        raise ConfigError(f"The model of run {attempt.run_id} has been cleaned away.", remedy="Run the pipeline again.")
    record = registry.publish_release(
        model_directory,
        evaluation_directory,
        attempt.record.copy_with_new_author(kind="manual", why=reason, holds=[]),
        smoke_test_directory=evaluation_directory,
    )
    _finish_release(workspace, registry, record.version)
    return registry, record


def roll_back_release(workspace: Workspace, registry: Registry, reason: str, version: int | None) -> ReleaseRecord:
    """Publishes and deploys the model of `version` again, and returns the new record. See `publish_rollback`.

    Raises RegistryBehindError if `version` is None and the registry has lost releases, because the default version
    would be selected from an incomplete history.
    """
    if version is None:
        try:
            check_registry(workspace, registry, update_watermark=False)
        except RegistryBehindError as error:
            remedy = f"{error.remedy} To roll back without that, give the version to restore."
            raise RegistryBehindError(error.message, path=error.path, remedy=remedy) from None
    record = publish_rollback(registry, reason, version)
    _finish_release(workspace, registry, record.version)
    return record


def deploy_with_last_run_config(workspace: Workspace, registry: Registry, full_traffic: bool = False) -> bool:
    """Deploys the champion with the `deploy` settings of the registry's latest run. Returns False if it has none.

    `full_traffic` ends a canary rollout.

    Raises:
        RegistryBehindError: The registry has lost releases, so its champion may be a model that was rolled back.
        DeploymentError: The rollout failed, or an earlier version was deployed and the latest run names no service.
    """
    check_registry(workspace, registry, update_watermark=False)
    return _deploy_champion(workspace, registry, full_traffic)


def record_manual_releases(metadata: "MetadataClient", workspace: Workspace, registry: Registry) -> None:
    """Adds to ML Metadata each manual promotion and rollback that it lacks.

    A cursor in ML Metadata names the newest release that has been examined, so that older records are not read again.
    """
    from components.promotion.release_cursor import read_cursor, write_cursor

    cursor_name = compute_digest(str(registry.directory.absolute()))
    cursor = read_cursor(metadata.store, cursor_name)
    new_records = []
    for release in registry.iterate_newest_first():
        try:
            record = release.record
        except CorruptDataError:
            continue
        if record.when.isoformat() == cursor:
            break
        new_records.append(record)
    for record in reversed(new_records):
        if record.kind != "gate":
            run = RunStore(workspace).find_run(record.run_id)
            properties = record.model_dump(mode="json", include=_LINEAGE_FIELDS)
            uri = registry.get_version_uri(record.version)
            metadata.add_release(uri, properties, record.model_id, run.context_names if run else [])
    if new_records:
        write_cursor(metadata.store, cursor_name, new_records[0].when.isoformat())


def _get_run_registry(workspace: Workspace, attempt: Attempt) -> Registry:
    """Returns the registry that the attempt's run used. Raises ConfigError if the user must give --serving-dir."""
    remedy = "Give --serving-dir."
    registry = AttemptStore(workspace).find_registry(attempt)
    if registry is None:
        if not workspace.serving.exists():
            raise ConfigError(f"Run {attempt.run_id} did not record its serving directory.", remedy=remedy)
        return Registry(workspace.serving / attempt.record.name)
    reject_inherited_registry(workspace, registry)
    serving_dir = registry.serving_dir
    if isinstance(serving_dir, Path) and not (
        serving_dir.parent.exists() or serving_dir.is_relative_to(workspace.root)
    ):
        raise ConfigError(f"Run {attempt.run_id} served from {serving_dir}, which no longer exists.", remedy=remedy)
    return registry


def _was_compared_with_champion(candidate_record: ReleaseRecord, registry: Registry) -> bool:
    champion = registry.find_champion()
    if champion is None:
        return candidate_record.version == 1
    compared_model_id = candidate_record.evaluation.champion_id  # None in format 1.
    if compared_model_id and compared_model_id != champion.record.model_id:
        return False
    return candidate_record.version == champion.version + 1


def _finish_release(workspace: Workspace, registry: Registry, version: int) -> None:
    """Records the newly published `version` in the workspace, and deploys it."""
    _try_raise_watermark(workspace, registry, version)
    _try_record_lineage(workspace, registry)
    _deploy_champion(workspace, registry, full_traffic=False)


def _try_raise_watermark(workspace: Workspace, registry: Registry, version: int) -> None:
    """Only warns on failure: the release must be deployed even if the workspace is missing or read-only."""
    try:
        if workspace.runs.exists():
            raise_watermark(workspace, registry, version)
    except (OSError, CorruptDataError) as error:
        console.print_message(f"Cannot record version {version} in {workspace.root}, so the next run will: {error}")


def _try_record_lineage(workspace: Workspace, registry: Registry) -> None:
    """Only warns on failure: the release is already published, and the next run adds the missing lineage."""
    from components.storage.metadata_store import open_metadata_store

    try:
        runs = [run for run in RunStore(workspace).list_runs() if run.name == registry.name]
        if runs:
            with open_metadata_store(workspace, runs[-1].mysql) as metadata:
                record_manual_releases(metadata, workspace, registry)
    except VisiongateError as error:
        console.print_message(
            f"The next run will add this release to ML Metadata, which cannot be written now. {error}"
        )


def _find_last_deployment(workspace: Workspace, registry: Registry) -> Deployment | None:
    """Returns the `deploy` settings of the latest run that could have released to `registry`."""
    run_store = RunStore(workspace)
    for run in reversed(run_store.list_runs()):
        if (run_store.resolve_serving_dir(run) / run.name).absolute() != registry.directory.absolute():
            continue
        # A run that never reached the gate, such as a failed `check`, does not mean that deployment was turned off.
        if run_store.has_verdict(run) or (run.deploy and not run.stopped_early):
            return run.deploy
    return None


def _deploy_champion(workspace: Workspace, registry: Registry, full_traffic: bool) -> bool:
    deployment = _find_last_deployment(workspace, registry)
    if deployment is None:
        if registry.was_deployed():
            raise DeploymentError(
                f"Version {max(registry.list_versions())} is released, but not deployed: an earlier version was "
                f"deployed to KServe, and the latest run in {workspace.root} names no service.",
                remedy="Run the pipeline with deploy.service. If the service has been removed permanently, delete "
                f"{registry.pinned_directory}.",
            )
        return False
    try:
        console.print_message(deploy_release(registry, deployment, full_traffic))
    except DeploymentError as error:
        command = workspace.format_command("models deploy --name", registry.name)
        raise DeploymentError(error.message, cause=error.cause, remedy=f"Try again with `{command}`.") from None
    return True
