"""Validation that a background cannot fool: two folds that keep look-alike images together.

Under random folds, a model that recognizes each class's backgrounds scores as well as one that recognizes the objects.
Imports no TensorFlow.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, optimize, special
from scipy.cluster import hierarchy

# Folds can rank models if they are this far from the accuracy of a constant prediction to a perfect one.
_MIN_SKILL = 0.15
_SMALL_CLUSTER_IMAGES = 8
_RIDGE_PENALTIES = (0.03, 0.3, 3)  # Per standardized feature.
_RIDGE_LOGIT_SCALE = 8  # It brings the best temperature of a regression on one-hot labels near 1.


class HeldOutScore(NamedTuple):
    """A model's result on held-out images. Means are weighted by `weights`, which sum to 1."""

    losses: np.ndarray  # Each image's Brier score, after temperature scaling.
    is_correct: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_logits(cls, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Self:
        """Refits the temperature and each class's mean logit, so that a model gains nothing from its calibration."""
        weights = weights / weights.sum()
        targets = np.eye(logits.shape[1])[labels]
        centered_logits = logits - weights @ logits
        log_priors = np.log(weights @ targets + 1e-9)

        def compute_probabilities(log_scale: float) -> np.ndarray:
            return special.softmax(centered_logits * np.exp(log_scale) + log_priors, 1)

        def compute_losses(log_scale: float) -> np.ndarray:
            return ((compute_probabilities(log_scale) - targets) ** 2).sum(1)

        log_scale = optimize.minimize_scalar(
            lambda x: compute_losses(x) @ weights, bounds=(-3, 3), options={"xatol": 0.02}
        ).x
        return cls(compute_losses(log_scale), compute_probabilities(log_scale).argmax(1) == labels, weights)

    @property
    def loss(self) -> float:
        return float(self.losses @ self.weights)

    @property
    def accuracy(self) -> float:
        return float(self.is_correct @ self.weights)

    def is_better_than(self, other: "HeldOutScore", standard_errors: float) -> bool:
        """Returns whether the loss is lower by that many standard errors of the paired difference."""
        gains = other.losses - self.losses
        mean_gain = gains @ self.weights
        return bool(mean_gain > standard_errors * np.linalg.norm((gains - mean_gain) * self.weights))


@dataclass(frozen=True)
class Folds:
    """Two folds of labeled images, each of which is predicted by a model that is fitted on the other.

    Attributes:
        labels: Each image's class index.
        weights: Each image's weight in fitting and scoring.
        is_second: Whether each image is in the second fold.
    """

    labels: np.ndarray
    weights: np.ndarray
    is_second: np.ndarray

    @classmethod
    def from_clusters(
        cls, labels: np.ndarray, weights: np.ndarray, group_ids: np.ndarray, feature_sets: list[np.ndarray]
    ) -> Self:
        """Returns folds of large clusters, or of small ones if none of `feature_sets` can predict those.

        The clusters are of all the sets joined, because folds are hardest for the features that define them.
        Large clusters fail where all classes share a few settings. A setting is then in the first fold for one class
        and in the second for another, so every model is misled.
        """
        features = np.concatenate(feature_sets, 1)
        folds = cls(labels, weights, split_by_cluster(labels, group_ids, features))
        if folds.is_scorable.any() and any(map(folds._is_predictable, feature_sets)):
            return folds
        return cls(labels, weights, split_by_cluster(labels, group_ids, features, _SMALL_CLUSTER_IMAGES))

    def _is_predictable(self, features: np.ndarray) -> bool:
        score = self.score_logits(self.compute_ridge_logits(features))
        constant_accuracy = np.bincount(self.labels[self.is_scorable], score.weights).max()
        return score.accuracy - constant_accuracy >= _MIN_SKILL * (1 - constant_accuracy)

    @property
    def is_scorable(self) -> np.ndarray:
        """Whether each image's class is in both folds."""
        return np.isin(self.labels, np.intersect1d(self.labels[self.is_second], self.labels[~self.is_second]))

    def score_logits(self, logits: np.ndarray, rows: np.ndarray | bool = True) -> HeldOutScore:
        """Scores the out-of-fold `logits` of every image, or only of those where the mask `rows` is true."""
        rows = self.is_scorable & rows
        return HeldOutScore.from_logits(logits[rows], self.labels[rows], self.weights[rows])

    def compute_ridge_logits(self, features: np.ndarray) -> np.ndarray:
        """Returns the out-of-fold logits of a ridge regression on standardized `features`, at its best penalty."""
        targets = np.eye(self.labels.max() + 1)[self.labels]
        logits = np.zeros((len(_RIDGE_PENALTIES), *targets.shape))
        for is_fitted in (self.is_second, ~self.is_second):
            weights = self.weights[is_fitted] / self.weights[is_fitted].mean()
            centered_features = features - np.average(features[is_fitted], 0, weights).astype(np.float32)
            mean_target = np.average(targets[is_fitted], 0, weights)
            kernel = centered_features @ centered_features[is_fitted].T / features.shape[1]
            for index, penalty in enumerate(_RIDGE_PENALTIES):
                coefficients = linalg.solve(
                    kernel[is_fitted] + np.diag(penalty / weights), targets[is_fitted] - mean_target
                )
                logits[index, ~is_fitted] = _RIDGE_LOGIT_SCALE * (kernel[~is_fitted] @ coefficients + mean_target)
        return min(logits, key=lambda candidate: self.score_logits(candidate).loss)


def split_by_cluster(
    labels: np.ndarray, group_ids: np.ndarray, features: np.ndarray | None, max_cluster_size: float = np.inf
) -> np.ndarray:
    """Returns `Folds.is_second`, which is equal within a group.

    Each class is divided along Ward clusters of the standardized `features`, or without them, at random. Clustering
    takes quadratic time and memory.
    """
    _, first_rows, group_indices = np.unique(group_ids, return_index=True, return_inverse=True)
    group_sizes = np.bincount(group_indices)
    is_second = np.zeros(len(group_sizes), bool)
    for label in np.unique(labels[first_rows]):
        groups = np.flatnonzero(labels[first_rows] == label)
        cluster_ids = np.arange(len(groups))
        if features is not None and len(groups) > 1:
            group_features = np.stack([features[group_indices == group].mean(0) for group in groups])
            sizes = group_sizes[groups]
            # Two thirds, so that no fold is only a few outliers.
            cluster_ids = _cluster_groups(group_features, sizes, min(max_cluster_size, sizes.sum() * 2 / 3))
        cluster_sizes = np.bincount(cluster_ids, group_sizes[groups])
        fold_sizes = np.array([0.0, 0.0])
        fold_sizes[label % 2] = 0.5  # Alternates which fold gets the largest cluster.
        for cluster_id in np.argsort(-cluster_sizes, kind="stable"):
            is_second[groups[cluster_ids == cluster_id]] = fold_sizes.argmin()
            fold_sizes[fold_sizes.argmin()] += cluster_sizes[cluster_id]
    return is_second[group_indices]


def _cluster_groups(features: np.ndarray, sizes: np.ndarray, max_size: float) -> np.ndarray:
    """Returns a cluster id per row: each is a largest subtree of Ward's that is one row, or at most `max_size`."""
    cluster_ids = np.zeros(len(features), int)
    pending_nodes = [hierarchy.to_tree(hierarchy.linkage(features, "ward"))]
    while pending_nodes:
        node = pending_nodes.pop()
        rows = node.pre_order()
        if node.is_leaf() or sizes[rows].sum() <= max_size:
            cluster_ids[rows] = cluster_ids.max() + 1
        else:
            pending_nodes += [node.left, node.right]
    return cluster_ids - 1
