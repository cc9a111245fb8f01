"""Converts a Pillow image of any mode to 8-bit RGB."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from components.data.images.intensity import IntensityRanges, rescale_to_uint8
from components.data.images.pillow_limit import suspend_pillow_limit

_STRIP_PIXELS = 1 << 20


def is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


@suspend_pillow_limit()
def convert_to_rgb(image: Image.Image, intensity_ranges: IntensityRanges | None = None) -> Image.Image:
    """Returns `image` as RGB, with transparency composited on white and high-bit-depth values rescaled."""
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    intensity_range = (intensity_ranges or {}).get("float" if image.mode == "F" else "integer")
    default_scale = 1.0 if intensity_range else _select_default_scale(image)
    rgb_image = Image.new("RGB", image.size)
    for top, strip in _iterate_strips(image):
        if is_high_bit_depth(strip):  # Pillow's conversion clips these values without scaling them.
            values = np.asarray(strip)
            gray_values = rescale_to_uint8(values, *intensity_range) if intensity_range else values * default_scale
            gray_values = np.where(values == strip.info.get("transparency"), 255, gray_values)
            strip = Image.fromarray(gray_values.clip(0, 255).astype(np.uint8))
        if strip.has_transparency_data:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        rgb_image.paste(strip.convert("RGB"), (0, top))
    return rgb_image


def _select_default_scale(image: Image.Image) -> float:
    """Returns the factor for a model without intensity ranges: integers have 16 bits, and floats reach 1 or 255."""
    if image.mode != "F":
        return 1 / 256
    is_unit_range = all(np.asarray(strip).max() <= 1 for _, strip in _iterate_strips(image))
    return 255 if is_unit_range else 1


def _iterate_strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Yields horizontal strips with their top rows. Conversion makes several copies, and strips keep those small."""
    row_count = max(1, _STRIP_PIXELS // max(1, image.width))
    for top in range(0, image.height, row_count):
        yield top, image.crop((0, top, image.width, min(top + row_count, image.height)))
