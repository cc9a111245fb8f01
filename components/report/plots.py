"""Line charts for reports and commands.

They use matplotlib's `Figure` API and style each chart, because pyplot and `rcParams` are process-wide state.
"""

import base64
import io
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from components.gate.schemas import GroupMetrics
from trainer_module.training.summary import EpochSummary

# The x and y values of each line, by legend label.
LineSeries = Mapping[str, tuple[Sequence[float], Sequence[float]]]

_MAX_POINTS_WITH_MARKERS = 24
_COLOR_CYCLE_LENGTH = 10  # Later lines repeat the colors, so they are dashed.
_SMALL_FIGURE_INCHES = (4, 3)


def plot_lines(lines: LineSeries, x_label: str, y_label: str, size_inches: tuple[float, float] = (8, 4.5)) -> Figure:
    """Returns a chart of `lines`. The y axis is in percent if `y_label` ends in "accuracy"."""
    figure = Figure(size_inches, layout="tight")
    _draw_lines(figure.subplots(), lines, x_label, y_label)
    return figure


def plot_training_curves(history: list[EpochSummary]) -> list[Figure]:
    """Returns the charts of loss, accuracy and learning rate by epoch."""
    figures = []
    for metric in ("loss", "accuracy"):
        lines = {
            "training": _get_epoch_series(history, metric),
            "validation": _get_epoch_series(history, f"validation_{metric}"),
        }
        figures.append(plot_lines(lines, "epoch", metric, _SMALL_FIGURE_INCHES))
    learning_rate_line = {"": _get_epoch_series(history, "learning_rate")}
    figures.append(plot_lines(learning_rate_line, "epoch", "learning rate at the start", _SMALL_FIGURE_INCHES))
    return figures


def plot_calibration(confidence_bins: list[GroupMetrics]) -> Figure:
    """Returns a reliability diagram: the accuracy of each bin against its mean confidence."""
    confidences = [metrics.confidence for metrics in confidence_bins]
    accuracies = [metrics.accuracy for metrics in confidence_bins]
    lines: LineSeries = {"this model": (confidences, accuracies), "perfect": ([0, 1], [0, 1])}
    return plot_lines(lines, "confidence", "accuracy", _SMALL_FIGURE_INCHES)


def plot_sweep(histories: dict[str, list[EpochSummary]]) -> Figure:
    """Returns the learning rate and validation accuracy by epoch, with a line for each key of `histories`."""
    figure = Figure((11, 4.5), layout="tight")
    for axes, field_name in zip(figure.subplots(1, 2), ("learning_rate", "validation_accuracy"), strict=True):
        lines = {name: _get_epoch_series(history, field_name) for name, history in histories.items()}
        _draw_lines(axes, lines, "epoch", field_name.replace("_", " "))
    return figure


def encode_figure(figure: Figure) -> str:
    """Returns `figure` as an SVG data URI."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _draw_lines(axes: Axes, lines: LineSeries, x_label: str, y_label: str) -> None:
    for index, (name, (x, y)) in enumerate(lines.items()):
        axes.plot(
            x,
            y,
            label=name.replace("$", r"\$"),  # matplotlib would parse it as TeX.
            marker="o" if len(x) <= _MAX_POINTS_WITH_MARKERS else "",
            markersize=3,
            linestyle="-" if index < _COLOR_CYCLE_LENGTH else "--",
        )
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if x_label in ("epoch", "run"):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if y_label.endswith("accuracy"):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if len(lines) > 1:
        axes.legend(frameon=False, fontsize="small")


def _get_epoch_series(history: list[EpochSummary], field_name: str) -> tuple[range, list[float]]:
    return range(1, len(history) + 1), [getattr(epoch, field_name) for epoch in history]
