"""The commands that use a release: predict, evaluate, monitor, export and serve."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from components.findings import SPLITS, format_count
from pipeline import process
from pipeline.cli.options import (
    OUTPUT_FILE,
    PATH,
    compose_options,
    json_option,
    model_options,
    report_option,
    set_option,
)
from pipeline.cli.output import echo_findings, echo_json, echo_report_path, echo_table
from pipeline.config.overrides import parse_override
from pipeline.releases import Models, Unreadable
from trainer_module.errors import ConfigError
from trainer_module.utils import console

if TYPE_CHECKING:
    from components.inference.evaluate import EvaluationResult
    from components.inference.predict import Prediction


_MAX_PRINTED_IMAGES_TO_LABEL = 10

release_options = compose_options(
    model_options, click.option("--version", type=int, help="The release to use. The default is the champion.")
)


@contextmanager
def _open_models(options: dict[str, Any]) -> Iterator[Models]:
    """Yields the `Models` that `model_options` select, and discards library output for the block."""
    with process.capture_command_errors(None):
        yield Models(**options, verbose=True)


def _parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    return dict(map(parse_override, overrides))


@click.command("predict")
@click.argument("paths", metavar="IMAGE...", nargs=-1, required=True)
@click.option(
    "--output", "output_file", type=OUTPUT_FILE, metavar="FILE", help="A .csv or .parquet file, for batch inference."
)
@click.option(
    "--heatmaps", "heatmap_directory", type=PATH, metavar="DIRECTORY", help="Write an overlay of each label's evidence."
)
@release_options
@set_option
@json_option
def predict_labels(
    paths: Sequence[str],
    output_file: Path | None,
    heatmap_directory: Path | None,
    version: int | None,
    overrides: Sequence[str],
    as_json: bool,
    **options: Any,
) -> None:
    """Classify image files, directories of images, or any data source that `run` reads."""
    settings = _parse_overrides(overrides)
    if output_file and heatmap_directory:
        raise ConfigError("--heatmaps cannot be combined with --output.", remedy="Use --json for the rows.")
    if output_file:
        with _open_models(options) as models:
            row_count = models.predict_to_file(paths, output_file, version, settings)
        if as_json:
            echo_json({"output": str(output_file), "images": row_count})
        else:
            click.echo(f"Wrote {format_count(row_count, 'prediction')} to {output_file}.")
        return
    try:
        with _open_models(options) as models:
            predictions = models.predict(paths, version, settings, heatmap_directory or False)
    except Unreadable as error:
        _echo_predictions(error.predictions, as_json)
        raise
    _echo_predictions(predictions, as_json)
    if heatmap_directory and not as_json:
        click.echo(f"Wrote {format_count(len(predictions), 'heatmap')} to {heatmap_directory}.")


def _echo_predictions(predictions: list["Prediction"], as_json: bool) -> None:
    if as_json:
        echo_json([prediction.model_dump() for prediction in predictions])
    elif predictions:
        echo_table(("image", "label", "confidence", ""), map(_format_prediction, predictions))


def _format_prediction(prediction: "Prediction") -> tuple[str, ...]:
    ood_flag = "unfamiliar" if prediction.unfamiliar else ""
    return prediction.path, prediction.label, f"{prediction.confidence:.1%}", ood_flag


@click.command("evaluate")
@click.argument("data")
@click.option("--split", type=click.Choice(SPLITS), help="Score only this split. The default is all of DATA.")
@release_options
@report_option
@set_option
@json_option
def evaluate_model(
    data: str,
    split: str | None,
    version: int | None,
    report: Path | None,
    overrides: Sequence[str],
    as_json: bool,
    **options: Any,
) -> None:
    """Score a release on labeled DATA, excluding the images that it was trained on."""
    with _open_models(options) as models:
        result = models.evaluate(data, version, split, report, _parse_overrides(overrides))
    if as_json:
        echo_json(result.model_dump())
        return
    click.echo(result.reading)
    echo_findings(result.findings, include_paths=False)
    _echo_scores(result)
    click.echo(f"Excluded as training data: {format_count(result.left_out, 'image')}.")
    echo_report_path(result.report)


def _echo_scores(result: "EvaluationResult") -> None:
    if not result.interval:
        click.echo("There is nothing to score.")
        return
    subgroups = [
        (f"class {metrics.name}", metrics.recall, metrics.images) for metrics in result.classes if metrics.images
    ]
    subgroups += [(f"slice {metrics.name}", metrics.accuracy, metrics.images) for metrics in result.slices]
    rows = [
        (name, f"{accuracy:.1%}", _format_interval(result.intervals[name]), f"{image_count:,}")
        for name, accuracy, image_count in subgroups
    ]
    echo_table(("", "accuracy", "95% interval", "images"), rows)
    cost = "" if result.cost is None else f" Cost: {result.cost:.3g} per image."
    click.echo(
        f"{result.name} version {result.version} has an accuracy of {result.accuracy:.2%} "
        f"(95% interval {_format_interval(result.interval)}) on {format_count(result.images, 'image')}. "
        f"Balanced accuracy: {result.balanced_accuracy:.2%}.{cost}"
    )


def _format_interval(interval: Sequence[float]) -> str:
    lower_bound, upper_bound = interval
    return f"{lower_bound:.1%} to {upper_bound:.1%}"


@click.command("monitor")
@click.argument("data", nargs=-1, required=True)
@release_options
@report_option
@set_option
@json_option
def monitor_drift(
    data: Sequence[str],
    version: int | None,
    report: Path | None,
    overrides: Sequence[str],
    as_json: bool,
    **options: Any,
) -> None:
    """Test unlabeled DATA for drift from a release's training data, and select the images to label next."""
    with _open_models(options) as models:
        result = models.monitor(data, version, report, _parse_overrides(overrides))
    if as_json:
        echo_json(result.model_dump())
        return
    sample_size = format_count(result.images, "image")
    if result.found > result.images:
        sample_size += f" of {result.found:,}"
    verdict = "have drifted" if result.drifted else "show no drift"
    click.echo(f"{sample_size} {verdict} from the data of {result.name} version {result.version}.")
    echo_findings(result.findings, include_paths=True)
    click.echo("Label these next. The report and --json have more.")
    for path in result.to_label[:_MAX_PRINTED_IMAGES_TO_LABEL]:
        click.echo(f"    {path}")
    echo_report_path(result.report)


@click.command("export")
@click.option("--format", "file_format", type=click.Choice(["onnx", "litert"]), required=True)
@click.option("--output", "output_file", type=OUTPUT_FILE, required=True, metavar="FILE")
@release_options
@json_option
def export_model(file_format: str, output_file: Path, version: int | None, as_json: bool, **options: Any) -> None:
    """Export a release as one file that runs without TensorFlow, with a JSON description of its input and output."""
    with _open_models(options) as models:
        max_difference = models.export(file_format, output_file, version)
    if as_json:
        echo_json({"output": str(output_file), "description": f"{output_file}.json", "difference": max_difference})
    else:
        click.echo(f"Wrote {output_file}, whose probabilities are within {max_difference:.1g} of the SavedModel's.")
        click.echo(f"{output_file}.json describes how to preprocess an image, and how to map probabilities to a label.")


@click.command("serve")
@model_options
@click.option("--host", default="127.0.0.1", help="The address to listen on. The server has no authentication.")
@click.option("--port", type=click.IntRange(0, 65535), default=8501, help="0 selects a free port.")
@click.option("--max-request-mb", type=click.IntRange(1), default=32, help="The largest request body, in MiB.")
@click.option(
    "--model-directory",
    type=PATH,
    metavar="DIR",
    help="Serve the highest version in this directory, such as KServe's /mnt/models, under --name.",
)
def serve_model(host: str, port: int, max_request_mb: int, model_directory: Path | None, **options: Any) -> None:
    """Serve TF Serving's and KServe's REST routes, reloading the model on promotions and rollbacks."""
    from components.registry.registry import Registry
    from pipeline.server.listener import Listener
    from pipeline.server.model_watcher import ModelWatcher

    if model_directory:
        registry = Registry(model_directory.absolute())
        if not registry.list_versions():
            raise ConfigError(f"--model-directory: {model_directory} has no release.")
    else:
        registry = Models(**options).find_registry(require_unambiguous=True)
    model_name = options["name"] or registry.name
    process.exit_on_interrupt("Stopped.", 0)
    with process.capture_command_errors(None):
        watcher = ModelWatcher(registry)
        listener = Listener(watcher, model_name, host, port, max_request_mb << 20)
        watcher.start()
        console.print_message(
            f"Serving version {watcher.current.version} at http://{host}:{listener.port}/v1/models/{model_name}"
        )
        listener.serve_until_terminated()
