"""Measures the gate on real photos, with logistic regressions on the frozen features of the `photos` recipe."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from scipy import special
from sklearn.linear_model import LogisticRegression

from benchmarks.measure import BenchmarkConfig, BenchmarkResults, measure_visiongate
from components.gate.config import GateConfig
from components.gate.inputs import GateContext, ModelOutputs
from components.gate.verdict import compute_verdict
from tests.components.gate.nightly_gate import ImageStream, NightlyGate
from tests.components.gate.simulation import build_gate_inputs
from trainer_module.export.inference import Classifier

INITIAL_IMAGE_COUNT = 300
NIGHTLY_IMAGE_COUNT = 60
NIGHT_COUNT = 30
LABEL_NOISE_START_INDEX = 900
LABEL_NOISE_RATE = 0.3
HOLDOUT_IMAGE_COUNT = 431
DOUBLING_TEST_IMAGE_COUNT = 400
PCA_COMPONENT_COUNT = 256


@dataclass(frozen=True)
class FeatureDataset:
    features: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_directory(cls, photo_directory: Path, project_directory: Path) -> Self:
        """Trains the `photos` recipe in `project_directory`, and extracts every photo's backbone features."""
        measure_visiongate("run", "--data", photo_directory, "--recipe=photos", cwd=project_directory)
        files = sorted(photo_directory.glob("*/*/*"))
        model = Classifier(project_directory / "workspace/serving/classifier/1")
        features = model.compute_features([file.read_bytes() for file in files])[:, 0]
        return cls.from_features(features, np.array([file.parent.name for file in files], object))

    @classmethod
    def from_features(cls, features: np.ndarray, labels: np.ndarray) -> Self:
        """Keeps the leading principal components, which need no labels, so that hundreds of fits are fast."""
        standardized_features = (features - features.mean(0)) / features.std(0)
        components = np.linalg.svd(standardized_features, full_matrices=False)[2][:PCA_COMPONENT_COUNT]
        return cls(standardized_features @ components.T, labels)

    def fit_model(self, rows: np.ndarray, labels: np.ndarray) -> LogisticRegression:
        return LogisticRegression(C=0.02, max_iter=300, tol=1e-3).fit(self.features[rows], labels)

    def compute_outputs(self, model: LogisticRegression, rows: np.ndarray, temperature: float = 1) -> ModelOutputs:
        logits = model.decision_function(self.features[rows]) / temperature
        probabilities = special.softmax(logits, axis=1).astype(np.float32)
        return ModelOutputs(list(model.classes_), model.classes_[logits.argmax(1)], probabilities)

    def compute_accuracy(self, model: LogisticRegression, rows: np.ndarray) -> float:
        return float(model.score(self.features[rows], self.labels[rows]))


def measure_data_doubling(
    dataset: FeatureDataset, champion_image_count: int, trial_count: int = 20
) -> dict[str, float]:
    """Returns how often the gate passes a candidate with twice the training data, or with only a new temperature."""
    context = GateContext(config_changes=("train.epochs",))
    results = []
    for seed in range(trial_count):
        rows = np.random.default_rng(seed).permutation(len(dataset.labels))
        test_rows = rows[:DOUBLING_TEST_IMAGE_COUNT]
        candidate_rows = rows[DOUBLING_TEST_IMAGE_COUNT:][: 2 * champion_image_count]
        champion_rows = candidate_rows[:champion_image_count]
        candidate = dataset.fit_model(candidate_rows, dataset.labels[candidate_rows])
        champion = dataset.fit_model(champion_rows, dataset.labels[champion_rows])
        champion_outputs = dataset.compute_outputs(champion, test_rows)
        candidate_outputs = [
            dataset.compute_outputs(candidate, test_rows),
            *(dataset.compute_outputs(champion, test_rows, temperature) for temperature in (0.2, 0.5, 2, 5)),
        ]
        inputs = [
            build_gate_inputs(dataset.labels[test_rows], outputs, champion_outputs) for outputs in candidate_outputs
        ]
        has_passed = [compute_verdict(entry, context, [], GateConfig()).verdict.status == "passed" for entry in inputs]
        gain = dataset.compute_accuracy(candidate, test_rows) - dataset.compute_accuracy(champion, test_rows)
        results.append([has_passed[0], any(has_passed[1:]), gain])
    names = ["twice the data shown better", "another temperature promoted", "gain"]
    return dict(zip(names, np.mean(results, 0).tolist(), strict=True))


def replay_nightly_runs(dataset: FeatureDataset, seed: int, has_label_noise: bool) -> dict[str, float]:
    """Adds photos each night, of which a fifth are test images. Accuracy is on a holdout set that no run sees."""
    rng = np.random.default_rng(seed)
    holdout_rows, stream_rows = np.split(rng.permutation(len(dataset.labels)), [HOLDOUT_IMAGE_COUNT])
    labels = dataset.labels[stream_rows]
    indices = np.arange(len(stream_rows))
    noise_mask = has_label_noise & (indices >= LABEL_NOISE_START_INDEX) & (rng.random(len(labels)) < LABEL_NOISE_RATE)
    labels = np.where(noise_mask, rng.choice(np.unique(labels), len(labels)), labels)
    arrival_nights = np.maximum((indices - INITIAL_IMAGE_COUNT) // NIGHTLY_IMAGE_COUNT + 1, 0)
    stream = ImageStream(labels, arrival_nights)

    def train_model(night: int) -> LogisticRegression:
        training_mask = ~stream.is_test & (arrival_nights <= night)
        return dataset.fit_model(stream_rows[training_mask], labels[training_mask])

    def wrap_model(model: LogisticRegression) -> Callable[[np.ndarray], ModelOutputs]:
        return lambda rows: dataset.compute_outputs(model, stream_rows[rows])

    candidate = train_model(0)
    gate = NightlyGate(stream, wrap_model(candidate))
    held_count = 0
    release_accuracies = [dataset.compute_accuracy(candidate, holdout_rows)]
    for night in range(1, NIGHT_COUNT + 1):
        candidate = train_model(night)
        verdict = gate.submit(wrap_model(candidate), night).verdict
        held_count += bool(verdict.holds)
        if verdict.status == "passed":
            release_accuracies.append(dataset.compute_accuracy(candidate, holdout_rows))
    return {
        "releases": len(release_accuracies) - 1,
        "held": held_count,
        "final": release_accuracies[-1],
        "best": max(release_accuracies),
        "always": dataset.compute_accuracy(candidate, holdout_rows),  # If every candidate were released.
    }


def measure_gate_on_photos(config: BenchmarkConfig) -> BenchmarkResults:
    """Yields the gate's power on doubled data, and the mean result of a month of nightly runs."""
    dataset = FeatureDataset.from_directory(config.photos_directory, config.scratch_directory)
    for image_count in (250, 500, 1000):
        yield {"training photos": image_count} | measure_data_doubling(dataset, image_count)
    for has_label_noise in (False, True):
        replays = pd.DataFrame(replay_nightly_runs(dataset, seed, has_label_noise) for seed in range(10))
        yield {"label noise": has_label_noise} | replays.mean().to_dict()
