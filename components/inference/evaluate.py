"""Evaluates a release on labeled data from any source."""

from pathlib import Path

import pandas as pd
from pydantic import BaseModel

from components.data.audit import audit_images
from components.data.config import ColumnsConfig, DataConfig
from components.data.ingest.ingest import ingest_images
from components.data.sources.listing import SourceListing, locate_source
from components.data.splitting.ledger import Ledger
from components.examples import Examples
from components.findings import DataSummary, Finding, format_truncated_list
from components.gate.config import GateConfig, Metric
from components.gate.evaluation import join_predictions, parse_slice_columns
from components.gate.metrics import MetricScorer
from components.gate.model_analysis import compute_metrics
from components.gate.sample import Sample
from components.gate.schemas import ClassMetrics, GroupMetrics, Metrics
from components.registry.record import ReleaseRecord
from components.registry.recorded_config import RecordedData
from components.registry.release import Release
from components.report.rendering import build_confusion_matrix, render_page
from components.report.sample_images import select_sample_images
from components.scoring.batch_scoring import cache_loaded_models, score_test_split
from components.scoring.prediction_table import PredictionTable
from components.storage.workspace import Workspace
from trainer_module.errors import ConfigError, DataError
from trainer_module.input.config import WORKING_SIDE

_TAIL_PROBABILITY = 0.025  # For 95% confidence intervals.
# The other kinds concern training and splits.
_REPORTED_FINDING_KINDS = {
    "unreadable",
    "unlabelled",
    "odd_entry",
    "unused_table",
    "unused_file",
    "mask",
    "excluded",
    "duplicate",
    "label_conflict",
    "grouped",
    "ungrouped",
}


class EvaluationResult(BaseModel):
    """The output of `visiongate evaluate --json`."""

    name: str
    version: int
    reading: str  # A description of how the data source was parsed.
    accuracy: float | None  # None if the model was trained on every image.
    interval: tuple[float, float] | None  # The 95% confidence interval of `accuracy`.
    balanced_accuracy: float | None
    cost: float | None  # The mean cost per image, if the release has gate.costs.
    images: int  # Every duplicate is counted here, although they share one weight in the rates.
    left_out: int  # The number of images excluded because the model was trained on them, a duplicate or their group.
    classes: list[ClassMetrics]
    slices: list[GroupMetrics]
    intervals: dict[str, tuple[float, float]]  # Of recall for "class NAME", and of accuracy for "slice COLUMN=VALUE".
    metrics: Metrics
    findings: list[Finding]
    report: str | None = None


def evaluate_release(
    release: Release, config: DataConfig, split: str | None, temp_directory: Path, report_file: Path
) -> EvaluationResult:
    """Scores the images of the source's `split`, or all of them if it is None, and writes an HTML report.

    Raises DataError if there are no labeled images.
    """
    examples = Examples(temp_directory / "examples")
    data_summary = _write_examples(release, config, split, temp_directory, examples)
    predictions = PredictionTable(temp_directory / "predictions")
    with cache_loaded_models():
        score_test_split(release, examples, predictions, None, [])
    table = join_predictions(predictions, None, {})
    usable_rows = table[table["usable"]]
    slices = parse_slice_columns(table)[table["usable"]]
    metrics_directory = temp_directory / "metrics"
    metrics_directory.mkdir()
    metrics = compute_metrics(usable_rows, slices, metrics_directory, [])
    gate_config = GateConfig(costs=release.record.settings.gate.costs)
    findings = _select_findings(data_summary, set(usable_rows["label"]) - set(release.record.training.classes))
    result = EvaluationResult(
        name=release.record.name,
        version=release.version,
        reading=data_summary.describe_source(),
        accuracy=metrics.accuracy,
        interval=None if usable_rows.empty else _compute_accuracy_interval(usable_rows),
        balanced_accuracy=_compute_score(usable_rows, "balanced-accuracy", gate_config),
        cost=_compute_score(usable_rows, "cost", gate_config) if gate_config.costs else None,
        images=metrics.images,
        left_out=int(table["learned"].sum()),
        classes=metrics.classes,
        slices=metrics.slices,
        intervals=_compute_subgroup_intervals(usable_rows, slices),
        metrics=metrics,
        findings=findings,
    )
    render_page(
        "evaluate.html",
        report_file,
        result=result,
        source=config.path,
        data_summary=data_summary.model_copy(update={"findings": findings}),
        confusion=build_confusion_matrix(metrics),
        error_samples=select_sample_images(table, examples, release.load_model)["mistakes"],
    )
    return result


def _compute_score(rows: pd.DataFrame, metric: Metric, config: GateConfig) -> float | None:
    if rows.empty:
        return None
    scorer = MetricScorer(metric, rows["label"].to_numpy(), Sample.from_table(rows), config)
    return scorer.compute_score(rows["predicted"].to_numpy())


def _compute_accuracy_interval(rows: pd.DataFrame) -> tuple[float, float]:
    is_correct = (rows["predicted"] == rows["label"]).to_numpy()
    return Sample.from_table(rows).compute_accuracy_interval(is_correct, _TAIL_PROBABILITY)


def _compute_subgroup_intervals(rows: pd.DataFrame, slices: pd.DataFrame) -> dict[str, tuple[float, float]]:
    intervals = {f"class {name}": _compute_accuracy_interval(class_rows) for name, class_rows in rows.groupby("label")}
    for column in slices:
        for value, slice_rows in rows.groupby(slices[column]):
            if value:
                intervals[f"slice {column}={value}"] = _compute_accuracy_interval(slice_rows)
    return intervals


def _select_findings(data_summary: DataSummary, unknown_classes: set[str]) -> list[Finding]:
    findings = [finding for finding in data_summary.findings if finding.kind in _REPORTED_FINDING_KINDS]
    if unknown_classes:
        class_names = format_truncated_list(sorted(unknown_classes), 20)
        message = (
            f"The model lacks these classes, so their images count as errors: {class_names}. "
            "If it has them under other names, set data.class_map."
        )
        findings.insert(0, Finding(kind="unknown_class", message=message))
    return findings


def _write_examples(
    release: Release, config: DataConfig, split: str | None, temp_directory: Path, examples: Examples
) -> DataSummary:
    """Ingests and audits the images as a test split. The release's ledger identifies those it was trained on."""
    workspace = Workspace(temp_directory)
    # A class of the model is real, even if its name is like that of a missing value.
    known_classes = [*release.record.training.classes, *release.record.settings.data.class_map]
    listing_config = config.model_copy(update={"class_map": {name: name for name in known_classes} | config.class_map})
    listing = _list_source(locate_source(config, workspace), workspace, listing_config, release.record.settings.data)
    records = [record for record in listing.list_records() if split in (None, record.split)]
    if not any(record.label and not record.path.endswith("/") for record in records):
        split_description = f" in a {split} split" if split else ""
        raise DataError(f"{config.path} has no labeled images{split_description}.")
    shard_directory = temp_directory / "shards"
    shard_directory.mkdir()
    intensity_ranges = ingest_images(
        records, shard_directory, WORKING_SIDE, [], champion_ranges=release.get_intensity_ranges()
    )
    listing.build_summary().model_copy(update={"levels": intensity_ranges}).save(shard_directory)
    ledger = Ledger(temp_directory / "ledger")
    ledger.merge_release_ledger(release.read_ledger(), release.read_learned_ids())

    config = config.model_copy(update={"class_map": release.record.settings.data.class_map | config.class_map})
    grouped_config = config.model_copy(update={"group_by": config.group_by or _get_group_by(release.record)})
    try:
        return audit_images(shard_directory, examples, grouped_config, ledger, is_all_test=True)
    except ConfigError:
        if config.group_by:
            raise
        # This data lacks the groups that the release's data had.
        return audit_images(shard_directory, examples, config, ledger, is_all_test=True)


def _get_group_by(record: ReleaseRecord) -> str | None:
    """Returns the release's `data.group_by`, or else the first group column that was inferred."""
    return record.settings.data.group_by or next(iter(record.group_columns), None)


def _list_source(path: Path, workspace: Workspace, config: DataConfig, release_config: RecordedData) -> SourceListing:
    """Lists the source with the release's column names if they apply, then with `config`, then with its class depth.

    The user's keys always take precedence. If every attempt fails, raises the error for `config` alone.
    """
    release_columns = {role: name for role, name in release_config.columns.items() if name and role != "folder"}
    columns = ColumnsConfig(**release_columns | config.columns.model_dump(exclude_none=True))
    configs = [
        config.model_copy(update={"columns": columns}),
        config,
        # The release's class depth is the last resort, because it could silently misread other directories.
        config.model_copy(update={"class_depth": config.class_depth or release_config.class_depth}),
    ]
    errors = []
    for listing_config in configs:
        try:
            return SourceListing(path, workspace.unpacked, listing_config)
        except DataError as error:
            errors.append(error)
    raise errors[1]
