"""Reads and writes Tuner's `recipe` artifact, and decides whether an earlier choice still holds."""

import math
from pathlib import Path

from pydantic import BaseModel

from components.candidate.search.config import SearchSpace
from components.findings import DataSummary
from components.registry.recipe_choice import RecipeChoice
from trainer_module.config import TrainingSettings
from trainer_module.errors import translate_read_errors
from trainer_module.utils.files import save_json

_FILE_NAME = "recipe.json"
_MAX_SIZE_RATIO = 2
_MAX_CLASS_COUNT_RATIO = 1.25


class ChosenRecipe(BaseModel):
    """A choice, and the settings that it gives with the run's config."""

    choice: RecipeChoice
    settings: TrainingSettings

    def save(self, directory: Path) -> None:
        save_json(directory / _FILE_NAME, self)

    @classmethod
    def load(cls, directory: Path) -> "ChosenRecipe":
        path = directory / _FILE_NAME
        with translate_read_errors(path, f"Delete {directory}, and run again."):
            return cls.model_validate_json(path.read_bytes())


def find_search_reason(previous_choice: RecipeChoice | None, data: DataSummary, space: SearchSpace) -> str | None:
    """Returns why the run must search, as a clause, or None if it keeps `previous_choice`."""
    if previous_choice is None:
        return "this model has no earlier choice"
    try:
        space.build_settings(previous_choice.candidate)
    except (KeyError, ValueError):
        return "this version of visiongate cannot train the earlier choice"
    if not previous_choice.is_complete:
        return "the last search could not load every candidate"
    if space.search.time_limit > (previous_choice.exceeded_time_limit or math.inf):
        return "search.time_limit ended the last search, and has been increased"
    for noun, previous_count, count, max_ratio in (
        ("training images", previous_choice.training_images, data.counts["train"], _MAX_SIZE_RATIO),
        ("classes", previous_choice.class_count, len(data.classes), _MAX_CLASS_COUNT_RATIO),
    ):
        if max(count, previous_count) >= max_ratio * min(count, previous_count):
            return f"the number of {noun} has gone from {previous_count:,} to {count:,}"
    return None
