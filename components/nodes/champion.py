"""Champion: copies the serving release into the run, so that all later nodes use the same one."""

import json
import shutil
from pathlib import Path

from tfx.dsl.component.experimental.annotations import OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.orchestration.portable.data_types import ExecutionInfo
from tfx.proto.orchestration.driver_output_pb2 import DriverOutput
from tfx.types import Artifact, standard_artifacts

from components.candidate.trained_model import SERVING_FORMAT
from components.data.validation.arrivals import ARRIVALS_FILE_NAME, PendingArrivals
from components.nodes.artifacts import MODEL_ID_KEY, RELEASE_VERSION_KEY, PriorAttemptsArtifact
from components.nodes.drivers import (
    EMPTY_OUTPUT_NAME,
    Driver,
    build_driver_output,
    build_if_missing,
    reset_output_directory,
)
from components.promotion.attempt_store import AttemptStore
from components.promotion.attempts import PriorAttempts
from components.registry.registry import Registry
from components.registry.release import Release
from components.registry.watermark import check_registry
from components.storage.buckets import normalize_location
from components.storage.checksums import compute_digest
from components.storage.run_store import RunMetadata, RunStore
from components.storage.workspace import Workspace
from trainer_module.errors import translate_read_errors

_CORRUPT_ARRIVALS_REMEDY = "Delete it. The images that were added since the last release then count as one batch."


@component
def Champion(
    model: OutputArtifact[standard_artifacts.Model],
    rivals: OutputArtifact[PriorAttemptsArtifact],
    registry_directory: Parameter[str],
    workspace_directory: Parameter[str],
    run_id: Parameter[str],
    run_metadata: Parameter[str],
    version: Parameter[str] = "0",
) -> None:
    """Verifies release `version` and copies it to `model`.

    `rivals` gets the prior attempts against it, and the images that have arrived since its release.
    The driver sets `version`, which is "0" if no release is serving. `run_metadata` is a RunMetadata as JSON, without
    its id. Raises RegistryBehindError if the registry has lost releases, and CorruptDataError for a corrupt release.
    """
    workspace = Workspace(Path(workspace_directory))
    registry = Registry(normalize_location(registry_directory))
    # PipelineRun has already saved this. TFX's own runners have no hook for it, and this is the one root node that is
    # never cached across runs.
    RunStore(workspace).begin_run(RunMetadata(**json.loads(run_metadata), id=run_id))
    check_registry(workspace, registry)

    champion_version = int(version)
    comparisons = []
    recipe_choice = None
    if champion_version:
        release = registry.get_release(champion_version)
        _copy_release(release, model)
        model.set_string_custom_property("release", registry.get_version_uri(champion_version))
        comparisons = registry.list_comparisons(release.record.network_id)
        recipe_choice = release.record.recipe_choice
    attempt_store = AttemptStore(workspace)
    attempts = attempt_store.list_prior_attempts(registry, champion_version)
    if attempts:
        recipe_choice = attempt_store.load_attempt(attempts[-1].run_id).record.recipe_choice or recipe_choice
    output_directory = reset_output_directory(rivals)
    PriorAttempts(attempts=attempts, tries=comparisons, recipe_choice=recipe_choice).save(output_directory)
    arrivals = registry.read_arrivals() if champion_version else b""
    with translate_read_errors(registry.arrivals_file, _CORRUPT_ARRIVALS_REMEDY):
        PendingArrivals.from_bytes(arrivals)
    (output_directory / ARRIVALS_FILE_NAME).write_bytes(arrivals)


def _copy_release(release: Release, model: Artifact) -> None:
    release.verify_files()
    if not release.record.checksums:
        release.load_model()  # Without checksums, only loading detects a corrupt SavedModel.
    model.set_int_custom_property(RELEASE_VERSION_KEY, release.version)
    model.set_string_custom_property(MODEL_ID_KEY, release.record.model_id)
    build_if_missing([model], lambda: shutil.copytree(release.directory, Path(model.uri, SERVING_FORMAT)))


class ChampionDriver(Driver):
    """Resolves the serving release, and names the `model` output by a digest of its record."""

    def run(self, execution_info: ExecutionInfo) -> DriverOutput:
        registry = Registry(normalize_location(execution_info.exec_properties["registry_directory"]))
        # An interrupted push that has claimed its version is the champion, but is not listed until it is finished.
        registry.finish_pending_pushes()
        release = registry.find_champion()
        if release is None:
            return build_driver_output(execution_info, {"model": EMPTY_OUTPUT_NAME})
        record_digest = compute_digest(release.record.model_dump_json())
        return build_driver_output(execution_info, {"model": record_digest}, version=str(release.version))


Champion.DRIVER_CLASS = ChampionDriver
