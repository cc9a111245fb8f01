"""Masks, excluded paths and unlabeled directories."""

import pytest

from tests.components.data.sources.source_helpers import (
    CLASSES,
    MASK,
    PHOTO,
    count_finding_paths,
    count_images,
    count_unlabeled,
    create_listing,
    format_rows,
    write_file,
    write_images,
)


@pytest.mark.parametrize(
    "mask_template",
    [
        "{label}/{id}.png",
        "{label}/{id}_mask.png",
        "{label}/{id}_lesion.png",
        "normal_mask/{id}.png",
        "{label}/GT/{id}.png",
        "ground_truth/{label}/m{index}.png",
    ],
)
def test_masks_are_skipped_and_reported(root, mask_template):
    write_images(root, "{label}/{id}.jpg")
    write_images(root, mask_template, MASK)
    assert count_images(root) == CLASSES
    assert count_finding_paths(root) == {"mask": 12}


@pytest.mark.parametrize(
    ("template", "content"),
    [("{label}/{id}_mask.png", PHOTO), ("{label}/{id}_mask.png", MASK), ("labels/{label}/{id}.png", MASK)],
)
def test_photos_named_like_masks_and_binary_data_sets_are_kept(root, template, content):
    write_images(root, template, content)
    assert count_images(root) == CLASSES


def test_drawings_of_masks_are_a_class(root):
    write_images(root, "hat/{id}.png", MASK)
    write_images(root, "mask/{id}.png", MASK)
    assert count_images(root) == {("hat", ""): 12, ("mask", ""): 12}


@pytest.mark.parametrize("pattern", ["old", "old/", "old/**", "/old/*", "**/old/*.jpg", "./old"])
def test_exclude_hides_paths_from_directories_and_tables(root, pattern):
    write_images(root, "{label}/{id}.jpg")
    write_images(root, "old/{id}.jpg")
    assert count_images(root, exclude=[pattern]) == CLASSES
    rows = format_rows("{label}/{id}.jpg,{label}\nold/{id}.jpg,bird")
    assert count_images(write_file(root / "t.csv", f"path,label\n{rows}"), exclude=[pattern]) == CLASSES


def test_exclude_reports_a_pattern_without_a_match(root):
    write_images(root, "{label}/{id}.jpg")
    (finding,) = create_listing(root, exclude=["*_000.jpg", "typo"]).build_summary().findings
    assert (finding.paths, "Nothing matches typo." in finding.message) == ([f"{root}/cat/img_000.jpg"], True)


@pytest.mark.parametrize("directory", ["no_label", "Unlabelled", "nan", "cat/unsorted"])
def test_unlabeled_directory_is_a_class_only_if_declared(root, directory):
    write_images(root, "{label}/{id}.jpg")
    write_images(root, directory + "/new_{id}.jpg")
    assert (count_images(root), count_unlabeled(root)) == (CLASSES, 12)
    name = directory.rpartition("/")[2]
    assert count_images(root, class_map={name: name}).total() == 24
