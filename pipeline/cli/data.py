"""The `check` and `init` commands."""

import shlex
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import yaml

from components.findings import SPLITS, DataSummary
from pipeline import api
from pipeline.cli.options import (
    OUTPUT_FILE,
    PATH,
    json_option,
    load_cli_overrides,
    open_workspace,
    report_option,
    set_option,
)
from pipeline.cli.output import echo_findings, echo_image_counts, echo_json, echo_report_path, echo_table
from pipeline.config.builder import SEARCH_RECIPE
from pipeline.config.resolution import resolve_config
from pipeline.config.schema import Config
from pipeline.releases import Models, save_report
from trainer_module.errors import ConfigError, DataError

_MAX_PRINTED_CLASSES = 200
_JSON_FIELDS = {"reading", "classes", "counts", "class_counts", "sizes", "levels", "findings"}


@click.command("check")
@click.argument("data")
@click.option("--config", "file", type=PATH, help="Use the data settings of this config file.")
@click.option(
    "--workspace", metavar="DIR", help="Also compare with its champion, and cache the results for the next run."
)
@report_option
@set_option
@json_option
def check_data(as_json: bool, report: Path | None, **options: Any) -> None:
    """Validate DATA and show how it is read, without training. Exits with 3 if a run would refuse it."""
    overrides = load_cli_overrides(**options)
    with tempfile.TemporaryDirectory() as scratch_directory:
        if not overrides.get_value("workspace"):
            overrides = overrides.add_settings({"workspace": scratch_directory}, Path())
        page_file = Path(scratch_directory, "check.html")
        with open_workspace(overrides) as workspace:
            config = resolve_config(overrides)  # The recipe affects the splits.
            serving_dir = config.serving_dir
            with suppress(ConfigError):  # There may be no champion to compare with.
                serving_dir = Models(workspace.root, serving_dir, config.name).find_registry().serving_dir
            summary = api.check(config.model_copy(update={"serving_dir": serving_dir}), page_file)
        report_path = save_report(page_file, report, "check", config.data.path)
    refusal_messages = [finding.message for finding in summary.findings if finding.refuses]
    if as_json:
        echo_json(summary.model_dump(include=_JSON_FIELDS) | {"report": report_path})
    else:
        _echo_data_summary(summary)
        echo_report_path(report_path)
        if not refusal_messages:
            click.echo(_format_conclusion(summary))
    if refusal_messages:
        raise DataError(" ".join(refusal_messages))


def _format_conclusion(summary: DataSummary) -> str:
    kinds = ", ".join(dict.fromkeys(finding.kind for finding in summary.list_major_findings()))
    if kinds:
        return f"A run would accept the data. Read these findings first, which affect many of the images: {kinds}."
    return "The data is fit to train on."


def _echo_data_summary(summary: DataSummary) -> None:
    if summary.reading:
        click.echo(summary.describe_source())
    rows = [
        (class_name, *(f"{count:,}" for count in split_counts.values()))
        for class_name, split_counts in summary.class_counts.items()
    ]
    if rows:
        echo_table(("class", *SPLITS), rows[:_MAX_PRINTED_CLASSES])
    if len(rows) > _MAX_PRINTED_CLASSES:
        click.echo(f"and {len(rows) - _MAX_PRINTED_CLASSES:,} more, which the report and --json list")
    echo_image_counts(summary.classes, summary.counts)
    echo_findings(summary.findings, include_paths=True)


@click.command("init")
@click.argument("data")
@click.option("--output", "output_file", type=OUTPUT_FILE, default="visiongate.yaml", metavar="FILE")
def write_initial_config(data: str, output_file: Path) -> None:
    """Select a recipe from a sample of DATA, and write a short config file."""
    from pipeline.config.recipe_selection import select_recipe

    if output_file.exists():
        raise ConfigError(f"{output_file} already exists. Remove it, or choose another with --output.")
    with tempfile.TemporaryDirectory() as scratch_directory:
        overrides = load_cli_overrides(None, [], data=data, workspace=scratch_directory)
        with open_workspace(overrides) as workspace:
            selection = select_recipe(overrides.build_config(), workspace)
    config = overrides.build_config(selection.settings)
    # A relative path in a config file is resolved from that file's directory.
    data_path = data if output_file.parent == Path() else config.data.path
    output_file.write_text(_format_initial_config(config, data_path, selection.settings, selection.reason), "utf-8")
    click.echo(f"Wrote {output_file}, with the recipe {config.recipe}: {selection.reason}.")
    click.echo(f"Next: {shlex.join(['visiongate', 'run', str(output_file)])}")


def _format_initial_config(config: Config, data_path: str, selected_settings: dict[str, Any], reason: str) -> str:
    """Returns YAML with a comment above each section. It omits a section that has no value."""
    sections = [
        ("name", config.name, "Models with the same name compete to be the champion."),
        ("recipe", config.recipe, f"Chosen because {reason}."),
        (
            "data",
            {"path": data_path} | selected_settings.get("data", {}),
            "Class directories, a manifest or an archive.",
        ),
        ("preprocess", selected_settings.get("preprocess"), "How images are cropped and flipped."),
        (
            "train",
            None
            if config.recipe == SEARCH_RECIPE
            else config.train.model_dump(include={"epochs", "batch_size", "learning_rate"}),
            "With this file, the find-lr command suggests a learning rate, and sweep compares settings.",
        ),
        (
            "gate",
            {"min_accuracy": None},
            "A model must also pass the gate. Set thresholds here, such as min_accuracy: 0.9.",
        ),
    ]
    return "\n".join(
        f"# {comment}\n{yaml.safe_dump({key: value}, sort_keys=False)}"
        for key, value, comment in sections
        if value is not None
    )
