"""The accuracy of identity matching and of the near-duplicate search, in cases that take seconds each."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits

from components.data.duplicates import candidates
from components.data.splitting.ledger import Ledger
from tests.components.data.audit_helpers import run_audit
from tests.components.data.duplicates.search_helpers import (
    BICUBIC,
    add_noise,
    crop_image,
    get_component_ids,
    make_photo,
    search_images,
)
from tests.helpers import make_image, save_image, write_class_directories, write_digit_directories

# Each function returns the image to save, its file extension, and Pillow's options.
REENCODINGS = {
    "lossy": lambda image: (image, ".jpg", {"quality": 70}),
    "lossless": lambda image: (image, ".bmp", {}),
    "downscaled": lambda image: (image.resize((24, 24)), ".webp", {}),
    "upscaled": lambda image: (image.resize((300, 300)), ".jpg", {}),
    "orientation stripped": lambda image: (image.rotate(90), ".png", {}),
}


def reencode_images(data_directory, reencoding, name_prefix=""):
    for path in sorted(data_directory.rglob("*.png")):
        image, extension, options = REENCODINGS[reencoding](Image.open(path).copy())
        path.unlink()
        save_image(image, path.with_name(f"{name_prefix}{path.stem}{extension}"), **options)


def get_image_key(path):
    """Returns a key that `reencode_images` does not change."""
    return path.parent.name, path.stem.removeprefix("new ")


def export_ledger(workspace):
    """Returns the arrays that a release stores of the workspace's ledger."""
    Ledger(workspace / "ledger").export_arrays(workspace / "ledger.npz")
    return dict(np.load(workspace / "ledger.npz"))


@pytest.fixture(scope="module")
def original_audit(tmp_path_factory):
    """A directory that holds `data` and the `workspace` that audited it, and the audit's result."""
    directory = tmp_path_factory.mktemp("original")
    return directory, run_audit(write_class_directories(directory / "data", count=40), directory / "workspace")


@pytest.mark.parametrize("name_prefix", ["", "new "])
@pytest.mark.parametrize("reencoding", REENCODINGS)
def test_reencoding_preserves_splits_in_old_and_new_workspace(tmp_path, original_audit, reencoding, name_prefix):
    original_directory, original_result = original_audit
    data_directory = shutil.copytree(original_directory / "data", tmp_path / "data")
    shutil.copytree(original_directory / "workspace/ledger", tmp_path / "old/ledger")
    Ledger(tmp_path / "new/ledger").merge_release_ledger(export_ledger(tmp_path / "old"), original_result.learned_ids)
    reencode_images(data_directory, reencoding, name_prefix)
    for workspace_name in ("old", "new"):
        result = run_audit(data_directory, tmp_path / workspace_name)
        assert result.get_splits(get_image_key) == original_result.get_splits(get_image_key)


def test_release_splits_override_workspace_splits_of_reencoded_files(tmp_path, original_audit):
    original_directory, original_result = original_audit
    original_splits = original_result.get_splits(get_image_key)
    data_directory = shutil.copytree(original_directory / "data", tmp_path / "data")
    reencode_images(data_directory, "lossy")
    assert run_audit(data_directory, tmp_path).get_splits(get_image_key) != original_splits
    release_arrays = export_ledger(original_directory / "workspace")
    Ledger(tmp_path / "ledger").merge_release_ledger(release_arrays, original_result.learned_ids)
    result = run_audit(data_directory, tmp_path)
    assert result.get_splits(get_image_key) == original_splits
    assert result.is_test_image_learned(original_result.examples.ids("test")).all()


def test_duplicate_stays_learned_after_original_is_deleted(tmp_path):
    train_directory = write_class_directories(tmp_path / "data/train")
    test_directory = write_class_directories(tmp_path / "data/test", count=5, seed=1)
    learned_ids = run_audit(tmp_path / "data", tmp_path).learned_ids
    original_paths = [train_directory / f"cat/{index}.png" for index in range(10)]
    for path in original_paths:
        save_image(Image.open(path).crop((2, 2, 32, 32)), test_directory / f"cat/crop{path.name}")
    run_audit(tmp_path / "data", tmp_path)
    for path in original_paths:
        path.unlink()
    for _ in range(3):
        assert run_audit(tmp_path / "data", tmp_path).is_test_image_learned(learned_ids).sum() == 10


def test_new_fixed_camera_frames_do_not_match_deleted_frames(tmp_path):
    def audit_new_frames(seed):
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        rng = np.random.default_rng(seed)
        for index in range(160):
            frame = make_image(0, 64)
            if index % 2:
                ImageDraw.Draw(frame).circle(tuple(rng.integers(8, 56, 2)), 3, "black")
            noisy_pixels = (np.asarray(frame) + rng.normal(0, 3, (64, 64, 3))).astype(np.uint8)
            split = "train" if index < 120 else "test"
            label = "part" if index % 2 else "ok"
            save_image(Image.fromarray(noisy_pixels), tmp_path / f"data/{split}/{label}/{seed}-{index}.png")
        return run_audit(tmp_path / "data", tmp_path)

    learned_ids = audit_new_frames(1).learned_ids
    result = audit_new_frames(2)
    assert result.is_test_image_learned(learned_ids).mean() < 0.1
    assert len(result.paths_by_kind["unrecognised"]) > 80  # They are indistinguishable from renamed old frames.


@pytest.mark.parametrize("side", [8, 32])
def test_similar_digits_are_not_duplicates(tmp_path, side):
    for path in write_digit_directories(tmp_path / "data", "01", stop=1200).rglob("*.png"):
        Image.open(path).resize((side, side)).save(path)
    assert not {"duplicate", "label_conflict"} & run_audit(tmp_path / "data", tmp_path).paths_by_kind.keys()


@pytest.fixture
def cache_path(tmp_path):
    return tmp_path / "search.npz"


def test_many_duplicates_form_one_component_with_few_pairs(cache_path):
    rng = np.random.default_rng(0)
    # The frames of one crop are closer to each other than to any frame of another crop.
    crops = [crop_image(make_photo(0), left, top, 0.9) for left in (0, 0.1) for top in (0, 0.1)]
    images = [add_noise(crops[i % 4], rng) for i in range(200)] + [make_photo(seed) for seed in range(1, 61)]
    duplicates = search_images(images, cache_path)
    assert get_component_ids(duplicates, 260) == [0] * 200 + list(range(1, 61))
    assert len(duplicates.pairs) < 7 * 200


def test_burst_with_mislabeled_frame_forms_one_component(cache_path):
    rng = np.random.default_rng(0)
    images = [add_noise(image, rng) for image in map(make_photo, range(8)) for _ in range(25)]
    labels = np.arange(200) // 100
    labels[0] = 1
    duplicates = search_images(images, cache_path, labels)
    assert get_component_ids(duplicates, 200) == (np.arange(200) // 25).tolist()
    assert duplicates.is_confirmed.all()


@pytest.mark.parametrize(
    ("camera_count", "has_smooth_background", "object_interval", "position_count", "noise_sigma"),
    [(1, False, 2, 100, 3), (3, False, 11, 1, 3), (1, True, 2, 3, 3), (1, True, 2, 100, 0.2)],
)
def test_fixed_camera_frames_are_not_linked(
    cache_path, camera_count, has_smooth_background, object_interval, position_count, noise_sigma
):
    rng = np.random.default_rng(0)
    labels = np.arange(150) % object_interval == 0
    gradient = np.full((32, 32, 3), 100.0) + np.arange(32)[:, None]
    backgrounds = [
        gradient if has_smooth_background else np.asarray(make_photo(seed), float) for seed in range(camera_count)
    ]
    positions = rng.integers(2, 25, (position_count, 2))
    images = []
    for index, has_object in enumerate(labels):
        frame = backgrounds[index % camera_count].copy()
        top, left = rng.choice(positions)
        if has_object:
            frame[top : top + 5, left : left + 5] = 230
        images.append(add_noise(frame * rng.uniform(0.9, 1.1), rng, noise_sigma))
    assert len(search_images(images, cache_path, labels).pairs) == 0


def test_only_true_duplicate_is_linked_among_digits(cache_path):
    digits = load_digits()
    images = [
        Image.fromarray((15 * pixels).astype(np.uint8)).resize((28, 28), BICUBIC).convert("RGB")
        for pixels in digits.images[:400]
    ]
    duplicates = search_images([*images, images[0].resize((56, 56), BICUBIC)], cache_path, [*digits.target[:400], 0])
    assert duplicates.pairs.tolist() == [[0, 400]]
    assert duplicates.is_confirmed.tolist() == [True]


def test_result_is_independent_of_thread_count(tmp_path, monkeypatch):
    images = [make_photo(index % 500).rotate(index // 500 * 3) for index in range(600)]
    monkeypatch.setattr(candidates, "_QUERY_BUDGET", 0)
    results = []
    for thread_count in (1, 4):
        monkeypatch.setattr("loky.cpu_count", lambda thread_count=thread_count: thread_count)
        results.append(search_images(images, tmp_path / f"{thread_count}.npz").pairs.tolist())
    assert results[0] == results[1]
    assert len(results[0]) == 100
