"""Synthetic photos, and a near-duplicate search over Pillow images, for tests."""

import numpy as np
from PIL import Image
from scipy import ndimage

from components.data.duplicates.image_set import ImageSet
from components.data.duplicates.pairs import label_connected_components
from components.data.duplicates.search import find_duplicate_pairs
from components.data.images.codec import encode_image
from components.data.images.thumbnails import compute_thumbnails

BICUBIC = Image.Resampling.BICUBIC


def make_photo(seed, side=32):
    """Returns noise blurred at two scales, which has a spectrum like a photo's."""
    rng = np.random.default_rng(seed)
    pixels = sum(
        ndimage.gaussian_filter(rng.normal(size=(side, side, 3)), (sigma, sigma, 1)) * sigma for sigma in (1, side / 10)
    )
    return Image.fromarray((128 + 45 * pixels / np.std(pixels)).clip(0, 255).astype(np.uint8))


def add_noise(pixels, rng, sigma=3):
    return Image.fromarray((np.asarray(pixels) + rng.normal(0, sigma, np.shape(pixels))).clip(0, 255).astype(np.uint8))


def crop_image(image, left, top, side):
    """Crops a square, whose coordinates are fractions of the width, and resizes it to the original size."""
    box = np.array([left, top, left + side, top + side]) * image.width
    return image.resize(image.size, BICUBIC, box=tuple(box))


def search_images(images, cache_path, labels=None, ids=None):
    pixels = np.array([image.resize((32, 32)) for image in images], np.uint8).reshape(-1, 32, 32, 3)
    thumbnails = compute_thumbnails(pixels)
    image_set = ImageSet(
        ids=np.arange(len(images)) if ids is None else np.array(ids),
        labels=np.zeros(len(images), int) if labels is None else np.array(labels),
        read_thumbnails=lambda indices: thumbnails[indices],
        read_resized_images=lambda indices: [encode_image(images[index], "PNG") for index in indices],
        short_sides=np.array([min(image.size) for image in images]),
    )
    return find_duplicate_pairs(image_set, cache_path)


def get_component_ids(duplicates, image_count):
    return label_connected_components(duplicates.pairs, image_count).tolist()
