"""Symbolic links, special files and unreadable directories in the data."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from components.data.ingest.shard_reader import ShardReader
from components.data.ingest.shard_writer import write_shard
from components.data.sources.listing import SourceListing
from components.data.sources.records import ImageRecord
from components.data.validation.checks import report_skipped_files
from tests.helpers import ROOT, make_image, save_image, write_class_directories

BASE_IMAGES = ["bird/0.png bird", "cat/0.png cat"]
UNREADABLE_DIRECTORY_MODES = {"train/dog": 0, "train/owl": 0o400, "train/cat/private": 0, "test": 0, "notes": 0}
UNPRIVILEGED_SCRIPT = """
import json, pathlib, sys
from components.data.sources.listing import SourceListing
from components.data.sources.scanner import walk_files
from trainer_module.errors import DataError

root = pathlib.Path(sys.argv[1])
results = {"walk": list(walk_files(root / "walk/bird"))}
for name in ("nested", "unreadable-root", "unreadable-train"):
    try:
        results[name] = SourceListing(root / name, root / "unpacked").list_records()
    except DataError as error:
        results[name] = str(error)
print(json.dumps(results))
"""


def ingest_directory(data_directory, records=None):
    """Returns "PATH LABEL" for each readable labeled image, and the cause of each path in a finding."""
    shard_directory = data_directory.parent / "shards"
    records = records or SourceListing(data_directory, data_directory.parent / "unpacked").list_records()
    write_shard((0, records), shard_directory, 256)
    rows = ShardReader(shard_directory).rows
    labeled_rows = rows[(rows["error"] == "") & (rows["label"] != "")]
    images = [f"{os.path.relpath(row.path, data_directory)} {row.label}" for row in labeled_rows.itertuples()]
    skipped_paths = {
        os.path.relpath(path, data_directory): finding.causes.get(path, "")
        for finding in report_skipped_files(rows)
        for path in finding.paths
    }
    return images, skipped_paths


@pytest.fixture
def data_directory(tmp_path):
    return write_class_directories(tmp_path / "data", ["bird", "cat"], 1)


@pytest.fixture(scope="module")
def unprivileged_scan(tmp_path_factory):
    """Scans several trees with unreadable directories, in one process to which file permissions apply."""
    root = tmp_path_factory.mktemp("permissions")
    write_class_directories(root / "nested/train", ["bird", "cat", "dog", "owl"], 1)
    for name, mode in (UNREADABLE_DIRECTORY_MODES | {"lost+found": 0}).items():
        (root / "nested" / name).mkdir(exist_ok=True)
        (root / "nested" / name).chmod(mode)
    for name in ("unreadable-root/train", "unreadable-train/train", "unreadable-train/test"):
        write_class_directories(root / name, count=1)
    (root / "unreadable-root").chmod(0)
    (root / "unreadable-train/train").chmod(0)
    class_directory = write_class_directories(root / "walk", ["bird"], 1) / "bird"
    (class_directory / "self").symlink_to("self")
    (class_directory / "up").symlink_to("..")
    (class_directory / "private").mkdir(0)
    os.mkfifo(class_directory / "pipe.png")

    command = [sys.executable, "-c", UNPRIVILEGED_SCRIPT, root]
    if os.geteuid() == 0:  # Root can read any file unless it drops these two capabilities.
        capabilities = "-dac_override,-dac_read_search"
        command = ["setpriv", f"--bounding-set={capabilities}", f"--inh-caps={capabilities}", *command]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return SimpleNamespace(root=root, results=json.loads(process.stdout), stderr=process.stderr)


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("self", "self"),
        ("broken", "missing"),
        ("current", "."),
        ("up", ".."),
        ("alias", "cat"),
        ("bird/self", "self"),
        ("bird/self.png", "self.png"),
        ("bird/broken.png", "missing"),
        ("bird/through", "0.png/x"),
        ("bird/up", ".."),
        ("bird/above", "../.."),
        ("bird/other", "../cat"),
    ],
)
def test_listing_reports_broken_or_duplicate_link_and_keeps_labels(data_directory, link, target):
    (data_directory / link).symlink_to(target)
    images, skipped_paths = ingest_directory(data_directory)
    assert images == BASE_IMAGES
    assert list(skipped_paths) == [link]


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("train/bird/more", "../../test/bird"),
        ("train/bird/more", "../../test"),
        ("test/dog", "../train/cat"),
        ("val", ".."),
        ("val", "missing"),
    ],
)
def test_listing_skips_links_across_splits(tmp_path, link, target):
    for seed, split in enumerate(["train", "test"]):
        write_class_directories(tmp_path / "data" / split, ["bird", "cat"], 1, seed)
    (tmp_path / "data" / link).symlink_to(target)
    images, skipped_paths = ingest_directory(tmp_path / "data")
    assert images == [f"{split}/{image}" for split in ("test", "train") for image in BASE_IMAGES]
    assert list(skipped_paths) == [link]


def test_listing_follows_external_links_but_not_links_back_into_data(data_directory, tmp_path):
    write_class_directories(tmp_path / "external", ["owl"], 1, seed=1)
    (data_directory / "owl").symlink_to("../external/owl")
    (data_directory / "alias").symlink_to("owl")
    (data_directory / "owl/back").symlink_to(data_directory / "cat")
    (data_directory / "owl/root").symlink_to(data_directory)
    (data_directory / "cat/1.png").symlink_to(save_image(make_image(5), tmp_path / "one.png"))
    (data_directory / "cat/more").symlink_to(save_image(make_image(6), tmp_path / "more/2.png").parent)
    (data_directory / "dog").symlink_to(save_image(make_image(7), data_directory / ".store/3.png").parent)
    images, skipped_paths = ingest_directory(data_directory)
    assert images == [*BASE_IMAGES, "cat/1.png cat", "cat/more/2.png cat", "dog/3.png dog", "owl/0.png owl"]
    assert set(skipped_paths) == {"alias", "owl/back", "owl/root"}


def test_listing_reports_pipes_and_sockets_without_opening_them(data_directory, monkeypatch):
    monkeypatch.chdir(data_directory)  # A socket's path must be short.
    for name in ("bird/pipe.png", "manifest.csv", "a.tfrecord"):
        os.mkfifo(name)
    with socket.socket(socket.AF_UNIX) as unix_socket:
        unix_socket.bind("cat/socket.png")
    images, skipped_paths = ingest_directory(data_directory)
    assert images == BASE_IMAGES
    assert skipped_paths == dict.fromkeys(["bird/pipe.png", "cat/socket.png"], "not a regular file")


def test_ingest_reports_pipe_listed_in_manifest(data_directory):
    os.mkfifo(data_directory / "pipe.png")
    (data_directory / "manifest.csv").write_text("path,label\npipe.png,cat\ncat/0.png,cat\n")
    assert ingest_directory(data_directory) == (["cat/0.png cat"], {"pipe.png": "not a regular file", "bird/0.png": ""})


def test_listing_reports_unreadable_directories_at_any_depth(unprivileged_scan):
    records = [ImageRecord(*fields) for fields in unprivileged_scan.results["nested"]]
    images, skipped_paths = ingest_directory(unprivileged_scan.root / "nested", records)
    assert images == [f"train/{image}" for image in BASE_IMAGES]
    assert set(skipped_paths) == set(UNREADABLE_DIRECTORY_MODES)
    assert skipped_paths["train/dog"].startswith("Permission denied. Let this user read it")


@pytest.mark.parametrize(
    ("name", "unreadable_path"),
    [("unreadable-root", "unreadable-root"), ("unreadable-train", "unreadable-train/train")],
)
def test_listing_rejects_unreadable_root_or_train_directory(unprivileged_scan, name, unreadable_path):
    expected_message = f"Cannot read {unprivileged_scan.root / unreadable_path}: Permission denied"
    assert unprivileged_scan.results[name].startswith(expected_message)


def test_walk_files_prints_skipped_entries(unprivileged_scan):
    directory = unprivileged_scan.root / "walk/bird"
    assert unprivileged_scan.results["walk"] == [str(directory / "0.png")]
    for name in ("self", "up", "private", "pipe.png"):
        assert f"Skipped {directory / name}: " in unprivileged_scan.stderr
