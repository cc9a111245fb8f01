"""Decodes one image for Ingest, with a content-addressed cache so that later runs do not decode it again.

A cache entry is a checksum line, a line of JSON metadata, the thumbnail's pixels and then the resized image.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from components.data.images.codec import decode_image, encode_image, shrink_image
from components.data.images.intensity import IntensityRanges
from components.data.images.thumbnails import THUMBNAIL_SIDE
from trainer_module.input.config import MAX_UNSHRUNK_RATIO

_THUMBNAIL_SHAPE = (THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)
_THUMBNAIL_RGB_BYTES = THUMBNAIL_SIDE * THUMBNAIL_SIDE * 3
_MIN_CACHED_FILE_BYTES = 8192  # Decoding a smaller file is as fast as a cache lookup.


class IngestedImage(NamedTuple):
    """The result of decoding one file."""

    metadata: dict[str, Any]  # Columns of the shard's table.
    resized_image: bytes  # The encoded image that training reads. It is the file itself if that is small enough.
    thumbnail: np.ndarray  # RGB pixels at THUMBNAIL_SIDE x THUMBNAIL_SIDE.


def compute_content_id(data: bytes) -> int:
    """Returns the first 63 bits of the SHA-256 of `data`, which fit a signed 64-bit column."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8]) >> 1


def decode_with_cache(
    data: bytes, short_side: int, cache_directory: Path | None, intensity_ranges: IntensityRanges
) -> IngestedImage:
    """Decodes and resizes an image file, or reads the result from the cache.

    Args:
        data: The content of the file.
        short_side: The target length of the shorter side, in pixels.
        cache_directory: A directory specific to `short_side` and to the version of this code. None disables caching.
        intensity_ranges: The ranges for high-bit-depth images.

    Raises:
        UnreadableImageError: `data` cannot be decoded.
    """
    content_id = compute_content_id(data)
    if not cache_directory or len(data) < _MIN_CACHED_FILE_BYTES:
        return _decode_and_resize(data, content_id, short_side, intensity_ranges)
    cache_file = cache_directory / f"{content_id % 256:02x}" / f"{content_id:016x}"
    image = _load_cache_entry(cache_file, data, intensity_ranges)
    if image is None:
        image = _decode_and_resize(data, content_id, short_side, intensity_ranges)
        _save_cache_entry(cache_file, image)
    return image


def _load_cache_entry(cache_file: Path, data: bytes, intensity_ranges: IntensityRanges) -> IngestedImage | None:
    """Returns None if the entry is missing, is corrupt, or was decoded with another intensity range."""
    with suppress(OSError, ValueError):
        checksum, header, body = cache_file.read_bytes().split(b"\n", 2)
        if int(checksum) != compute_content_id(header + body):
            return None
        metadata = json.loads(header)
        if metadata["levels"] != _format_intensity_range(intensity_ranges, metadata["depth"]):
            return None
        os.utime(cache_file)  # Cleanup evicts entries by their time of last use.
        thumbnail = np.frombuffer(body[:_THUMBNAIL_RGB_BYTES], np.uint8).reshape(_THUMBNAIL_SHAPE)
        return IngestedImage(metadata, body[_THUMBNAIL_RGB_BYTES:] or data, thumbnail)
    return None


def _save_cache_entry(cache_file: Path, image: IngestedImage) -> None:
    header = json.dumps(image.metadata).encode()
    body = image.thumbnail.tobytes()
    if not image.metadata["is_original"]:
        body += image.resized_image
    # A cache failure must not make the image unreadable. The checksum detects a partial write.
    with suppress(OSError):
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        cache_file.write_bytes(b"%d\n%b\n%b" % (compute_content_id(header + body), header, body))


def _decode_and_resize(
    data: bytes, content_id: int, short_side: int, intensity_ranges: IntensityRanges
) -> IngestedImage:
    decoded_image = decode_image(data, short_side, intensity_ranges)
    is_original = decoded_image.is_servable and min(decoded_image.size) <= short_side * MAX_UNSHRUNK_RATIO
    if is_original:
        image = decoded_image.rgb
        resized_image = data
    else:
        image = shrink_image(decoded_image.rgb, short_side)
        resized_image = encode_image(image, "JPEG" if decoded_image.is_lossy else "PNG")
    pixels = image.tobytes()
    thumbnail_pixels = pixels
    if image.size != (THUMBNAIL_SIDE, THUMBNAIL_SIDE):
        thumbnail_pixels = image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR).tobytes()
    width, height = decoded_image.size
    value_kind, minimum, maximum = decoded_image.value_range or ("", 0.0, 0.0)
    # The keys are stored column names.
    metadata = {
        "depth": value_kind,  # Empty for an 8-bit image.
        "lowest": float(minimum),
        "highest": float(maximum),
        "levels": _format_intensity_range(intensity_ranges, value_kind),
        "id": content_id,
        "pixels_id": compute_content_id(b"%d %d " % (width, height) + pixels),
        "width": width,
        "height": height,
        "is_original": is_original,
        "is_translucent": decoded_image.is_translucent,
        "is_lossy_copy": decoded_image.is_lossy and not is_original,
    }
    return IngestedImage(metadata, resized_image, np.frombuffer(thumbnail_pixels, np.uint8).reshape(_THUMBNAIL_SHAPE))


def _format_intensity_range(intensity_ranges: IntensityRanges, value_kind: str) -> str:
    return repr(intensity_ranges[value_kind]) if value_kind in intensity_ranges else ""
