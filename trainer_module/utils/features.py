"""Standardizes pretrained features. Imports no TensorFlow."""

import numpy as np


def compute_feature_scale(features: np.ndarray) -> np.ndarray:
    """Returns each column's standard deviation, plus terms that limit the amplification of an almost constant one."""
    deviation = features.std(0)
    return deviation + 0.1 * deviation.mean() + 1e-6


def standardize_features(features: np.ndarray) -> np.ndarray:
    """Scales each column to zero mean and about unit variance."""
    return (features - features.mean(0)) / compute_feature_scale(features)
