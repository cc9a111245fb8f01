import pytest

from components.promotion.config_diff import list_config_changes
from components.registry.record import ModelProvenance
from pipeline.config.overrides import load_overrides
from tests.helpers import make_release_record

PROVENANCE = ModelProvenance(network_id="network", training_digest="images", classes_as_met=[], own_parts="builder")
SMALL_DATA_DEFAULTS = {"recipe": "fast", "train": {"epochs": 30}}
LARGE_DATA_DEFAULTS = {"recipe": "fast", "train": {"epochs": 12}}


def make_config(user_settings, automatic_settings=None):
    overrides = load_overrides(None, [("data", "photos"), *user_settings.items()])
    return overrides.build_config(automatic_settings).dump_recorded_config()


def make_champion(config):
    return make_release_record(1, config=config, origin=PROVENANCE)


@pytest.mark.parametrize(
    ("champion_config", "candidate_config", "expected"),
    [
        (make_config({}, SMALL_DATA_DEFAULTS), make_config({}, LARGE_DATA_DEFAULTS), []),
        (make_config({}, SMALL_DATA_DEFAULTS), make_config({}, {"recipe": "photos"}), []),
        (make_config({}, SMALL_DATA_DEFAULTS), make_config({"recipe": "fast", "train.epochs": 30}), []),
        (
            make_config({}, SMALL_DATA_DEFAULTS),
            make_config({"train.epochs": 31}, SMALL_DATA_DEFAULTS),
            ["train.epochs"],
        ),
        (
            make_config({"train.epochs": 31}, SMALL_DATA_DEFAULTS),
            make_config({}, SMALL_DATA_DEFAULTS),
            ["train.epochs"],
        ),
        (make_config({"recipe": "fast"}), make_config({"recipe": "accurate"}), ["recipe"]),
        (make_config({"recipe": "fast"}), make_config({"recipe": "fast", "gate.alpha": 0.1}), []),
        (make_config({"recipe": "fast"}), make_config({"recipe": "fast", "seed": 1}), ["seed"]),
        (
            make_config({"recipe": "photos-accurate"}),
            make_config({"recipe": "photos-accurate", "train.pre_phases.0.epochs": 2}),
            ["train.pre_phases"],
        ),
    ],
)
def test_only_user_settings_count_as_changes(champion_config, candidate_config, expected):
    assert list_config_changes(candidate_config, PROVENANCE, make_champion(champion_config)) == expected


def test_upgraded_recipe_is_not_a_change():
    old_config = make_config({"recipe": "fast"})
    old_config["train"]["epochs"] = 5
    assert list_config_changes(make_config({"recipe": "fast"}), PROVENANCE, make_champion(old_config)) == []


def test_new_seed_on_new_images_is_not_a_change():
    config = make_config({"recipe": "fast"})
    provenance = PROVENANCE.model_copy(update={"training_digest": "new images"})
    assert list_config_changes(config | {"seed": 4}, provenance, make_champion(config)) == []


def test_edited_builder_is_a_change():
    config = make_config({"recipe": "fast"})
    provenance = PROVENANCE.model_copy(update={"own_parts": "edited builder"})
    assert list_config_changes(config, provenance, make_champion(config))


def test_class_weight_of_renamed_class_is_not_a_change():
    champion = make_champion(make_config({"recipe": "fast", "train.class_weights": {"cat": 2}}))
    config = make_config({"recipe": "fast", "train.class_weights": {"feline": 2}})
    assert list_config_changes(config, PROVENANCE, champion, {"cat": "feline"}) == []
    assert list_config_changes(config, PROVENANCE, champion)
