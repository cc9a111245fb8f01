"""Common arrangements of directories and tables. Each is read in one way, or is rejected with a remedy."""

import json
import re
import shlex

import pytest

from components.data.config import DataConfig
from components.data.sources.errors import SourceError
from components.data.sources.listing import SourceListing
from components.data.sources.records import read_file_range
from tests.helpers import encode_test_image, make_image

PNG_DATA = encode_test_image(make_image(0))
SPLITS = ("train", "test")
# The index, label and split of each image.
IMAGES = [(index, ["cat", "dog"][index % 2], "train" if index < 8 else "test") for index in range(12)]
WITH_SPLITS = IMAGES
WITHOUT_SPLITS = [(index, label, "") for index, label, _ in IMAGES]
TRAIN_WITH_SPLIT = WITH_SPLITS[:8]
TRAIN_WITHOUT_SPLIT = WITHOUT_SPLITS[:8]


def write_layout(root, path_template, tables=None):
    """Writes IMAGES and any tables.

    `path_template` formats each image's path, and may be a dictionary by split. Each of `tables` is a header, a row
    template, and optionally the only split that it lists.
    """
    files = {}
    for index, label, split in IMAGES:
        fields = {"id": index, "label": label, "split": split, "site": index % 3, "is_test": split == "test"}
        fields |= {"cat": int(label == "cat"), "dog": int(label == "dog")}
        template = path_template[split] if isinstance(path_template, dict) else path_template
        files[template.format(**fields)] = PNG_DATA
        for name, (header, row_template, *table_splits) in (tables or {}).items():
            if split in (table_splits or SPLITS):
                files[name] = files.get(name, header.encode()) + f"\n{row_template.format(**fields)}".encode()
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def create_listing(path, **settings):
    return SourceListing(path, path.parent / "unpacked", DataConfig(path=str(path), **settings))


def read_labeled_images(path, **settings):
    """Returns the index, label and split of each labeled image, in the format of IMAGES."""
    images = []
    for record in create_listing(path, **settings).list_records():
        if record.label and record.is_declared_image:
            assert read_file_range(record.file, record.offset, record.length) == PNG_DATA
            images.append((int(re.findall(r"\d+", record.path)[-1]), record.label, record.split))
    return sorted(images)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "pets"


@pytest.mark.parametrize(
    ("path_template", "expected_images"),
    [
        ("{split}ing_set/{split}ing_set/{label}/{id}.png", WITH_SPLITS),
        ("seg_{split}/seg_{split}/{label}/{id}.png", WITH_SPLITS),
        ("{split}set/images/{label}/{id}.png", WITH_SPLITS),
        ("{label}/{split}/{id}.png", WITH_SPLITS),
        ("{label}_{split}/{id}.png", WITH_SPLITS),
        ("train_test_split/{split}/{label}/{id}.png", WITH_SPLITS),
        ("{label}/2024-01-0{site}/{id}.png", WITHOUT_SPLITS),
        ({"train": "train/{label}/{id}.png", "test": "test/unknown/{id}.png"}, TRAIN_WITH_SPLIT),
    ],
)
def test_listing_infers_directory_layout(root, path_template, expected_images):
    assert read_labeled_images(write_layout(root, path_template)) == expected_images


@pytest.mark.parametrize(
    ("path_template", "tables", "expected_images"),
    [
        ("seg_{split}/{id}.png", {"t.csv": ("path,label", "seg_{split}/{id}.png,{label}")}, WITH_SPLITS),
        ("{id}.png", {"t.csv": ("image,cat,dog,site", "{id},{cat},{dog},{site}")}, WITHOUT_SPLITS),
        (
            "{split}/{id}.png",
            {
                "train.csv": ("id,site,label", "{id},{site},{label}", "train"),
                "test.csv": ("id,site", "{id},{site}", "test"),
            },
            TRAIN_WITHOUT_SPLIT,
        ),
        (
            {"train": "train/{label}/{id}.png", "test": "test/{id}.png"},
            {f"{split}.csv": ("id,label", "{id},{label}", split) for split in SPLITS},
            WITH_SPLITS,
        ),
        ("{split}_images/{id}.png", {"train.csv": ("image_id,label", "{id},{label}", "train")}, TRAIN_WITHOUT_SPLIT),
        (
            "images/{id}.png",
            {f"{split}.csv": ("file,class", "{id}.png,{label}", split) for split in SPLITS},
            WITH_SPLITS,
        ),
        ("images_part_{site}/{id}.png", {"meta.csv": ("id,dx", "{id},{label}")}, WITHOUT_SPLITS),
        ("{label}/{id}.png", {"all.csv": ("filepaths,labels,usage", "{label}/{id}.png,{label},{split}")}, WITH_SPLITS),
        ("{id}.png", {"a.tsv": ("name\ttarget\tis_test", "{id}.png\t{label}\t{is_test}")}, WITH_SPLITS),
        ("{split}/{id}.png", {"metadata.csv": ("file_name,label", "{split}/{id}.png,{label}")}, WITH_SPLITS),
        (
            "{split}/{id}.png",
            {f"{split}/_classes.csv": ("filename, cat, dog", "{id}.png, {cat}, {dog}", split) for split in SPLITS},
            WITH_SPLITS,
        ),
        ("{id}.png", {"metadata.jsonl": ("", '{{"file_name": "{id}.png", "labels": ["{label}"]}}')}, WITHOUT_SPLITS),
        (
            "photos/{id}.png",
            {"export.csv": ("annotation_id,choice,image", "{id},{label},/data/upload/3/0a1b2c3d-{id}.png")},
            WITHOUT_SPLITS,
        ),
        (
            {"train": "train/{label}/images/{id}.png", "test": "test/images/{id}.png"},
            {"test/test_annotations.txt": ("", "{id}.png\t{label}\t0\t0\t9\t9", "test")},
            WITH_SPLITS,
        ),
    ],
)
def test_listing_infers_table_layout(root, path_template, tables, expected_images):
    assert read_labeled_images(write_layout(root, path_template, tables)) == expected_images


@pytest.mark.parametrize(
    ("path_template", "tables", "suggestion", "settings"),
    [
        ("site{site}/images/{label}/{id}.png", None, "data.class_depth=3", {"class_depth": 3}),
        ("{label}/light{site}/{id}.png", None, "data.class_depth=1", {"class_depth": 1}),
        ("{label}/masks/{id}.png", None, "data.class_depth=1", {"class_depth": 1}),
        (
            "{label}/{id}.png",
            {"t.csv": ("path,label", "{label}/{id}.png,{site}")},
            "data.class_depth=1",
            {"class_depth": 1},
        ),
        (
            "{id}.png",
            {"t.csv": ("path,the kind,site", "{id}.png,{label},{site}")},
            shlex.quote("data.columns.label=the kind"),
            {"columns": {"label": "the kind"}},
        ),
    ],
)
def test_listing_rejects_ambiguous_layout_and_suggests_working_setting(
    root, path_template, tables, suggestion, settings
):
    write_layout(root, path_template, tables)
    with pytest.raises(SourceError) as error_info:
        read_labeled_images(root)
    assert suggestion in error_info.value.remedy
    assert read_labeled_images(root, **settings) == WITHOUT_SPLITS


@pytest.mark.parametrize(
    "table",
    [
        ("filename,cat,dog", "{id}.png,1,{dog}"),
        ("path,labels", "{id}.png,\"['{label}', 'pet']\""),
        ("path,labels", "{id}.png,{label}\n{id}.png,pet"),
        ("path,tags", "{id}.png,primary {label}"),
        ("path,target", "{id}.png,{site} {cat}"),
        ("path,labels\n0.png,cat dog", "{id}.png,{label}"),
    ],
)
def test_listing_rejects_multi_label_table(root, table):
    with pytest.raises(SourceError, match="several labels"):
        read_labeled_images(write_layout(root, "{id}.png", {"t.csv": table}))


def test_listing_does_not_resolve_training_row_to_test_image_with_same_name(root):
    write_layout(root, "train/{id}.png", {"train.csv": ("id,label", "{id},{label}")})
    write_layout(root, "test/{id}.png")
    (root / "train/3.png").unlink()
    labeled_files = [record.file for record in create_listing(root).list_records() if record.label]
    assert not any(file.startswith(f"{root}/test/") for file in labeled_files)


@pytest.mark.parametrize("other_directory", ["{split}_masks", "train_valid"])
def test_listing_prefers_exact_split_names(root, other_directory):
    write_layout(root, "{split}/{label}/{id}.png")
    write_layout(root, other_directory + "/{label}/{id}.png")
    assert read_labeled_images(root) == WITH_SPLITS


def test_build_summary_reports_unused_table(root):
    write_layout(root, "{label}/{id}.png", {"prices.csv": ("item,price", "{label},{id}.5")})
    assert read_labeled_images(root) == WITHOUT_SPLITS
    (finding,) = create_listing(root).build_summary().findings
    assert finding.paths == [str(root / "prices.csv")]


def test_listing_reads_label_studio_json_export(root):
    def make_task(index, label):
        result = [{"from_name": "animal", "type": "choices", "value": {"choices": [label]}}]
        image_url = f"/data/local-files/?d=my%20pets/{index}.png"
        return {"id": index, "data": {"image": image_url}, "annotations": [{"result": result}]}

    write_layout(root, "my pets/{id}.png")
    (root / "export.json").write_text(json.dumps([make_task(index, label) for index, label, _ in IMAGES]))
    assert read_labeled_images(root) == WITHOUT_SPLITS
