"""Lists and compares the runs of a workspace, and writes each model's history page."""

import os
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from components.promotion.attempts import Attempt
from components.promotion.config_diff import flatten_mapping
from components.registry.discovery import resolve_run_id
from components.report.rendering import render_page
from components.report.run_result import REPORT_FILE_NAME, RunResult
from components.storage.run_store import RunMetadata, RunStore
from components.storage.workspace import ATTEMPT_FILE_NAME, RESULT_FILE_NAME, Workspace
from trainer_module.errors import CorruptDataError


class RunRow(BaseModel):
    """One row of `visiongate runs list`."""

    run_id: str
    name: str
    started: datetime
    status: str  # A verdict's status, `unfinished` for a failed or running run, or `damaged` for a corrupt result.
    version: int | None = None  # The version that was serving when the run ended.
    test_accuracy: float | None = None
    serving_accuracy: float | None = None
    classes: int | None = None
    counts: dict[str, int] = {}  # The number of images in each split.
    seconds: float | None = None
    reasons: list[str] = []
    report: str | None = None


def list_run_rows(workspace: Workspace, name: str | None) -> list[RunRow]:
    """Returns the runs of the model `name`, or of all models, oldest first.

    A run that was meant to stop before the gate, such as a data check, is omitted unless it has a result.
    """
    rows = []
    for run in RunStore(workspace).list_runs():
        if name not in (None, run.name):
            continue
        run_directory = workspace.get_run_directory(run.id)
        if not run.stopped_early or (run_directory / RESULT_FILE_NAME).exists():
            rows.append(_build_run_row(run, run_directory))
    return rows


def _build_run_row(run: RunMetadata, run_directory: Path) -> RunRow:
    if not (run_directory / RESULT_FILE_NAME).exists():
        return RunRow(run_id=run.id, name=run.name, started=run.started, status="unfinished")
    try:
        result = RunResult.load(run_directory)
    except CorruptDataError as error:
        return RunRow(run_id=run.id, name=run.name, started=run.started, status="damaged", reasons=[str(error)])
    return RunRow(
        run_id=run.id,
        name=run.name,
        started=run.started,
        status=result.status,
        version=result.version,
        test_accuracy=result.test_accuracy,
        serving_accuracy=result.serving_accuracy,
        classes=len(result.classes),
        counts=result.counts,
        seconds=_sum_node_seconds(result),
        reasons=result.reasons,
        report=str((run_directory / REPORT_FILE_NAME).absolute()),
    )


def _sum_node_seconds(result: RunResult) -> float:
    return round(sum(result.seconds.values()), 1)


def find_run_directory(workspace: Workspace, partial_run_id: str) -> Path:
    """Returns the directory of the finished run whose id equals, starts with or ends with `partial_run_id`."""
    return workspace.get_run_directory(resolve_run_id(workspace, partial_run_id))


def read_comparison_fields(run_directory: Path) -> dict[str, Any]:
    """Returns the results and config values that `visiongate runs compare` compares, by dotted key."""
    result = RunResult.load(run_directory)
    fields = result.model_dump(include={"name", "status", "version", "test_accuracy", "serving_accuracy", "score"})
    fields |= {"classes": result.classes, "images": result.counts, "seconds": _sum_node_seconds(result)}
    if (run_directory / ATTEMPT_FILE_NAME).exists():
        record = Attempt.load(run_directory).record
        metrics = record.evaluation.metrics
        fields |= {
            "validation_accuracy": record.training.validation_accuracy,
            "data_digest": record.data_digest,
            "recall": {class_metrics.name: class_metrics.recall for class_metrics in metrics.classes},
            "slice": {slice_metrics.name: slice_metrics.accuracy for slice_metrics in metrics.slices},
            # Every stored key is compared, including those that `record.settings` ignores.
            "config": {key: value for key, value in record.config.items() if key != "set_by_user"},
        }
    return dict(flatten_mapping(fields))


def write_history_page(workspace: Workspace, name: str, runs: list[RunRow]) -> Path:
    """Writes the history of the model `name`, and returns its path. Links are relative, so the workspace can move."""
    # Listing runs does not need matplotlib, which is slow to import.
    from components.report.plots import encode_figure, plot_lines

    page_file = (workspace.root / "history" / f"{name}.html").absolute()
    lines = {
        "candidate": _build_run_series([run.test_accuracy for run in runs]),
        "serving": _build_run_series([run.serving_accuracy for run in runs]),
    }
    chart_uri = encode_figure(plot_lines(lines, "run", "test accuracy", (9, 3)))
    report_links = {run.run_id: os.path.relpath(run.report, page_file.parent) for run in runs if run.report}
    render_page("history.html", page_file, name=name, runs=runs, report_links=report_links, chart_uri=chart_uri)
    return page_file


def _build_run_series(values: list[float | None]) -> tuple[list[int], list[float]]:
    """Returns the run numbers, counted from 1, and the values of the runs that have one."""
    values_by_run = {run_number: value for run_number, value in enumerate(values, 1) if value is not None}
    return list(values_by_run), list(values_by_run.values())
