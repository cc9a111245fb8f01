"""Temperature scaling and class-prior correction of logits."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from trainer_module.config import MIN_CALIBRATION_IMAGES, is_unbalanced

# The standard deviation of the Gaussian prior on the coefficient of the class-prior correction.
_CORRECTION_PRIOR_DEVIATION = 0.5
# The search interval of both the log temperature and that coefficient.
_PARAMETER_BOUNDS = (-3, 3)


class Calibration(NamedTuple):
    """Calibrated probabilities are softmax(logits / temperature + offset).

    Attributes:
        offset: A bias per class.
        image_count: The number of images that it was fitted on, or 0 if there were too few to fit it.
    """

    temperature: float
    offset: np.ndarray
    image_count: int

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return special.softmax(logits / self.temperature + self.offset, axis=1)


def compute_loss_and_accuracy(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Returns the mean cross-entropy and the top-1 accuracy. `labels` are column indices of `logits`."""
    log_probabilities = special.log_softmax(logits.astype(np.float64), axis=1)
    loss = -log_probabilities[np.arange(len(labels)), labels].mean()
    return float(loss), float((logits.argmax(1) == labels).mean())


def fit_calibration(
    logits: np.ndarray, labels: np.ndarray, class_sizes: np.ndarray, class_weights: np.ndarray
) -> Calibration:
    """Fits a calibration on held-out `logits`, so that probabilities follow the real class frequencies.

    The offset first undoes the `class_weights` of training. With imbalanced `class_sizes` or unequal weights, the
    network may still be biased in either direction, so one more coefficient is fitted: the strength of a shift
    toward the frequent classes.
    """
    offset = -np.log(class_weights, dtype=np.float64)
    if len(labels) < MIN_CALIBRATION_IMAGES:
        return Calibration(1, offset, 0)
    if is_unbalanced(class_sizes):
        offset = _fit_prior_correction(logits, labels, offset, np.log(class_sizes))
    elif np.ptp(offset):
        offset = _fit_prior_correction(logits, labels, offset, offset)
    return Calibration(fit_temperature(logits, labels, offset), offset, len(labels))


def _fit_prior_correction(
    logits: np.ndarray, labels: np.ndarray, offset: np.ndarray, direction: np.ndarray
) -> np.ndarray:
    """Returns `offset` plus the multiple of `direction` that minimizes the loss, jointly with a temperature."""

    def compute_penalized_loss(parameters: np.ndarray) -> float:
        log_temperature, coefficient = parameters
        corrected_logits = logits / np.exp(log_temperature) + offset + coefficient * direction
        penalty = (coefficient / _CORRECTION_PRIOR_DEVIATION) ** 2 / 2 / len(labels)
        return _compute_smoothed_loss(corrected_logits, labels) + penalty

    solution = optimize.minimize(compute_penalized_loss, np.zeros(2), bounds=[_PARAMETER_BOUNDS] * 2)
    return offset + solution.x[1] * direction


def fit_temperature(logits: np.ndarray, labels: np.ndarray, offset: np.ndarray | float = 0) -> float:
    """Returns the temperature that minimizes the cross-entropy of `logits / temperature + offset`."""
    logits = logits.astype(np.float64)

    def compute_loss(log_temperature: float) -> float:
        return _compute_smoothed_loss(logits / np.exp(log_temperature) + offset, labels)

    solution = optimize.minimize_scalar(compute_loss, bounds=_PARAMETER_BOUNDS, options={"xatol": 1e-3})
    return float(np.exp(solution.x))


def _compute_smoothed_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns the cross-entropy with label smoothing of 1 / (images + 2), as in Platt scaling.

    Without smoothing, a small set with no errors would drive the temperature to its lower bound.
    """
    smoothing = 1 / (len(labels) + 2)
    log_probabilities = special.log_softmax(logits, axis=1)
    mean_log_likelihood = log_probabilities[np.arange(len(labels)), labels].mean()
    return float(-(1 - smoothing) * mean_log_likelihood - smoothing * log_probabilities.mean())
