"""Selects the label with the minimum expected cost from class probabilities. Imports no TensorFlow."""

from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel


class DecisionMatrices(NamedTuple):
    """A `Decision` as NumPy arrays or TensorFlow tensors. A full cost matrix would be large with many classes.

    The field names are stored in the SavedModel, as `rule_weights`, `rule_special` and `rule_extra`.

    Attributes:
        weights: [classes]. The default cost of misclassifying each class.
        special: [classes, overridden classes]. One-hot columns for the true classes that `Decision.costs` overrides.
        extra: [overridden classes, classes]. The cost of each predicted class in excess of the default.
    """

    weights: Any
    special: Any
    extra: Any

    def compute_class_scores(self, probabilities: Any) -> Any:
        """Returns scores of shape [images, classes]. A row's argmax is the class with the minimum expected cost."""
        return probabilities * self.weights - probabilities @ self.special @ self.extra


class Decision(BaseModel):
    """Misclassification costs. By default every error costs 1, so the label is the most probable class."""

    weights: dict[str, float] = {}  # The cost of any error on an image of this true class.
    costs: dict[str, dict[str, float]] = {}  # Overrides, by true class and then by predicted class.

    def get_cost(self, true_class: str, predicted_class: str) -> float:
        overrides = self.costs.get(true_class, {})
        return overrides.get(predicted_class, self._get_default_cost(true_class, predicted_class))

    def build_matrices(self, classes: list[str]) -> DecisionMatrices:
        """Returns the costs as float32 arrays, in the order of `classes`."""
        overridden_classes = [name for name in classes if name in self.costs]
        extra_costs = [
            [self.get_cost(true_class, name) - self._get_default_cost(true_class, name) for name in classes]
            for true_class in overridden_classes
        ]
        selector = [[name == true_class for true_class in overridden_classes] for name in classes]
        return DecisionMatrices(
            weights=np.array([self.weights.get(name, 1) for name in classes], np.float32),
            special=np.array(selector, np.float32),
            extra=np.array(extra_costs, np.float32).reshape(len(overridden_classes), len(classes)),
        )

    def select_labels(self, classes: list[str], probabilities: np.ndarray) -> np.ndarray:
        """Returns the minimum-cost class name for each row of `probabilities`, whose columns are `classes`."""
        class_scores = self.build_matrices(classes).compute_class_scores(probabilities)
        return np.array(classes, object)[class_scores.argmax(1)]

    def _get_default_cost(self, true_class: str, predicted_class: str) -> float:
        return 0 if true_class == predicted_class else self.weights.get(true_class, 1)
