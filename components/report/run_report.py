"""Builds the result and the report of a run, whether it reached a verdict or its data was refused."""

import shlex
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from components.findings import DataSummary
from components.gate.holds import CONFOUNDED_KIND, SUSPECT_BATCH_KIND
from components.gate.metrics import select_weakest_class
from components.gate.schemas import ClassMetrics, Metrics
from components.gate.staleness import describe_stale_champion
from components.promotion.attempts import Attempt
from components.report.rendering import render_run_report
from components.report.run_result import REPORT_FILE_NAME, RunResult
from components.storage.buckets import StoragePath
from components.storage.workspace import Workspace


@dataclass(frozen=True)
class RunContext:
    workspace: Workspace
    run_id: str
    name: str  # The model's name.
    serving_dir: StoragePath
    data_path: str
    serving_version: int | None  # The version that is serving when the run ends.
    node_seconds: dict[str, float]  # The duration of each node.


def write_run_report(
    run: RunContext, data_summary: DataSummary, attempt: Attempt | None = None, figures: dict[str, Any] | None = None
) -> RunResult:
    """Writes the result and the HTML report to the run's directory. `attempt` is None if the data was refused."""
    run_directory = run.workspace.get_run_directory(run.run_id)
    record = attempt.record if attempt else None
    if attempt and attempt.suspects:
        data_summary = data_summary.merge_findings(attempt.suspects)
    refusal_reasons = [finding.message for finding in data_summary.findings if finding.refuses]
    result = RunResult(
        status=attempt.status if attempt else "data_refused",
        name=run.name,
        run_id=run.run_id,
        version=run.serving_version,
        reasons=list_reasons(attempt, run.serving_version) if attempt else refusal_reasons,
        next_step=describe_next_step(run, attempt),
        not_deployed=attempt.not_deployed if attempt else None,
        test_accuracy=record.evaluation.metrics.accuracy if record else None,
        serving_accuracy=get_serving_accuracy(attempt, run.serving_version) if attempt else None,
        metric=record.evaluation.verdict.metric if record else None,
        score=record.evaluation.verdict.score if record else None,
        weakest_class=find_lowest_recall_class(record.evaluation.metrics) if record else None,
        challengers=record.evaluation.challengers if record else None,
        recipe_choice=record.recipe_choice if record else None,
        reading=data_summary.describe_source(),
        classes=data_summary.classes,
        counts=data_summary.counts,
        findings=data_summary.findings,
        seconds=run.node_seconds,
        report=str(run_directory / REPORT_FILE_NAME),
    )
    render_run_report(result, data_summary, record, figures or {})
    result.save(run_directory)
    return result


def list_reasons(attempt: Attempt, serving_version: int | None) -> list[str]:
    """Returns the attempt's reasons, after a warning if it leaves a stale champion serving."""
    evaluation = attempt.record.evaluation
    if not attempt.is_promotable or evaluation.champion_version != serving_version:
        return attempt.reasons
    warning = describe_stale_champion(evaluation, attempt.record.settings.gate.alpha, datetime.now(UTC))
    return [warning, *attempt.reasons] if warning else attempt.reasons


def find_lowest_recall_class(metrics: Metrics) -> ClassMetrics | None:
    """Returns the metrics of the class that `select_weakest_class` selects."""
    tested_classes = {entry.name: entry for entry in metrics.classes if entry.images}
    recalls = {name: entry.recall or 0 for name, entry in tested_classes.items()}
    name = select_weakest_class(recalls, {name: entry.images for name, entry in tested_classes.items()})
    return None if name is None else tested_classes[name]


def get_serving_accuracy(attempt: Attempt, serving_version: int | None) -> float | None:
    """Returns the serving model's accuracy on the run's test images.

    Returns None if nothing is serving, or if the model was released during the run and so was not scored.
    """
    evaluation = attempt.record.evaluation
    is_released = attempt.status in ("promoted", "unchanged") and not attempt.standing
    if is_released and attempt.record.version == serving_version:
        return evaluation.metrics.accuracy
    return evaluation.verdict.champion_accuracy if evaluation.champion_version == serving_version else None


def describe_next_step(run: RunContext, attempt: Attempt | None) -> str:
    """Returns what the user should do next. Each command is in backticks, and works as printed."""
    if attempt is None:
        check_command = shlex.join(["visiongate", "check", run.data_path])
        return f"Nothing was trained. Fix the data, and test it with `{check_command}`."
    if attempt.not_deployed:
        deploy_command = run.workspace.format_command("models deploy --name", run.name)
        return f"{attempt.not_deployed} Try again with `{deploy_command}`."
    if attempt.status == "promoted":
        serving_options = [] if run.serving_dir == run.workspace.serving else ["--serving-dir", run.serving_dir]
        predict_command = run.workspace.format_command("predict IMAGE --name", run.name, *serving_options)
        return f"Try it with `{predict_command}`."
    if attempt.status == "unchanged":
        return "Nothing was trained or deployed. Change the data or the config to make a new candidate."
    if attempt.status == "rejected":
        return "Nothing was deployed. Fix the problems that the reasons name, and run again."
    if attempt.record.version != (run.serving_version or 0) + 1:
        return "Nothing was deployed. Run again to compare with the new champion."
    promote_command = run.workspace.format_command("models promote", attempt.run_id, "--reason", "TEXT")
    holds = attempt.record.evaluation.verdict.holds
    if CONFOUNDED_KIND in holds and SUSPECT_BATCH_KIND not in holds:
        return f"Add the images that the confounded finding names, or accept the risk with `{promote_command}`."
    if SUSPECT_BATCH_KIND in holds:
        return (
            "Review the images in the report. Correct their labels and run again, or accept them with "
            f"`{promote_command}`."
        )
    if attempt.status == "held":
        return f"Read the report, then release it with `{promote_command}`."
    if attempt.record.evaluation.verdict.standard == "no-worse":
        advice = "Run again when there are more images"
    else:
        advice = "Add test images or train further"
    return f"Nothing was deployed. {advice}, or override the gate with `{promote_command}`."
