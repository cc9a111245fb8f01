"""Label files, split lists and containers, and the values of labels."""

import io
import json
import shutil
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.components.data.sources.source_helpers import (
    CLASSES,
    IMAGES,
    MASK,
    NUMBERED_CLASSES,
    PHOTO,
    SPLIT_CLASSES,
    count_images,
    count_unlabeled,
    create_listing,
    follow_remedies,
    format_rows,
    write_file,
    write_images,
)


def write_workbook(path, sheets):
    """Writes an OpenDocument workbook. `sheets` has the rows of each worksheet."""

    def format_cell(value):
        if isinstance(value, int):
            return f'<table:table-cell office:value-type="float" office:value="{value}"/>'
        return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'

    def format_sheet(name, rows):
        body = "".join(f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>" for row in rows)
        return f'<table:table table:name="{name}">{body}</table:table>'

    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        content = "".join(format_sheet(*sheet) for sheet in sheets.items())
        archive.writestr("content.xml", f"<office:document-content>{content}</office:document-content>")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("labels.txt", format_rows("batch{batch}/my {id}.jpg {number}"), NUMBERED_CLASSES),
        ("labels.txt", "# A comment\nfile label\n" + format_rows("my {id}.jpg\t{label}").replace("\t", " "), CLASSES),
        ("labels.lst", format_rows("my {id}.jpg\t{label}"), CLASSES),
        ("labels.csv", format_rows("my {id}.jpg,{label}"), CLASSES),
        ("labels.json", json.dumps({f"my {image['id']}.jpg": image["label"] for image in IMAGES}), CLASSES),
        (
            "labels.json",
            json.dumps({"classes": ["cat", "dog"], "labels": {f"my {i['id']}": i["number"] for i in IMAGES}}),
            CLASSES,
        ),
        (
            "annotations/instances.json",
            json.dumps(
                {
                    "images": [{"id": image["index"], "file_name": f"my {image['id']}.jpg"} for image in IMAGES],
                    "annotations": [{"image_id": i["index"], "category_id": i["number"]} for i in IMAGES * 2],
                    "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
                }
            ),
            CLASSES,
        ),
        (
            "annotations.xml",
            "<annotations>"
            + format_rows('<image name="my {id}.jpg" subset="{split}"><tag label="{label}"/></image>')
            + "</annotations>",
            SPLIT_CLASSES,
        ),
    ],
)
def test_label_file_takes_precedence_over_batch_directories(root, name, content, expected):
    write_images(root, "batch{batch}/my {id}.jpg")
    write_file(root / name, content)
    assert count_images(root) == expected


def test_label_file_in_each_batch_directory_is_read(root):
    write_images(root, "batch{batch}/{id}.jpg")
    for batch in (0, 1):
        rows = [f"{image['id']}.jpg,{image['label']}" for image in IMAGES if image["batch"] == batch]
        write_file(root / f"batch{batch}/labels.csv", "\n".join(["file,label", *rows]))
    assert count_images(root) == CLASSES


def test_table_that_contradicts_named_directories_offers_both(root):
    write_images(root, "{site}/{id}.jpg")
    write_file(root / "meta.csv", "file,animal\n" + format_rows("{id}.jpg,{label}"))
    assert follow_remedies(root, "meta.csv") == [CLASSES, {("north", ""): 6, ("south", ""): 6}]


def test_workbook_is_read_with_whole_numbers_and_split_sheets(root):
    write_images(root, "{id}.jpg")
    rows = [("Export",), ("file", "label"), *((f"{image['id']}.jpg", image["number"]) for image in IMAGES)]
    write_workbook(root / "labels.ods", {"Notes": [("By the lab",)], "Labels": rows})
    assert count_images(root) == NUMBERED_CLASSES
    sheets = {
        split: [("file", "label"), *((f"{i['id']}.jpg", i["label"]) for i in IMAGES if i["split"] == split)]
        for split in ("train", "test")
    }
    write_workbook(root / "labels.ods", sheets)
    assert count_images(root) == SPLIT_CLASSES


@pytest.mark.parametrize(
    "files",
    [
        {f"meta/{split}.txt": format_rows("{label}/{id}", split) for split in ("train", "test")},
        {f"my lists/{split}list01.txt": format_rows("{label}/{id}.jpg", split) for split in ("train", "test")},
        {"manifest.csv": "path,label\n" + format_rows("{id}.jpg,{label}"), "test.txt": format_rows("{id}.jpg", "test")},
        {"testing_list.txt": format_rows("{id}.jpg", "test")},
        {f"{split}.txt": format_rows("{label}/{id}.jpg {number}", split) for split in ("train", "test")},
        {"splits.csv": "file,subset\n" + format_rows("{id}.jpg,{split}")},
        {
            "images.txt": format_rows("{index} {label}/{id}.jpg"),
            "train_test_split.txt": format_rows("{index} {split}").replace("train", "1").replace("test", "0"),
        },
    ],
)
def test_split_lists_divide_class_directories(root, files):
    write_images(root, "images/{label}/{id}.jpg")
    for name, content in files.items():
        write_file(root / name, content)
    assert count_images(root) == SPLIT_CLASSES


def test_several_folds_are_refused(root):
    write_images(root, "images/{label}/{id}.jpg")
    write_file(root / "test1.txt", format_rows("{id}.jpg", "test"))
    write_file(root / "test2.txt", format_rows("{id}.jpg", "train"))
    assert follow_remedies(root, "test1.txt, test2.txt") == [SPLIT_CLASSES]


def test_label_suggestions_omit_patient_ids(root):
    write_images(root, "{id}.jpg")
    write_file(root / "t.csv", "patientid,file,site,finding\n" + format_rows("p{batch},{id}.jpg,{site},{label}"))
    assert follow_remedies(root, "'finding', 'site'") == [CLASSES, {("north", ""): 6, ("south", ""): 6}]


def test_error_of_a_table_is_not_hidden_by_that_of_the_directories(root):
    write_images(root, "images/batch{batch}/{id}.jpg")
    write_file(root / "labels.csv", "path,label\n" + format_rows("{id}.jpg,a,{label}"))
    assert follow_remedies(root, "labels.csv, line 2: more cells") == []


@pytest.mark.parametrize(
    ("cells", "expected_labels"),
    [
        (["cat", "", "nan", "#N/A", "NULL", "NA", "None"], ["cat", "", "", "", "", "NA", "None"]),
        (["0", "1", "1.0", "2.0", "NA"], ["0", "1", "1", "2", ""]),
        (["-1", "0", "1", "2"], ["", "0", "1", "2"]),
        (["-1", "0", "1"], ["-1", "0", "1"]),
        (["0.0", "1.0", "1.5"], ["0.0", "1.0", "1.5"]),
        (["0", "1.0", "2.0"], ["0", "1.0", "2.0"]),
    ],
)
def test_missing_values_and_number_spellings(root, cells, expected_labels):
    write_images(root, "{index}.jpg")
    table = write_file(root / "t.csv", "path,label\n" + "".join(f"{i}.jpg,{cell}\n" for i, cell in enumerate(cells)))
    assert [record.label for record in create_listing(table).list_records()] == expected_labels


def test_label_studio_uploads_are_found_and_annotators_are_outvoted(root):
    def make_task(image, labels):
        annotations = [{"result": [{"from_name": "kind", "value": {"choices": [label]}}]} for label in labels]
        return {"data": {"image": f"/data/upload/1/0a1b2c3d-my_photo_{image['index']}.jpg"}, "annotations": annotations}

    write_images(root, "my photo ({index}).jpg")
    tasks = [make_task(image, ["bird", image["label"], image["label"]]) for image in IMAGES[1:]]
    write_file(root / "export.json", json.dumps([make_task(IMAGES[0], ["cat", "dog"]), *tasks]))
    assert (count_images(root), count_unlabeled(root)) == (CLASSES | {("cat", ""): 5}, 1)


def test_webdataset_shards_are_read_with_class_names(root):
    write_file(root / "classnames.txt", "cat\ndog\n")
    for split in ("train", "test"):
        with tarfile.open(root / f"{split}-000.tar", "w") as archive:
            for image in (image for image in IMAGES if image["split"] == split):
                for suffix, content in (("cls", b"%d" % image["number"]), ("seg.png", MASK), ("jpg", PHOTO)):
                    member = tarfile.TarInfo(f"./{image['id']}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    assert count_images(root) == SPLIT_CLASSES
    assert {record.length for record in create_listing(root).list_records()} == {len(PHOTO)}
    assert count_images(root / "test-000.tar") == {("cat", ""): 2, ("dog", ""): 2}


def test_parquet_configs_are_not_classes(root):
    table = pa.table({"image": [PHOTO] * 12, "label": [image["label"] for image in IMAGES]})
    for config_name in ("cropped", "full"):
        (root / config_name).mkdir(parents=True)
        pq.write_table(table, root / config_name / "train-0.parquet")
    assert follow_remedies(root, "cropped, full") == [CLASSES, CLASSES]


def test_only_a_sole_archive_in_a_directory_is_read(root, tmp_path):
    write_images(tmp_path / "pets", "{label}/{id}.jpg")
    write_file(root / "README.md", "Pets")
    shutil.make_archive(root / "pets", "zip", tmp_path / "pets")
    assert count_images(root) == CLASSES
    shutil.make_archive(root / "more", "zip", tmp_path / "pets")
    assert follow_remedies(root, "more.zip, pets.zip") == []
