"""Decodes and measures the images of one shard. Imports no TensorFlow, Beam or pandas, so that workers start quickly.

A shard is three files: a table with one row per record, the concatenated resized images, and the thumbnails.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import feather

from components.data.images.codec import UnreadableImageError
from components.data.images.color_statistics import compute_color_statistics
from components.data.images.intensity import IntensityRanges
from components.data.images.perceptual_hash import compute_perceptual_hashes
from components.data.images.thumbnails import THUMBNAIL_SIDE, compute_thumbnails
from components.data.ingest.decode_cache import IngestedImage, compute_content_id, decode_with_cache
from components.data.names import make_printable
from components.data.sources.records import ImageRecord, describe_os_error, raise_if_exhausted, read_file_range
from trainer_module.utils.files import open_atomic

Shard = tuple[int, list[ImageRecord]]  # The shard's index and its records.

TABLE_SUFFIX = ".table"
IMAGES_SUFFIX = ".images"
THUMBNAILS_SUFFIX = ".sketches"  # The stored name.
_MAX_UNDECLARED_FILE_BYTES = 1 << 28  # A larger file is not loaded unless the source declares it an image.
# The metadata of an unreadable image. It also fixes the column order, which must be the same in every shard.
_DEFAULT_METADATA: dict[str, Any] = {
    "id": 0,
    "pixels_id": 0,
    "width": 0,
    "height": 0,
    "is_original": False,
    "is_lossy_copy": False,
    "is_translucent": False,
    "depth": "",
    "lowest": 0.0,
    "highest": 0.0,
    "levels": "",
}


def write_shard(
    shard: Shard,
    output_directory: Path,
    short_side: int,
    cache_directory: Path | None = None,
    intensity_ranges: IntensityRanges | None = None,
) -> None:
    """Writes the three files of `shard` atomically, so a worker may repeat it. See `decode_with_cache` for options.

    An unreadable image gets a row with its `error`. Running out of disk space or file descriptors raises OSError.
    """
    shard_index, records = shard
    base_path = output_directory / f"{shard_index:05}"
    rows = []
    thumbnails = np.zeros((len(records), THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3), np.uint8)
    with open_atomic(base_path.with_suffix(IMAGES_SUFFIX), unique_temp_name=True) as images_file:
        for row_index, record in enumerate(records):
            row = record._asdict() | _DEFAULT_METADATA
            row |= {
                "path": make_printable(record.path),
                "file": os.fsencode(record.file),
                "shard": shard_index,
                "row": row_index,
                "name_id": _compute_name_id(record),
                "error": "",
                "is_retryable": False,
                "start": images_file.tell(),
                "size": 0,
            }
            try:
                image = _read_image(record, short_side, cache_directory, intensity_ranges or {})
            except (UnreadableImageError, OSError) as error:
                row |= {"error": _describe_read_error(error), "is_retryable": _is_system_error(error)}
            else:
                row |= image.metadata | {"size": len(image.resized_image)}
                thumbnails[row_index] = image.thumbnail
                images_file.write(image.resized_image)
            rows.append(row)
    with open_atomic(base_path.with_suffix(THUMBNAILS_SUFFIX), unique_temp_name=True) as thumbnails_file:
        thumbnails_file.write(compute_thumbnails(thumbnails).tobytes())  # NumPy's `tofile` loses the ENOSPC errno.
    table = _build_table(rows, thumbnails)
    with open_atomic(base_path.with_suffix(TABLE_SUFFIX), unique_temp_name=True) as table_file:
        feather.write_feather(table, table_file, "uncompressed")


def has_system_error(record: ImageRecord, short_side: int) -> bool:
    """Reads and decodes `record`, and returns whether that fails for a reason other than its content."""
    try:
        _read_image(record, short_side, None, {})
    except OSError as error:
        raise_if_exhausted(error)
        return True
    except UnreadableImageError as error:
        return _is_system_error(error)
    return False


def _build_table(rows: list[dict[str, Any]], thumbnails: np.ndarray) -> pa.Table:
    statistics, luma = compute_color_statistics(thumbnails)
    table = pa.Table.from_pylist(rows)
    for name, values in statistics.items():
        table = table.append_column(name, pa.array(values))
    perceptual_hashes = pa.array(map(bytes, compute_perceptual_hashes(luma)), pa.binary())
    return table.append_column("fingerprint", perceptual_hashes)


def _describe_read_error(error: Exception) -> str:
    description = describe_os_error(error) if isinstance(error, OSError) else str(error)
    return description or "damaged"


def _is_system_error(error: Exception) -> bool:
    """Returns whether `error` came from I/O or memory allocation, so that a retry on the same file can succeed."""
    return isinstance(error, OSError) or isinstance(error.__cause__, MemoryError)


def _compute_name_id(record: ImageRecord) -> int:
    """Hashes the part of a path that is unchanged by converting the file's format or moving the data set."""
    relative_path = "/".join(record.path.rsplit("/", 2)[-2:])
    is_embedded = record.length >= 0  # Such a path ends in an index, and not in a file extension.
    if not is_embedded:
        relative_path = os.path.splitext(relative_path)[0]
    return compute_content_id(os.fsencode(f"{record.split} {record.label} {relative_path}"))


def _read_image(
    record: ImageRecord, short_side: int, cache_directory: Path | None, intensity_ranges: IntensityRanges
) -> IngestedImage:
    if record.listing_error:
        raise UnreadableImageError(record.listing_error)
    if not record.is_declared_image and os.path.getsize(record.file) > _MAX_UNDECLARED_FILE_BYTES:
        raise UnreadableImageError("not an image")
    data = read_file_range(record.file, record.offset, record.length)
    return decode_with_cache(data, short_side, cache_directory, intensity_ranges)
