"""A model's predictions for one batch of images. Imports neither Beam nor pandas, so that `predict` starts quickly."""

import statistics
import timeit
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from trainer_module.export.inference import Classifier
from trainer_module.input.feature_cache import FeatureCache

_LATENCY_SAMPLE_COUNT = 9


@dataclass(frozen=True)
class PredictionBatch:
    """A model's outputs and decisions, in the order of the images."""

    classes: list[str]
    probabilities: np.ndarray  # Shape (image count, class count).
    label_indices: np.ndarray  # The class that the decision rule selects, which need not be the most probable.
    # Whether each image is out-of-distribution, or None if the model has no detector. Named as in the model's output.
    unfamiliar: list[bool | None]

    @classmethod
    def from_outputs(cls, classifier: Classifier, outputs: dict[str, np.ndarray]) -> "PredictionBatch":
        """Applies the classifier's decision rule to the `outputs` of its serving signature."""
        probabilities = outputs["probabilities"]
        ood_flags = outputs["unfamiliar"].tolist() if "unfamiliar" in outputs else [None] * len(probabilities)
        label_indices = classifier.decision_matrices.compute_class_scores(probabilities).argmax(1)
        return cls(classifier.classes, probabilities, label_indices, ood_flags)

    @property
    def labels(self) -> list[str]:
        """The predicted class name of each image."""
        return [self.classes[index] for index in self.label_indices]

    @property
    def confidences(self) -> list[float]:
        """The probability of each image's predicted label."""
        return self.probabilities[np.arange(len(self.label_indices)), self.label_indices].tolist()


def measure_latency_ms(classifier: Classifier, image: bytes) -> float:
    """Returns the median time to classify one encoded image on this machine."""
    durations = timeit.repeat(lambda: classifier.compute_probabilities([image]), number=1, repeat=_LATENCY_SAMPLE_COUNT)
    return 1000 * statistics.median(durations)


def predict_batch(classifier: Classifier, images: Iterable[bytes]) -> PredictionBatch:
    """Classifies encoded images."""
    return PredictionBatch.from_outputs(classifier, classifier.compute_outputs(images))


def predict_batch_cached(classifier: Classifier, images: list[bytes], feature_cache: FeatureCache) -> PredictionBatch:
    """Returns the same as `predict_batch`, but computes features only for the images that `feature_cache` lacks."""
    features = feature_cache.get_or_compute(images, classifier.compute_features)
    return PredictionBatch.from_outputs(classifier, classifier.classify_features(features))
