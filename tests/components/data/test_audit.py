import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageDraw, ImageEnhance

from components.data.images.codec import decode_image
from components.findings import SPLITS, DataRefusedError
from tests.components.data.audit_helpers import run_audit
from tests.helpers import make_image, save_image, write_class_directories


def test_audit_reports_and_removes_injected_defects(tmp_path):
    train_directory = write_class_directories(tmp_path / "data/train", count=40)
    test_directory = write_class_directories(tmp_path / "data/test", count=8, seed=1)
    cat_directory = train_directory / "cat"
    dog_directory = train_directory / "dog"
    test_images = [Image.open(test_directory / f"cat/{index}.png") for index in range(6)]
    shifted_image = test_images[3].transform((32, 32), Image.Transform.AFFINE, (1, 0, 1, 0, 1, 0))
    leaked_paths = [
        save_image(test_images[0], cat_directory / "exact.bmp"),
        save_image(test_images[1], cat_directory / "jpeg.jpg", quality=50),
        save_image(test_images[2].resize((64, 64)), cat_directory / "large.png"),
        save_image(shifted_image, cat_directory / "shifted.png"),
        save_image(ImageEnhance.Brightness(test_images[4]).enhance(1.1), cat_directory / "bright.png"),
        save_image(ImageEnhance.Contrast(test_images[5]).enhance(0.9), cat_directory / "flat.png"),
    ]
    conflict_path = shutil.copy(cat_directory / "0.png", dog_directory / "copy.png")
    (dog_directory / "truncated.png").write_bytes((dog_directory / "1.png").read_bytes()[:300])
    (dog_directory / "notes.txt").write_text("not an image")
    (train_directory / "bird").mkdir()
    blank_path = save_image(Image.new("RGB", (32, 32), "gray"), dog_directory / "blank.png")
    dark_image = ImageEnhance.Brightness(make_image(7).resize((4, 4)).resize((32, 32))).enhance(0.115)
    dark_path = save_image(dark_image, dog_directory / "dark.png")
    large_path = save_image(make_image(8, 900), dog_directory / "large.jpg")
    original_contents = {path: path.read_bytes() for path in (tmp_path / "data").rglob("*.*")}

    result = run_audit(tmp_path / "data", tmp_path)

    paths_by_kind = result.paths_by_kind
    assert paths_by_kind["leak"] == {*map(str, leaked_paths), *(image.filename for image in test_images)}
    assert paths_by_kind["label_conflict"] == {str(conflict_path), str(cat_directory / "0.png")}
    assert paths_by_kind["duplicate"] == paths_by_kind["label_conflict"]
    assert paths_by_kind["unreadable"] == {str(dog_directory / "truncated.png")}
    assert paths_by_kind["not_an_image"] == {str(dog_directory / "notes.txt")}
    assert paths_by_kind["empty_class"] == {f"{train_directory}/bird/"}
    assert paths_by_kind["blank"] | paths_by_kind.get("dark", set()) == {str(blank_path), str(dark_path)}
    assert paths_by_kind["odd_size"] == {str(large_path)}
    assert result.summary.counts["test"] == 16
    assert result.summary.counts["train"] + result.summary.counts["validation"] == 84
    stored_images = [image for split in ("train", "validation") for image in result.examples.images(split)]
    assert max(min(decode_image(image).size) for image in stored_images) == 256
    assert {path: path.read_bytes() for path in original_contents} == original_contents


def test_audit_refuses_data_with_no_readable_image(tmp_path):
    for path in write_class_directories(tmp_path / "data", count=1).glob("*/*"):
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(DataRefusedError) as error_info:
        run_audit(tmp_path / "data", tmp_path)
    assert [finding.kind for finding in error_info.value.summary.findings] == ["unreadable", "no_images"]


def test_audit_shuffles_training_images_and_stores_original_test_files(tmp_path):
    write_class_directories(tmp_path / "data/train", count=100)
    original_path = save_image(make_image(0, 800), tmp_path / "data/test/cat/photo.jpg")
    examples = run_audit(tmp_path / "data", tmp_path).examples
    labels = examples.columns("train", "label")["label"].to_numpy()
    assert 0.35 < (labels[1:] != labels[:-1]).mean() < 0.65
    assert list(examples.images("test")) == [original_path.read_bytes()]


def test_small_objects_on_one_background_are_not_duplicates(tmp_path):
    for index in range(6):
        frame = make_image(0, 128)
        ImageDraw.Draw(frame).ellipse((10 + 18 * index, 50, 22 + 18 * index, 62), "black")
        save_image(frame, tmp_path / "data" / "ab"[index % 2] / f"{index}.png")
    assert "duplicate" not in run_audit(tmp_path / "data", tmp_path).paths_by_kind


@pytest.mark.parametrize("incomplete_split", SPLITS)
@pytest.mark.parametrize("missing_class", ["a", "b"])
def test_class_missing_from_one_split_shifts_no_labels(tmp_path, missing_class, incomplete_split):
    for seed, split in enumerate(SPLITS):
        write_class_directories(tmp_path / "data" / split, "abc", 2, seed)
    shutil.rmtree(tmp_path / "data" / incomplete_split / missing_class)
    result = run_audit(tmp_path / "data", tmp_path)
    for split in SPLITS:
        rows = result.examples.columns(split, "label", "path")
        assert list(rows["label"]) == [Path(path).parent.name for path in rows["path"]]
    assert ("missing_class" in result.paths_by_kind) == (incomplete_split == "train")
    assert ("ungated_class" in result.paths_by_kind) == (incomplete_split == "test")


def test_digest_depends_on_labels_but_not_on_paths(tmp_path):
    data_directory = write_class_directories(tmp_path / "data")
    original_digest = run_audit(data_directory, tmp_path / "original").summary.digest
    (data_directory / "cat/0.png").rename(data_directory / "cat/renamed.png")
    assert run_audit(data_directory, tmp_path / "renamed").summary.digest == original_digest
    (data_directory / "cat/1.png").rename(data_directory / "dog/relabeled.png")
    assert run_audit(data_directory, tmp_path / "relabeled").summary.digest != original_digest


def test_manifest_column_with_51_values_is_stored_as_slices(tmp_path):
    paths = sorted(write_class_directories(tmp_path / "data", count=130).glob("*/*"))
    rows = [f"{path},{path.parent.name},{index % 51}" for index, path in enumerate(paths)]
    (tmp_path / "manifest.csv").write_text("\n".join(["path,label,site", *rows]))
    slices = run_audit(tmp_path / "manifest.csv", tmp_path).examples.columns("test", "slices")["slices"]
    assert len(slices) > 30
    assert slices.str.contains("site").all()


def test_audit_reports_small_and_ambiguously_named_classes(tmp_path):
    write_class_directories(tmp_path / "data", ["cat"], 30)
    write_class_directories(tmp_path / "data", ["Cat"], 1, seed=1)
    result = run_audit(tmp_path / "data", tmp_path)
    assert {"tiny_class", "unbalanced", "ungated_class", "ambiguous_class"} <= result.paths_by_kind.keys()
    assert result.summary.class_counts["Cat"] == {"train": 1, "validation": 0, "test": 0}
