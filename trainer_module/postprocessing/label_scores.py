"""Scores each image's label against the most probable other class, for the label audit."""

import numpy as np

from trainer_module.postprocessing.calibration import Calibration, fit_temperature
from trainer_module.utils.features import compute_feature_scale

# For each image: the probability of its label (NaN if it has no score), the index of the most probable other class,
# and the probability of that class.
LABEL_SCORE_DTYPE = np.dtype(
    [("label_probability", "<f4"), ("alternative_class", "<i4"), ("alternative_probability", "<f4")]
)

_FOLD_COUNT = 5
_MAX_PCA_COMPONENTS = 256
_MAX_FIT_IMAGES = 10_000
_MAX_CALIBRATION_IMAGES = 2000
_INVERSE_REGULARIZATION = 0.01
_MIN_LOG_PROBABILITY = -30


def compute_label_scores(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns a LABEL_SCORE_DTYPE row per image.

    `labels` are column indices of `probabilities`, or -1 for a class that the model does not have.
    """
    rows = np.arange(len(labels))
    has_class = labels >= 0
    other_probabilities = probabilities.copy()
    other_probabilities[rows[has_class], labels[has_class]] = -1
    scores = np.zeros(len(labels), LABEL_SCORE_DTYPE)
    scores["label_probability"] = np.where(has_class, probabilities[rows, labels], np.nan)
    scores["alternative_class"] = other_probabilities.argmax(1)
    scores["alternative_probability"] = other_probabilities.max(1)
    return scores


def cross_validate_label_scores(
    features: np.ndarray, labels: np.ndarray, group_ids: np.ndarray, class_count: int
) -> np.ndarray:
    """Returns out-of-fold label scores from a logistic regression on `features`.

    Images with the same value in `group_ids` are in the same fold, so no model can have memorized a label that it
    scores. An image has no score if the other folds lack its class or have only one class.
    """
    from sklearn.linear_model import LogisticRegression

    reduced_features = _reduce_dimensions(features)
    fold_ids = np.unique(group_ids, return_inverse=True)[1] % _FOLD_COUNT
    scores = np.zeros(len(labels), LABEL_SCORE_DTYPE)
    scores["label_probability"] = np.nan
    for fold_id in np.unique(fold_ids):
        train_rows = np.flatnonzero(fold_ids != fold_id)[:_MAX_FIT_IMAGES]
        if len(set(labels[train_rows])) < 2:
            continue
        model = LogisticRegression(C=_INVERSE_REGULARIZATION, tol=1e-2, max_iter=40)
        model.fit(reduced_features[train_rows], labels[train_rows])

        fold_rows = np.flatnonzero(fold_ids == fold_id)
        fold_labels = labels[fold_rows]
        log_probabilities = model.predict_log_proba(reduced_features[fold_rows])
        logits = np.full((len(fold_rows), class_count), _MIN_LOG_PROBABILITY, np.float32)
        logits[:, model.classes_] = np.maximum(log_probabilities, _MIN_LOG_PROBABILITY)
        temperature = fit_temperature(logits[:_MAX_CALIBRATION_IMAGES], fold_labels[:_MAX_CALIBRATION_IMAGES])
        probabilities = Calibration(temperature, np.zeros(1), len(fold_rows)).compute_probabilities(logits)
        scorable_labels = np.where(np.isin(fold_labels, model.classes_), fold_labels, -1)
        scores[fold_rows] = compute_label_scores(probabilities, scorable_labels)
    return scores


def _reduce_dimensions(features: np.ndarray) -> np.ndarray:
    """Standardizes `features` and projects them with PCA. It works in blocks, as they may be memory-mapped."""
    from sklearn.decomposition import PCA

    sample = features[:_MAX_FIT_IMAGES]
    mean = sample.mean(0)
    scale = compute_feature_scale(sample)
    pca = PCA(min(_MAX_PCA_COMPONENTS, *sample.shape), svd_solver="randomized", iterated_power=2, random_state=0)
    pca.fit((sample - mean) / scale)
    blocks = (features[start : start + _MAX_FIT_IMAGES] for start in range(0, len(features), _MAX_FIT_IMAGES))
    return np.concatenate([pca.transform((block - mean) / scale) for block in blocks])
