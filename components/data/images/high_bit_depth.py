"""Reads high-bit-depth color images and 64-bit TIFFs with OpenCV, because Pillow truncates or rejects them."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

# The bit depth and color type in the IHDR chunk of a 16-bit RGB, gray-alpha or RGBA PNG.
_PNG_16_BIT_COLOR_FORMATS = (b"\x10\x02", b"\x10\x04", b"\x10\x06")
_TIFF_PHOTOMETRIC_RGB = 2
_TIFF_PLANAR_SEPARATE = 2
_MAX_TIFF_BANDS = 6  # Pillow reads RGB or CMYK with up to this many, and ignores the rest.


def read_high_bit_depth_size(data: bytes) -> tuple[int, int] | None:
    """Returns the width and height from the header if the image needs OpenCV, and otherwise None."""
    if data.startswith(b"\x89PNG") and data[24:26] in _PNG_16_BIT_COLOR_FORMATS:
        return int.from_bytes(data[16:20]), int.from_bytes(data[20:24])
    tags = _read_tiff_tags(data)
    if not tags:
        return None
    _check_band_tags(tags)
    bit_depth = tags.get(ExifTags.Base.BitsPerSample, (1,))[0]
    is_rgb = tags.get(ExifTags.Base.PhotometricInterpretation) == _TIFF_PHOTOMETRIC_RGB
    if (is_rgb and bit_depth > 8) or bit_depth == 64:
        return tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
    return None


def check_band_count(data: bytes) -> None:
    """Raises ValueError for a multispectral TIFF, in which nothing says which bands are the colors."""
    _check_band_tags(_read_tiff_tags(data))


def _check_band_tags(tags: Mapping[int, Any]) -> None:
    band_count = tags.get(ExifTags.Base.SamplesPerPixel, 1)
    is_gray_with_extra_bands = band_count > 2 and tags.get(ExifTags.Base.PhotometricInterpretation) in (0, 1)
    if is_gray_with_extra_bands or band_count > _MAX_TIFF_BANDS:
        raise ValueError(f"a multispectral TIFF with {band_count} bands. Save one band, or three as RGB")


def _read_tiff_tags(data: bytes) -> Mapping[int, Any]:
    if data[:4] not in (b"II*\0", b"MM\0*"):
        return {}
    tags = TiffImagePlugin.ImageFileDirectory_v2(data[:8])
    stream = io.BytesIO(data)
    stream.seek(tags.next)
    tags.load(stream)
    return tags


def read_high_bit_depth_pixels(data: bytes) -> tuple[np.ndarray, Image.Image | None]:
    """Returns the RGB values of shape [height, width, 3], and the 8-bit alpha channel if there is one.

    Raises:
        ValueError: OpenCV cannot decode `data` correctly.
    """
    import cv2

    tags = _read_tiff_tags(data)
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == _TIFF_PLANAR_SEPARATE
    if is_planar and tags.get(ExifTags.Base.SamplesPerPixel, 1) > 1:
        raise ValueError("planar high-bit-depth TIFF is not supported. Save it with interleaved channels")
    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("the pixel data is corrupt, or has an unsupported encoding")
    if values.ndim == 2:
        return np.repeat(values[..., None], 3, 2), None
    rgb_values = values[..., 2::-1]
    # A TIFF's fourth channel need not be alpha: it can be infrared, for example.
    is_alpha = not tags or any(tags.get(ExifTags.Base.ExtraSamples, ()))
    if values.shape[2] < 4 or values.dtype != np.uint16 or not is_alpha:
        return rgb_values, None
    return rgb_values, Image.fromarray((values[..., 3] // 256).astype(np.uint8))
