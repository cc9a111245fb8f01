"""Tests unlabeled images for drift from a release's training data, and selects images to label."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from scipy import stats

from components.data.images.appearance import APPEARANCE_FEATURES, compute_appearance
from components.data.images.codec import create_thumbnail, decode_image
from components.data.names import make_printable
from components.data.sources.records import ImageRecord
from components.findings import DataSummary, Finding, format_count
from components.gate.hypothesis_tests import compute_fisher_p_value
from components.inference.inputs import read_input_images
from components.registry.record import ReleaseRecord
from components.registry.release import Release
from components.registry.release_files import APPEARANCE_FILE_NAME
from components.report.rendering import render_page
from components.scoring.prediction_batch import PredictionBatch
from trainer_module.errors import ConfigError, DataError
from trainer_module.input.config import WORKING_SIDE

_MAX_SAMPLE_SIZE = 2000
_MAX_IMAGES_TO_LABEL = 50
_MAX_IMAGES_PER_FINDING = 12
# The false alarm rate is split equally between appearance, out-of-distribution rate and predicted classes.
_FALSE_ALARM_RATE = 0.03
_ALPHA_PER_CHECK = _FALSE_ALARM_RATE / 3
# Minimum effect sizes. With many images, smaller changes would be significant and still not matter.
_MIN_KS_STATISTIC = 0.15
_MIN_OOD_RATE_INCREASE = 0.06
_MIN_CLASS_FRACTION_CHANGE = 0.03
_MIN_CLASS_FRACTION_RATIO = 1.3


class MonitoringResult(BaseModel):
    """The output of `visiongate monitor --json`."""

    name: str
    version: int
    images: int  # The number of images that were sampled and read.
    found: int  # The number of images in the input.
    drifted: bool
    findings: list[Finding]
    unfamiliar_share: float  # The fraction of images flagged as out-of-distribution.
    class_shares: dict[str, float]  # The fraction of predictions for each class.
    to_label: list[str]  # Paths, with the most informative first.
    report: str | None = None


@dataclass(frozen=True)
class _ScoredSample:
    """The readable images of the sample. Every array has one row for each image."""

    paths: np.ndarray
    appearance: np.ndarray  # A column for each of APPEARANCE_FEATURES.
    predictions: PredictionBatch
    embeddings: np.ndarray  # L2-normalized.


def monitor_release(
    release: Release, records: Iterable[ImageRecord], source: str, report_file: Path
) -> MonitoringResult:
    """Tests a sample of `records` for drift, and writes an HTML report. `source` names the input in messages.

    Raises ConfigError if the release has no reference statistics, and DataError if no image is readable.
    """
    if not release.get_asset_path(APPEARANCE_FILE_NAME).exists():
        raise ConfigError(
            f"Version {release.version} is from an older visiongate, which stored no statistics to compare with.",
            remedy="It needs a retrain: run the pipeline, and monitor the release that it makes.",
        )
    all_records = list(records)
    sampled_records = all_records
    if len(all_records) > _MAX_SAMPLE_SIZE:
        sampled_records = random.Random(0).sample(all_records, _MAX_SAMPLE_SIZE)
    failures: dict[str, str] = {}
    sample = _score_sample(release, sampled_records, failures, source)
    findings = [
        *_detect_appearance_drift(sample, release.read_appearance_statistics()),
        *_detect_ood_drift(sample, release.record),
        *_detect_class_drift(sample, release.record),
    ]
    has_drifted = bool(findings)
    if failures:
        message = f"Skipped {format_count(len(failures), 'unreadable file')}."
        findings.append(Finding(kind="unreadable", message=message, paths=list(failures), causes=failures))
    labels = sample.predictions.labels
    result = MonitoringResult(
        name=release.record.name,
        version=release.version,
        images=len(labels),
        found=len(all_records),
        drifted=has_drifted,
        findings=findings,
        unfamiliar_share=float(np.mean(np.array(sample.predictions.unfamiliar))),
        class_shares={name: labels.count(name) / len(labels) for name in sample.predictions.classes},
        to_label=list(sample.paths[_select_images_to_label(sample)]),
    )
    thumbnails = _create_thumbnails(result, sampled_records, release)
    predictions = zip(labels, sample.predictions.confidences, sample.predictions.unfamiliar, strict=True)
    render_page(
        "monitor.html",
        report_file,
        result=result,
        source=source,
        data_summary=DataSummary(findings=findings, thumbnails=thumbnails),
        predictions_by_path=dict(zip(sample.paths, predictions, strict=True)),
    )
    return result


def _score_sample(release: Release, records: list[ImageRecord], failures: dict[str, str], source: str) -> _ScoredSample:
    model = release.load_model()
    paths = []
    appearance = []

    def read_images() -> Iterator[bytes]:
        for path, content in read_input_images(records, release.get_intensity_ranges(), failures):
            paths.append(path)
            appearance.append(compute_appearance(decode_image(content, WORKING_SIDE).rgb))
            yield content

    features = model.compute_features(read_images())
    if not paths:
        raise DataError(f"There are no readable images in {source}.")
    outputs = model.classify_features(features)
    return _ScoredSample(
        paths=np.array(paths, object),
        appearance=np.array(appearance),
        predictions=PredictionBatch.from_outputs(model, outputs),
        embeddings=outputs["direction"],
    )


def _create_thumbnails(result: MonitoringResult, records: list[ImageRecord], release: Release) -> dict[str, str]:
    """Returns a thumbnail, by path, of each image that the report displays."""
    displayed_paths = {*result.to_label, *(path for finding in result.findings for path in finding.illustrations)}
    displayed_records = [record for record in records if make_printable(record.path) in displayed_paths]
    images = read_input_images(displayed_records, release.get_intensity_ranges(), {})
    return {path: create_thumbnail(content) for path, content in images}


def _detect_appearance_drift(sample: _ScoredSample, training_appearance: np.ndarray) -> Iterator[Finding]:
    """Runs a two-sample Kolmogorov-Smirnov test on each appearance feature."""
    for column, (lower_description, higher_description) in enumerate(APPEARANCE_FEATURES.values()):
        # The training values are stored as float32. Rounding makes equal values tie.
        sample_values = sample.appearance[:, column].round(4)
        training_values = training_appearance[:, column].astype(float).round(4)
        ks_result = stats.ks_2samp(sample_values, training_values, method="asymp")
        is_significant = ks_result.pvalue <= _ALPHA_PER_CHECK / len(APPEARANCE_FEATURES)
        if not (is_significant and ks_result.statistic >= _MIN_KS_STATISTIC):
            continue
        is_higher = ks_result.statistic_sign < 0
        exceeds_threshold = np.greater if is_higher else np.less_equal
        sample_fraction = exceeds_threshold(sample_values, ks_result.statistic_location).mean()
        training_fraction = exceeds_threshold(training_values, ks_result.statistic_location).mean()
        message = (
            f"The images are {higher_description if is_higher else lower_description}: {sample_fraction:.0%} of them "
            f"are beyond a threshold that {training_fraction:.0%} of the training images are beyond."
        )
        yield _build_drift_finding(message, sample.paths[np.argsort(-sample_values if is_higher else sample_values)])


def _detect_ood_drift(sample: _ScoredSample, record: ReleaseRecord) -> Iterator[Finding]:
    """Tests whether more images are out-of-distribution than in the release's test split."""
    ood_mask = np.array(sample.predictions.unfamiliar, bool)
    test_metrics = record.evaluation.metrics
    expected_rate = test_metrics.unfamiliar_share or 0
    is_large = ood_mask.mean() >= expected_rate + _MIN_OOD_RATE_INCREASE
    if is_large and _is_rate_higher(ood_mask, expected_rate, test_metrics.images, _ALPHA_PER_CHECK):
        message = (
            f"{ood_mask.mean():.0%} of the images are out-of-distribution (unfamiliar), where {expected_rate:.0%} is "
            "expected."
        )
        yield _build_drift_finding(message, sample.paths[ood_mask])


def _detect_class_drift(sample: _ScoredSample, record: ReleaseRecord) -> Iterator[Finding]:
    """Runs a two-sided test on the fraction of predictions for each class, with a Bonferroni correction."""
    expected_fractions = _estimate_prediction_fractions(record)
    labels = np.array(sample.predictions.labels, object)
    test_size = record.evaluation.metrics.images
    alpha = _ALPHA_PER_CHECK / 2 / len(expected_fractions)
    for name, expected_fraction in expected_fractions.items():
        class_mask = labels == name
        fraction = class_mask.mean()
        smaller_fraction, larger_fraction = sorted([fraction, expected_fraction])
        is_large = (
            larger_fraction - smaller_fraction >= _MIN_CLASS_FRACTION_CHANGE
            and larger_fraction >= _MIN_CLASS_FRACTION_RATIO * smaller_fraction
        )
        if is_large and (
            _is_rate_higher(class_mask, expected_fraction, test_size, alpha)
            or _is_rate_higher(~class_mask, 1 - expected_fraction, test_size, alpha)
        ):
            has_increased = fraction > expected_fraction
            change = "more" if has_increased else "fewer"
            if larger_fraction >= 2 * smaller_fraction:
                change = f"many {change}"
            message = (
                f"There are {change} {name}: {fraction:.0%} of the predictions, where {expected_fraction:.0%} is "
                "expected."
            )
            yield _build_drift_finding(message, sample.paths[class_mask & has_increased])


def _estimate_prediction_fractions(record: ReleaseRecord) -> dict[str, float]:
    """Returns the expected fraction of predictions for each class, on images with the training class distribution.

    The test confusion matrix is reweighted, because the test split may have a different class distribution. A class
    with no test images is assumed to be classified correctly.
    """
    training_sizes = record.training_counts
    metrics = record.evaluation.metrics
    test_sizes = {class_metrics.name: class_metrics.images for class_metrics in metrics.classes if class_metrics.images}
    expected_counts = {
        name: 0.0 if name in test_sizes else float(training_sizes[name]) for name in record.training.classes
    }
    for label, predicted_label, count in metrics.confusion:
        expected_counts[predicted_label] += training_sizes.get(label, 0) * count / test_sizes[label]
    total_count = sum(expected_counts.values())
    return {name: count / total_count for name, count in expected_counts.items()}


def _is_rate_higher(event_mask: np.ndarray, reference_rate: float, reference_size: int, alpha: float) -> bool:
    """Uses Fisher's exact test, not a binomial test, because `reference_rate` was itself measured on a sample."""
    reference_count = round(reference_rate * reference_size)
    return compute_fisher_p_value(int(event_mask.sum()), len(event_mask), reference_count, reference_size) <= alpha


def _build_drift_finding(message: str, example_paths: np.ndarray) -> Finding:
    return Finding(kind="drift", message=message, illustrations=list(example_paths[:_MAX_IMAGES_PER_FINDING]))


def _select_images_to_label(sample: _ScoredSample) -> list[int]:
    """Returns the indices of uncertain or out-of-distribution images, by weighted farthest-point sampling."""
    second_probabilities, top_probabilities = np.sort(sample.predictions.probabilities, axis=1)[:, -2:].T
    margins = top_probabilities - second_probabilities
    uncertainty = 1.001 - margins + 0.5 * np.array(sample.predictions.unfamiliar)
    min_distances = np.ones(len(uncertainty))  # The cosine distance to the nearest selected image.
    selected_indices = []
    for _ in range(min(_MAX_IMAGES_TO_LABEL, len(uncertainty))):
        index = int(np.argmax(uncertainty * min_distances))
        selected_indices.append(index)
        distances = np.maximum(1 - sample.embeddings @ sample.embeddings[index], 0)
        min_distances = np.minimum(min_distances, distances)
        min_distances[index] = -1
    return selected_indices
