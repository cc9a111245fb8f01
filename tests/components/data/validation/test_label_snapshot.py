import pytest
from PIL import Image

from components.data.validation.label_snapshot import LabelSnapshot, check_missing_images
from tests.components.data.audit_helpers import run_audit
from tests.helpers import make_image, save_image, write_class_directories


@pytest.fixture
def data_directory(tmp_path):
    return write_class_directories(tmp_path / "data")


def create_snapshot(data_directory):
    return LabelSnapshot.from_examples(run_audit(data_directory, data_directory.parent / "workspace").examples)


def test_missing_images_are_counted_by_class_even_if_replaced(data_directory):
    champion_snapshot = create_snapshot(data_directory)
    for index in range(14):
        save_image(make_image([9, index]), data_directory / f"dog/{index}.png")
    (data_directory / "cat/0.png").unlink()
    (finding,) = check_missing_images(champion_snapshot, create_snapshot(data_directory))
    assert (finding.kind, finding.refuses) == ("missing_images", False)
    assert "15 of the 40" in finding.message
    assert "dog (14 of 20), cat (1 of 20)" in finding.message


def test_deletions_below_threshold_are_not_reported(data_directory):
    champion_snapshot = create_snapshot(data_directory)
    for index in range(3):
        (data_directory / f"cat/{index}.png").unlink()
    assert check_missing_images(champion_snapshot, create_snapshot(data_directory)) == []


def test_renamed_reencoded_and_relabeled_images_are_not_missing(data_directory):
    champion_snapshot = create_snapshot(data_directory)
    for path in list(data_directory.glob("*/*.png")):
        save_image(Image.open(path), data_directory / f"new-{path.parent.name}/photo-{path.stem}.jpg", quality=92)
        path.unlink()
    assert check_missing_images(champion_snapshot, create_snapshot(data_directory)) == []


@pytest.mark.parametrize("deleted_pattern", ["*/*.png", "*/*.jpg"])
def test_image_with_remaining_duplicate_is_not_missing(data_directory, deleted_pattern):
    for path in list(data_directory.glob("*/*.png")):
        save_image(Image.open(path), path.with_suffix(".jpg"), quality=92)
    champion_snapshot = create_snapshot(data_directory)
    for path in list(data_directory.glob(deleted_pattern)):
        path.unlink()
    assert check_missing_images(champion_snapshot, create_snapshot(data_directory)) == []
