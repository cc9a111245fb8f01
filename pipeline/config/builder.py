"""Applies overrides to a recipe, and validates the result as a Config."""

import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from pipeline.config.error_messages import format_suggestion, format_validation_error
from pipeline.config.schema import Config
from pipeline.config.settings import (
    Override,
    Settings,
    flatten_settings,
    get_override_value,
    read_settings,
    set_nested_value,
)
from trainer_module.errors import ConfigError
from trainer_module.models.backbones import BACKBONES, can_load_family, find_family_kind

RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.yaml"))}
DEMO_RECIPE = "digits"
SMALL_IMAGE_RECIPE = "fast"
PHOTO_RECIPE = "photos"
SEARCH_RECIPE = "auto"
# The training keys that suit every candidate of a search. Any other one describes a particular model.
SEARCH_NEUTRAL_KEYS = ("class_weights", "precision", "devices")

_MODEL_KIND_PATH = ("model", "kind")
_TRAINING_SECTIONS = ("recipe", "model", "preprocess", "train")


def build_config(overrides: Sequence[Override], model_name: str, defaults: Settings) -> Config:
    """Returns the Config from a recipe, `defaults` and `overrides`, in increasing precedence.

    The recipe is the one that `overrides` names, or else the one in `defaults`, or else the backbone's default.
    A search would ignore the user's own model settings, so with those, SEARCH_RECIPE becomes PHOTO_RECIPE.
    Raises ConfigError if the result is invalid.
    """
    model_kind = get_override_value(overrides, *_MODEL_KIND_PATH)
    weights = get_override_value(overrides, "model", "weights")
    weights_kind = find_family_kind(weights)
    recipe = (
        get_override_value(overrides, "recipe")
        or defaults.get("recipe")
        or _get_backbone_recipe(overrides, model_kind or weights_kind)
    )
    user_keys = _list_overridden_training_keys(overrides)
    if recipe == SEARCH_RECIPE and list_model_specific_keys(user_keys):
        recipe = PHOTO_RECIPE
    settings = _read_recipe(str(recipe)) if recipe else {}
    settings |= {"workspace": os.path.abspath("workspace"), "name": model_name}
    recipe_kind = settings.get("model", {}).get("kind")
    if not model_kind and recipe_kind in BACKBONES and not can_load_family(recipe_kind, weights):
        model_kind = weights_kind  # A recognized repository in model.weights replaces the recipe's backbone.

    # A new model.kind clears the model section, so it must precede the user's other model keys.
    assignments = list(flatten_settings(defaults))
    if model_kind:
        assignments.append((_MODEL_KIND_PATH, model_kind))
    assignments += [(key_path, value) for key_path, value in overrides if key_path != _MODEL_KIND_PATH]
    if recipe:
        assignments.append((("recipe",), recipe))
    for key_path, value in assignments:
        if key_path == _MODEL_KIND_PATH and settings.get("model", {}).get("kind", value) != value:
            settings["model"] = {}  # The recipe's model keys apply only to the recipe's kind.
        set_nested_value(settings, key_path, value)

    _set_default_image_size(settings)
    settings["set_by_user"] = user_keys
    try:
        return Config(**{str(key): value for key, value in settings.items()})
    except ValidationError as error:
        raise ConfigError(format_validation_error(error, Config)) from None


def build_provisional_config(overrides: Sequence[Override], model_name: str) -> Config:
    """Returns a Config for use until a recipe is selected from the data.

    `overrides` may be valid only with one of the selectable recipes. If they are valid with none, this raises the
    ConfigError that they give without a recipe.
    """
    try:
        return build_config(overrides, model_name, {})
    except ConfigError:
        for recipe in (SMALL_IMAGE_RECIPE, PHOTO_RECIPE):
            with suppress(ConfigError):
                return build_config(overrides, model_name, {"recipe": recipe})
        raise


def list_model_specific_keys(training_keys: Sequence[str]) -> list[str]:
    """Returns the entries of `Config.set_by_user` that rule out a recipe search."""
    neutral_prefixes = ("recipe.", *(f"train.{key}." for key in SEARCH_NEUTRAL_KEYS))
    return [key for key in training_keys if not f"{key}.".startswith(neutral_prefixes)]


def _read_recipe(recipe: str) -> Settings:
    if recipe not in RECIPES:
        suggestion = format_suggestion(recipe, RECIPES)
        raise ConfigError(f"recipe: there is no {recipe!r}.{suggestion} The recipes are {', '.join(RECIPES)}.")
    return read_settings(RECIPES[recipe])


def _get_backbone_recipe(overrides: Sequence[Override], model_kind: object) -> str | None:
    """Returns the default recipe of the backbone `model_kind`, or None if it is not a backbone.

    A backbone with a fixed image size needs no recipe if `overrides` sets both model.kind and preprocess.size.
    """
    backbone = BACKBONES.get(str(model_kind))
    if not backbone:
        return None
    has_kind = get_override_value(overrides, *_MODEL_KIND_PATH)
    has_size = get_override_value(overrides, "preprocess", "size")
    if has_kind and has_size and not backbone.size_step:
        return None
    return backbone.recipe


def _set_default_image_size(settings: Settings) -> None:
    """Sets a missing preprocess.size to the backbone's default."""
    # Either the model is not a backbone, or a section is malformed, which validation reports.
    with suppress(AttributeError, KeyError, TypeError):
        image_size = BACKBONES[settings["model"]["kind"]].size
        settings.setdefault("preprocess", {}).setdefault("size", image_size)


def _list_overridden_training_keys(overrides: Sequence[Override]) -> list[str]:
    """Returns the sorted dotted keys in _TRAINING_SECTIONS. An override of a list element gives the list's key."""
    dotted_keys = set()
    for key_path, _ in overrides:
        if key_path[0] in _TRAINING_SECTIONS:
            dotted_keys.add(".".join(itertools.takewhile(lambda key: not key.isdecimal(), key_path)))
    return sorted(dotted_keys)
