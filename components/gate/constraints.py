"""Checks that apply whatever the overall comparison shows: thresholds, and the recall of new and neglected classes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from components.gate.config import MIN_IMAGES_TO_AVERAGE, GateConfig
from components.gate.inputs import GateInputs, ModelOutputs
from components.gate.metrics import MetricScorer
from components.gate.schemas import Metrics

# A class of this size that a first model never recognizes is a defect, however many classes there are.
_MAX_EXCUSED_CLASS_SIZE = 50


@dataclass(frozen=True)
class ThresholdViolation:
    key: str  # The field of `GateConfig`.
    value: float
    threshold: float
    class_name: str | None = None  # Only for `min_class_recall`.


@dataclass(frozen=True)
class ChampionViolation:
    """An accuracy or recall threshold that the champion violates and the candidate meets."""

    class_name: str | None  # None for `min_accuracy`.
    candidate_score: float
    champion_score: float
    is_significant: bool


@dataclass(frozen=True)
class UnprovenThreshold:
    """An accuracy or recall threshold that the candidate meets, but not significantly."""

    class_name: str | None  # None for `min_accuracy`.
    threshold: float
    score: float
    lower_bound: float
    image_count: int


@dataclass(frozen=True)
class NewClassRecall:
    name: str
    image_count: int
    recall: float


def list_threshold_violations(metrics: Metrics, config: GateConfig) -> list[ThresholdViolation]:
    """Returns each `gate.min_*` and `gate.max_*` threshold that `metrics` violates."""
    violations = []
    if config.min_accuracy is not None and metrics.accuracy is not None and metrics.accuracy < config.min_accuracy:
        violations.append(ThresholdViolation("min_accuracy", metrics.accuracy, config.min_accuracy))
    recalls = {entry.name: entry.recall for entry in metrics.classes if entry.recall is not None}
    for class_name, min_recall in config.get_recall_thresholds(recalls).items():
        if recalls[class_name] < min_recall:
            violations.append(ThresholdViolation("min_class_recall", recalls[class_name], min_recall, class_name))
    for key, value, max_value in (
        ("max_calibration_error", metrics.calibration_error, config.max_calibration_error),
        ("max_latency_ms", metrics.latency_ms, config.max_latency_ms),
        ("max_size_mb", metrics.size_mb, config.max_size_mb),
    ):
        if max_value is not None and value > max_value:
            violations.append(ThresholdViolation(key, value, max_value))
    return violations


def list_unchecked_classes(inputs: GateInputs, config: GateConfig) -> list[str]:
    """Returns the classes in the test split or in `gate.min_class_recall` that have a threshold but no usable image."""
    if not config.min_class_recall:
        return []
    expected_classes = set(inputs.labels) | config.get_referenced_classes()["gate.min_class_recall"]
    tested_classes = set(inputs.labels[inputs.usable_mask])
    return sorted(config.get_recall_thresholds(expected_classes - tested_classes))


def find_champion_violations(inputs: GateInputs, champion: ModelOutputs, config: GateConfig) -> list[ChampionViolation]:
    """Returns each accuracy or recall threshold that the champion violates and the candidate meets.

    Classes that the champion lacks are excluded, because `gate.min_new_class_recall` covers them.
    """
    champion_class_mask = inputs.usable_mask & (inputs.get_label_indices(sorted(set(champion.mapped_classes))) >= 0)
    thresholds = list(_iterate_thresholds(inputs.labels, champion_class_mask, config))
    violations = []
    for class_name, threshold, mask in thresholds:
        sample = inputs.sample.select_rows(mask)
        champion_correct = champion.mapped_labels[mask] == inputs.labels[mask]
        champion_score = sample.compute_mean(champion_correct)
        candidate_score = sample.compute_mean(inputs.candidate.predicted_labels[mask] == inputs.labels[mask])
        if champion_score < threshold <= candidate_score:
            _, upper_bound = sample.compute_accuracy_interval(champion_correct, config.alpha / len(thresholds))
            violations.append(ChampionViolation(class_name, candidate_score, champion_score, upper_bound < threshold))
    return violations


def find_unproven_thresholds(inputs: GateInputs, config: GateConfig) -> list[UnprovenThreshold]:
    """Returns each accuracy or recall threshold that lies between the candidate's score and its lower bound."""
    unproven_thresholds = []
    for class_name, threshold, mask in _iterate_thresholds(inputs.labels, inputs.usable_mask, config):
        sample = inputs.sample.select_rows(mask)
        is_correct = inputs.candidate.predicted_labels[mask] == inputs.labels[mask]
        score = sample.compute_mean(is_correct)
        lower_bound, _ = sample.compute_accuracy_interval(is_correct, config.alpha)
        if lower_bound < threshold <= score:
            unproven_thresholds.append(UnprovenThreshold(class_name, threshold, score, lower_bound, sample.image_count))
    return unproven_thresholds


def _iterate_thresholds(
    labels: np.ndarray, row_mask: np.ndarray, config: GateConfig
) -> Iterator[tuple[str | None, float, np.ndarray]]:
    """Yields the class name (None for accuracy), the value and the rows of each threshold that `row_mask` can test."""
    if config.min_accuracy and row_mask.any():
        yield None, config.min_accuracy, row_mask
    if config.min_class_recall:
        for class_name, threshold in config.get_recall_thresholds(sorted(set(labels[row_mask]))).items():
            yield class_name, threshold, row_mask & (labels == class_name)


def list_unrecognized_classes(scorer: MetricScorer, predicted_labels: np.ndarray, classes: list[str]) -> list[str]:
    """Returns the model's `classes` on which it has a recall of 0, on enough test images to be sure.

    With more classes, more images are required, because even a good model then misses some small class entirely.
    """
    min_class_size = np.clip(len(classes) / 2, MIN_IMAGES_TO_AVERAGE, _MAX_EXCUSED_CLASS_SIZE)
    recalls = scorer.compute_recalls(predicted_labels)
    return [name for name in classes if recalls.get(name) == 0 and scorer.class_sizes[name] >= min_class_size]


def compute_new_class_recalls(inputs: GateInputs, new_classes: list[str]) -> list[NewClassRecall]:
    """Returns the candidate's recall on each of `new_classes` that has a usable test image."""
    is_correct = inputs.candidate.predicted_labels == inputs.labels
    recalls = []
    for name in new_classes:
        mask = inputs.usable_mask & (inputs.labels == name)
        if mask.any():
            recall = inputs.sample.select_rows(mask).compute_mean(is_correct[mask])
            recalls.append(NewClassRecall(name, int(mask.sum()), recall))
    return recalls
