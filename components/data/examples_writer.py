"""Writes audited images as an Examples artifact, and computes the digests that key later steps' caches."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from components.data.images.intensity import IntensityRanges
from components.data.ingest.shard_reader import ShardReader
from components.data.splitting.assignment import TEST, TRAIN, VALIDATION
from components.examples import MEASURES, Examples
from components.storage.checksums import compute_digest

_MAX_BLOCK_ROWS = 1024
_MAX_BLOCK_PIXELS = 1 << 25
_ESTIMATED_PIXELS_PER_BYTE = 4  # Of an encoded, resized image.


def write_examples(
    images: pd.DataFrame,
    group_members: pd.DataFrame,
    reader: ShardReader,
    examples: Examples,
    intensity_ranges: IntensityRanges,
) -> dict[str, Any]:
    """Writes the three splits, and returns the DataSummary fields `classes_as_met` and the three digests.

    Training and validation images are stored resized. Test images are stored as the served model would receive them,
    with high-bit-depth images rescaled by `intensity_ranges`.
    """
    train_rows, validation_rows, test_rows = (images[images["split"] == split] for split in (TRAIN, VALIDATION, TEST))
    examples.write("train", _read_resized_blocks(train_rows, reader))
    examples.write("validation", _read_resized_blocks(validation_rows, reader))
    examples.write("test", _read_original_blocks(test_rows, reader, intensity_ranges))
    test_group_members = group_members[group_members["family"].isin(test_rows["family"])]
    test_group_members = test_group_members.sort_values(["family", "id"])[["id", "family"]]
    examples.write_kin(test_group_members)

    # Training depends only on pixels and class indices, so a change to metadata or a class name does not retrain.
    classes = pd.Index(train_rows["label"].unique().tolist())
    training_digests = []
    for rows in (train_rows, validation_rows):
        indexed_rows = rows.assign(label=classes.get_indexer(rows["label"].tolist()))
        training_digests.append(_hash_columns(indexed_rows, "pixels_id", "is_lossy_copy", "label", *MEASURES))
    test_inputs = (
        _hash_columns(test_rows, "id", "label", "slices", "picture", "family", "group"),
        _hash_columns(test_group_members, "id", "family"),
        intensity_ranges,
    )
    return {
        "classes_as_met": list(classes),
        "digest": compute_digest(training_digests, list(classes), test_inputs),
        "training_digest": compute_digest(training_digests),
        "test_digest": compute_digest(test_inputs, _hash_columns(test_rows, "path")),
    }


def _read_resized_blocks(rows: pd.DataFrame, reader: ShardReader) -> Iterator[pd.DataFrame]:
    for block in _partition_rows(rows, rows["size"] * _ESTIMATED_PIXELS_PER_BYTE):
        yield block.assign(image=reader.read_resized_images(block), deep_file=b"")


def _read_original_blocks(
    rows: pd.DataFrame, reader: ShardReader, intensity_ranges: IntensityRanges
) -> Iterator[pd.DataFrame]:
    for block in _partition_rows(rows, rows["width"] * rows["height"]):
        yield reader.attach_original_images(block, intensity_ranges)


def _partition_rows(rows: pd.DataFrame, pixel_counts: pd.Series) -> Iterator[pd.DataFrame]:
    """Yields consecutive blocks of about _MAX_BLOCK_PIXELS pixels and at most _MAX_BLOCK_ROWS rows."""
    block_indices = np.maximum(pixel_counts, _MAX_BLOCK_PIXELS // _MAX_BLOCK_ROWS).cumsum() // _MAX_BLOCK_PIXELS
    for _, block in rows.groupby(block_indices):
        yield block


def _hash_columns(rows: pd.DataFrame, *columns: str) -> str:
    digest = hashlib.sha256()
    for column in columns:
        values = rows[column].to_numpy()
        digest.update(repr(values.tolist()).encode() if values.dtype == object else values.tobytes())
    return digest.hexdigest()
