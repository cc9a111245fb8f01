"""Out-of-distribution (OOD) detection in a model's feature space.

An image's OOD score is the cosine distance from its centered features to the nearest k-means centroid of the training
features. This follows Sun et al. (2022), who use the nearest training images in place of centroids.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

# The expected fraction of in-distribution images whose score exceeds the threshold.
OOD_FALSE_POSITIVE_RATE = 0.03
_MAX_CLUSTERS = 128
_MIN_IMAGES_PER_CLUSTER = 8
_KMEANS_ITERATIONS = 5


class OodDetector(NamedTuple):
    """Flags an image whose OOD score exceeds `threshold`.

    The `ops` parameter of its methods is `numpy` for arrays, or `keras.ops` for tensors.

    Attributes:
        mean: The mean of the training features.
        centroids: Unit vectors of shape [clusters, features].
    """

    mean: np.ndarray
    centroids: np.ndarray
    threshold: float

    def normalize_features(self, features: Any, ops: Any = np) -> Any:
        """Centers each row of `features` on `mean`, and scales it to unit length."""
        centered_features = features - self.mean
        squared_norms = ops.sum(centered_features * centered_features, axis=1, keepdims=True)
        return centered_features / ops.sqrt(squared_norms + 1e-12)

    def compute_ood_scores(self, features: Any, ops: Any = np) -> Any:
        """Returns each row's cosine distance to the nearest centroid, from 0 to 2."""
        return 1 - ops.max(self.normalize_features(features, ops) @ self.centroids.T, axis=1)

    @classmethod
    def fit(cls, train_features: np.ndarray, held_out_features: np.ndarray) -> Self:
        """Clusters `train_features`, which must be in random order, and sets the threshold on `held_out_features`.

        The threshold is the conformal quantile of the held-out scores for OOD_FALSE_POSITIVE_RATE.
        """
        detector = cls(mean=train_features.mean(0), centroids=train_features[:0], threshold=0)
        detector = detector._replace(centroids=_fit_centroids(detector.normalize_features(train_features)))
        scores = np.sort(detector.compute_ood_scores(held_out_features))
        rank = min(math.ceil((len(scores) + 1) * (1 - OOD_FALSE_POSITIVE_RATE)), len(scores))
        return detector._replace(threshold=float(scores[rank - 1]))


def _fit_centroids(unit_vectors: np.ndarray) -> np.ndarray:
    """Runs spherical k-means, initialized with the first rows of `unit_vectors`."""
    import faiss

    vectors = np.ascontiguousarray(unit_vectors, np.float32)
    cluster_count = int(np.clip(len(vectors) // _MIN_IMAGES_PER_CLUSTER, 1, _MAX_CLUSTERS))
    kmeans = faiss.Kmeans(
        vectors.shape[1],
        cluster_count,
        niter=_KMEANS_ITERATIONS,
        spherical=True,
        min_points_per_centroid=1,  # Faiss otherwise prints a warning below 39.
    )
    kmeans.train(vectors, init_centroids=vectors[:cluster_count])
    return np.asarray(kmeans.centroids)
