"""The schema of release.json: who released which model, when, and on what evidence.

The field names are stored, so they cannot change.
"""

import importlib.metadata
import os
import pwd
import socket
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from components.gate.schemas import Evaluation
from components.registry.recipe_choice import RecipeChoice
from components.registry.recorded_config import RecordedConfig
from trainer_module.postprocessing.decision import Decision
from trainer_module.training.summary import TrainingSummary

FORMAT_VERSION = 1
# A Kubeflow task sets these.
IMAGE_VARIABLE = "VISIONGATE_IMAGE"
KUBEFLOW_RUN_VARIABLE = "VISIONGATE_KUBEFLOW_RUN"


def _get_author() -> str:
    """Returns USER@HOST for this process."""
    try:
        user_name = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # A pod may run under a user id that has no name.
        user_name = str(os.getuid())
    return f"{user_name}@{socket.gethostname()}"


class ModelProvenance(BaseModel):
    """The inputs that produced a model's network, and the rule that turns its probabilities into a label."""

    network_id: str  # Models with the same value differ only in their class names and `decision`.
    training_digest: str
    classes_as_met: list[str]  # The same as `DataSummary.classes_as_met`.
    own_parts: str  # The digest of the user's builder code or weights file.
    decision: Decision = Decision()
    levels: dict[str, tuple[float, float]] = {}  # The intensity range of high-bit-depth images, by image kind.


class RunEnvironment(BaseModel):
    """The software that evaluated a model."""

    visiongate_version: str
    image: str | None = None
    kubeflow_run_id: str | None = None

    @classmethod
    def detect(cls) -> "RunEnvironment":
        run_id = os.environ.get(KUBEFLOW_RUN_VARIABLE)
        return cls(
            visiongate_version=importlib.metadata.version("visiongate"),
            image=os.environ.get(IMAGE_VARIABLE) if run_id else None,
            kubeflow_run_id=run_id,
        )


class ReleaseRecord(BaseModel):
    """The metadata of one release, or of a candidate that may become one."""

    model_config = ConfigDict(extra="allow")  # Preserves the fields that another version of visiongate wrote.

    format_version: int = FORMAT_VERSION
    name: str
    version: int
    kind: Literal["gate", "manual", "rollback"] = "gate"
    who: str = Field(default_factory=_get_author)  # The author, as USER@HOST.
    when: datetime = Field(default_factory=lambda: datetime.now(UTC))
    why: str  # The gate's reasons, or the user's --reason.
    run_id: str  # The run that trained and evaluated the model.
    restored_from: int | None = None  # For a rollback, the version that first released the model.
    replaced_version: int | None = None  # For a rollback, the version that was serving when it was requested.
    holds: list[str] = []  # For a rollback, the model ids that it and any consecutive earlier rollbacks reverted.
    config: dict[str, Any]  # Read it through `settings`.
    data_digest: str  # Covers all three splits.
    training_key: str
    model_id: str
    origin: ModelProvenance | None = None  # None in the earliest records.
    environment: RunEnvironment | None = None  # None in earlier records.
    group_columns: list[str] = []  # The manifest columns that define the groups.
    training_counts: dict[str, int] = {}  # The number of training images, by class.
    native_formats: list[str] = []  # The image formats that the SavedModel decodes without visiongate.
    recipe_choice: RecipeChoice | None = None  # Only with `recipe: auto`.
    training: TrainingSummary
    evaluation: Evaluation
    checksums: dict[str, str] = {}  # The SHA-256 of every other file of the release. Empty in the earliest records.

    @property
    def settings(self) -> RecordedConfig:
        """The typed view of `config`."""
        return RecordedConfig.model_validate(self.config)

    @property
    def network_id(self) -> str:
        """The id of the trained network, which is `model_id` in a record without `origin`."""
        return self.origin.network_id if self.origin else self.model_id

    def copy_as_published(self, checksums: dict[str, str]) -> "ReleaseRecord":
        """Returns the record to store in a release: it has `checksums`, and a `passed` verdict becomes `promoted`."""
        verdict = self.evaluation.verdict
        if verdict.status == "passed":
            verdict = verdict.model_copy(update={"status": "promoted"})
        evaluation = self.evaluation.model_copy(update={"verdict": verdict})
        return self.model_copy(update={"checksums": checksums, "evaluation": evaluation})

    def copy_with_new_author(self, **changes: Any) -> "ReleaseRecord":
        """Returns a copy with the field values in `changes`, attributed to the current user and time."""
        return ReleaseRecord(**self.model_dump(exclude={"who", "when"}) | changes)
