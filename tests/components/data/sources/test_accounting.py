"""A file or directory that is not understood is reported, or stops the run with a setting that works."""

import io
import json
import pickle

import numpy as np
import pytest
import scipy.io

from components.findings import DataSummary, Finding
from tests.components.data.sources.source_helpers import (
    CLASSES,
    IMAGES,
    count_finding_paths,
    count_images,
    count_unlabeled,
    follow_remedies,
    format_rows,
    write_file,
    write_images,
)


def encode_matlab(names):
    stream = io.BytesIO()
    scipy.io.savemat(stream, {"files": np.array(names, object)}, do_compression=True)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("labels.yaml", lambda names: "\n".join(f"{name}: cat" for name in names)),
        ("labels.pkl", pickle.dumps),
        ("annotations.npy", lambda names: bytes(len(names))),
        ("birds.txt", lambda names: "\n".join(names[:6])),
        ("labels.mat", encode_matlab),
        ("labels.csv", lambda names: "\n".join(["path,label", *names]).encode("utf-16")),
        ("a/b/c/export.json", lambda names: json.dumps({"items": [{"file": {"name": name}} for name in names]})),
    ],
)
def test_unread_file_that_names_the_images_refuses_directory_labels(root, name, encode):
    write_images(root, "{label}/{id}.jpg")
    write_file(root / name, encode([f"{image['id']}.jpg" for image in IMAGES]))
    assert follow_remedies(root, name) == [CLASSES]


def test_sidecar_files_refuse_directory_labels(root):
    write_images(root, "{label}/{id}.jpg")
    write_images(root, "{label}/{id}.txt", b"bird")
    assert follow_remedies(root, "img_000.txt") == [CLASSES]


def test_unread_split_file_is_refused_beside_a_table(root):
    write_images(root, "{id}.jpg")
    write_file(root / "labels.csv", "path,label\n" + format_rows("{id}.jpg,{label}"))
    write_file(root / "test [1].pkl", pickle.dumps(format_rows("{id}.jpg", "test")))
    assert follow_remedies(root, "test [1].pkl") == [CLASSES]


def test_documentation_and_unrelated_files_need_no_setting(root):
    write_images(root, "{label}/{index}.jpg")
    write_file(root / "README.md", format_rows("![]({label}/{index}.jpg)"))
    write_file(root / "LICENSE", "MIT")
    write_file(root / "history.yaml", format_rows("{index}: 0.{index}"))
    write_file(root / "prices.csv", "item,price\ncat,1.5\ndog,2.5\n")
    assert count_images(root) == CLASSES
    assert count_finding_paths(root) == {"unused_file": 3, "unused_table": 1}


def test_numbered_batches_are_not_classes(root):
    write_images(root, "batch{batch}/{id}.jpg")
    assert follow_remedies(root, "do not look like classes") == [{("batch0", ""): 6, ("batch1", ""): 6}]


def test_repository_directories_are_not_classes(root):
    write_images(root, "Pets/{label}/{id}.jpg")
    write_images(root, "Examples/{id}.jpg", images=IMAGES[:4])
    write_file(root / "src/train.py", "pass")
    assert (count_images(root), count_unlabeled(root)) == (CLASSES, 4)


@pytest.mark.parametrize(
    ("template", "other_directory"),
    [("{label}/{id}.jpg", "figures"), ("{label}/{id}.jpg", "test"), ("Pets/{label}/{id}.jpg", "odd [ones]")],
)
def test_doubtful_class_directory_is_refused(root, template, other_directory):
    write_images(root, template)
    write_images(root, other_directory + "/{id}.jpg", images=IMAGES[:2])
    assert follow_remedies(root, "classes")[0] == CLASSES


def test_only_findings_on_many_images_are_major():
    path_counts = {"unlabelled": 10, "duplicate": 9, "unused_file": 500}
    findings = [Finding(kind=kind, message="", paths=["a"] * count) for kind, count in path_counts.items()]
    assert DataSummary(counts={"train": 100}, findings=findings).list_major_findings() == findings[:1]
