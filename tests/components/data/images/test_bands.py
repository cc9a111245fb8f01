"""Extra bands, alpha channels that are not transparency, and DICOM."""

import io

import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset

from components.data.images.codec import UnreadableImageError, decode_image
from tests.helpers import encode_test_image, make_image

RAMP = np.arange(64, dtype=np.uint16).reshape(8, 8) * 60


def add_alpha(image, alpha):
    return Image.merge("RGBA", [*image.split(), alpha])


def encode_dicom(values, photometric_interpretation, **attributes):
    dataset = Dataset()
    dataset.set_pixel_data(values, photometric_interpretation, 12)
    dataset.update({"SOPClassUID": "1.2.840.10008.5.1.4.1.1.7", **attributes})
    stream = io.BytesIO()
    dataset.save_as(stream, enforce_file_format=True)
    return stream.getvalue()


def test_infrared_band_is_ignored_in_a_tiff_and_reported_in_a_png():
    image = add_alpha(make_image(0), make_image(1).convert("L"))
    tiff = decode_image(encode_test_image(image, "TIFF"))
    assert (tiff.rgb.tobytes(), tiff.is_translucent) == (make_image(0).tobytes(), False)
    assert decode_image(encode_test_image(image)).is_translucent


def test_real_transparency_in_a_tiff_is_composited():
    image = add_alpha(make_image(0), Image.fromarray(np.tri(32, dtype=np.uint8) * 255))
    assert decode_image(encode_test_image(image, "TIFF")).rgb.getpixel((31, 0)) == (255, 255, 255)


def test_white_drawing_on_transparency_is_unreadable():
    image = add_alpha(Image.new("RGB", (32, 32), "white"), make_image(0).convert("L"))
    with pytest.raises(UnreadableImageError, match="only in the alpha channel"):
        decode_image(encode_test_image(image))


def test_multispectral_tiff_error_has_the_band_count():
    data = encode_test_image(make_image(0), "TIFF")
    three_bands_tag = b"\x15\x01\x03\x00\x01\x00\x00\x00\x03"
    with pytest.raises(UnreadableImageError, match="with 13 bands"):
        decode_image(data.replace(three_bands_tag, three_bands_tag[:-1] + b"\x0d"), intensity_ranges={})


def test_dicom_has_modality_values_and_monochrome1_is_inverted():
    image = decode_image(encode_dicom(RAMP, "MONOCHROME2", RescaleSlope=1, RescaleIntercept=-1000), None, {})
    assert image.value_range == pytest.approx(("float", -1000, 2780), abs=60)
    assert not image.is_servable
    ranges = {"float": (0, 4095)}
    pixels = [
        np.asarray(decode_image(encode_dicom(*arguments), None, ranges).rgb)
        for arguments in ((RAMP, "MONOCHROME2"), (4095 - RAMP, "MONOCHROME1"))
    ]
    assert (pixels[0] == pixels[1]).all()
    assert pixels[0][-1, -1, 0] == round(3780 / 4095 * 255)


def test_multi_frame_dicom_is_unreadable():
    with pytest.raises(UnreadableImageError, match="with 2 frames"):
        decode_image(encode_dicom(np.stack([RAMP, RAMP]), "MONOCHROME2"))
