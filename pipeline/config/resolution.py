"""Resolves overrides to the Config of a run: checks its paths and modules, and selects a recipe if it has none."""

import os
from contextlib import suppress

from components.storage.code_digest import find_module
from components.storage.workspace import Workspace
from pipeline.config.builder import SEARCH_RECIPE, list_model_specific_keys
from pipeline.config.overrides import ConfigOverrides
from pipeline.config.schema import Config
from trainer_module.errors import ConfigError, DataError
from trainer_module.models.backbones import is_weights_file
from trainer_module.utils import console


def validate_overrides(overrides: ConfigOverrides) -> Config:
    """Returns the Config without reading the data. Raises ConfigError if the data, weights or builder is missing."""
    config = overrides.build_config()
    if config.data.is_local and not os.path.exists(config.data.path):
        raise ConfigError(
            f"There is no data at {config.data.path}.", remedy="Check the path given as --data or data.path."
        )
    weights = config.model.starting_weights
    if weights and is_weights_file(weights) and not os.path.isfile(weights):
        raise ConfigError(f"model.weights: there is no file {weights}.")
    for module_name in config.model.modules:
        if not find_module(module_name):
            raise ConfigError(f"Cannot import {module_name}: install it, or run from the directory that contains it.")
    return config


def resolve_config(overrides: ConfigOverrides) -> Config:
    """Returns the validated Config, with a recipe selected from the data if `overrides` specifies no model."""
    config = validate_overrides(overrides)
    if not overrides.get_value("preprocess", "size") and (image_size := config.model.find_image_size()):
        return overrides.build_config({"preprocess": {"size": image_size}})
    if overrides.is_demo or overrides.specifies_model:
        _report_skipped_search(overrides.get_value("recipe"), config)
        return config
    from pipeline.config.recipe_selection import select_recipe

    workspace = Workspace(config.workspace)
    workspace.create()
    with suppress(DataError):  # Ingest raises the same error, and also writes a report.
        selection = select_recipe(config, workspace)
        config = overrides.build_config(selection.settings)
        console.print_message(f"Using the recipe {config.recipe}: {selection.reason}.")
        _report_skipped_search(selection.settings["recipe"], config)
        _warn_if_recipe_changed(config)
    return config


def _report_skipped_search(requested_recipe: str | None, config: Config) -> None:
    if requested_recipe == SEARCH_RECIPE != config.recipe:
        key = list_model_specific_keys(config.set_by_user or [])[0]
        console.print_message(f"{key} is set, so the recipe is {config.recipe}, with no search.")


def _warn_if_recipe_changed(config: Config) -> None:
    from components.registry.registry import Registry

    champion = Registry(config.registry).find_champion()
    champion_recipe = champion.record.settings.recipe if champion else None
    if champion_recipe not in (None, config.recipe):
        console.print_message(
            f"The selected recipe has changed: the champion was trained with {champion_recipe}. "
            f"To keep that recipe, set `recipe: {champion_recipe}`."
        )
