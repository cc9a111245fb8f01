"""Pusher: publishes a blessed model atomically, and deploys the serving release if `deploy` is configured."""

from pathlib import Path

from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.orchestration.portable.data_types import ExecutionInfo
from tfx.proto.orchestration.driver_output_pb2 import DriverOutput
from tfx.types import Artifact, standard_artifacts

from components.nodes.artifacts import (
    BLESSED_KEY,
    EVALUATION_URI_KEY,
    NOT_BLESSED_FILE_NAME,
    SERVING_VERSION_KEY,
    load_champion,
    load_trained_model,
)
from components.nodes.drivers import Driver, build_driver_output, reset_output_directory
from components.promotion.attempt_store import AttemptStore
from components.promotion.attempts import Attempt
from components.promotion.kserve import DeploymentError, deploy_release
from components.promotion.manual import record_manual_releases
from components.promotion.push import apply_blessing, push_if_passed, record_comparison
from components.registry.registry import Registry
from components.registry.watermark import raise_watermark
from components.storage.buckets import normalize_location
from components.storage.config import Deployment
from components.storage.locks import suspend_step_lock
from components.storage.metadata_store import MetadataClient
from components.storage.workspace import Workspace
from trainer_module.utils import console


@component
def Pusher(
    model: InputArtifact[standard_artifacts.Model],
    blessing: InputArtifact[standard_artifacts.ModelBlessing],
    evaluation: InputArtifact[standard_artifacts.ModelEvaluation],
    champion: InputArtifact[standard_artifacts.Model],
    pushed_model: OutputArtifact[standard_artifacts.PushedModel],
    registry_directory: Parameter[str],
    workspace_directory: Parameter[str],
    deployment: Parameter[str] = "",
    blessing_node_id: Parameter[str] = "",
) -> None:
    """Publishes `model` if it is blessed, and saves the final attempt in `pushed_model` and in the run's directory.

    `deployment` is a Deployment as JSON, or empty. The driver sets `blessing_node_id`.
    """
    workspace = Workspace(Path(workspace_directory))
    registry = Registry(normalize_location(registry_directory))
    saved_model_directory = load_trained_model(model).saved_model
    evaluation_directory = Path(evaluation.uri)
    release = load_champion(champion)
    champion_record = release.record if release else None

    attempt = Attempt.load(evaluation_directory)
    if champion_record:
        record_comparison(attempt, evaluation_directory, champion_record, registry)
    is_gate_blessing = blessing.get_string_custom_property(EVALUATION_URI_KEY) == evaluation.uri
    custom_node_id = None if is_gate_blessing else blessing_node_id
    attempt = apply_blessing(attempt, _is_blessed(blessing), custom_node_id, champion_record)
    attempt = push_if_passed(attempt, saved_model_directory, evaluation_directory, registry)

    serving_version = max(registry.list_versions(), default=0)
    raise_watermark(workspace, registry, serving_version)
    is_pushed = attempt.status == "promoted"
    pushed_model.set_int_custom_property("pushed", int(is_pushed))
    pushed_model.set_int_custom_property(SERVING_VERSION_KEY, serving_version)
    pushed_model.set_string_custom_property("blessing_node_id", blessing_node_id)
    if is_pushed:
        console.print_message(f"  {registry.name} version {attempt.record.version} is now serving.")
        pushed_model.set_string_custom_property("pushed_version", str(attempt.record.version))
        pushed_model.set_string_custom_property("pushed_destination", registry.get_version_uri(attempt.record.version))

    if deployment and serving_version:  # Also without a push, so that a stale deployment is updated.
        try:
            with suspend_step_lock():
                console.print_message(f"  {deploy_release(registry, Deployment.model_validate_json(deployment))}")
        except DeploymentError as error:
            attempt = attempt.model_copy(update={"not_deployed": str(error)})
    attempt.save(reset_output_directory(pushed_model))
    AttemptStore(workspace).add_attempt(attempt, saved_model_directory, evaluation_directory)


def _is_blessed(blessing: Artifact) -> bool:
    return blessing.get_int_custom_property(BLESSED_KEY) == 1 and not Path(blessing.uri, NOT_BLESSED_FILE_NAME).exists()


class PusherDriver(Driver):
    """Adds the manual releases that ML Metadata lacks, and reads the id of the blessing's producer from the graph."""

    def run(self, execution_info: ExecutionInfo) -> DriverOutput:
        workspace = Workspace(Path(execution_info.exec_properties["workspace_directory"]))
        registry = Registry(normalize_location(execution_info.exec_properties["registry_directory"]))
        with self.metadata_handle as metadata:
            record_manual_releases(MetadataClient(metadata.store), workspace, registry)

        # An input that a resolver function produces has no channel.
        channels = execution_info.pipeline_node.inputs.inputs["blessing"].channels
        producer_id = channels[0].producer_node_query.id if channels else ""
        return build_driver_output(execution_info, {}, blessing_node_id=producer_id or "Another node")


Pusher.DRIVER_CLASS = PusherDriver
