"""Detects alpha channels that are not transparency, which compositing on white would destroy or wash out."""

from PIL import Image

# Real transparency leaves most visible pixels fully opaque, and an infrared band almost none.
_MIN_OPAQUE_FRACTION = 0.1


def ignore_extra_band(image: Image.Image) -> None:
    """Makes a decoded TIFF opaque if its alpha channel is a measurement. GDAL tags any fourth band as alpha."""
    if is_translucent(image):
        image.putalpha(255)


def is_translucent(image: Image.Image) -> bool:
    """Returns whether nearly every visible pixel is partly transparent, by a varying amount."""
    if image.mode not in ("RGBA", "LA"):
        return False
    counts = image.getchannel("A").histogram()
    visible_count = sum(counts[1:])  # A satellite tile may have a border of zeros.
    is_mostly_partial = counts[255] < _MIN_OPAQUE_FRACTION * visible_count and visible_count > sum(counts) / 3
    return is_mostly_partial and max(counts[1:]) < visible_count


def reject_white_on_transparent(image: Image.Image) -> None:
    """Raises ValueError if compositing on white would erase the picture. Exported models composite it too."""
    if image.mode not in ("RGBA", "LA", "P") or not image.has_transparency_data:
        return
    luma, alpha = (image.convert("RGBA") if image.mode == "P" else image).convert("LA").split()
    is_visible = alpha.point(lambda value: 255 if value else 0)
    if not alpha.getcolors(1) and not any(luma.histogram(is_visible)[:255]):
        raise ValueError("it is white, and its picture is only in the alpha channel. Save it on a dark background")
