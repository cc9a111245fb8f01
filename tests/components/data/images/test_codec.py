import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, TiffTags

from components.data.images import rgb_conversion
from components.data.images.codec import (
    ImageTooLargeError,
    NotAnImageError,
    UnreadableImageError,
    create_thumbnail,
    decode_image,
    encode_image,
    shrink_image,
    to_downscaled_bmp,
)
from components.data.images.model_input import to_model_input
from tests.helpers import encode_test_image, make_image

RED = (200, 30, 30)
ORIENTATION = ExifTags.Base.Orientation
APP1_MARKER = 0xE1
APP13_MARKER = 0xED
COMMENT_MARKER = 0xFE


@pytest.fixture(scope="module")
def decode_in_graph():
    """Returns a function that decodes a file to a square, with the ops of an exported model."""
    import tensorflow as tf

    from trainer_module.input.decoding import decode_images

    graphs = {}

    def decode_file(data, side=32):
        if side not in graphs:
            signature = [tf.TensorSpec([None], tf.string)]
            graphs[side] = tf.function(lambda batch: decode_images(batch, (side, side)), signature, autograph=False)
        return graphs[side]([data]).numpy()[0].astype(int)

    return decode_file


def decode_pixels(data):
    return np.asarray(decode_image(data).rgb, int)


def make_orientation_exif(orientation, byte_order=">"):
    exif = Image.Exif()
    exif.endian = byte_order
    exif[ExifTags.Base.Make] = "camera"
    exif[ORIENTATION] = orientation
    return exif.tobytes()


def pack_exif_block(*entries, byte_order=">"):
    """Each entry is a tag, its TIFF type and its value."""
    value_formats = {TiffTags.BYTE: "B3x", TiffTags.SHORT: "H2x", TiffTags.LONG: "I"}
    packed_entries = b"".join(
        struct.pack(f"{byte_order}HHI{value_formats[tag_type]}", tag, tag_type, 1, value)
        for tag, tag_type, value in entries
    )
    header = (b"MM" if byte_order == ">" else b"II") + struct.pack(f"{byte_order}HIH", 42, 8, len(entries))
    return b"Exif\0\0" + header + packed_entries + bytes(4)


def make_jpeg(*segments, **options):
    """Each segment is a marker and its payload, which are inserted at the start of the file."""
    data = encode_test_image(make_image(0), "JPEG", **options)
    packed_segments = [bytes([0xFF, marker]) + (len(payload) + 2).to_bytes(2) + payload for marker, payload in segments]
    return data[:2] + b"".join(packed_segments) + data[2:]


def make_png_with_xmp(xmp):
    png_info = PngImagePlugin.PngInfo()
    png_info.add_itxt("XML:com.adobe.xmp", xmp)
    return encode_test_image(make_image(0), pnginfo=png_info)


UNRELATED_EXIF = pack_exif_block((ExifTags.Base.ResolutionUnit, TiffTags.SHORT, 2))
ROTATED_EXIF = pack_exif_block((ORIENTATION, TiffTags.SHORT, 6))
ROTATED_XMP = b'<a tiff:Orientation="6"/>'
ROTATED_THUMBNAIL = encode_test_image(make_image(1, 8), "JPEG", exif=ROTATED_EXIF, xmp=ROTATED_XMP)
# The content of each file, and the clockwise quarter turns that make it upright.
ORIENTATION_CASES = {
    "XMP with EXIF": (make_jpeg(exif=UNRELATED_EXIF, xmp=ROTATED_XMP), 1),
    "XMP element": (make_jpeg(xmp=b"<tiff:Orientation>6</tiff:Orientation>"), 1),
    "XMP in PNG": (make_png_with_xmp(ROTATED_XMP), 1),
    "XMP in WebP": (encode_test_image(make_image(0), "WEBP", exif=UNRELATED_EXIF, xmp=ROTATED_XMP, lossless=True), 1),
    "EXIF overrides XMP": (make_jpeg(exif=pack_exif_block((ORIENTATION, TiffTags.SHORT, 1)), xmp=ROTATED_XMP), 0),
    "LONG tag": (make_jpeg((APP1_MARKER, pack_exif_block((ORIENTATION, TiffTags.LONG, 6)))), 1),
    "BYTE tag": (make_jpeg((APP1_MARKER, pack_exif_block((ORIENTATION, TiffTags.BYTE, 6), byte_order="<"))), 0),
    "two tags": (
        make_jpeg((APP1_MARKER, pack_exif_block((ORIENTATION, TiffTags.SHORT, 6), (ORIENTATION, TiffTags.SHORT, 8)))),
        1,
    ),
    "embedded thumbnail": (make_jpeg((APP13_MARKER, ROTATED_THUMBNAIL)), 0),
    "appended image": (make_jpeg() + ROTATED_THUMBNAIL, 0),
    "EXIF in a comment": (make_jpeg((COMMENT_MARKER, b"a " + UNRELATED_EXIF), (APP1_MARKER, ROTATED_EXIF)), 1),
    "EXIF in the pixels": (
        encode_test_image(Image.frombytes("RGB", (32, 32), ROTATED_EXIF.ljust(3072)), compress_level=0),
        0,
    ),
}


@pytest.mark.parametrize(
    ("mode", "image_format", "options"),
    [
        *(("RGB", name, {}) for name in ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "AVIF")),
        ("RGB", "JPEG", {"progressive": True}),
        ("CMYK", "JPEG", {}),
        ("RGBA", "PNG", {}),
    ],
)
def test_decode_image_preserves_color_in_every_format(mode, image_format, options, decode_in_graph):
    data = encode_test_image(Image.new("RGB", (24, 16), RED).convert(mode), image_format, **options)
    assert decode_image(data).size == (24, 16)
    assert np.abs(decode_pixels(data) - RED).max() <= 4
    assert np.abs(decode_in_graph(to_model_input(data)) - RED).max() <= 4


def test_decode_image_scales_16_bit_values_without_clipping(decode_in_graph):
    data = encode_test_image(Image.fromarray(np.full((8, 8), 0x8000, np.uint16)))
    assert (decode_pixels(data) == 128).all()
    assert decode_in_graph(data)[0, 0].tolist() == [128, 128, 128]


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA"])
def test_decode_image_matches_graph_for_every_png_mode(mode, decode_in_graph):
    data = encode_test_image(make_image(0).convert(mode))
    assert (decode_in_graph(data) == decode_pixels(data)).all()


def test_decode_image_and_graph_composite_transparency_on_white(decode_in_graph):
    data = encode_test_image(Image.new("RGBA", (8, 8), (0, 0, 0, 0)))
    assert decode_pixels(data).min() == 255
    assert decode_in_graph(data).min() == 255


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_decode_image_and_graph_apply_exif_orientation(image_format, byte_order, decode_in_graph):
    for orientation in range(1, 9):
        exif = make_orientation_exif(orientation, byte_order)
        data = encode_test_image(make_image(0), image_format, exif=exif, lossless=True)
        expected_pixels = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), int)
        assert (decode_pixels(data) == expected_pixels).all()
        assert np.abs(decode_in_graph(data) - expected_pixels).max() <= 2, orientation


@pytest.mark.parametrize("case_name", ORIENTATION_CASES)
def test_serving_inputs_match_training_orientation(case_name, decode_in_graph):
    data, quarter_turns = ORIENTATION_CASES[case_name]
    expected_pixels = np.rot90(np.asarray(Image.open(io.BytesIO(data)).convert("RGB"), int), -quarter_turns)
    assert (decode_pixels(data) == expected_pixels).all()
    for model_input in (data, to_model_input(data)):
        assert np.abs(decode_in_graph(model_input) - expected_pixels).max() <= 2
    assert (decode_in_graph(to_downscaled_bmp(data, 256)) == expected_pixels).all()


@pytest.mark.parametrize(
    "case_name", ["XMP with EXIF", "LONG tag", "BYTE tag", "embedded thumbnail", "EXIF in a comment"]
)
def test_decode_image_marks_nonstandard_orientation_as_not_servable(case_name):
    data, _ = ORIENTATION_CASES[case_name]
    assert not decode_image(data).is_servable


def test_to_model_input_matches_training_for_xmp_after_corrupt_exif(decode_in_graph):
    data = make_jpeg(exif=UNRELATED_EXIF.replace(b"MM", b"M?"), xmp=ROTATED_XMP)
    assert np.abs(decode_in_graph(to_model_input(data)) - decode_pixels(data)).max() <= 2


def test_to_model_input_returns_standard_rotated_jpeg_unchanged():
    data = make_jpeg(exif=ROTATED_EXIF, xmp=ROTATED_XMP)
    assert to_model_input(data) is data


def test_to_model_input_applies_heif_orientation():
    image = make_image(0, 96).crop((0, 0, 96, 64))
    data = encode_test_image(image, "HEIF", exif=make_orientation_exif(6), quality=95)
    assert np.abs(decode_pixels(to_model_input(data)) - np.asarray(image.rotate(-90, expand=True))).mean() < 4


@pytest.mark.parametrize("progressive", [False, True])
def test_decode_image_accepts_missing_jpeg_end_marker_but_not_truncation(progressive):
    data = encode_test_image(make_image(0, 120), "JPEG", quality=98, progressive=progressive)
    assert (decode_pixels(to_model_input(data[:-2])) == decode_pixels(data)).all()
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_image(data[:-150])


@pytest.mark.parametrize("size", [(1000, 3), (3, 1000), (1, 1), (70_000, 300), (1_000_000, 1), (2, 65_000)])
def test_resizing_preserves_center_square_at_extreme_aspect_ratios(size, decode_in_graph):
    image = Image.new("L", size, 0)
    short_side = min(size)
    left, top = ((side - short_side) // 2 for side in size)
    image.paste(200, (left, top, left + short_side, top + short_side))
    data = encode_test_image(image, compress_level=1)
    assert create_thumbnail(data).startswith("data:image/")
    training_image = encode_image(shrink_image(decode_image(data).rgb, 256), "JPEG")
    for model_input in (training_image, to_model_input(data), to_downscaled_bmp(data, 256)):
        assert np.abs(decode_in_graph(model_input) - 200).mean() < 2


@pytest.mark.parametrize("mode", ["P", "RGBA", "I;16", "F"])
def test_convert_to_rgb_is_independent_of_strip_size(mode, monkeypatch):
    image = make_image(0).convert("P" if mode == "P" else "L").convert(mode)
    image.paste(0, (0, 0, 32, 8))
    image.info["transparency"] = 0
    expected_pixels = rgb_conversion.convert_to_rgb(image).tobytes()
    monkeypatch.setattr(rgb_conversion, "_STRIP_PIXELS", 100)
    assert rgb_conversion.convert_to_rgb(image).tobytes() == expected_pixels


@pytest.mark.parametrize("size", [(511, 700), (700, 515), (1030, 1501), (3001, 2100)])
def test_large_jpeg_is_served_like_its_resized_training_image(size, decode_in_graph):
    data = encode_test_image(make_image(0).resize(size), "JPEG", exif=make_orientation_exif(6))
    training_image = encode_image(shrink_image(decode_image(data, min_side=256).rgb, 256), "PNG")
    full_size_image = encode_test_image(decode_image(data).rgb, compress_level=0)
    for side in (32, 256):
        served_pixels = decode_in_graph(data, side)
        training_pixels = decode_in_graph(training_image, side)
        assert np.abs(served_pixels - training_pixels).mean() < 1.5
        assert np.abs(served_pixels - decode_in_graph(full_size_image, side)).mean() < 1.5
        assert np.abs(decode_in_graph(to_downscaled_bmp(data, 256), side) - training_pixels).mean() < 1.5


def test_to_model_input_rejects_corrupt_file_or_returns_decodable_bytes(decode_in_graph):
    rng = np.random.default_rng(0)
    model_inputs = []
    for image_format in ("JPEG", "PNG", "BMP", "GIF"):
        valid_data = encode_test_image(make_image(1), image_format)
        for _ in range(60):
            corrupt_data = bytearray(valid_data[: len(valid_data) - rng.choice([0, 0, 0, 2, 12])])
            corrupt_data[rng.integers(len(corrupt_data))] = rng.integers(256)
            try:
                model_inputs.append(to_model_input(bytes(corrupt_data)))
            except UnreadableImageError as error:
                assert str(error)
    assert len(model_inputs) > 50
    for model_input in model_inputs:
        assert decode_in_graph(model_input).shape == (32, 32, 3)


@pytest.mark.parametrize(("data", "cause"), [(b"", "empty"), (b"<html>", "not an image")])
def test_decode_image_rejects_non_image_content(data, cause):
    with pytest.raises(NotAnImageError, match=cause):
        decode_image(data)


def test_decode_image_rejects_side_over_limit():
    with pytest.raises(ImageTooLargeError, match="2000000x1 is over the limit"):
        decode_image(encode_test_image(Image.new("1", (2_000_000, 1))))


def test_decode_image_checks_pixel_limit_from_header():
    data = bytearray(encode_test_image(make_image(0)))
    data[16:24] = struct.pack(">II", 50_000, 50_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(ImageTooLargeError, match="250 megapixels"):
        decode_image(bytes(data))


def test_serving_inputs_match_training_for_real_files(shared_data, decode_in_graph):
    files = [file for file in (shared_data / "image-formats").glob("*/*") if file.suffix not in ("", ".md")]
    assert len(files) > 180
    for file in files:
        data = file.read_bytes()
        training_pixels = decode_in_graph(encode_test_image(decode_image(data).rgb, compress_level=0), 16)
        for model_input in (to_model_input(data), to_downscaled_bmp(data, 256)):
            assert np.abs(decode_in_graph(model_input, 16) - training_pixels).mean() < 2, file.name


@pytest.mark.parametrize(
    ("pattern", "reference_pattern"),
    [("exif*/*.jpg", "exif*/Portrait_1.jpg"), ("pillow/hopper.*", "pillow/hopper.png")],
)
def test_decode_image_matches_reference_for_real_photos(shared_data, pattern, reference_pattern):
    def read_thumbnail(file):
        return np.asarray(decode_image(file.read_bytes()).rgb.resize((16, 16)), int)

    directory = shared_data / "image-formats"
    expected_pixels = read_thumbnail(next(directory.glob(reference_pattern)))
    for file in directory.glob(pattern):
        assert np.abs(read_thumbnail(file) - expected_pixels).mean() < 4, file.name
