"""Ledger: merges the champion's ledger into the workspace's, and takes a snapshot of the result for ImageAudit."""

from pathlib import Path

from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.orchestration.portable.data_types import ExecutionInfo
from tfx.proto.orchestration.driver_output_pb2 import DriverOutput
from tfx.types import standard_artifacts

from components.data.splitting.ledger import Ledger as WorkspaceLedger
from components.nodes.artifacts import RELEASE_VERSION_KEY, Images, SplitLedger, load_champion
from components.nodes.drivers import Driver, build_driver_output, reset_output_directory
from components.registry.release import Release
from components.storage.checksums import compute_digest


@component
def Ledger(
    images: InputArtifact[Images],
    ledger: OutputArtifact[SplitLedger],
    ledger_directory: Parameter[str],
    data_config: Parameter[str],
    cache_token: Parameter[str] = "",
) -> None:
    """Copies the ledger in `ledger_directory` to `ledger`. The other arguments are only cache keys."""
    WorkspaceLedger(Path(ledger_directory)).save_snapshot(reset_output_directory(ledger))


class LedgerDriver(Driver):
    """Merges the champion's ledger, then sets `cache_token`.

    The merge precedes TFX's cache lookup because it may invalidate the cached snapshot. An audit's own write-back
    does not, or ImageAudit would never be cached.
    """

    def run(self, execution_info: ExecutionInfo) -> DriverOutput:
        exec_properties = execution_info.exec_properties
        workspace_ledger = WorkspaceLedger(Path(exec_properties["ledger_directory"]))
        champion = self._find_champion(execution_info.pipeline_run_id)
        if champion:
            workspace_ledger.merge_release_ledger(champion.read_ledger(), champion.read_learned_ids())

        (images,) = execution_info.input_dict["images"]
        creation_time = images.mlmd_artifact.create_time_since_epoch
        audit_key = compute_digest(images.uri, creation_time, exec_properties["data_config"])
        cache_token = workspace_ledger.get_or_create_cache_token(audit_key)
        return build_driver_output(execution_info, {}, cache_token=cache_token)

    def _find_champion(self, pipeline_run_id: str) -> Release | None:
        """Returns the release that Champion copied in this run, from ML Metadata.

        It is not a declared input, because it is a new artifact in every run and would always miss TFX's cache.
        """
        with self.metadata_handle as metadata:
            run_context = metadata.store.get_context_by_type_and_name("pipeline_run", pipeline_run_id)
            mlmd_artifacts = metadata.store.get_artifacts_by_context(run_context.id)
        for mlmd_artifact in mlmd_artifacts:
            if RELEASE_VERSION_KEY in mlmd_artifact.custom_properties:
                model = standard_artifacts.Model()
                model.set_mlmd_artifact(mlmd_artifact)
                return load_champion(model)
        return None


Ledger.DRIVER_CLASS = LedgerDriver
