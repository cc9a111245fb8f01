"""Finds the settings that affect training and that the user has changed since the champion's release."""

from collections.abc import Iterator
from typing import Any

from components.candidate.cache_keys import BUILDER_DIGEST_PREFIX
from components.registry.record import ModelProvenance, ReleaseRecord
from components.registry.recorded_config import RecordedConfig
from trainer_module.config import TrainingSettings

_TRAINING_SECTIONS = ("model", "preprocess", "train")
_CLASS_WEIGHTS_PREFIX = "train.class_weights."


def list_config_changes(
    config: dict[str, Any],
    provenance: ModelProvenance,
    champion: ReleaseRecord,
    class_renames: dict[str, str] | None = None,
) -> list[str]:
    """Returns the dotted keys that differ from the champion's and that the user set in either config.

    A difference that comes from an upgrade or from automatic recipe selection is not a change.

    Args:
        config: The candidate's config, in the form of `ReleaseRecord.config`.
        provenance: The candidate's.
        champion: The record to compare with.
        class_renames: The current name of each renamed class, so that a rename does not change `train.class_weights`.
    """
    candidate_settings = RecordedConfig.model_validate(config)
    champion_settings = champion.settings
    candidate_values = _flatten_training_settings(candidate_settings, {})
    champion_values = _flatten_training_settings(champion_settings, class_renames or {})
    if champion.origin:
        # A record lacks the keys that were added after it, whose defaults keep the earlier behavior.
        default_values = {key: value for key, value in _DEFAULT_VALUES.items() if key in candidate_values}
        champion_values = default_values | champion_values
        compared_keys = candidate_values.keys() | champion_values.keys()
    else:  # The earliest records have the keys of every kind of model and schedule.
        compared_keys = candidate_values.keys() & champion_values.keys()
    differing_keys = sorted(key for key in compared_keys if candidate_values.get(key) != champion_values.get(key))

    user_keys = _list_user_keys(candidate_settings, champion_settings)
    changes = [key for key in differing_keys if any(f"{key}.".startswith(f"{prefix}.") for prefix in user_keys)]
    if differing_keys and "recipe" in user_keys and candidate_settings.recipe != champion_settings.recipe:
        changes.insert(0, "recipe")
    if champion.origin:
        if not changes and _has_user_code_changed(provenance, champion.origin):
            changes.append("the code of model.builder, or the file of model.weights")
        # A new seed on the same images only resamples the training noise, so it must not pass by non-inferiority.
        has_same_images = provenance.training_digest == champion.origin.training_digest
        if has_same_images and candidate_settings.seed != champion_settings.seed:
            changes.append("seed")
    return changes


def flatten_mapping(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf of the nested dictionaries in `values`, with its dotted key."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


_DEFAULT_VALUES = dict(flatten_mapping(TrainingSettings().model_dump(mode="json", include={"preprocess", "train"})))


def _flatten_training_settings(settings: RecordedConfig, class_renames: dict[str, str]) -> dict[str, Any]:
    values = {}
    for key, value in flatten_mapping(settings.model_dump(include=set(_TRAINING_SECTIONS))):
        if key.startswith(_CLASS_WEIGHTS_PREFIX):
            class_name = key.removeprefix(_CLASS_WEIGHTS_PREFIX)
            key = _CLASS_WEIGHTS_PREFIX + class_renames.get(class_name, class_name)
        values[key] = value
    return values


def _list_user_keys(candidate_settings: RecordedConfig, champion_settings: RecordedConfig) -> list[str]:
    """Returns the keys and sections that the user set in either config."""
    if candidate_settings.set_by_user is None or champion_settings.set_by_user is None:
        return [*_TRAINING_SECTIONS, "recipe"]
    return [*candidate_settings.set_by_user, *champion_settings.set_by_user]


def _has_user_code_changed(candidate: ModelProvenance, champion: ModelProvenance) -> bool:
    """Returns whether the digests in `own_parts` show an edit to the builder or the weights file.

    A stored digest that includes the builder's libraries cannot distinguish an edit from an upgrade, so it shows none.
    """
    if candidate.own_parts.startswith(BUILDER_DIGEST_PREFIX) != champion.own_parts.startswith(BUILDER_DIGEST_PREFIX):
        return False
    return candidate.own_parts != champion.own_parts
