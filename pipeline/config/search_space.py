"""Builds the settings that the candidates of `recipe: auto` start from."""

from components.candidate.search.candidates import SEARCHED_RECIPES
from components.candidate.search.config import SearchSpace
from components.gate.config import GateConfig
from pipeline.config.builder import SEARCH_NEUTRAL_KEYS, build_config
from pipeline.config.schema import Config


def build_search_space(config: Config) -> SearchSpace:
    """Returns each searched recipe with the seed and the SEARCH_NEUTRAL_KEYS of `config`."""
    shared_settings = {"seed": config.seed, "train": config.train.model_dump(include=set(SEARCH_NEUTRAL_KEYS))}
    recipes = {
        recipe: build_config([], config.name, shared_settings | {"recipe": recipe}).dump_training_settings()
        for recipe in SEARCHED_RECIPES
    }
    # Only the keys that select the metric may invalidate the cache.
    gate = GateConfig(metric=config.gate.metric, costs=config.gate.costs)
    return SearchSpace(recipes=recipes, search=config.search, gate=gate)
