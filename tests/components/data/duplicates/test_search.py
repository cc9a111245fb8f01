import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from components.data.duplicates import match_cache
from components.data.images.thumbnails import THUMBNAIL_BYTES, compute_thumbnails
from tests.components.data.duplicates.search_helpers import (
    BICUBIC,
    add_noise,
    crop_image,
    get_component_ids,
    make_photo,
    search_images,
)


@pytest.fixture
def cache_path(tmp_path):
    return tmp_path / "search.npz"


TRANSFORMS = {
    "one-pixel crop": lambda image: crop_image(image, 1 / 32, 1 / 32, 30 / 32),
    "corner crop": lambda image: crop_image(image, 0, 0.2, 0.8),
    "shift": lambda image: image.rotate(0, translate=(image.width // 16, -image.width // 16)),
    "rescale": lambda image: image.resize((image.width * 2, image.height * 3 // 2)),
    "brightness": lambda image: ImageEnhance.Brightness(image).enhance(0.6),
    "gamma": lambda image: image.point(lambda value: 255 * (value / 255) ** 0.6),
    "grayscale": lambda image: image.convert("L").convert("RGB"),
    "rotation": lambda image: image.rotate(7, BICUBIC),
    "mirrored crop": lambda image: ImageOps.mirror(crop_image(image, 0.1, 0, 0.9)),
    **{f"transpose {method.name}": lambda image, method=method: image.transpose(method) for method in Image.Transpose},
}


@pytest.mark.parametrize("side", [32, 96])
def test_search_confirms_transformed_duplicates_and_links_nothing_else(cache_path, side):
    originals = [make_photo(seed, side) for seed in range(40)]
    transformed_images = [transform(originals[i]) for i, transform in enumerate(TRANSFORMS.values())]
    duplicates = search_images(originals + transformed_images, cache_path)
    assert sorted(duplicates.pairs.tolist()) == [[i, 40 + i] for i in range(len(TRANSFORMS))]
    assert duplicates.is_confirmed.all()
    transform_names = np.array(list(TRANSFORMS))[duplicates.pairs[:, 0]]
    assert duplicates.is_transformed.tolist() == [
        name.startswith(("transpose", "mirrored")) for name in transform_names
    ]


def test_mirror_of_symmetric_image_is_not_marked_transformed(cache_path):
    left_half = np.asarray(make_photo(0))[:, :16]
    image = add_noise(np.hstack([left_half, left_half[:, ::-1]]), np.random.default_rng(0), 2)
    duplicates = search_images([image, ImageOps.mirror(image), make_photo(1), make_photo(2)], cache_path)
    assert duplicates.pairs.tolist() == [[0, 1]]
    assert duplicates.is_transformed.tolist() == [False]


def test_pair_with_local_difference_and_different_labels_is_linked_but_not_confirmed(cache_path):
    images = [make_photo(seed) for seed in (0, 0, 1, 2)]
    images[1].paste("red", (14, 14, 18, 18))
    assert search_images(images, cache_path, [0, 0, 0, 1]).is_confirmed.tolist() == [True]
    duplicates = search_images(images, cache_path, [0, 1, 0, 1])
    assert duplicates.is_confirmed.tolist() == [False]
    assert duplicates.query_count == 0


def test_second_search_queries_only_new_images(cache_path):
    images = [make_photo(seed) for seed in range(20)]
    images[1] = ImageOps.mirror(images[0])
    assert search_images(images, cache_path, ids=range(10, 30)).query_count == 20
    # A new image takes index 0, which shifts all cached indices, and the last image is deleted.
    duplicates = search_images([crop_image(images[5], 0, 0, 0.85), *images[:-1]], cache_path, ids=[3, *range(10, 29)])
    assert duplicates.query_count == 1
    assert sorted(duplicates.pairs.tolist()) == [[0, 6], [1, 2]]


def test_duplicates_stay_connected_after_intermediate_images_are_deleted(cache_path):
    rng = np.random.default_rng(0)
    images = [add_noise(make_photo(0), rng) for _ in range(60)] + [make_photo(seed) for seed in range(1, 21)]
    search_images(images, cache_path)
    retained_indices = [0, 20, 40, *range(60, 80)]
    duplicates = search_images([images[index] for index in retained_indices], cache_path, ids=retained_indices)
    assert get_component_ids(duplicates, 23) == [0, 0, 0, *range(1, 21)]


@pytest.mark.parametrize("defect", ["empty", "truncated", "bit flip", "stale"])
def test_invalid_cache_is_rebuilt_with_same_result(cache_path, monkeypatch, defect):
    images = [make_photo(0), make_photo(1), make_photo(0).rotate(90)]
    expected_pairs = search_images(images, cache_path).pairs.tolist()
    content = cache_path.read_bytes()
    if defect == "stale":
        monkeypatch.setattr(match_cache, "compute_code_digest", lambda module_name: "other code")
    else:
        flipped_content = content[:300] + bytes([content[300] ^ 1]) + content[301:]
        cache_path.write_bytes({"empty": b"", "truncated": content[:-40], "bit flip": flipped_content}[defect])
    duplicates = search_images(images, cache_path)
    assert duplicates.query_count == 3
    assert duplicates.pairs.tolist() == expected_pairs
    assert search_images(images, cache_path).query_count == 0


@pytest.mark.parametrize("image_count", [0, 1, 2])
def test_few_unrelated_images_have_no_pairs(cache_path, image_count):
    duplicates = search_images([make_photo(seed) for seed in range(image_count)], cache_path)
    assert duplicates.pairs.shape == (0, 2)
    assert duplicates.is_confirmed.shape == (0,)
    assert duplicates.query_count == image_count


def test_thumbnail_fills_padding_left_by_shift():
    pixels = np.full((2, 32, 32, 3), 200, np.uint8)
    pixels[1, :, :3] = 0
    original_thumbnail, padded_thumbnail = compute_thumbnails(pixels)
    assert len(original_thumbnail) == THUMBNAIL_BYTES
    assert (original_thumbnail == padded_thumbnail).all()
