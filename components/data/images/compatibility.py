"""Predicts, without TensorFlow, whether an exported model decodes a file to the same pixels as Pillow."""

import io
import re
from typing import Literal

from PIL import ExifTags, Image, TiffTags

from trainer_module.input.config import MAX_ASPECT_RATIO

JPEG_END_MARKER = b"\xff\xd9"
_MAX_TENSORFLOW_PIXELS = 100_000_000  # TensorFlow's decoders fail at about 170 million.
_MAX_EXIF_BYTES = 1 << 16
_EXIF_ENTRY_BYTES = 12
# Each pattern ends where an EXIF block starts. Three searches are much faster than one with alternation.
_EXIF_PREFIX_PATTERNS = [
    re.compile(prefix + rb"(?=II\*\0|MM\0\*)", re.DOTALL) for prefix in (rb"Exif\0\0", b"eXIf", b"EXIF....")
]
_XMP_ORIENTATION_PATTERN = re.compile(rb'tiff:Orientation(="|>)[2-8]')


def is_tensorflow_compatible(image: Image.Image, data: bytes) -> bool:
    """Returns whether TensorFlow decodes `data`, which Pillow has opened as `image`, to the same pixels.

    TensorFlow supports fewer variants of each format than Pillow, and rejects some corruption that Pillow tolerates.
    """
    if image.width * image.height > _MAX_TENSORFLOW_PIXELS or max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        return False
    if image.format in ("JPEG", "MPO"):
        return image.mode in ("RGB", "L") and JPEG_END_MARKER in data[-64:]
    if image.format == "BMP":
        bits_per_pixel = data[28]
        declared_size = int.from_bytes(data[2:6], "little")
        return image.mode == "RGB" and bits_per_pixel == 24 and declared_size == len(data)
    if image.format == "PNG" and "transparency" not in image.info:
        try:
            Image.open(io.BytesIO(data)).verify()
        except (OSError, SyntaxError):
            return False
        return data.endswith(b"IEND\xaeB`\x82")
    return False


def parse_model_orientation(data: bytes) -> int | None:
    """Returns the EXIF orientation that every exported model reads from `data`, or None if they may differ.

    The oldest models ignore XMP, and use the first bytes that resemble EXIF, even those of an embedded thumbnail.
    """
    exif_start = len(data)
    for pattern in _EXIF_PREFIX_PATTERNS:
        prefix_match = pattern.search(data, 0, exif_start)
        if prefix_match:
            exif_start = prefix_match.end()
    exif_block = data[exif_start : exif_start + _MAX_EXIF_BYTES]
    byte_order: Literal["little", "big"] = "little" if exif_block.startswith(b"II") else "big"

    def read_integer(offset: int, size: int = 2) -> int:
        return int.from_bytes(exif_block[offset : offset + size], byte_order)

    directory_offset = read_integer(4, 4)
    if directory_offset > len(exif_block):
        return None
    entries_start = directory_offset + 2
    entries_end = min(entries_start + _EXIF_ENTRY_BYTES * read_integer(directory_offset), len(exif_block))
    orientation_tags = [
        (read_integer(offset + 2), read_integer(offset + 8))
        for offset in range(entries_start, entries_end, _EXIF_ENTRY_BYTES)
        if read_integer(offset) == ExifTags.Base.Orientation
    ]
    match orientation_tags:
        case []:  # Newer models search further, and may find a tag that Pillow failed to parse.
            has_later_exif = any(pattern.search(data, exif_start) for pattern in _EXIF_PREFIX_PATTERNS)
            return None if has_later_exif or _XMP_ORIENTATION_PATTERN.search(data) else 1
        case [(TiffTags.SHORT, orientation)]:
            return orientation if orientation in range(2, 9) else 1
    return None
