import numpy as np
import pytest
from PIL import ImageDraw

from pipeline.config.symmetry import find_asymmetric_class
from tests.helpers import make_image


@pytest.mark.parametrize(("directions", "expected_class"), [((-1, 1), "a"), ((0, 0), None)], ids=["fixed", "random"])
def test_find_asymmetric_class_detects_arrow_direction_at_any_position(directions, expected_class):
    rng = np.random.default_rng(0)
    images = [make_image(seed) for seed in range(120)]
    for index, image in enumerate(images):
        x, y = rng.integers(8, 24, 2)
        tip_offset = 7 * (directions[index % 2] or rng.choice([-1, 1]))
        ImageDraw.Draw(image).polygon([(x + tip_offset, y), (x - tip_offset, y - 5), (x - tip_offset, y + 5)], "white")
    assert find_asymmetric_class(np.stack(images), np.array(["a", "b"] * 60)) == expected_class


def test_find_asymmetric_class_detects_mirrored_class_names():
    assert find_asymmetric_class(np.zeros((2, 32, 32, 3)), np.array(["turn_left", "turn_right"])) == "turn_left"
