"""Weights the features of two backbones, because which one suits a dataset is not known in advance."""

import numpy as np

from trainer_module.training.cluster_folds import Folds

_SECOND_BACKBONE_FRACTIONS = (0.5, 0.25, 0.75, 0.9, 0.001, 0.999)


def compute_backbone_scales(features: np.ndarray, folds: Folds, second_start: int) -> np.ndarray:
    """Returns the scale per feature that minimizes a ridge regression's loss on `folds`.

    Args:
        features: The standardized features of the images in `folds`.
        folds: With no class in both of them, the two backbones get the same weight.
        second_start: The index of the second backbone's first feature.
    """
    is_second_backbone = np.arange(features.shape[1]) >= second_start
    candidate_scales = [
        np.sqrt(2 * np.where(is_second_backbone, fraction, 1 - fraction), dtype=np.float32)
        for fraction in _SECOND_BACKBONE_FRACTIONS
    ]
    if not folds.is_scorable.any():
        return candidate_scales[0]
    return min(
        candidate_scales, key=lambda scales: folds.score_logits(folds.compute_ridge_logits(features * scales)).loss
    )
