"""Runs the gate night after night in memory, and keeps the state that the serving directory would keep.

The benchmarks use it too. A model is a function from an array of image indices to its `ModelOutputs`.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from components.gate.config import GateConfig
from components.gate.history import ReleaseHistory
from components.gate.inputs import GateContext, GateInputs, HeldOutImages, ModelOutputs
from components.gate.sample import Sample
from components.gate.verdict import compute_verdict
from tests.components.gate.simulation import compute_model_correlation

_TEST_PERIOD = 5


@dataclass(frozen=True)
class ImageStream:
    """Every image that will ever arrive, in order. One in five is a test image."""

    labels: np.ndarray
    arrival_nights: np.ndarray

    @property
    def is_test(self):
        return np.arange(len(self.labels)) % _TEST_PERIOD == 0


class NightlyGate:
    def __init__(self, stream, champion):
        """`champion` is released on night 0. If it is None, nothing is serving."""
        self.stream = stream
        self.champion = champion
        self._release_night = 0
        self._try_number = 0
        self._history = ReleaseHistory.create_empty(int(stream.is_test.sum()))

    def submit(self, candidate, night, **context_fields):
        """Gates `candidate` on the images up to `night`, releases it if it passes, and returns the VerdictResult."""
        self._try_number += 1
        stream = self.stream
        has_arrived = stream.arrival_nights <= night
        test_rows = np.flatnonzero(stream.is_test & has_arrived)
        history_mask = has_arrived[stream.is_test]
        inputs = GateInputs(
            labels=stream.labels[test_rows],
            candidate=candidate(test_rows),
            champion=self.champion(test_rows) if self.champion else None,
            usable_mask=np.ones(len(test_rows), bool),
            sample=Sample.from_groups(test_rows),
            arrivals=stream.arrival_nights[test_rows],
            history=self._history.select_rows(history_mask),
            held_out_images=self._build_held_out_images(candidate, has_arrived) if self.champion else None,
        )
        has_new_data = bool((stream.arrival_nights[has_arrived] > self._release_night).any())
        context = GateContext(try_number=self._try_number, has_new_training_data=has_new_data, **context_fields)
        result = compute_verdict(inputs, context, [], GateConfig())
        if result.verdict.status == "passed":
            self.champion = candidate
            self._release_night = night
            self._try_number = 0
            self._history = (result.history or ReleaseHistory.create_empty(len(test_rows))).expand_rows(history_mask)
        return result

    def _build_held_out_images(self, candidate, has_arrived):
        stream = self.stream
        is_new = stream.arrival_nights > self._release_night
        rows = np.flatnonzero(has_arrived & (stream.is_test | is_new))
        champion_outputs = self.champion(rows)
        return HeldOutImages(
            paths=rows.astype(str),
            labels=stream.labels[rows],
            group_ids=rows,
            is_new=is_new[rows],
            arrivals=stream.arrival_nights[rows],
            is_test=stream.is_test[rows],
            champion_labels=champion_outputs.predicted_labels,
            label_probabilities=champion_outputs.get_label_probabilities(stream.labels[rows]),
            candidate_labels=candidate(rows).predicted_labels,
        )


class SyntheticTask:
    """Images of varied difficulty, and models of known accuracy that disagree as `simulation.py` describes."""

    def __init__(self, rng, test_counts, class_count=2):
        """`test_counts` has the number of test images on each night, from night 0."""
        self.rng = rng
        image_count = int(_TEST_PERIOD * test_counts[-1])
        self.classes = [f"class{index}" for index in range(class_count)]
        self.label_indices = rng.integers(class_count, size=image_count)
        self._confused_indices = (self.label_indices + rng.integers(1, class_count, image_count)) % class_count
        self._difficulty = rng.normal(size=image_count)
        arrival_nights = np.searchsorted(_TEST_PERIOD * np.asarray(test_counts), np.arange(image_count), "right")
        self.stream = ImageStream(np.array(self.classes, object)[self.label_indices], arrival_nights)

    def sample_model(self, accuracy):
        """Returns a calibrated model. `accuracy` is its probability of being correct, for all images or for each."""
        correlation = compute_model_correlation()
        noise = self.rng.normal(size=len(self._difficulty))
        margins = special.ndtri(accuracy) + correlation**0.5 * self._difficulty + (1 - correlation) ** 0.5 * noise
        class_names = np.array(self.classes, object)

        def predict(rows):
            label_probabilities = special.expit(2 * margins[rows])
            probabilities = np.full((len(rows), len(self.classes)), 1e-6)
            probabilities[np.arange(len(rows)), self.label_indices[rows]] = label_probabilities
            probabilities[np.arange(len(rows)), self._confused_indices[rows]] = 1 - label_probabilities
            return ModelOutputs(self.classes, class_names[probabilities.argmax(1)], probabilities)

        return predict
