"""Scores blocks of images with an exported model on Beam, and writes a PredictionTable."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Protocol

import numpy as np
import pandas as pd

from components.beam_map import map_with_beam
from components.data.images.codec import UnreadableImageError
from components.data.images.intensity import IntensityRanges
from components.data.images.model_input import to_model_input
from components.examples import Examples
from components.scoring.prediction_batch import measure_latency_ms, predict_batch, predict_batch_cached
from components.scoring.prediction_table import ModelMetadata, PredictionTable
from components.storage.checksums import compute_digest, compute_weights_digest
from trainer_module.export.inference import Classifier
from trainer_module.input.feature_cache import FeatureCache
from trainer_module.utils.progress import Progress

EXAMPLE_COLUMNS = ("path", "label", "slices", "id", "picture", "group")
_MAX_BLOCK_ROWS = 1024
# A function that returns a row for each image, and the encoded images. The function is called after the images have
# been consumed, so a lazy reader can omit the rows of unreadable files.
ImageBlock = tuple[Callable[[], pd.DataFrame], Iterable[bytes]]
# State that Beam workers reuse if they run in the launching process.
_classifiers_by_path: dict[Path, Classifier] = {}
_progress_by_directory: dict[Path, Progress] = {}


class ScorableModel(Protocol):
    """A trained model or a release."""

    @property
    def saved_model(self) -> Path: ...

    def load_model(self) -> Classifier: ...

    def read_learned_ids(self) -> np.ndarray: ...

    def get_intensity_ranges(self) -> IntensityRanges: ...


@dataclass(frozen=True)
class _BlockScorer:
    """A picklable Beam function that scores one block, and writes it as one part of `predictions`.

    With a `cache_directory`, the network runs only on images whose features are not cached. Models with the same
    frozen layers share a cache.
    """

    read_block: Callable[[int], ImageBlock]
    saved_model: Path
    weights_digest: str
    predictions: PredictionTable
    cache_directory: Path | None

    def __call__(self, block_index: int) -> None:
        classifier = _classifiers_by_path.get(self.saved_model)
        if classifier is None:
            classifier = _load_worker_classifier(self.saved_model, self.weights_digest)
        get_rows, images = self.read_block(block_index)
        if self.cache_directory:
            cache_name = f"scored-{compute_digest(classifier.features_name or self.weights_digest)}"
            feature_cache = _open_feature_cache(self.cache_directory / cache_name, self.predictions.directory)
            batch = predict_batch_cached(classifier, list(images), feature_cache)
        else:
            batch = predict_batch(classifier, images)
        if len(batch.label_indices):
            self.predictions.write_part(block_index, get_rows(), batch)
        progress = _progress_by_directory.get(self.predictions.directory)
        if progress is not None:
            progress.advance()


@lru_cache(1)
def _load_worker_classifier(saved_model: Path, weights_digest: str) -> Classifier:
    """Loads a model once for all of a worker's blocks. `weights_digest` distinguishes models that reuse a path."""
    return Classifier(saved_model)


@lru_cache(1)
def _open_feature_cache(directory: Path, predictions_directory: Path) -> FeatureCache:
    """Opens the cache once for each scoring job, which `predictions_directory` identifies."""
    return FeatureCache(directory)


def score_test_split(
    model: ScorableModel,
    examples: Examples,
    predictions: PredictionTable,
    cache_directory: Path | None,
    beam_args: list[str],
) -> None:
    """Writes to `predictions` the model's prediction for every test image, and its latency and size."""
    model_ranges = model.get_intensity_ranges()
    read_block = partial(
        _read_test_block,
        examples=examples,
        override_ranges=None if model_ranges == examples.summary().levels else model_ranges,
        learned_group_ids=examples.families_of(model.read_learned_ids()),
    )
    classifier = score_blocks(model, read_block, examples.block_count("test"), predictions, cache_directory, beam_args)
    latency_ms = measure_latency_ms(classifier, next(examples.images("test")))
    size_bytes = sum(path.stat().st_size for path in model.saved_model.rglob("*") if path.is_file())
    metadata = ModelMetadata(classes=classifier.classes, latency_ms=latency_ms, size_mb=size_bytes / 1e6)
    predictions.write_metadata(metadata)


def score_rows(
    model: ScorableModel,
    examples: Examples,
    rows: pd.DataFrame,
    predictions: PredictionTable,
    cache_directory: Path | None,
    beam_args: list[str],
) -> None:
    """Writes to `predictions` the model's predictions for selected images that it was not trained on.

    `rows` has EXAMPLE_COLUMNS, and each image's `split` and `row` index in it. If it is empty, nothing is written.
    """
    if not len(rows):
        return
    blocks = [block for _, block in rows.groupby(["split", np.arange(len(rows)) // _MAX_BLOCK_ROWS])]
    read_block = partial(_read_selected_block, examples=examples, blocks=blocks)
    classifier = score_blocks(model, read_block, len(blocks), predictions, cache_directory, beam_args)
    predictions.write_metadata(ModelMetadata(classes=classifier.classes))


def score_blocks(
    model: ScorableModel,
    read_block: Callable[[int], ImageBlock],
    block_count: int,
    predictions: PredictionTable,
    cache_directory: Path | None,
    beam_args: list[str],
) -> Classifier:
    """Scores the blocks with indices 0 to `block_count` - 1 into `predictions`, and returns the loaded model.

    `read_block` must be picklable. Call this inside `cache_loaded_models`, which releases the model.
    """
    if model.saved_model not in _classifiers_by_path:
        _classifiers_by_path[model.saved_model] = model.load_model()
    classifier = _classifiers_by_path[model.saved_model]
    weights_digest = compute_weights_digest(model.saved_model)
    scorer = _BlockScorer(read_block, model.saved_model, weights_digest, predictions, cache_directory)
    with Progress("Scoring", block_count) as progress:
        _progress_by_directory[predictions.directory] = progress
        try:
            map_with_beam(scorer, range(block_count), beam_args)
        finally:
            _progress_by_directory.pop(predictions.directory, None)
    return classifier


@contextmanager
def cache_loaded_models() -> Iterator[None]:
    """Keeps each scored model loaded until the context exits, after which its path may hold another model."""
    try:
        yield
    finally:
        _classifiers_by_path.clear()


def _read_test_block(
    block_index: int, examples: Examples, override_ranges: IntensityRanges | None, learned_group_ids: np.ndarray
) -> ImageBlock:
    """Reads a block of the test split, and marks as `learned` the images of the leakage groups `learned_group_ids`.

    `override_ranges` is the model's intensity ranges if they differ from the data's. High-bit-depth images are then
    rescaled with them, as they would be in serving.
    """
    rows = examples.block("test", block_index, "image", "family", *EXAMPLE_COLUMNS)
    images = rows.pop("image").tolist()
    is_learned = rows.pop("family").isin(learned_group_ids)
    if override_ranges is not None:
        original_files = examples.block("test", block_index, "deep_file")["deep_file"]
        for index, original_file in enumerate(original_files):
            # The stored image is used if there is no original, or if this model could not be sent its format at all.
            with suppress(UnreadableImageError):
                images[index] = to_model_input(original_file, override_ranges or None)
    return lambda: rows.assign(learned=is_learned), images


def _read_selected_block(block_index: int, examples: Examples, blocks: list[pd.DataFrame]) -> ImageBlock:
    rows = blocks[block_index]
    images_by_row = examples.pick(rows["split"].iloc[0], rows["row"])
    return lambda: rows[list(EXAMPLE_COLUMNS)].assign(learned=False), [images_by_row[row] for row in rows["row"]]
