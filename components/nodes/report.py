"""Report: writes the run's result and its HTML report."""

import json
import shutil
from pathlib import Path

from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.orchestration.portable.data_types import ExecutionInfo
from tfx.proto.orchestration.driver_output_pb2 import DriverOutput
from tfx.types import standard_artifacts

from components.examples import Examples
from components.findings import DataSummary
from components.nodes.artifacts import (
    SERVING_VERSION_KEY,
    DataBlessing,
    Figures,
    Predictions,
    RunReport,
    SuspectLabels,
    load_predictions,
    load_trained_model,
)
from components.nodes.drivers import Driver, build_driver_output, build_if_missing
from components.promotion.attempts import Attempt
from components.report.diagnosis import diagnose_model
from components.report.figures import FigureInputs, draw_figures, load_figures
from components.report.run_report import RunContext, write_run_report
from components.scoring.label_audit import SUSPECT_LABELS_FILE_NAME
from components.scoring.prediction_table import PredictionTable
from components.storage.buckets import normalize_location
from components.storage.metadata_store import MetadataClient, get_node_seconds
from components.storage.workspace import Workspace


@component
def Report(
    data_blessing: InputArtifact[DataBlessing],
    examples: InputArtifact[standard_artifacts.Examples],
    model: InputArtifact[standard_artifacts.Model],
    model_run: InputArtifact[standard_artifacts.ModelRun],
    predictions: InputArtifact[Predictions],
    champion_predictions: InputArtifact[Predictions],
    suspects: InputArtifact[SuspectLabels],
    pushed_model: InputArtifact[standard_artifacts.PushedModel],
    report: OutputArtifact[RunReport],
    figures: OutputArtifact[Figures],
    workspace_directory: Parameter[str],
    serving_directory: Parameter[str],
    data_path: Parameter[str],
    node_seconds: Parameter[str] = "{}",
) -> None:
    """Writes the result, the report and the suspect labels to the run's directory, and the report to `report`.

    The driver sets `node_seconds`, the duration of each finished node as JSON.
    """
    workspace = Workspace(Path(workspace_directory))
    attempt = Attempt.load(Path(pushed_model.uri))
    figure_inputs = FigureInputs(
        Examples(examples.uri),
        load_trained_model(model),
        PredictionTable(Path(predictions.uri)),
        load_predictions(champion_predictions),
        Path(model_run.uri),
    )
    build_if_missing([figures], lambda: draw_figures(attempt.record, figure_inputs, Path(figures.uri)))
    shutil.copy(Path(suspects.uri, SUSPECT_LABELS_FILE_NAME), workspace.get_run_directory(attempt.run_id))

    run_context = RunContext(
        workspace=workspace,
        run_id=attempt.run_id,
        name=attempt.record.name,
        serving_dir=normalize_location(serving_directory),
        data_path=data_path,
        serving_version=pushed_model.get_int_custom_property(SERVING_VERSION_KEY) or None,
        node_seconds=json.loads(node_seconds),
    )
    summary = DataSummary.load(Path(data_blessing.uri)).merge_findings(DataSummary.load(Path(suspects.uri)))
    image_size = figure_inputs.examples.compute_mean_size("train")
    summary.findings[:0] = diagnose_model(attempt.record, summary, figure_inputs.candidate, image_size)
    result = write_run_report(run_context, summary, attempt, load_figures(Path(figures.uri)))
    shutil.copy(result.report, report.uri)


class ReportDriver(Driver):
    """Names `figures` by the run that evaluated the model, so that an unchanged run reuses them.

    It also reads the duration of each finished node from ML Metadata.
    """

    def run(self, execution_info: ExecutionInfo) -> DriverOutput:
        with self.metadata_handle as metadata:
            executions = MetadataClient(metadata.store).list_node_executions(execution_info.pipeline_run_id)
        (pushed_model,) = execution_info.input_dict["pushed_model"]
        evaluation_run_id = Attempt.load(Path(pushed_model.uri)).record.run_id
        node_seconds = json.dumps(get_node_seconds(executions))
        return build_driver_output(execution_info, {"figures": evaluation_run_id}, node_seconds=node_seconds)


Report.DRIVER_CLASS = ReportDriver
