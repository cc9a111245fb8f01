from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from components.findings import DataSummary
from components.gate.schemas import ClassMetrics
from components.registry.recipe_choice import RecipeCandidate, RecipeChoice
from components.report.diagnosis import diagnose_model
from tests.helpers import make_metrics, make_release_record


def diagnose(dog_recall, image_count=400, image_size=(300, 300), **record_changes):
    """Returns the messages by kind, for a model with 90% validation accuracy that gets every test cat right."""
    record = make_release_record(1, config={"preprocess": {"size": 168}}, **record_changes)
    half = image_count // 2
    classes = [
        ClassMetrics(name=name, images=half, precision=1, recall=recall, f1=1)
        for name, recall in (("cat", 1), ("dog", dog_recall))
    ]
    record.evaluation.metrics = make_metrics(images=image_count, classes=classes)
    predictions = SimpleNamespace(
        read_metadata=lambda: SimpleNamespace(classes=["cat", "dog"]),
        read_probabilities=lambda: np.eye(2)[(np.arange(image_count) >= image_count - half * dog_recall).astype(int)],
        read_rows=lambda: pd.DataFrame({"label": ["cat"] * half + ["dog"] * half}),
    )
    data = DataSummary(counts={"validation": image_count})
    return {finding.kind: finding.message for finding in diagnose_model(record, data, predictions, image_size)}


def test_gap_to_test_names_the_class_to_photograph():
    message = diagnose(dog_recall=0.2)["generalization_gap"]
    assert "90.0% on validation but 60.0% on test" in message
    assert "Photograph dog next" in message


@pytest.mark.parametrize(("dog_recall", "image_count"), [(0.7, 4000), (0.4, 20)])
def test_small_or_uncertain_gap_is_not_reported(dog_recall, image_count):
    assert diagnose(dog_recall, image_count) == {}


def test_gap_to_cluster_folds_is_reported_when_test_resembles_validation():
    choice = RecipeChoice(
        candidate=RecipeCandidate(name="", recipe="photos"),
        training_images=1,
        class_count=2,
        scored_images=600,
        random_fold_accuracy=0.9,
        cluster_fold_accuracy=0.5,
        most_affected_classes=["cat"],
    )
    assert "Photograph cat next" in diagnose(0.8, recipe_choice=choice)["generalization_gap"]


@pytest.mark.parametrize(
    ("image_size", "expected_option"), [((1536, 1536), "preprocess.size=768`"), ((4000, 1000), "size=[256,1024]")]
)
def test_weak_model_on_large_images_gets_a_larger_size(image_size, expected_option):
    assert expected_option in diagnose(0.2, image_size=image_size)["downscaled"]
    assert "downscaled" not in diagnose(0.9, image_size=image_size)
