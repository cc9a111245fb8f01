"""Per-image scores: the value of `gate.metric`, and the Brier score."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import optimize, special

from components.gate.config import MIN_IMAGES_TO_AVERAGE, GateConfig, Metric
from components.gate.hypothesis_tests import PairedScoreTest, PairedTest
from components.gate.sample import ACCURACY_PSEUDO_GAIN, Sample
from trainer_module.postprocessing.decision import Decision

BRIER_PSEUDO_GAIN = 0.5
_MAX_CALIBRATION_IMAGES = 3000
_MAX_BLOCK_VALUES = 1 << 22  # Bounds the memory for float64 logits.
_BIAS_PRIOR_STDDEV = 1.0  # Keeps the bias of a class with few images from overfitting.


class MetricScorer:
    """Scores predictions on one test set, so that the mean is the accuracy, balanced accuracy or negated cost."""

    def __init__(self, metric: Metric, labels: np.ndarray, sample: Sample, config: GateConfig) -> None:
        self.metric = metric
        self.labels = labels
        self.sample = sample
        self._label_indices, classes = pd.factorize(labels)
        # The number of distinct images in each class. Rounding removes the error of summing fractions.
        class_sizes = np.bincount(self._label_indices, sample.weights).round(6)
        self.class_sizes: dict[str, float] = dict(zip(classes, class_sizes.tolist(), strict=True))
        self.decision = Decision(costs=config.costs)
        self._alpha = config.alpha

    @cached_property
    def averaged_classes(self) -> list[str]:
        """The classes that count toward the metric. Balanced accuracy excludes those with few test images."""
        large_classes = [name for name, size in self.class_sizes.items() if size >= MIN_IMAGES_TO_AVERAGE]
        # An average over one class would be perfect for a model that always predicts it.
        if self.metric == "balanced-accuracy" and len(large_classes) > 1:
            return sorted(large_classes)
        return sorted(self.class_sizes)

    @cached_property
    def class_weights(self) -> dict[str, float]:
        """The mean score lost by misclassifying an image of each class."""
        if self.metric == "balanced-accuracy":
            mean_class_size = self.sample.weights.sum() / len(self.averaged_classes)
            weights = {name: mean_class_size / self.class_sizes[name] for name in self.averaged_classes}
            return dict.fromkeys(self.class_sizes, 0.0) | weights
        weights = dict.fromkeys(self.class_sizes, 1.0)
        if self.metric == "cost":
            for label in self.class_sizes.keys() & self.decision.costs.keys():
                wrong_labels = (self.class_sizes.keys() | self.decision.costs[label].keys()) - {label}
                costs = [self.decision.get_cost(label, wrong_label) for wrong_label in wrong_labels]
                weights[label] = float(np.mean(costs or 1))
        return weights

    @cached_property
    def image_weights(self) -> np.ndarray:
        """The class weight of each image."""
        return np.array([self.class_weights[name] for name in self.class_sizes])[self._label_indices]

    @cached_property
    def scale(self) -> float:
        """The metric's change from all predictions correct to all wrong. Margins are fractions of this."""
        return self.sample.compute_mean(self.image_weights) or 1.0

    def score_examples(self, predicted_labels: np.ndarray) -> np.ndarray:
        """Returns each image's score. Higher is better, so costs are negated."""
        if self.metric == "cost":
            return -np.array(list(map(self.decision.get_cost, self.labels, predicted_labels)), float)
        return self.image_weights * (predicted_labels == self.labels)

    def compute_score(self, predicted_labels: np.ndarray) -> float:
        """Returns the metric as it is reported, in which a cost is positive."""
        return abs(self.sample.compute_mean(self.score_examples(predicted_labels)))

    def build_paired_test(self, candidate_labels: np.ndarray, champion_labels: np.ndarray) -> PairedTest:
        """Returns the test that compares two models' predicted labels on the metric."""
        if self.metric == "accuracy":
            candidate_correct = candidate_labels == self.labels
            return self.sample.build_accuracy_test(candidate_correct, champion_labels == self.labels, self._alpha)
        return self.build_gain_test(self.score_examples(candidate_labels) - self.score_examples(champion_labels))

    def build_gain_test(self, gains: np.ndarray) -> PairedScoreTest:
        """Returns the test of per-image `gains`, whose pseudo-observation has the variance of two typical errors."""
        typical_weight = (self.image_weights**2).sum() / (self.image_weights.sum() or 1) or 1
        return self.sample.build_score_test(gains, ACCURACY_PSEUDO_GAIN * typical_weight)

    def compute_recalls(self, predicted_labels: np.ndarray) -> dict[str, float]:
        """Returns the recall of each class that has a test image."""
        correct_weights = np.bincount(self._label_indices, self.sample.weights * (predicted_labels == self.labels))
        recalls = correct_weights / np.bincount(self._label_indices, self.sample.weights)
        return dict(zip(self.class_sizes, recalls.tolist(), strict=True))

    def estimate_required_images(self, detectable_gain: float) -> int | None:
        """Returns the approximate test set size that would detect a gain of one point, or None if this one does."""
        one_point = 0.01 * self.scale
        if detectable_gain <= 1.2 * one_point:
            return None
        image_count = len(self.labels) * (detectable_gain / one_point) ** 2
        return int(float(f"{image_count:.1g}"))


def select_weakest_class(recalls: Mapping[str, float], class_sizes: Mapping[str, float]) -> str | None:
    """Returns the class with the lowest recall. Classes with few test images are ignored if two others remain."""
    large_classes = [name for name in recalls if class_sizes[name] >= MIN_IMAGES_TO_AVERAGE]
    eligible_classes = large_classes if len(large_classes) > 1 else recalls
    return min(sorted(eligible_classes), key=recalls.__getitem__, default=None)


def compute_brier_scores(
    probabilities: np.ndarray, label_indices: np.ndarray, class_weights: np.ndarray, image_weights: np.ndarray
) -> np.ndarray:
    """Returns each image's Brier score (Brier, 1950) after recalibration. It is from 0 to 2, and lower is better.

    A temperature and a bias for each class are refitted on these images, for the candidate and the champion alike,
    so a model gains nothing from a different calibration.

    Args:
        probabilities: Shape (images, classes).
        label_indices: The column of each image's true class.
        class_weights: The weight of each class's images in the calibration fit.
        image_weights: Each image's own factor in that weight.
    """
    sample_rows = select_calibration_rows(len(label_indices))
    sample_logits = to_logits(probabilities[sample_rows])
    sample_labels = label_indices[sample_rows]
    # Standardizing removes the model's temperature and biases exactly.
    class_means = sample_logits.mean(0)
    stddev = (sample_logits - class_means).std() or 1
    min_positive_weight = class_weights[class_weights > 0].min(initial=class_weights.max() or 1)
    sample_weights = np.maximum(class_weights, min_positive_weight)[sample_labels] * image_weights[sample_rows]
    scale, biases = _fit_calibration((sample_logits - class_means) / stddev, sample_labels, sample_weights)

    block_scores = []
    block_size = max(_MAX_BLOCK_VALUES // len(class_means), 1)
    for start in range(0, len(label_indices), block_size):
        block = slice(start, start + block_size)
        logits = (to_logits(probabilities[block]) - class_means) * (scale / stddev) + biases
        block_scores.append(compute_squared_errors(special.softmax(logits, axis=1), label_indices[block]))
    return np.concatenate(block_scores)


def compute_squared_errors(probabilities: np.ndarray, label_indices: np.ndarray) -> np.ndarray:
    """Returns each image's Brier score for `probabilities` as they are."""
    label_probabilities = probabilities[np.arange(len(probabilities)), label_indices]
    return np.einsum("ij,ij->i", probabilities, probabilities) - 2 * label_probabilities + 1


def select_calibration_rows(image_count: int) -> np.ndarray:
    """Returns the indices of a fixed random sample that is large enough to fit a calibration."""
    return np.random.default_rng(0).permutation(image_count)[:_MAX_CALIBRATION_IMAGES]


def to_logits(probabilities: np.ndarray) -> np.ndarray:
    """Returns float64 logits whose mean is 0 for each image."""
    logits = np.log(np.maximum(probabilities, np.finfo(np.float32).tiny), dtype=np.float64)
    return logits - logits.mean(1, keepdims=True)


def _fit_calibration(logits: np.ndarray, label_indices: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """Returns the logit scale and class biases that minimize the weighted cross-entropy, with label smoothing."""
    image_count, class_count = logits.shape
    logits = np.ascontiguousarray(logits.T)
    weights = weights / weights.sum()
    label_smoothing = 1 / (image_count + 2)
    one_hot_labels = np.arange(class_count)[:, None] == label_indices
    targets = (one_hot_labels * (1 - label_smoothing) + label_smoothing / class_count) * weights
    log_priors = np.log(targets.sum(1))
    l2_strength = 1 / _BIAS_PRIOR_STDDEV**2 / image_count

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scale = parameters[0]
        biases = parameters[1:]
        log_probabilities = special.log_softmax(scale * logits + (log_priors + biases)[:, None], axis=0)
        errors = np.exp(log_probabilities) * weights - targets
        penalty = l2_strength * (biases**2).sum() / 2
        gradient = np.append((errors * logits).sum(), errors.sum(1) + l2_strength * biases)
        return penalty - (targets * log_probabilities).sum(), gradient

    initial_parameters = np.append(2.0, np.zeros(class_count))
    bounds = [(0, None), *[(None, None)] * class_count]
    solution = optimize.minimize(compute_loss_and_gradient, initial_parameters, jac=True, bounds=bounds, tol=1e-7).x
    return solution[0], log_priors + solution[1:]
