import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from tests.helpers import encode_test_image, make_image
from trainer_module.input.config import Normalization, PreprocessConfig
from trainer_module.input.dataset import BatchSampler, generate_augmentation_seeds
from trainer_module.input.preprocessing import Preprocessor

SEEDS = generate_augmentation_seeds(300, seed=0, epoch=0)
EVERY_AUGMENTATION = {"vertical_flip": True, "rotation_degrees": 30, "scale": 0.3, "brightness": 0.3, "contrast": 0.3}


def build_preprocessor(**keys):
    config = PreprocessConfig(**{"size": [24, 40], "pad": 0, "flip": False} | keys)
    return Preprocessor.from_normalization(config, Normalization(mean=(0, 0, 0)))


def augment_image(image, **keys):
    return build_preprocessor(**keys).augment(np.repeat(image[None], len(SEEDS), 0), SEEDS).numpy()


def make_pixels():
    return np.asarray(make_image(0).resize((40, 24)))


def locate_spot(images):
    """Returns the centroid of each image relative to its center, as a complex number."""
    rows, columns = np.mgrid[:24, :40]
    return (images[..., 0] * (columns - 19.5 + 1j * (rows - 11.5))).sum((1, 2)) / images[..., 0].sum((1, 2))


def test_augmentation_depends_only_on_the_seed_and_never_affects_the_serving_view():
    first, second = (augment_image(make_pixels(), augment=EVERY_AUGMENTATION) for _ in range(2))
    assert np.array_equal(first, second)
    assert len(np.unique(first, axis=0)) == len(SEEDS)
    serving_view = build_preprocessor(augment=EVERY_AUGMENTATION).center_crop(make_pixels()[None])
    assert np.array_equal(serving_view[0], make_pixels())


def test_flips_give_all_four_orientations_equally_often():
    pixels = make_pixels()
    images = augment_image(pixels, flip=True, augment={"vertical_flip": True})
    views = (pixels, pixels[::-1], pixels[:, ::-1], pixels[::-1, ::-1])
    counts = [(images == view).all((1, 2, 3)).sum() for view in views]
    assert sum(counts) == len(SEEDS)
    assert min(counts) > 50


def test_rotation_and_scale_span_their_ranges_independently():
    pixels = np.zeros((24, 40, 3), np.uint8)
    pixels[10:14, 26:30] = 255
    ratios = locate_spot(augment_image(pixels, augment={"rotation_degrees": 30, "scale": 0.25})) / 8
    angles, scales = np.degrees(np.angle(ratios)), np.abs(ratios)
    assert [angles.min(), angles.max()] == pytest.approx([-30, 30], abs=1.5)
    assert [scales.min(), scales.max()] == pytest.approx([0.8, 1.25], abs=0.03)
    assert abs(np.corrcoef(angles, scales)[0, 1]) < 0.15


def test_a_negligible_rotation_keeps_the_crop_and_the_flips():
    keys = {"size": [12, 20], "resize": 24, "flip": True}
    expected = augment_image(make_pixels(), augment={"vertical_flip": True}, **keys)
    actual = augment_image(make_pixels(), augment={"vertical_flip": True, "rotation_degrees": 1e-6}, **keys)
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize(("key", "mean_range"), [("brightness", [0.8, 1.2]), ("contrast", [1, 1])])
def test_color_changes_span_their_ranges(key, mean_range):
    pixels = make_pixels() // 2 + 30
    images = augment_image(pixels, augment={key: 0.2})
    mean_ratios, deviation_ratios = images.mean((1, 2, 3)) / pixels.mean(), images.std((1, 2, 3)) / pixels.std()
    assert [mean_ratios.min(), mean_ratios.max()] == pytest.approx(mean_range, abs=0.01)
    assert [deviation_ratios.min(), deviation_ratios.max()] == pytest.approx([0.8, 1.2], abs=0.01)


@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
def test_non_square_input_is_upright_for_every_exif_orientation(fit):
    preprocessor = build_preprocessor(fit=fit)
    for orientation in range(1, 9):
        image = make_image(1).resize((60, 84))
        image.getexif()[0x0112] = orientation
        stored = encode_test_image(image, exif=image.getexif())
        upright = encode_test_image(Image.fromarray(np.asarray(ImageOps.exif_transpose(image))))
        actual, expected = preprocessor.decode(tf.constant([stored, upright])).numpy().astype(int)
        assert actual.shape == (24, 40, 3)
        assert np.abs(actual - expected).mean() < 0.1, orientation


def test_balanced_sampling_draws_each_class_in_proportion_to_its_weight():
    labels = np.repeat([0, 1], [180, 20])
    weights = np.array([180, 20]) ** -0.5
    sampler = BatchSampler(np.arange(200), lambda rows, _: rows, labels, np.ones(2, np.float32), weights, 20, seed=0)
    rows = np.concatenate([batch[0] for batch in sampler.build_epoch_dataset(0)])
    assert np.bincount(labels[rows]) == pytest.approx([150, 50], abs=6)
    assert set(np.bincount(rows)[180:]) == {2, 3}
