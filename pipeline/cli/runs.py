"""The commands run, report, clean, and runs list, show and compare."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from components.report.run_result import RunResult
from components.storage.buckets import StoragePath
from components.storage.workspace import RESULT_FILE_NAME, WORKSPACE_MARKER, Workspace
from pipeline import process
from pipeline.cli.options import (
    config_options,
    json_option,
    load_cli_overrides,
    promotion_option,
    workspace_option,
    workspace_options,
)
from pipeline.cli.output import echo_json, echo_run_result, echo_table, exit_with_status
from pipeline.config.resolution import resolve_config, validate_overrides
from pipeline.runners.lifecycle import manage_run, notify_on_config_error
from trainer_module.errors import ConfigError
from trainer_module.utils import console

if TYPE_CHECKING:
    from components.report.run_history import RunRow


_REPORT_FILE_NAME = "report.html"
_RUN_TABLE_HEADER = ("run", "model", "status", "accuracy", "serving", "its accuracy", "images")
_ALWAYS_COMPARED_FIELDS = ("status", "version", "test_accuracy", "serving_accuracy")
_name_filter_option = click.option("--name", help="Only runs of this model.")


@click.command("run")
@config_options
@promotion_option
@json_option
def run(require_promotion: bool, as_json: bool, **options: Any) -> None:
    """Check the data, train, gate and deploy. With no data, trains on the built-in digits."""
    overrides = load_cli_overrides(**options)
    with notify_on_config_error(overrides):
        unresolved_config = validate_overrides(overrides)
    with manage_run(unresolved_config, process.capture_command_errors) as run_state:
        config = resolve_config(overrides)
        from pipeline.runners.local import run_pipeline

        result = run_pipeline(config)
        run_state.result = result
    if as_json:
        echo_json(result.model_dump())
    else:
        echo_run_result(result)
    exit_with_status(result, require_promotion)


@click.command("report")
@workspace_option
@_name_filter_option
@click.option("--open", "opens_browser", is_flag=True, help="Open it in a browser.")
def print_report_path(workspace: Path, name: str | None, opens_browser: bool) -> None:
    """Print the path of the latest run's report."""
    report_file = (_find_latest_run_directory(Workspace(workspace), name) / _REPORT_FILE_NAME).absolute()
    click.echo(report_file)
    if opens_browser:
        click.launch(str(report_file))


def _find_latest_run_directory(workspace: Workspace, model_name: str | None) -> Path:
    result_files = workspace.runs.glob(f"*/{RESULT_FILE_NAME}")
    for result_file in sorted(result_files, key=lambda path: path.stat().st_mtime, reverse=True):
        result = RunResult.load(result_file.parent)
        if model_name in (None, result.name):
            return result_file.parent
    raise ConfigError(f"No run has finished in {workspace.root}.", remedy="Check --workspace and --name.")


@click.command("clean")
@workspace_options
@click.option("--keep", "keep_count", type=click.IntRange(0), default=3, help="Earlier versions to keep for rollback.")
def clean_artifacts(workspace: Path, serving_dir: StoragePath | None, keep_count: int) -> None:
    """Delete old artifacts and models. Keeps every champion, release record and report."""
    from components.promotion.cleanup import clean_workspace

    if not (workspace / WORKSPACE_MARKER).exists():
        raise ConfigError(f"{workspace} is not a visiongate workspace.", remedy="Check --workspace.")
    freed_bytes = clean_workspace(Workspace(workspace.absolute()), serving_dir, keep_count)
    click.echo(f"Freed {freed_bytes / 1e6:,.1f} MB.")


@click.group("runs")
def runs_group() -> None:
    """List, show and compare a workspace's runs."""


@runs_group.command("list")
@workspace_option
@_name_filter_option
@json_option
def list_runs(workspace: Path, name: str | None, as_json: bool) -> None:
    """List every run, oldest first, and write an HTML page of each model's history."""
    from components.report.run_history import list_run_rows, write_history_page

    rows = list_run_rows(Workspace(workspace), name)
    if as_json:
        echo_json([row.model_dump(mode="json") for row in rows])
    elif rows:
        echo_table(_RUN_TABLE_HEADER, map(_format_run_row, rows))
    else:
        click.echo(f"No run has begun in {workspace}. Check --workspace and --name.")
    for model_name in dict.fromkeys(row.name for row in rows):
        model_rows = [row for row in rows if row.name == model_name]
        try:
            history_file = write_history_page(Workspace(workspace), model_name, model_rows)
            click.echo(f"History of {model_name}: {history_file}", err=as_json)
        except OSError as error:
            console.print_message(f"No page was written for {model_name}: {error.strerror}.")


@runs_group.command("show")
@click.argument("run_id", metavar="RUN")
@workspace_option
@json_option
def show_run(run_id: str, workspace: Path, as_json: bool) -> None:
    """Show a run's result. A prefix or suffix of its id is enough."""
    from components.report.run_history import find_run_directory

    run_directory = find_run_directory(Workspace(workspace), run_id)
    # The workspace may have moved since the run.
    report_file = (run_directory / _REPORT_FILE_NAME).absolute()
    result = RunResult.load(run_directory).model_copy(update={"report": str(report_file)})
    if as_json:
        echo_json(result.model_dump())
    else:
        click.echo(f"Run {result.run_id} ended as follows.", nl=False)
        echo_run_result(result)


@runs_group.command("compare")
@click.argument("run_ids", metavar="RUN RUN", nargs=2)
@workspace_option
@json_option
def compare_runs(run_ids: tuple[str, str], workspace: Path, as_json: bool) -> None:
    """Show the settings, data and scores that differ between two runs."""
    from components.report.run_history import find_run_directory, read_comparison_fields

    run_directories = [find_run_directory(Workspace(workspace), run_id) for run_id in run_ids]
    full_run_ids = [directory.name for directory in run_directories]
    first_fields, second_fields = map(read_comparison_fields, run_directories)
    differences = {
        key: [first_fields.get(key), second_fields.get(key)]
        for key in first_fields | second_fields
        if first_fields.get(key) != second_fields.get(key) or key in _ALWAYS_COMPARED_FIELDS
    }
    has_same_data = "data_digest" in first_fields and first_fields["data_digest"] == second_fields.get("data_digest")
    if as_json:
        echo_json({"runs": full_run_ids, "same_data": has_same_data, "differences": differences})
        return

    differences.pop("data_digest", None)
    rows = [(key, *(_format_field(key, value) for value in values)) for key, values in differences.items()]
    echo_table(("", *full_run_ids), rows)
    if not has_same_data:
        click.echo(
            "Their data differs, so their scores are not comparable. `evaluate` scores any release on the same data."
        )


def _format_run_row(row: "RunRow") -> tuple[object, ...]:
    return (
        row.run_id,
        row.name,
        row.status,
        _format_percentage(row.test_accuracy),
        row.version or "",
        _format_percentage(row.serving_accuracy),
        sum(row.counts.values()) or "",
    )


def _format_field(key: str, value: Any) -> str:
    is_fraction = "accuracy" in key or key.startswith(("recall.", "slice."))
    if is_fraction and isinstance(value, float):
        return _format_percentage(value)
    return "" if value is None else str(value)


def _format_percentage(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.2%}"
