"""The `search` section of the config, and the settings that the search starts from."""

from typing import Any

from pydantic import BaseModel

from components.gate.config import GateConfig
from components.registry.recipe_choice import RecipeCandidate
from trainer_module.config import Duration, TrainingSettings
from trainer_module.utils.base_config import BaseConfig


class SearchConfig(BaseConfig):
    time_limit: Duration = 600.0


class SearchSpace(BaseModel):
    """Tuner's parameter. `recipes` has the dumped TrainingSettings of each recipe, with the user's keys applied."""

    recipes: dict[str, dict[str, Any]]
    search: SearchConfig
    gate: GateConfig

    def build_settings(self, candidate: RecipeCandidate) -> TrainingSettings:
        """Raises KeyError or pydantic's ValidationError if another version of visiongate chose `candidate`."""
        settings = self.model_dump()["recipes"][candidate.recipe]
        for dotted_key, value in candidate.overrides.items():
            *section_names, key = dotted_key.split(".")
            section = settings
            for name in section_names:
                section = section[name]
            if dotted_key == "model.kind":
                section.clear()
            section[key] = value
        return TrainingSettings(**settings)
