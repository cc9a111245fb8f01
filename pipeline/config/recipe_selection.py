"""Selects a recipe, and whether to use horizontal flips, from a sample of the data."""

import heapq
import zlib
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from components.data.images.codec import DecodedImage, UnreadableImageError, decode_image, shrink_image
from components.data.images.intensity import IntensityRanges, select_intensity_ranges
from components.data.sources.listing import SourceListing, locate_source
from components.data.sources.records import ImageRecord, read_file_range
from components.storage.workspace import Workspace
from pipeline.config.builder import SEARCH_RECIPE, SMALL_IMAGE_RECIPE
from pipeline.config.schema import Config
from pipeline.config.symmetry import SYMMETRY_IMAGE_SIZE, find_asymmetric_class
from trainer_module.errors import DataError

_MAX_SMALL_IMAGE_SIZE = 64  # The short side, in pixels.
_MIN_IMAGES_FOR_DEFAULT_EPOCHS = 20_000
_MIN_IMAGES_FOR_MEDIUM_EPOCHS = 5000
_MIN_COLOR_CHANNEL_RANGE = 8  # In a grayscale image, no pixel's channels differ by this much.
_INITIAL_SAMPLE_SIZE = 32
_STRATIFIED_SAMPLE_SIZE = 1000
_MIN_SAMPLES_PER_CLASS = 30
_MAX_SAMPLES_PER_CLASS = 100
_MAX_SAMPLED_CLASSES = 200

_Sample = list[tuple[ImageRecord, DecodedImage]]


@dataclass(frozen=True)
class RecipeSelection:
    settings: dict[str, Any]  # The key `recipe`, and adjustments to that recipe.
    reason: str  # A clause for the user, without a final period.


def select_recipe(config: Config, workspace: Workspace) -> RecipeSelection:
    """Samples the images at `config.data` and selects a recipe. Raises DataError if no image has a label."""
    source_path = locate_source(config.data, workspace)
    all_records = SourceListing(source_path, workspace.unpacked, config.data).list_records()
    labeled_records = [record for record in all_records if record.label and not record.listing_error]
    records = [record for record in labeled_records if record.is_declared_image] or labeled_records
    sample = _decode_sample(_sample_records(records, _INITIAL_SAMPLE_SIZE))
    if not records:
        raise DataError(
            f"{source_path} holds no readable, labeled images.", remedy="Put the images in one directory per class."
        )
    if not sample:  # The data steps refuse the data, and name the cause.
        return RecipeSelection({"recipe": SMALL_IMAGE_RECIPE}, "no sampled image is readable")
    image_size = int(np.median([min(image.size) for _, image in sample]))
    is_small = image_size <= _MAX_SMALL_IMAGE_SIZE
    if is_small:
        sample = _decode_sample(_sample_records_by_class(records)) or sample
    pixels = np.stack([np.asarray(image.rgb.resize((SYMMETRY_IMAGE_SIZE, SYMMETRY_IMAGE_SIZE))) for _, image in sample])
    is_grayscale = bool(np.ptp(pixels, axis=3).max() < _MIN_COLOR_CHANNEL_RANGE)
    asymmetric_class = None
    if is_small and not is_grayscale:
        asymmetric_class = find_asymmetric_class(pixels, np.array([record.label for record, _ in sample]))
    return select_recipe_for_sample(len(records), image_size, is_grayscale, asymmetric_class)


def select_recipe_for_sample(
    image_count: int, image_size: int, is_grayscale: bool, asymmetric_class: str | None = None
) -> RecipeSelection:
    """Returns the recipe for a dataset with these properties.

    Args:
        image_count: The number of labeled images.
        image_size: The median short side, in pixels.
        is_grayscale: Whether every sampled image is grayscale.
        asymmetric_class: A class that is not invariant to horizontal flips, if there is one.
    """
    dataset_description = f"{image_count:,} {'grayscale ' if is_grayscale else ''}images of about {image_size} px"
    if image_size > _MAX_SMALL_IMAGE_SIZE:
        reason = f"{dataset_description} suit a pretrained network"
        return RecipeSelection({"recipe": SEARCH_RECIPE}, reason)

    settings: dict[str, Any] = {"recipe": SMALL_IMAGE_RECIPE, "preprocess": {"fit": "squash"}}
    reason = f"{dataset_description} suit a small network trained from scratch"
    if image_count < _MIN_IMAGES_FOR_DEFAULT_EPOCHS:
        epochs = 30 if image_count < _MIN_IMAGES_FOR_MEDIUM_EPOCHS else 12
        settings["train"] = {"epochs": epochs, "batch_size": 64, "learning_rate": 0.08}
        settings["data"] = {"validation_share": 0.1}
        reason += ", with more epochs because the dataset is small"
    if is_grayscale:
        settings["preprocess"] |= {"flip": False, "channels": 1}
        flip_reason = "with no flips, since small grayscale images are often characters"
    elif asymmetric_class:
        settings["preprocess"] |= {"flip": False}
        flip_reason = f"with no flips, since the class {asymmetric_class} is not flip-invariant"
    else:
        flip_reason = "with flips, since every class appears flip-invariant"
    return RecipeSelection(settings, f"{reason}. Images are resized without cropping, {flip_reason}")


def _sample_records(records: list[ImageRecord], sample_size: int) -> list[ImageRecord]:
    """Returns the records with the lowest path hashes, so the selected recipe is stable as the dataset grows."""
    return heapq.nsmallest(
        sample_size, records, key=lambda record: zlib.crc32(record.path[-32:].encode(errors="replace"))
    )


def _sample_records_by_class(records: list[ImageRecord]) -> list[ImageRecord]:
    records_by_label = defaultdict(list)
    for record in records:
        records_by_label[record.label].append(record)
    samples_per_class = _STRATIFIED_SAMPLE_SIZE // len(records_by_label)
    samples_per_class = min(max(samples_per_class, _MIN_SAMPLES_PER_CLASS), _MAX_SAMPLES_PER_CLASS)
    sampled_records = []
    for class_records in list(records_by_label.values())[:_MAX_SAMPLED_CLASSES]:
        sampled_records += _sample_records(class_records, samples_per_class)
    return sampled_records


def _decode_sample(records: list[ImageRecord]) -> _Sample:
    """Decodes the readable `records`. High-bit-depth images are decoded again with their measured intensity ranges."""
    sample = _decode_records(records, {})
    intensity_ranges = select_intensity_ranges((image.value_range for _, image in sample if image.value_range), {})
    return _decode_records(records, intensity_ranges) if intensity_ranges else sample


def _decode_records(records: list[ImageRecord], intensity_ranges: IntensityRanges) -> _Sample:
    sample = []
    for record in records:
        with suppress(UnreadableImageError, OSError):  # Ingest reports unreadable files.
            encoded_image = read_file_range(record.file, record.offset, record.length)
            image = decode_image(encoded_image, _MAX_SMALL_IMAGE_SIZE, intensity_ranges)
            sample.append((record, replace(image, rgb=shrink_image(image.rgb, _MAX_SMALL_IMAGE_SIZE))))
    return sample
