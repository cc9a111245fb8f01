"""Tests the probabilities as they are served. The other tests recalibrate them first, so they cannot see this."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from components.gate.config import GateConfig
from components.gate.inputs import GateInputs
from components.gate.metrics import BRIER_PSEUDO_GAIN, compute_squared_errors, select_calibration_rows, to_logits

# The tolerated excess Brier score, as a multiple of gate.margin.
_MARGIN_MULTIPLE = 1.5
_MAX_LOG_TEMPERATURE = 5
_LOG_TEMPERATURE_TOLERANCE = 0.05


@dataclass(frozen=True)
class Miscalibration:
    brier_excess: float  # The part of the candidate's Brier score that a better temperature would remove.
    mean_confidence: float  # Of its most probable class.
    accuracy: float  # Of the same class.


def find_miscalibration(inputs: GateInputs, classes: list[str], config: GateConfig) -> Miscalibration | None:
    """Returns the candidate's miscalibration on `classes` if it significantly exceeds the champion's, or 0."""
    label_indices = inputs.get_label_indices(classes)
    row_mask = inputs.usable_mask & (label_indices >= 0)
    if not row_mask.any():
        return None
    label_indices = label_indices[row_mask]
    sample = inputs.sample.select_rows(row_mask)
    margin = _MARGIN_MULTIPLE * config.margin
    probabilities = inputs.candidate.renormalize_probabilities(classes, row_mask)
    excess = _compute_brier_excess(probabilities, label_indices, sample.weights)
    if sample.compute_mean(excess) <= margin:
        return None
    regression = excess
    if inputs.champion:
        champion_probabilities = inputs.champion.renormalize_probabilities(classes, row_mask)
        regression = excess - _compute_brier_excess(champion_probabilities, label_indices, sample.weights)
    if sample.build_score_test(regression, BRIER_PSEUDO_GAIN).compute_p_value(margin) > config.alpha:
        return None
    return Miscalibration(
        brier_excess=sample.compute_mean(excess),
        mean_confidence=sample.compute_mean(probabilities.max(1)),
        accuracy=sample.compute_mean(probabilities.argmax(1) == label_indices),
    )


def _compute_brier_excess(probabilities: np.ndarray, label_indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns each image's Brier score minus its score at the best temperature."""
    rows = select_calibration_rows(len(label_indices))
    logits = to_logits(probabilities[rows])

    def compute_mean_score(log_temperature: float) -> float:
        scaled_probabilities = special.softmax(logits * np.exp(-log_temperature), axis=1)
        return np.average(compute_squared_errors(scaled_probabilities, label_indices[rows]), weights=weights[rows])

    log_temperature = optimize.minimize_scalar(
        compute_mean_score,
        bounds=(-_MAX_LOG_TEMPERATURE, _MAX_LOG_TEMPERATURE),
        options={"xatol": _LOG_TEMPERATURE_TOLERANCE},
    ).x
    all_logits = np.log(np.maximum(probabilities, np.finfo(np.float32).tiny)) * np.float32(np.exp(-log_temperature))
    best_scores = compute_squared_errors(special.softmax(all_logits, axis=1), label_indices)
    return compute_squared_errors(probabilities, label_indices) - best_scores
