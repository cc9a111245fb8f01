import numpy as np
import pytest

from components.candidate.decision_tuning import DecisionPolicy
from components.findings import DataSummary
from components.gate.config import GateConfig
from trainer_module.config import TrainConfig
from trainer_module.errors import ConfigError
from trainer_module.postprocessing.decision import Decision

CLASSES = ["defect", "good"]


def build_policy(**gate):
    data = DataSummary(classes=CLASSES, class_counts={"defect": {"train": 50}, "good": {"train": 500}})
    return DecisionPolicy.from_gate_config(GateConfig(**gate), TrainConfig(), data)


def test_policy_matches_gate_metric():
    costs = {"defect": {"good": 5}}
    assert build_policy(metric="accuracy") == DecisionPolicy()
    assert build_policy(metric="balanced-accuracy").decision.weights == {"defect": 10}
    assert build_policy(costs=costs).decision.costs == costs


def test_policy_rejects_unknown_class():
    with pytest.raises(ConfigError, match="gate.min_class_recall.*'scratch'"):
        build_policy(min_class_recall={"scratch": 0.9})


@pytest.mark.parametrize(("threshold", "is_adjusted"), [(0.2, False), (0.8, True)])
def test_tune_class_weights_raises_weight_only_if_recall_is_below_threshold(threshold, is_adjusted):
    defect_probabilities = np.concatenate([np.linspace(0.3, 0.7, 100), np.full(100, 0.01)])
    probabilities = np.stack([defect_probabilities, 1 - defect_probabilities], axis=1)
    held_out = {"probabilities": probabilities, "labels": np.repeat([0, 1], 100)}
    decision = DecisionPolicy(recall_thresholds={"defect": threshold}).tune_class_weights(CLASSES, held_out)
    weights = decision.build_matrices(CLASSES).weights
    assert (weights[0] > weights[1]) == is_adjusted
    assert ((probabilities[:100] * weights).argmax(1) == 0).mean() > threshold


@pytest.mark.parametrize(("rare_probability", "expected_weight"), [(0.9, 4), (0.15, 8), (0.08, 16)])
def test_balancing_weights_are_relaxed_only_if_no_recall_is_lost(rare_probability, expected_weight):
    labels = np.repeat([0, 1], [100, 10])
    rare_probabilities = np.repeat([0.01, 0.07, rare_probability], [80, 20, 10])
    held_out = {"probabilities": np.column_stack([1 - rare_probabilities, rare_probabilities]), "labels": labels}
    policy = DecisionPolicy(decision=Decision(weights={"rare": 16}), balances_classes=True)
    assert policy.tune_class_weights(["common", "rare"], held_out).weights == {"rare": expected_weight}
