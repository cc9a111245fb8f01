"""LabelAudit: ranks the labels, in all splits, that the candidate's predictions contradict."""

from pathlib import Path

from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact
from tfx.dsl.component.experimental.decorators import component
from tfx.orchestration.portable.data_types import ExecutionInfo
from tfx.proto.orchestration.driver_output_pb2 import DriverOutput
from tfx.types import standard_artifacts

from components.data.validation.anomalies import attach_thumbnails
from components.examples import Examples
from components.nodes.artifacts import Predictions, SuspectLabels, load_trained_model
from components.nodes.drivers import Driver, build_driver_output, build_if_missing
from components.scoring.label_audit import audit_labels
from components.scoring.prediction_table import PredictionTable
from components.storage.checksums import compute_digest
from components.storage.code_digest import compute_code_digest


@component
def LabelAudit(
    examples: InputArtifact[standard_artifacts.Examples],
    model: InputArtifact[standard_artifacts.Model],
    predictions: InputArtifact[Predictions],
    suspects: OutputArtifact[SuspectLabels],
) -> None:
    """Writes the suspect labels to `suspects` as a CSV file, and as a finding with thumbnails."""

    def write_suspect_labels() -> None:
        dataset = Examples(examples.uri)
        output_directory = Path(suspects.uri)
        label_scores = load_trained_model(model).read_label_scores()
        findings = audit_labels(dataset, label_scores, PredictionTable(Path(predictions.uri)), output_directory)
        attach_thumbnails(findings, dataset).save(output_directory)

    build_if_missing([suspects], write_suspect_labels)


class LabelAuditDriver(Driver):
    """Names the output by a digest of the input URIs, the data and the audit's code."""

    def run(self, execution_info: ExecutionInfo) -> DriverOutput:
        input_uris = sorted(artifact.uri for (artifact,) in execution_info.input_dict.values())
        (examples,) = execution_info.input_dict["examples"]
        data_digest = Examples(examples.uri).summary().digest
        output_name = compute_digest(input_uris, data_digest, compute_code_digest(audit_labels.__module__))
        return build_driver_output(execution_info, {"suspects": output_name})


LabelAudit.DRIVER_CLASS = LabelAuditDriver
