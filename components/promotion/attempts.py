"""The schemas of attempt.json, which is one candidate's result at the gate, and of rivals.json.

The field names are stored, so they cannot change.
"""

from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from components.findings import DataSummary
from components.gate.schemas import Status
from components.registry.recipe_choice import RecipeChoice
from components.registry.record import ReleaseRecord
from components.storage.checksums import compute_digest
from components.storage.run_store import CORRUPT_RUN_REMEDY
from components.storage.workspace import ATTEMPT_FILE_NAME
from trainer_module.errors import translate_read_errors
from trainer_module.utils.files import save_json

FAILED_STATUSES = ("inconclusive", "rejected")
UNRELEASED_STATUSES = ("held", *FAILED_STATUSES)
_PRIOR_ATTEMPTS_FILE_NAME = "rivals.json"


class RecordSummary(BaseModel):
    """The fields of a `ReleaseRecord` that identify it."""

    name: str
    version: int
    run_id: str
    model_id: str
    data_digest: str
    when: datetime


class AttemptSummary(BaseModel):
    """The fields by which an `Attempt` is selected. Its size does not depend on the number of classes or epochs."""

    run_id: str
    status: Status
    record: RecordSummary
    gate_key: str = ""
    model: str = ""
    evaluation: str = ""
    standing: Status | None = None
    when: datetime | None = None

    @property
    def comparison_id(self) -> str:
        """Identifies the pair of model and data that was compared with the champion."""
        return compute_digest(self.record.model_id, self.record.data_digest)

    @property
    def is_promotable(self) -> bool:
        """Whether `visiongate models promote` could release the candidate."""
        return (self.standing or self.status) in UNRELEASED_STATUSES


class Attempt(BaseModel):
    """One run's candidate, with its status after the gate or the push."""

    run_id: str
    status: Status
    reasons: list[str]
    record: ReleaseRecord  # The record to publish. An unchanged run has the record of the run that it repeats.
    gate_key: str = ""  # The cache key of the verdict. Empty if later runs must not reuse the verdict.
    model: str = ""  # The SavedModel's directory, relative to the workspace.
    evaluation: str = ""  # The Evaluator's output directory, relative to the workspace.
    standing: Status | None = None  # For an unchanged run, the earlier status that still applies.
    load_checked: dict[str, str] = {}  # The checksums of the model's files, if they passed this run's smoke test.
    when: datetime | None = None  # None in format 1, which has only `record.when`.
    not_deployed: str | None = None  # The error message, if the champion could not be deployed.
    suspects: DataSummary | None = None  # The gate's findings on the data, with their thumbnails.

    @property
    def comparison_id(self) -> str:
        return self.summarize().comparison_id

    @property
    def is_promotable(self) -> bool:
        return self.summarize().is_promotable

    def summarize(self) -> AttemptSummary:
        return AttemptSummary.model_validate(self, from_attributes=True)

    def copy_with_status(self, status: Status, reasons: list[str]) -> "Attempt":
        return self.model_copy(update={"status": status, "reasons": reasons})

    def save(self, directory: Path) -> None:
        save_json(directory / ATTEMPT_FILE_NAME, self)

    @classmethod
    def load(cls, directory: Path) -> "Attempt":
        """Reads attempt.json in `directory`. Raises CorruptDataError if it is missing or damaged."""
        path = directory / ATTEMPT_FILE_NAME
        with translate_read_errors(path, CORRUPT_RUN_REMEDY):
            return cls.model_validate_json(path.read_bytes())


class PriorAttempts(BaseModel):
    """The earlier comparisons with the current champion, which the multiple-testing correction counts."""

    attempts: list[AttemptSummary] = []  # From this workspace.
    tries: list[str] = []  # The comparison ids in the registry, from every workspace.
    recipe_choice: RecipeChoice | None = None  # That of the latest attempt, or else the champion's.

    def get_comparison_number(self, model_id: str, data_digest: str) -> int:
        """Returns the 1-based number of this model's comparison on this data. A repeat keeps its earlier number."""
        workspace_ids = (attempt.comparison_id for attempt in self.attempts if attempt.status != "unchanged")
        comparison_id = compute_digest(model_id, data_digest)
        distinct_ids = list(dict.fromkeys([*self.tries, *workspace_ids, comparison_id]))
        return distinct_ids.index(comparison_id) + 1

    def count_compared_candidates(self, model_id: str) -> int:
        """Returns the number of distinct models in `attempts`, including `model_id`."""
        earlier_ids = (attempt.record.model_id for attempt in self.attempts if attempt.status != "unchanged")
        return len({model_id, *earlier_ids})

    def save(self, directory: Path) -> None:
        save_json(directory / _PRIOR_ATTEMPTS_FILE_NAME, self)

    @classmethod
    def load(cls, directory: Path) -> "PriorAttempts":
        return cls.model_validate_json((directory / _PRIOR_ATTEMPTS_FILE_NAME).read_bytes())


def hold_if_needed(attempt: Attempt, champion: ReleaseRecord | None) -> Attempt:
    """Returns `attempt` with the status `held` if it passed but needs a manual promotion, and otherwise unchanged."""
    if attempt.status != "passed":
        return attempt
    if champion and champion.kind == "rollback":
        hold_reason = f"version {champion.version} is a rollback, so a person must release it"
    elif attempt.record.settings.gate.require_approval:
        hold_reason = "gate.require_approval holds it for a person to release"
    else:
        return attempt
    return attempt.copy_with_status("held", [f"The candidate would be released, but {hold_reason}.", *attempt.reasons])
