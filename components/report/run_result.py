"""The schema of `result.json`, which is also the output of `visiongate run --json`."""

import html
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from components.findings import Finding
from components.gate.schemas import ClassMetrics, Status
from components.registry.recipe_choice import RecipeChoice
from components.storage.run_store import CORRUPT_RUN_REMEDY
from components.storage.workspace import RESULT_FILE_NAME
from trainer_module.errors import DataError, VisiongateError, translate_read_errors
from trainer_module.utils.files import save_json

REPORT_FILE_NAME = "report.html"


class RunResult(BaseModel):
    status: Status
    name: str
    run_id: str
    version: int | None  # The version that is serving when the run ends.
    reasons: list[str]
    next_step: str
    not_deployed: str | None = None  # Why the latest release could not be deployed.
    test_accuracy: float | None = None  # The candidate's.
    serving_accuracy: float | None = None  # The serving model's, on the same images.
    metric: str | None = None  # The resolved value of gate.metric.
    score: float | None = None  # The candidate's value of `metric`.
    weakest_class: ClassMetrics | None = None  # The class on which the candidate has the lowest recall.
    challengers: int | None = None  # The number of candidates compared with the champion, including this one.
    recipe_choice: RecipeChoice | None = None  # Only with `recipe: auto`.
    reading: str = ""  # A description of how the data source was parsed.
    classes: list[str]
    counts: dict[str, int]  # The number of images in each split.
    findings: list[Finding]
    seconds: dict[str, float]  # The duration of each node.
    report: str  # The path of the HTML report.

    @property
    def exit_code(self) -> int:
        """3 for refused data, 1 for a failed deployment, and otherwise 0."""
        if self.status == "data_refused":
            return DataError.exit_code
        return VisiongateError.exit_code if self.not_deployed else 0

    def _repr_html_(self) -> str | None:
        """Displays the report in a notebook, in an iframe that isolates its styles."""
        report_file = Path(self.report)
        if not report_file.exists():
            return None
        content = html.escape(report_file.read_text("utf-8"))
        return f'<iframe sandbox srcdoc="{content}" width="100%" height="700" style="border:0"></iframe>'

    def save(self, run_directory: Path) -> None:
        save_json(run_directory / RESULT_FILE_NAME, self)

    @classmethod
    def load(cls, run_directory: Path) -> Self:
        """Reads a run's result. Raises CorruptDataError if the file is missing or invalid."""
        result_file = run_directory / RESULT_FILE_NAME
        with translate_read_errors(result_file, CORRUPT_RUN_REMEDY):
            return cls.model_validate_json(result_file.read_bytes())
