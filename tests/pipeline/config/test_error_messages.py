import re

import pytest

from tests.pipeline.config.helpers import build_config
from trainer_module.errors import ConfigError


@pytest.mark.parametrize(
    ("set_argument", "expected_message"),
    [
        ("train.epocs=5", "train.epocs: there is no such key. Did you mean train.epochs?"),
        ("epochs=5", "Did you mean train.epochs?"),
        ("lr=0.1", "Did you mean train.learning_rate?"),
        ("trian.epochs=5", "Did you mean train?"),
        ("train.epochs=0", "train.epochs: should be greater than 0, not 0."),
        ("train.learning_rate=nan", "train.learning_rate: should be a finite number"),
        ("train.schedule.kind=cosin", "Did you mean cosine?"),
        ("train.schedule.kind=[step]", "train.schedule.kind: ['step'] is not one of"),
        ("train.schedule=cosine", "Did you mean train.schedule.kind?"),
        ("train.schedule.factor=2", "train.schedule.factor: should be less than 1"),
        ("train.schedule.evry=2", "train.schedule.evry: there is no such key. Did you mean train.schedule.every?"),
        ("train.schedule.milestones=[5, 2]", "train.schedule.milestones: must be strictly increasing"),
        ("train.pre_phases=[{schedule: {kind: x}}]", "train.pre_phases.0.schedule.kind: 'x' is not one of"),
        ("train.time_limit=soon", "train.time_limit: should be a valid number"),
        ("preprocess.fit=stretch", "preprocess.fit: 'stretch' is not one of"),
        ("model.kind=dens", "model.kind: 'dens' is not one of"),
        ("model.depth=21", "model.depth: must be 6n+2; the nearest valid depth is 20."),
        ("model.units=[5]", "units does not apply to kind resnet"),
        ("gate.min_accuracy=95", "gate.min_accuracy: should be less than or equal to 1"),
        ("recipe=resnet-20", "Did you mean resnet20?"),
        ("name=../up", "name: must be letters"),
        ("workspace=gs://bucket/work", "must be a local or mounted path"),
        ("train.epochs", "KEY=VALUE"),
    ],
)
def test_invalid_override_error_names_key_and_problem(set_argument, expected_message):
    with pytest.raises(ConfigError, match=re.escape(expected_message)):
        build_config(set_argument)
