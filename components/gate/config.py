"""The `gate` section of the config."""

from collections.abc import Iterable
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from trainer_module.config import is_unbalanced
from trainer_module.utils.base_config import BaseConfig, Fraction

Metric = Literal["accuracy", "balanced-accuracy", "cost"]
MIN_IMAGES_TO_AVERAGE = 10  # A class with fewer test images is excluded from balanced accuracy.


class GateConfig(BaseConfig):
    rule: Literal["auto", "better", "not-worse"] = "auto"
    metric: Literal["auto", Metric] = "auto"
    costs: dict[str, dict[str, NonNegativeFloat]] = {}  # By true class, and then by predicted class.
    alpha: float = Field(0.05, gt=0, lt=0.5)
    margin: float = Field(0.02, gt=0, lt=1)
    tolerance: Fraction = 0.05
    min_new_class_recall: Fraction = 0.5
    min_accuracy: Fraction | None = None
    min_class_recall: Fraction | dict[str, Fraction] | None = None
    max_calibration_error: Fraction | None = None
    max_latency_ms: PositiveFloat | None = None
    max_size_mb: PositiveFloat | None = None
    require_approval: bool = False

    def select_metric(self, class_sizes: Iterable[int]) -> Metric:
        """Resolves `metric: auto`. `class_sizes` has the number of training images in each class."""
        if self.metric != "auto":
            return self.metric
        if self.costs:
            return "cost"
        return "balanced-accuracy" if is_unbalanced(class_sizes) else "accuracy"

    def get_recall_thresholds(self, classes: Iterable[str]) -> dict[str, float]:
        """Returns the minimum recall of each of `classes` that has one above 0."""
        if isinstance(self.min_class_recall, dict):
            return {name: self.min_class_recall[name] for name in classes if self.min_class_recall.get(name)}
        return dict.fromkeys(classes, self.min_class_recall) if self.min_class_recall else {}

    def get_referenced_classes(self) -> dict[str, set[str]]:
        """Returns the class names that this section mentions, by dotted config key."""
        recall_thresholds = self.min_class_recall if isinstance(self.min_class_recall, dict) else {}
        return {
            "gate.costs": set(self.costs).union(*self.costs.values()),
            "gate.min_class_recall": set(recall_thresholds),
        }

    @model_validator(mode="after")
    def _require_costs_for_cost_metric(self) -> Self:
        if self.metric == "cost" and not self.costs:
            raise ValueError("the metric cost needs gate.costs, such as {defect: {ok: 10}}")
        return self
