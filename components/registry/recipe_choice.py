"""The result of a recipe search, which a release record stores. The field names cannot change."""

import json
import shlex
from typing import Any

from pydantic import BaseModel


class RecipeCandidate(BaseModel):
    """A recipe, and the values that replace its own by dotted key."""

    name: str
    recipe: str
    overrides: dict[str, Any] = {}

    def format_options(self) -> str:
        """Returns the command-line options that train this candidate with no search."""
        options = ["--recipe", self.recipe]
        for key, value in self.overrides.items():
            options += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
        return shlex.join(options)


class Trial(BaseModel):
    """A candidate's score on held-out clusters. Trials are comparable if they have the same `scored_images`."""

    name: str
    training_examples: int = 0  # The number that it had been fine-tuned on. 0 for frozen features.
    scored_images: int
    accuracy: float  # Balanced if the gate's metric is.
    brier_score: float


class RecipeChoice(BaseModel):
    """The winning candidate, and the evidence for it."""

    candidate: RecipeCandidate
    trials: list[Trial] = []
    seconds: float = 0
    is_complete: bool = True  # False if a candidate's weights were unavailable.
    exceeded_time_limit: float | None = None  # The value of `search.time_limit`, if it ended the search.
    training_images: int
    class_count: int
    # The accuracy of the best frozen features on random folds, and on cluster folds of the same size.
    scored_images: int = 0
    random_fold_accuracy: float | None = None
    cluster_fold_accuracy: float | None = None
    most_affected_classes: list[str] = []  # Those whose recall differs most between the two.
