import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.helpers import encode_test_image
from trainer_module.input.decoding import decode_images

RED = [255, 0, 0]
BLUE = [0, 0, 255]
GRAY = [128, 128, 128]


@pytest.mark.parametrize(
    ("fit", "expected_left", "expected_top"), [("crop", BLUE, BLUE), ("squash", RED, BLUE), ("pad", RED, GRAY)]
)
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)], ids=["landscape", "portrait"])
def test_decode_images_applies_the_fit_to_an_elongated_image(fit, expected_left, expected_top, axes):
    pixels = np.full((40, 120, 3), RED, np.uint8)
    pixels[:, 30:90] = BLUE
    encoded_image = encode_test_image(Image.fromarray(pixels.transpose(axes)))
    square = decode_images(tf.constant([encoded_image]), (24, 24), fit).numpy()[0].transpose(axes)
    assert square[12, 0].tolist() == expected_left
    assert square[0, 12].tolist() == expected_top
    assert square[12, 12].tolist() == BLUE
