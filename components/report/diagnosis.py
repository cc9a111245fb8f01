"""Findings on why a model is worse than it seems, or than it could be, each with what to do about it."""

import math

import numpy as np

from components.findings import DataSummary, Finding, format_truncated_list
from components.registry.recipe_choice import RecipeCandidate
from components.registry.record import ReleaseRecord
from components.scoring.prediction_table import PredictionTable
from trainer_module.input.config import MAX_ASPECT_RATIO, MAX_SIDE

GAP_KIND = "generalization_gap"
_MIN_TEST_GAP = 0.1
_MIN_CLUSTER_GAP = 0.2
_MIN_GAP_STANDARD_ERRORS = 3
_MIN_CLASS_IMAGES = 5
_POOR_ACCURACY = 0.85
_MIN_DOWNSCALE_FACTOR = 3
_ADVISED_DOWNSCALE_FACTOR = 2
_SIZE_STEP = 32
_PHOTO_ADVICE = (
    "The model may have learned backgrounds, lighting or individual objects in place of the classes. Photograph "
    "{classes} next, in other places and sessions than those in training, and check the report's heatmaps."
)


def diagnose_model(
    record: ReleaseRecord, data: DataSummary, predictions: PredictionTable, image_size: tuple[int, int]
) -> list[Finding]:
    """Returns findings on the candidate in `record`, whose images are about `image_size`. They affect no verdict."""
    findings = (
        _find_test_gap(record, data, predictions) or _find_cluster_gap(record),
        _find_lost_detail(record, *image_size),
    )
    return [finding for finding in findings if finding]


def _find_test_gap(record: ReleaseRecord, data: DataSummary, predictions: PredictionTable) -> Finding | None:
    metrics = record.evaluation.metrics
    # As on validation, and unlike the model's labels, this takes the most probable class.
    top_classes = np.array(predictions.read_metadata().classes)[predictions.read_probabilities().argmax(1)]
    test_accuracy = np.mean(top_classes == predictions.read_rows()["label"])
    validation_accuracy = record.training.validation_accuracy
    if not _is_gap(validation_accuracy, data.counts["validation"], test_accuracy, metrics.images, _MIN_TEST_GAP):
        return None
    classes = [
        entry
        for entry in metrics.classes
        if entry.images >= _MIN_CLASS_IMAGES and (entry.recall or 0) < validation_accuracy
    ]
    class_names = [entry.name for entry in sorted(classes, key=lambda entry: entry.recall or 0)]
    return _report_gap(
        f"Accuracy is {validation_accuracy:.1%} on validation but {test_accuracy:.1%} on test, so the test images "
        "differ from those in training.",
        class_names,
    )


def _find_cluster_gap(record: ReleaseRecord) -> Finding | None:
    choice = record.recipe_choice
    if not choice or choice.random_fold_accuracy is None or choice.cluster_fold_accuracy is None:
        return None
    image_count = choice.scored_images
    if not _is_gap(
        choice.random_fold_accuracy, image_count, choice.cluster_fold_accuracy, image_count, _MIN_CLUSTER_GAP
    ):
        return None
    return _report_gap(
        f"When the recipe was chosen, accuracy was {choice.random_fold_accuracy:.0%} on random held-out images, but "
        f"{choice.cluster_fold_accuracy:.0%} on held-out clusters of look-alike images, so validation may overstate "
        "the accuracy in a new setting.",
        choice.most_affected_classes,
    )


def _is_gap(first_accuracy: float, first_count: int, second_accuracy: float, second_count: int, min_gap: float) -> bool:
    """Returns whether the second accuracy is lower by `min_gap`, and by more than chance for these image counts."""
    mean_accuracy = (first_accuracy + second_accuracy) / 2
    variance = mean_accuracy * (1 - mean_accuracy) * (1 / max(first_count, 1) + 1 / max(second_count, 1))
    return first_accuracy - second_accuracy >= max(min_gap, _MIN_GAP_STANDARD_ERRORS * math.sqrt(variance))


def _report_gap(evidence: str, class_names: list[str]) -> Finding:
    advice = _PHOTO_ADVICE.format(classes=format_truncated_list(class_names) or "every class")
    return Finding(kind=GAP_KIND, message=f"{evidence} {advice}")


def _find_lost_detail(record: ReleaseRecord, width: int, height: int) -> Finding | None:
    """Advises a higher resolution if the model is poor, and its input is much smaller than the images."""
    recalls = [entry.recall or 0 for entry in record.evaluation.metrics.classes if entry.images]
    accuracy = min(sum(recalls) / max(len(recalls), 1), record.training.validation_accuracy)
    if accuracy >= _POOR_ACCURACY:
        return None
    decoded_shape = record.settings.decoded_shape
    factor = math.sqrt(width * height / math.prod(decoded_shape))
    if factor < _MIN_DOWNSCALE_FACTOR:
        return None
    scale = min(1 / _ADVISED_DOWNSCALE_FACTOR, MAX_SIDE / max(width, height))
    shape = [
        max(round(side * scale / _SIZE_STEP) * _SIZE_STEP, MAX_SIDE // MAX_ASPECT_RATIO) for side in (height, width)
    ]
    message = (
        f"The model is weak, and its images were shrunk {factor:.1f} times, from about {width}x{height} to "
        f"{decoded_shape[1]}x{decoded_shape[0]} px, which erases small details such as defects. "
    )
    if math.prod(shape) < 1.5 * math.prod(decoded_shape):
        return Finding(kind="downscaled", message=f"{message}Crop the images to the region of interest, or tile them.")
    size = shape[0] if shape[0] == shape[1] else f"[{shape[0]},{shape[1]}]"
    options = RecipeCandidate(name="", recipe="inspection", overrides={"preprocess.size": str(size)}).format_options()
    return Finding(kind="downscaled", message=f"{message}If they matter, run again with `{options}`.")
