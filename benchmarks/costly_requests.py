"""Predict requests for the load benchmark: large valid photos, and bodies that cost far more than their size."""

import struct

import numpy as np
from PIL import Image

from tests.helpers import encode_test_image
from tests.pipeline.server.helpers import (
    build_request_body,
    make_jpeg_with_repeated_scans,
    make_png_with_compressed_text,
    make_transparent_png,
)

PHOTO_SIZE = (8000, 6000)  # 48 megapixels, as from a phone's camera.


def make_png_with_overlapping_exif(tag_count: int, value_bytes: int) -> bytes:
    """Returns an 8x8 PNG whose EXIF tags all refer to the same `value_bytes`, which a parser may copy for each tag."""
    entries = b"".join(struct.pack("<HHII", 1000 + tag_index, 7, value_bytes, 8) for tag_index in range(tag_count))
    exif = b"II*\0" + struct.pack("<IH", 8, tag_count) + entries + bytes(value_bytes)
    return encode_test_image(Image.new("RGB", (8, 8)), "PNG", exif=exif)


def build_large_photo_requests() -> dict[str, bytes]:
    """Returns request bodies that the server must accept, by description."""
    noise = np.random.default_rng(0).integers(0, 255, (750, 1000, 3), np.uint8)
    photo = Image.fromarray(noise).resize(PHOTO_SIZE, Image.Resampling.BILINEAR)
    encoded_images = {
        "48 MP baseline JPEG": encode_test_image(photo, "JPEG", quality=85),
        "48 MP progressive JPEG": encode_test_image(photo, "JPEG", quality=85, progressive=True, subsampling=0),
        "48 MP RGBA PNG": encode_test_image(Image.new("RGBA", PHOTO_SIZE, "#f008"), "PNG", compress_level=1),
    }
    return {description: build_request_body(image) for description, image in encoded_images.items()}


def build_worst_case_requests() -> dict[str, bytes]:
    """Returns the request bodies that are most expensive to parse or decode, by description."""
    frames = [Image.new("L", (1000, 1000), intensity) for intensity in range(50)]
    encoded_images = {
        "200 MP PNG": make_transparent_png(20_000, 10_000),
        "80 MP PNG": make_transparent_png(10_000, 8_000),
        "2,000,000x1 PNG": make_transparent_png(2_000_000, 1),
        "100x1,000,000 PNG": make_transparent_png(100, 1_000_000),
        "48 MP GIF": encode_test_image(Image.new("P", PHOTO_SIZE), "GIF", transparency=0),
        "48 MP WebP": encode_test_image(Image.new("RGBA", PHOTO_SIZE), "WEBP", lossless=True, method=0),
        "24 MP AVIF": encode_test_image(Image.new("RGB", (6000, 4000)), "AVIF", speed=10),
        "48 MP 16-bit PNG": encode_test_image(Image.new("I;16", PHOTO_SIZE), "PNG", compress_level=1),
        "48 MP float TIFF": encode_test_image(Image.new("F", PHOTO_SIZE), "TIFF", compression="tiff_deflate"),
        "48 MP progressive CMYK JPEG": encode_test_image(Image.new("CMYK", PHOTO_SIZE), "JPEG", progressive=True),
        "animation": encode_test_image(frames[0], "GIF", save_all=True, append_images=frames[1:]),
        "overlapping EXIF": make_png_with_overlapping_exif(10_000, 500_000),
        "compressed text": make_png_with_compressed_text(60),
        "too many scans": make_jpeg_with_repeated_scans(1500, 20_000),
        "repeated scans": make_jpeg_with_repeated_scans(2000, 900),
    }
    return {description: build_request_body(image) for description, image in encoded_images.items()} | {
        "1,024 PNGs of 48 MP": build_request_body(*[make_transparent_png(*PHOTO_SIZE)] * 1024),
        "1,024 PNGs of 0.5 MP": build_request_body(*[make_transparent_png(750, 750)] * 1024),
        "tiny JSON values": b'{"instances": [' + b"[]," * 10_000_000 + b"[]]}",
        "nested JSON": b"[" * 10_000,
        "one wide string": ('{"instances": [{"b64": "\N{GRINNING FACE}' + "A" * 30_000_000 + '"}]}').encode(),
    }
