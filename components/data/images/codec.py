"""Decodes images to upright RGB, and resizes and encodes them, with Pillow. Imports no TensorFlow."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pillow_heif
from PIL import AvifImagePlugin, ExifTags, Image, ImageOps, JpegImagePlugin, UnidentifiedImageError

from components.data.images.alpha import ignore_extra_band, is_translucent, reject_white_on_transparent
from components.data.images.compatibility import JPEG_END_MARKER, is_tensorflow_compatible, parse_model_orientation
from components.data.images.dicom import is_dicom, read_dicom
from components.data.images.high_bit_depth import check_band_count, read_high_bit_depth_pixels, read_high_bit_depth_size
from components.data.images.intensity import IntensityRanges, compute_value_range, get_value_kind, rescale_to_uint8
from components.data.images.pillow_limit import suspend_pillow_limit
from components.data.images.rgb_conversion import convert_to_rgb, is_high_bit_depth
from trainer_module.input.config import MAX_ASPECT_RATIO

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "PPM", "HEIF")
# An exported model decodes these itself, if they have 8 bits per channel.
NATIVE_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WebP")
MAX_PIXELS = 250_000_000
MAX_SIDE = 1_000_000  # The same limit as libpng's.
_JPEG_START_MARKER = b"\xff\xd8"
_JPEG_SCAN_MARKER = b"\xff\xda"
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_REPORT_THUMBNAIL_SIDE = 128
_ENCODER_OPTIONS: dict[str, Any] = {
    "quality": 95,
    "subsampling": 0,
    "compress_level": 1,
    "exif": b"",
    "icc_profile": None,
}

pillow_heif.register_heif_opener()  # Its options are process-wide, so they keep the host application's values.


class UnreadableImageError(Exception):
    """An image cannot be decoded. The message is a phrase that gives the cause."""


class NotAnImageError(UnreadableImageError):
    """The data is empty, or is in none of FORMATS."""


class ImageTooLargeError(UnreadableImageError):
    """The header exceeds MAX_PIXELS or MAX_SIDE."""


@dataclass(frozen=True)
class DecodedImage:
    """An upright RGB image, and the properties of the file that it came from."""

    rgb: Image.Image  # Smaller than `size` if a JPEG was decoded at a reduced scale.
    size: tuple[int, int]  # The upright width and height at full scale.
    is_lossy: bool
    is_servable: bool  # Every exported model decodes the original file to the same pixels.
    value_range: tuple[str, float, float] | None = None  # A high-bit-depth image's value kind, minimum and maximum.
    is_translucent: bool = False  # Compositing on white has faded nearly every pixel.


def decode_image(
    data: bytes, min_side: int | None = None, intensity_ranges: IntensityRanges | None = None
) -> DecodedImage:
    """Decodes an image file and applies its EXIF orientation.

    Args:
        data: The content of the file.
        min_side: Allows a large JPEG to be decoded at a reduced scale, with no side below this many pixels.
        intensity_ranges: The ranges for high-bit-depth images. None selects the fixed scaling of a model that was
            trained without ranges.

    Raises:
        UnreadableImageError: `data` is corrupt, too large, or not an image.
    """
    with _translate_decode_errors():
        opencv_size = None if intensity_ranges is None else read_high_bit_depth_size(data)
        if opencv_size:
            _check_size(*opencv_size)
            return _decode_with_opencv(data, intensity_ranges or {})
        image = _open_image(_restore_jpeg_end_marker(data, min_side))
        width, height = image.size
        is_lossy = image.format in ("JPEG", "MPO", "HEIF")
        needs_rescaling = intensity_ranges is not None and is_high_bit_depth(image)
        is_compatible = not needs_rescaling and is_tensorflow_compatible(image, data)
        orientation = _load_upright(image, min_side)
        reject_white_on_transparent(image)
        return DecodedImage(
            rgb=convert_to_rgb(image, intensity_ranges),
            size=(height, width) if orientation in _AXIS_SWAPPING_ORIENTATIONS else (width, height),
            is_lossy=is_lossy,
            is_servable=(
                is_compatible and (is_lossy or orientation == 1) and orientation == parse_model_orientation(data)
            ),
            value_range=_measure_values(np.asarray(image)) if needs_rescaling else None,
            is_translucent=is_translucent(image),
        )


def estimate_decode_memory(data: bytes, min_side: int, intensity_ranges: IntensityRanges | None = None) -> int:
    """Returns an approximate lower bound on the bytes that `decode_image` allocates, from the header alone."""
    with _translate_decode_errors():
        opencv_size = None if intensity_ranges is None else read_high_bit_depth_size(data)
        if opencv_size:
            return 36 * opencv_size[0] * opencv_size[1]
        image = _open_image(data)
        coefficient_bytes = 0.0
        if isinstance(image, JpegImagePlugin.JpegImageFile) and "progressive" in image.info:
            # libjpeg holds all DCT coefficients of a progressive image, even when it decodes at a reduced scale.
            sampling_factors = [horizontal * vertical for _, horizontal, vertical, _ in image.layer]
            coefficient_bytes = 2 * image.width * image.height * sum(sampling_factors) / max(sampling_factors)
        _request_reduced_scale(image, min_side)
        return int(coefficient_bytes) + 4 * image.width * image.height


@contextmanager
def _translate_decode_errors() -> Iterator[None]:
    """Suspends Pillow's pixel limit, and raises any failure in the block as UnreadableImageError."""
    try:
        with suspend_pillow_limit():
            yield
    except UnreadableImageError:
        raise
    except UnidentifiedImageError as error:
        raise NotAnImageError("not an image in a supported format") from error
    except MemoryError as error:
        raise UnreadableImageError("there is not enough memory to decode it") from error
    except Exception as error:  # Pillow's decoders raise many types on corrupt files.
        raise UnreadableImageError(str(error)) from error


class _AvifDecoder:
    """Decodes frames of up to MAX_PIXELS. Pillow 13 passes `get_frame` half its global limit, or 45 megapixels."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder

    def get_frame(self, frame_index: int, _pillow_limit: int) -> Any:
        return self._decoder.get_frame(frame_index, MAX_PIXELS)


def _open_image(data: bytes) -> Image.Image:
    """Parses the header and checks the size limits, without decoding pixels."""
    if not data:
        raise NotAnImageError("the file is empty")
    if is_dicom(data):
        return read_dicom(data, _check_size)
    check_band_count(data)
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    _check_size(*image.size)
    if isinstance(image, AvifImagePlugin.AvifImageFile):
        image._decoder = _AvifDecoder(image._decoder)
    return image


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ImageTooLargeError(f"{width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels")
    if max(width, height) > MAX_SIDE:
        raise ImageTooLargeError(f"{width}x{height} is over the limit of {MAX_SIDE:,} pixels per side")


def _restore_jpeg_end_marker(data: bytes, min_side: int | None) -> bytes:
    """Appends the end marker to a JPEG that lacks only that marker. Returns any other data unchanged.

    The scan data is complete if the decoded pixels do not depend on the padding that follows it.
    """
    if (
        not data.startswith(_JPEG_START_MARKER)
        or JPEG_END_MARKER in data[-64:]
        or data.rfind(JPEG_END_MARKER) > data.rfind(_JPEG_SCAN_MARKER)
    ):
        return data
    unterminated_data = data.removesuffix(b"\xff")
    pixel_hashes = set()
    for padding_byte in (b"\x00", b"\xaa"):
        image = _open_image(unterminated_data + padding_byte * 64 + JPEG_END_MARKER)
        _request_reduced_scale(image, min_side)
        pixel_hashes.add(hash(image.tobytes()))
    return unterminated_data + JPEG_END_MARKER if len(pixel_hashes) == 1 else data


def _measure_values(values: np.ndarray) -> tuple[str, float, float]:
    return get_value_kind(values), *compute_value_range(values)


def _decode_with_opencv(data: bytes, intensity_ranges: IntensityRanges) -> DecodedImage:
    values, alpha = read_high_bit_depth_pixels(data)
    kind = get_value_kind(values)
    default_range = (0, 1) if kind == "float" else (0, 65535)
    image = Image.fromarray(rescale_to_uint8(values, *intensity_ranges.get(kind, default_range)))
    if alpha:
        image.putalpha(alpha)
        if not data.startswith(b"\x89PNG"):
            ignore_extra_band(image)
    if data.startswith(b"\x89PNG"):  # OpenCV applies a TIFF's orientation itself.
        image.info["exif"] = _open_image(data).getexif().tobytes()
        ImageOps.exif_transpose(image, in_place=True)
    return DecodedImage(
        convert_to_rgb(image),
        image.size,
        is_lossy=False,
        is_servable=False,
        value_range=_measure_values(values),
        is_translucent=is_translucent(image),
    )


def _request_reduced_scale(image: Image.Image, min_side: int | None) -> None:
    # For HEIF, `draft` selects the embedded thumbnail, which need not match the image.
    if min_side and image.format != "HEIF" and min(image.size) >= 2 * min_side:
        image.draft(None, (min_side, min_side))


def _load_upright(image: Image.Image, min_side: int | None) -> int:
    """Decodes the pixels and applies the EXIF orientation in place. Returns that orientation, from 1 to 8."""
    _request_reduced_scale(image, min_side)
    image.load()
    if image.format == "TIFF":
        ignore_extra_band(image)
    if "exif" not in image.info and "xmp" not in image.info and image.format != "TIFF":
        return 1
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    ImageOps.exif_transpose(image, in_place=True)
    return orientation if orientation in range(2, 9) else 1


def encode_image(image: Image.Image, image_format: str) -> bytes:
    """Encodes `image` in a Pillow format: JPEG at quality 95, and PNG with fast compression, both without metadata."""
    buffer = io.BytesIO()
    options = {} if image_format == "TIFF" else _ENCODER_OPTIONS
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


@suspend_pillow_limit()
def _crop_to_max_aspect_ratio(image: Image.Image) -> Image.Image:
    """Crops both ends of an image that exceeds MAX_ASPECT_RATIO, without moving its center square."""
    short_side, long_side = sorted(image.size)
    if long_side <= MAX_ASPECT_RATIO * short_side:
        return image
    start = (long_side - short_side) // 2 - (MAX_ASPECT_RATIO - 1) * short_side // 2
    end = start + MAX_ASPECT_RATIO * short_side
    return image.crop((start, 0, end, short_side) if image.width > short_side else (0, start, short_side, end))


def shrink_image(image: Image.Image, short_side: int) -> Image.Image:
    """Crops `image` to MAX_ASPECT_RATIO, and downscales it until its shorter side is at most `short_side` pixels."""
    image = _crop_to_max_aspect_ratio(image)
    scale = short_side / min(image.size)
    if scale >= 1:
        return image
    return image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.LANCZOS)


def to_downscaled_bmp(data: bytes, min_side: int, intensity_ranges: IntensityRanges | None = None) -> bytes:
    """Returns the image as an upright BMP, which TensorFlow decodes cheaply. The parameters are `decode_image`'s.

    An image of more than 16 times `min_side` squared pixels is downscaled to a shorter side of `min_side`.
    """
    with _translate_decode_errors():
        if intensity_ranges is not None and read_high_bit_depth_size(data):
            image = decode_image(data, min_side, intensity_ranges).rgb
        else:
            image = _open_image(_restore_jpeg_end_marker(data, min_side))
            _load_upright(image, min_side)
        image = _crop_to_max_aspect_ratio(convert_to_rgb(image, intensity_ranges))
        if image.width * image.height > 16 * min_side**2:
            image = shrink_image(image, min_side)
        return encode_image(image, "BMP")


def read_upright_size(data: bytes, intensity_ranges: IntensityRanges | None = None) -> tuple[int, int]:
    """Returns the width and height after EXIF orientation. The parameters are `decode_image`'s."""
    return decode_image(data, 1, intensity_ranges).size


def to_data_uri(image: Image.Image, max_side: int = _REPORT_THUMBNAIL_SIDE) -> str:
    """Returns a thumbnail of `image` as a data URI for an HTML report."""
    thumbnail = _crop_to_max_aspect_ratio(image)
    if max(thumbnail.size) > max_side:
        thumbnail = ImageOps.contain(thumbnail, (max_side, max_side))
    image_format = "PNG" if max(thumbnail.size) <= 64 else "JPEG"
    payload = base64.b64encode(encode_image(thumbnail, image_format)).decode()
    return f"data:image/{image_format.lower()};base64,{payload}"


def create_thumbnail(data: bytes) -> str:
    """Decodes an image file, and returns a thumbnail of it as a data URI."""
    return to_data_uri(decode_image(data, min_side=_REPORT_THUMBNAIL_SIDE).rgb)
