import pytest

from trainer_module.config import TrainConfig, TrainingSettings, compute_class_weights
from trainer_module.errors import ConfigError


@pytest.mark.parametrize(("text", "expected_seconds"), [("90", 90), ("90s", 90), ("10m", 600), ("1.5h", 5400)])
def test_time_limit_converts_units_to_seconds(text, expected_seconds):
    assert TrainConfig(time_limit=text).time_limit == expected_seconds


def test_sections_without_kind_use_default_kind():
    settings = TrainingSettings(model={"depth": 8}, train={"schedule": {"warmup_epochs": 1}})
    assert settings.model.kind == "resnet"
    assert settings.train.schedule.kind == "linear"


def test_compute_class_weights_supports_balanced_and_named_weights():
    assert compute_class_weights("balanced", ["a", "b"], [3, 1]) == pytest.approx([2 / 3, 2])
    assert compute_class_weights({"b": 5}, ["a", "b"], [3, 1]) == [1, 5]


def test_compute_class_weights_rejects_unknown_class():
    with pytest.raises(ConfigError, match="no class 'c'"):
        compute_class_weights({"c": 5}, ["a", "b"], [3, 1])
