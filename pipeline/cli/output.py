"""What several commands print: JSON, tables, findings and a run's result, and the exit code of that result."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

from components.findings import Finding, format_truncated_list
from components.report.run_result import RunResult
from trainer_module.utils import console

_MAX_PRINTED_PATHS = 5
_MAX_PRINTED_CLASSES = 12
_NOT_PROMOTED_EXIT_CODE = 4
_STATUS_COLORS = {"promoted": "green", "rejected": "red", "data_refused": "red"}


def echo_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=1))


def echo_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints left-aligned columns. Each cell is printed as its `str`, so a class named 007 is not read as a number."""
    from tabulate import tabulate

    # tabulate would pad the header, if it were passed separately.
    cells = [[_format_cell(cell) for cell in row] for row in (header, *rows)]
    click.echo(tabulate(cells, tablefmt="plain", disable_numparse=True, preserve_whitespace=True))


def _format_cell(value: object) -> str:
    """Returns `value` as one line, escaped before its width is measured."""
    return console.escape_control_characters(str(value)).replace("\n", r"\n").replace("\t", r"\t")


def echo_image_counts(classes: list[str], split_counts: dict[str, int]) -> None:
    """Prints the classes and the image count of each split, unless there are no classes."""
    if classes:
        class_names = format_truncated_list(classes, _MAX_PRINTED_CLASSES)
        image_counts = ", ".join(f"{count:,} {split}" for split, count in split_counts.items())
        click.echo(f"Classes: {len(classes)} ({class_names}). Images: {image_counts}.")


def echo_findings(findings: list[Finding], include_paths: bool) -> None:
    """Prints each finding, except those that refuse the data, which the caller prints as an error."""
    for finding in findings:
        if finding.refuses:
            continue
        click.echo(f"{finding.kind}: {finding.message}")
        if not include_paths:
            continue
        for path in finding.paths[:_MAX_PRINTED_PATHS]:
            click.echo(f"    {path}: {finding.causes[path]}" if path in finding.causes else f"    {path}")
        if len(finding.paths) > _MAX_PRINTED_PATHS:
            click.echo(f"    and {len(finding.paths) - _MAX_PRINTED_PATHS:,} more, which --json lists")


def echo_report_path(report_path: str | None) -> None:
    if report_path:
        click.echo(f"Report: {report_path}")


def echo_run_result(result: RunResult) -> None:
    """Prints the data summary, the gate's verdict, the scores and the next step."""
    click.echo(f"\n{result.reading}".rstrip())
    echo_image_counts(result.classes, result.counts)
    echo_findings(result.findings, include_paths=result.status == "data_refused")
    stdout = console.get_unescaped_stream(sys.stdout)
    status = console.escape_control_characters(result.status.replace("_", " ").capitalize())
    color = _STATUS_COLORS.get(result.status, "yellow")
    click.secho(f"{status}. ", stdout, fg=color, bold=True, nl=False, color=stdout.isatty())
    click.echo("\n".join(result.reasons))
    if result.test_accuracy is not None:
        click.echo(f"{_format_test_scores(result)}. Now serving: {_format_champion(result)}.")
    # Results stored by earlier releases count challengers even without a champion.
    had_champion = (result.version or 0) > (1 if result.status == "promoted" else 0)
    if had_champion and (result.challengers or 0) > 1 and result.status != "unchanged":
        click.echo(f"Candidates that have faced this champion: {result.challengers}.")
    click.echo(f"Report: {result.report}\n{result.next_step}")


def _format_test_scores(result: RunResult) -> str:
    is_champion = result.status in ("promoted", "unchanged") and result.test_accuracy == result.serving_accuracy
    label = "Test accuracy" if is_champion else "Test accuracy of the candidate"
    accuracy = f"{label}: {result.test_accuracy:.2%}"
    weakest_class = result.weakest_class
    if result.metric == "accuracy" or result.score is None or not weakest_class:
        return accuracy
    if result.metric == "cost":
        score = f"Cost: {result.score:.3g} per image"
    else:
        score = f"Balanced accuracy: {result.score:.2%}"
    return (
        f"{accuracy}. {score}. Weakest class: {weakest_class.name}, "
        f"with a recall of {weakest_class.recall:.1%} on {weakest_class.images:,}"
    )


def _format_champion(result: RunResult) -> str:
    champion = f"{result.name} version {result.version}" if result.version else "nothing"
    if result.serving_accuracy is not None and result.status != "promoted":
        return f"{champion}, which scores {result.serving_accuracy:.2%} on the same images"
    return champion


def exit_with_status(result: RunResult, require_promotion: bool) -> None:
    """Exits with 3 for refused data, 1 for a failed deployment, 4 if a required promotion did not happen, or 0."""
    if result.exit_code:
        raise SystemExit(result.exit_code)
    if require_promotion and result.status != "promoted":
        raise SystemExit(_NOT_PROMOTED_EXIT_CODE)
    raise SystemExit(0)
