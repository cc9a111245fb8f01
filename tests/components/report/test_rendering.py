from components.gate.schemas import ClassMetrics
from components.report.rendering import build_confusion_matrix, describe_overfitting
from tests.helpers import make_epoch_summary, make_metrics


def test_describe_overfitting_is_empty_while_validation_loss_falls():
    assert describe_overfitting([make_epoch_summary(1.0), make_epoch_summary(0.8, loss=0.7)]) == ""


def test_describe_overfitting_names_epoch_with_lowest_validation_loss():
    history = [make_epoch_summary(1.0), make_epoch_summary(0.6, loss=0.5), make_epoch_summary(0.9, loss=0.1)]
    assert "lowest in epoch 2" in describe_overfitting(history)


def test_describe_overfitting_reports_accuracy_gap():
    assert "99%" in describe_overfitting([make_epoch_summary(accuracy=0.99, validation_accuracy=0.7)])


def test_large_confusion_matrix_keeps_most_confused_classes():
    classes = [ClassMetrics(name=f"c{index:03}", images=9, precision=1, recall=1, f1=1) for index in range(300)]
    matrix = build_confusion_matrix(make_metrics(classes=classes, confusion=[("c000", "c000", 9), ("c299", "c250", 4)]))
    assert len(matrix.classes) == 100
    assert {"c299", "c250"} <= set(matrix.classes)
    assert matrix.top_errors == [("c299", "c250", 4)]
