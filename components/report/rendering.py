"""Renders the Jinja templates in `templates/` as self-contained HTML pages."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import yaml

from components.findings import DataSummary
from components.gate.schemas import Metrics
from components.registry.record import ReleaseRecord
from components.report.run_result import RunResult
from trainer_module.training.summary import EpochSummary
from trainer_module.utils.files import open_atomic

_MAX_MATRIX_CLASSES = 100
_TOP_ERROR_COUNT = 10
_TEMPLATE_FILTERS: dict[str, Any] = {
    "percent": lambda fraction: "–" if fraction is None else f"{fraction:.1%}",
    "points": lambda fraction: f"{100 * fraction:+.1f}",
    "score": lambda value, metric: f"{value:.3g}" if metric == "cost" else f"{value:.1%}",
    "thousands": "{:,}".format,
    "yaml": lambda value: yaml.safe_dump(value, sort_keys=False, allow_unicode=True),
}


@dataclass(frozen=True)
class ConfusionMatrix:
    classes: list[str]  # The rows and columns to display.
    counts: dict[tuple[str, str], int]  # The nonzero cells, by label and predicted label.
    class_sizes: dict[str, int]
    top_errors: list[tuple[str, str, int]]  # The largest off-diagonal cells, as label, predicted label and count.


def render_run_report(
    result: RunResult, data_summary: DataSummary, record: ReleaseRecord | None, figures: dict[str, Any]
) -> None:
    """Writes a run's page to `result.report`. If the data was refused, `record` is None and `figures` is empty."""
    render_page(
        "report.html",
        Path(result.report),
        result=result,
        data_summary=data_summary,
        record=record,
        figures=figures,
        confusion=build_confusion_matrix(record.evaluation.metrics) if record else None,
        overfitting_warning=describe_overfitting(record.training.history) if record else "",
    )


def render_page(template_name: str, output_file: Path, **variables: Any) -> None:
    """Renders a template with HTML escaping, and writes it atomically. An undefined variable is an error."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("components.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= _TEMPLATE_FILTERS
    page = environment.get_template(template_name).render(variables)
    with open_atomic(output_file) as stream:
        stream.write(page.encode(errors="backslashreplace"))  # A file name that is not UTF-8 contains surrogates.


def build_confusion_matrix(metrics: Metrics) -> ConfusionMatrix:
    """Returns the matrix to display. If there are too many classes, it has those that are in the most errors."""
    errors = [(label, predicted, count) for label, predicted, count in metrics.confusion if label != predicted]
    errors.sort(key=lambda cell: -cell[2])
    error_counts = Counter({class_metrics.name: 0 for class_metrics in metrics.classes})
    for label, predicted_label, count in errors:
        error_counts.update({label: count, predicted_label: count})
    return ConfusionMatrix(
        classes=sorted(name for name, _ in error_counts.most_common(_MAX_MATRIX_CLASSES)),
        counts={(label, predicted_label): count for label, predicted_label, count in metrics.confusion},
        class_sizes={class_metrics.name: class_metrics.images for class_metrics in metrics.classes},
        top_errors=errors[:_TOP_ERROR_COUNT],
    )


def describe_overfitting(history: list[EpochSummary]) -> str:
    """Returns a warning if the training history shows overfitting, or else an empty string."""
    last_epoch = history[-1]
    best_epoch = min(history, key=lambda epoch: epoch.validation_loss)
    has_validation_loss_risen = last_epoch.validation_loss > 1.1 * best_epoch.validation_loss + 0.02
    if has_validation_loss_risen and last_epoch.loss < best_epoch.loss:
        epoch_number = history.index(best_epoch) + 1
        symptom = f"validation loss was lowest in epoch {epoch_number}, and rose while training loss fell"
    elif last_epoch.accuracy - last_epoch.validation_accuracy > 0.1:
        symptom = (
            f"training accuracy is {last_epoch.accuracy:.0%} and validation accuracy "
            f"{last_epoch.validation_accuracy:.0%}"
        )
    else:
        return ""
    return f"The model overfits: {symptom}. Try more images, more weight decay, or train.early_stopping."
