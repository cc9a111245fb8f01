"""The part of a pod's log that `kubeflow run --wait` reads, since it can reach neither the volume nor the artifacts.

A task prints a start line, its progress, and a status line. KFP's launcher prints its own lines before and after them.
"""

from contextlib import suppress

from pydantic import BaseModel, ValidationError

from components.report.run_result import RunResult
from trainer_module.utils import console

_START_PREFIX = "Starting task "
_STATUS_PREFIX = "Task status: "
_MAX_PATHS_PER_FINDING = 20


class TaskStatus(BaseModel):
    """How a task ended. Both `result` and `error` are None if a later task continues the run."""

    result: RunResult | None = None
    error: str | None = None
    exit_code: int = 0


def print_task_start(task_name: str) -> None:
    console.print_message(f"{_START_PREFIX}{task_name}")


def print_task_status(status: TaskStatus) -> None:
    """Prints `status` as one line, with only the first paths of each finding."""
    status = status.model_copy(deep=True)
    for finding in status.result.findings if status.result else ():
        finding.paths = finding.paths[:_MAX_PATHS_PER_FINDING]
        finding.causes = {path: finding.causes[path] for path in finding.paths if path in finding.causes}
        finding.groups = [group[:_MAX_PATHS_PER_FINDING] for group in finding.groups[:_MAX_PATHS_PER_FINDING]]
    # ASCII contains nothing that `print_message` would escape.
    console.print_message(_STATUS_PREFIX + status.model_dump_json(ensure_ascii=True).replace("\x7f", r"\u007f"))


def parse_task_log(log_text: str) -> tuple[list[str], TaskStatus | None]:
    """Returns the task's own lines so far, and its status if it has ended."""
    lines = log_text.split("\n")[:-1]  # The last line may be incomplete.
    start_index = next((index for index, line in enumerate(lines) if line.startswith(_START_PREFIX)), len(lines))
    lines = lines[start_index:]
    for index in reversed(range(len(lines))):
        if lines[index].startswith(_STATUS_PREFIX):
            with suppress(ValidationError):
                return lines[:index], TaskStatus.model_validate_json(lines[index].removeprefix(_STATUS_PREFIX))
    return lines, None
