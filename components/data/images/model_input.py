"""Converts an image file to bytes that an exported model can decode."""

from components.data.images.codec import decode_image, encode_image, shrink_image
from components.data.images.intensity import IntensityRanges

_PROBE_SIDE = 8  # A JPEG is validated at its smallest DCT scale, which is the fastest.
_MAX_SHORT_SIDE = 2048  # With MAX_ASPECT_RATIO, this keeps the PNG within the pixel limit of TensorFlow's decoders.


def to_model_input(data: bytes, intensity_ranges: IntensityRanges | None = None) -> bytes:
    """Returns `data` itself if TensorFlow decodes it as Pillow does, and otherwise an upright RGB PNG of it.

    Raises:
        UnreadableImageError: `data` cannot be decoded.
    """
    decoded_image = decode_image(data, _PROBE_SIDE, intensity_ranges)
    if decoded_image.is_servable:
        return data
    if decoded_image.rgb.size != decoded_image.size:
        decoded_image = decode_image(data, None, intensity_ranges)
    return encode_image(shrink_image(decoded_image.rgb, _MAX_SHORT_SIDE), "PNG")
