import pandas as pd
import pytest

from components.gate.model_analysis import compute_class_metrics, compute_metrics
from components.gate.schemas import ClassMetrics


@pytest.mark.filterwarnings("error::UserWarning")
def test_class_metrics_are_none_where_undefined():
    labels = pd.Series(["cat", "cat", "cat", "dog"])
    predicted_labels = pd.Series(["cat", "cat", "bird", "cat"])
    assert compute_class_metrics(labels, predicted_labels, pd.Series([1.0] * 4)) == [
        ClassMetrics(name="bird", images=0, precision=0, recall=None, f1=None),
        ClassMetrics(name="cat", images=3, precision=2 / 3, recall=2 / 3, f1=2 / 3),
        ClassMetrics(name="dog", images=1, precision=None, recall=0, f1=0),
    ]


@pytest.mark.filterwarnings("error::UserWarning")
def test_class_metrics_do_not_warn_with_one_image_per_class():
    labels = pd.Series([f"class{index}" for index in range(1000)])
    assert [metrics.recall for metrics in compute_class_metrics(labels, labels, None)] == [1] * 1000


def test_duplicates_are_counted_but_share_one_weight(tmp_path):
    predictions = pd.DataFrame(
        {
            "label": ["cat"] * 5 + ["dog"],
            "predicted": ["cat", "dog", "dog", "dog", "cat", "dog"],
            "weight": [0.25] * 4 + [1.0] * 2,
            "confidence": 0.75,
            "unfamiliar": None,
        }
    )
    metrics = compute_metrics(predictions, pd.DataFrame({"site": ["a"] * 6}), tmp_path, [])
    assert (metrics.images, metrics.accuracy, metrics.calibration_error) == (6, 0.75, 0)
    assert (metrics.classes[0].images, metrics.classes[0].recall) == (5, 0.625)
    assert (metrics.slices[0].images, metrics.slices[0].accuracy) == (6, 0.75)
    assert ("cat", "dog", 3) in metrics.confusion
