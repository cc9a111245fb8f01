"""Predicts images in this process, and returns the results in memory."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from pydantic import BaseModel, Field

from components.data.images.codec import read_upright_size
from components.data.images.intensity import IntensityRanges
from components.data.sources.records import ImageRecord, read_file_range
from components.inference.inputs import read_input_images
from components.inference.overlays import OverlayWriter
from components.scoring.heatmaps import compute_heatmaps
from components.scoring.prediction_batch import predict_batch
from trainer_module.export.inference import Classifier


class Prediction(BaseModel):
    """One row of `visiongate predict --json`."""

    path: str
    label: str
    confidence: float  # The probability of `label`.
    probabilities: dict[str, float]
    unfamiliar: bool | None  # Whether the image is out-of-distribution. None for a model from 0.1.0.
    # The evidence for `label`, as rows that span the whole image, and the path of its overlay. Both only on request.
    heatmap: list[list[float]] | None = Field(None, exclude_if=lambda value: value is None, repr=False)
    overlay: str | None = Field(None, exclude_if=lambda value: value is None)


def predict_images(
    classifier: Classifier,
    intensity_ranges: IntensityRanges,
    records: Iterable[ImageRecord],
    failures: dict[str, str],
    heatmaps: bool | OverlayWriter = False,
) -> list[Prediction]:
    """Returns a prediction for each readable image. `failures` receives the others' error messages, by path."""
    paths = []
    readable_records = []

    def read_images() -> Iterator[bytes]:
        for record in records:
            for path, content in read_input_images([record], intensity_ranges, failures):
                paths.append(path)
                readable_records.append(record)
                yield content

    batch = predict_batch(classifier, read_images())
    predictions = [
        Prediction(
            path=path,
            label=label,
            confidence=confidence,
            probabilities=dict(zip(batch.classes, probabilities, strict=True)),
            unfamiliar=is_out_of_distribution,
        )
        for path, label, confidence, probabilities, is_out_of_distribution in zip(
            paths, batch.labels, batch.confidences, batch.probabilities.tolist(), batch.unfamiliar, strict=True
        )
    ]
    if heatmaps:
        grids = _compute_record_heatmaps(classifier, intensity_ranges, readable_records, batch.label_indices)
        for prediction, record, grid in zip(predictions, readable_records, grids, strict=True):
            prediction.heatmap = grid.tolist()
            if isinstance(heatmaps, OverlayWriter):
                prediction.overlay = str(heatmaps.write_overlay(record, grid, intensity_ranges or None))
    return predictions


def _compute_record_heatmaps(
    classifier: Classifier, intensity_ranges: IntensityRanges, records: Sequence[ImageRecord], class_indices: np.ndarray
) -> Iterator[np.ndarray]:
    """Reads the images again, so that they are never all in memory."""
    images = (content for _, content in read_input_images(records, intensity_ranges, {}))
    originals = (read_file_range(record.file, record.offset, record.length) for record in records)
    image_sizes = (read_upright_size(content, intensity_ranges or None) for content in originals)
    return compute_heatmaps(classifier, images, class_indices, image_sizes)
