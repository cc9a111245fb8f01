import pytest

from components.candidate.search.choice_store import find_search_reason
from components.findings import DataSummary
from components.registry.recipe_choice import RecipeCandidate, RecipeChoice
from pipeline.config.search_space import build_search_space
from tests.pipeline.config.helpers import build_config


@pytest.mark.parametrize(
    ("image_count", "class_count", "changes", "expected_reason"),
    [
        (499, 10, {}, None),
        (799, 11, {}, None),
        (800, 10, {}, "training images has gone from 400 to 800"),
        (200, 10, {}, "training images has gone from 400 to 200"),
        (400, 13, {}, "classes has gone from 10 to 13"),
        (400, 10, {"exceeded_time_limit": 600}, None),
        (400, 10, {"exceeded_time_limit": 1}, "has been increased"),
        (400, 10, {"is_complete": False}, "could not load"),
        (400, 10, {"candidate": RecipeCandidate(name="", recipe="removed")}, "cannot train"),
    ],
)
def test_choice_is_kept_until_there_is_a_reason(image_count, class_count, changes, expected_reason):
    values = {"candidate": RecipeCandidate(name="", recipe="inspection"), "training_images": 400, "class_count": 10}
    data = DataSummary(counts={"train": image_count}, classes=list(map(str, range(class_count))))
    reason = find_search_reason(RecipeChoice(**values | changes), data, build_search_space(build_config("recipe=auto")))
    assert expected_reason in reason if expected_reason else reason is None


def test_neutral_keys_reach_every_candidate_and_others_disable_the_search():
    space = build_search_space(build_config("recipe=auto", "seed=3", "train.class_weights.cat=2"))
    settings = space.build_settings(RecipeCandidate(name="", recipe="inspection"))
    assert (settings.seed, settings.train.class_weights) == (3, {"cat": 2})
    assert build_config("recipe=auto", "train.epochs=3").recipe == "photos"
