"""Selects the costs or class weights that turn a candidate's probabilities into labels, to match the gate's metric."""

from typing import Self

import numpy as np
from pydantic import BaseModel

from components.findings import DataSummary, format_truncated_list
from components.gate.config import GateConfig
from trainer_module.config import TrainConfig, compute_class_weights
from trainer_module.errors import ConfigError
from trainer_module.postprocessing.decision import Decision

# A smaller class is weighted as if it had this size, because it has too few test images to count in balanced accuracy.
_MIN_WEIGHTED_CLASS_SIZE = 30
_MIN_HELD_OUT_IMAGES = 5
_WEIGHT_STEP_FACTOR = 1.1
_MAX_TUNING_STEPS = 100
_MIN_RECALL_VARIANCE = 0.01
# The recall on the test split has sampling error too, which adds to that of the held-out images.
_VARIANCE_INFLATION = 1.5
_MAX_CLASSES_SHOWN = 20
_RELAXED_WEIGHT_EXPONENTS = (0.5, 0.75)
_MIN_RELAXATION_GAIN = 0.05  # Of accuracy.


class DecisionPolicy(BaseModel):
    """The requirements on a candidate's labels. They are known before training, and are part of the model id."""

    decision: Decision = Decision()
    recall_thresholds: dict[str, float] = {}  # By class. `tune_class_weights` adjusts `decision` to meet them.
    balances_classes: bool = (
        False  # Whether the weights only offset the class sizes, so `tune_class_weights` may relax them.
    )

    @classmethod
    def from_gate_config(cls, gate: GateConfig, train: TrainConfig, data: DataSummary) -> Self:
        """Returns the policy for the gate's metric. Raises ConfigError if `gate` names a class that `data` lacks."""
        for key, class_names in gate.get_referenced_classes().items():
            unknown_classes = class_names - set(data.classes)
            if unknown_classes:
                class_list = format_truncated_list(data.classes, _MAX_CLASSES_SHOWN)
                raise ConfigError(f"{key}: there is no class {min(unknown_classes)!r}. The classes are {class_list}.")
        if gate.costs:
            return cls(decision=Decision(costs=gate.costs))

        class_sizes = np.array([data.class_counts[name]["train"] for name in data.classes])
        recall_thresholds = {}
        balances_classes = gate.select_metric(class_sizes) == "balanced-accuracy"
        if balances_classes:
            min_size = min(_MIN_WEIGHTED_CLASS_SIZE, np.sort(class_sizes)[-2])
            weights = class_sizes.max() / np.maximum(class_sizes, min_size)
            recall_thresholds = gate.get_recall_thresholds(data.classes)
        else:
            weights = compute_class_weights(train.class_weights, data.classes, class_sizes)
        class_weights = {name: float(weight) for name, weight in zip(data.classes, weights, strict=True) if weight != 1}
        return cls(
            decision=Decision(weights=class_weights),
            recall_thresholds=recall_thresholds,
            balances_classes=balances_classes,
        )

    def tune_class_weights(self, classes: list[str], held_out: dict[str, np.ndarray]) -> Decision:
        """Returns the decision, with more weight on each class whose held-out recall is near or below its threshold.

        It repeatedly raises the weight of the class with the lowest margin, and keeps the weights that maximize that
        margin. `held_out` has the `probabilities` and `labels` of images that are neither fitted on nor test images.
        """
        if not held_out:
            return self.decision
        if not self.recall_thresholds:
            return self._relax_weights(classes, held_out) if self.balances_classes else self.decision
        probabilities = held_out["probabilities"]
        labels = held_out["labels"]
        class_sizes = np.bincount(labels, minlength=len(classes))
        thresholds = np.array([self.recall_thresholds.get(name, 0) for name in classes])
        variances = np.maximum(thresholds * (1 - thresholds), _MIN_RECALL_VARIANCE)
        standard_errors = np.sqrt(variances * _VARIANCE_INFLATION / np.maximum(class_sizes, 1))

        def compute_margins(weights: np.ndarray) -> np.ndarray:
            """Returns each class's recall minus its threshold in standard errors, or infinity if it is not tunable."""
            correct_counts = np.bincount(labels, (probabilities * weights).argmax(1) == labels, len(classes))
            recalls = correct_counts / np.maximum(class_sizes, 1)
            is_tunable = (thresholds > 0) & (class_sizes >= _MIN_HELD_OUT_IMAGES) & (correct_counts < class_sizes)
            return np.where(is_tunable, (recalls - thresholds) / standard_errors, np.inf)

        weight_history = [self.decision.build_matrices(classes).weights]
        while len(weight_history) < _MAX_TUNING_STEPS:
            margins = compute_margins(weight_history[-1])
            if margins.min() >= 1:
                break
            weight_history.append(weight_history[-1] * np.where(margins == margins.min(), _WEIGHT_STEP_FACTOR, 1))
        best_weights = max(weight_history, key=lambda weights: compute_margins(weights).min())
        if best_weights is weight_history[0]:
            return self.decision
        return Decision(weights=dict(zip(classes, best_weights.tolist(), strict=True)))

    def _relax_weights(self, classes: list[str], held_out: dict[str, np.ndarray]) -> Decision:
        """Returns weaker weights if they lower no class's held-out recall, and avoid many false positives.

        A model gives a rare class some probability on every image, which a large weight can turn into its label.
        """
        labels = held_out["labels"]
        weights = self.decision.build_matrices(classes).weights
        min_gain_count = max(_MIN_RELAXATION_GAIN * len(labels), _MIN_HELD_OUT_IMAGES)

        def find_correct_images(exponent: float) -> np.ndarray:
            return (held_out["probabilities"] * weights**exponent).argmax(1) == labels

        for exponent in _RELAXED_WEIGHT_EXPONENTS:
            gains = find_correct_images(exponent).astype(int) - find_correct_images(1)
            if np.bincount(labels, gains).min() >= 0 and gains.sum() >= min_gain_count:
                return Decision(weights={name: weight**exponent for name, weight in self.decision.weights.items()})
        return self.decision
