"""Pruning and `clean` delete visiongate's unused files, and nothing else."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

from components.data.ingest.decode_cache import decode_with_cache
from components.data.ingest.shard_reader import ShardReader
from components.data.ingest.shard_writer import write_shard
from components.data.sources.archives import extract_archive
from components.data.sources.listing import SourceListing
from components.promotion.cleanup import clean_workspace, prune_workspace
from components.storage.checksums import write_completion_marker
from components.storage.ownership import record_new_entries
from components.storage.workspace import Workspace
from tests.helpers import ROOT, encode_test_image, make_image, write_class_directories
from tests.stored.extraction import extract_project
from trainer_module.errors import DataError
from trainer_module.input.feature_cache import FeatureCache
from trainer_module.utils import console

DIGEST = "0123456789abcdef01234567"
OTHER_DIGEST = "f" * 24
TWENTY_DAYS_AGO = time.time() - 20 * 86400
FOREIGN_NAMES = [
    "notes.txt", "photos", "1", "7", "2019", "ab", "model", "files", "tmpabcdefgh", "source", "phase-7.npz",
    "embedded.json", "00099.table", ".system", "0" * 16, f"{'0' * 32}.npy", "a" * 24, f"features-{'a' * 24}",
    f"decoded-{'a' * 24}", "Ingest", "executor_execution", "deleted-1",
]  # fmt: skip


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "workspace")


@pytest.fixture
def stored_workspace(tmp_path):
    """The workspace of format 1, whose outputs have no manifest. It has four runs and three releases."""
    return Workspace(extract_project("format-1.tar.xz", tmp_path) / "workspace")


def write_file(path, content="foreign"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


def set_old_mtime(*paths):
    for path in paths:
        os.utime(path, (TWENTY_DAYS_AGO, TWENTY_DAYS_AGO), follow_symlinks=False)


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def create_archive(directory):
    return Path(
        shutil.make_archive(directory / "photos", "zip", write_class_directories(directory / "photos", count=2))
    )


def create_checkpoint(directory):
    directory.mkdir(parents=True)
    np.savez(directory / "phase-0.npz", np.ones(3), history='{"epochs": [], "best_count": 0}')
    return directory / "phase-0.npz"


def create_output(directory):
    """Writes a journaled, complete output as the launcher does, and returns its one data file."""
    with record_new_entries(directory):
        file = write_file(directory / "model/saved_model.pb", "graph")
    write_completion_marker(directory)
    return file


def create_unused_files(workspace, data_directory):
    """Returns a file of each kind that pruning must delete, and the paths whose age makes them unused."""
    output_directory = workspace.artifacts / "Transform/transform_graph" / DIGEST
    create_output(output_directory)
    np.savez(data_directory / "arrays.npz", x=np.zeros((2, 8, 8), np.uint8), y=[0, 1])
    for path in (create_archive(data_directory), data_directory / "arrays.npz"):
        SourceListing(path, workspace.unpacked).list_records()
    checkpoint = create_checkpoint(workspace.checkpoints / DIGEST)
    create_checkpoint(workspace.checkpoints / OTHER_DIGEST)
    for digest in (DIGEST, OTHER_DIGEST):
        FeatureCache(workspace.caches / f"features-{digest}").get_or_compute([b"image"], lambda _: np.ones((1, 2)))
    decode_with_cache(encode_test_image(make_image(0, 128)), 64, workspace.caches / f"decoded-{DIGEST}", {})
    (decoded_image,) = list_files(workspace.caches / f"decoded-{DIGEST}")
    feature_directory = workspace.caches / f"features-{DIGEST}"
    files = [*list_files(output_directory), *list_files(workspace.unpacked), *list_files(feature_directory)]
    return [*files, checkpoint, decoded_image], [checkpoint.parent, feature_directory, decoded_image]


def scatter_foreign_entries(generator, directories, link_target):
    """Creates files, directories and symbolic links in each of `directories`, and returns their paths."""
    paths = []
    for directory in directories:
        for name in generator.sample(FOREIGN_NAMES, 2):
            path = directory / name
            if os.path.lexists(path):
                continue
            match generator.choice(["file", "tree", "empty", "directory_link", "file_link", "dangling_link"]):
                case "file":
                    write_file(path)
                case "tree":
                    paths.append(write_file(path.joinpath(*generator.sample(FOREIGN_NAMES, generator.randint(1, 3)))))
                case "empty":
                    path.mkdir()
                case "directory_link":
                    path.symlink_to(link_target)
                case "file_link":
                    path.symlink_to(link_target / "1/notes.txt")
                case "dangling_link":
                    path.symlink_to(link_target / "missing")
            paths.append(path)
    set_old_mtime(*(path for path in paths if generator.random() < 0.7))
    return paths


def describe_entry(path):
    if path.is_symlink():
        return path.readlink()
    return path.read_bytes() if path.is_file() else path.is_dir()


@pytest.mark.parametrize("seed", range(2))
def test_cleanup_leaves_every_foreign_entry(stored_workspace, tmp_path, seed):
    workspace = stored_workspace
    shared_cache = tmp_path / "shared"
    shared_cache.mkdir()
    workspace.caches.symlink_to(shared_cache)
    unused_files, expired_paths = create_unused_files(workspace, tmp_path)
    unused_files += list_files(workspace.artifacts / "Evaluator/evaluation/10")
    link_target = tmp_path / "elsewhere"
    linked_files = [write_file(link_target / "1/notes.txt"), create_checkpoint(link_target / DIGEST)]
    write_completion_marker(link_target / "1")
    roots = [workspace.artifacts, workspace.unpacked, workspace.checkpoints, workspace.serving, shared_cache]
    directories = sorted(path for root in roots for path in (root, *root.rglob("*")) if path.is_dir())
    foreign_paths = scatter_foreign_entries(random.Random(seed), [workspace.root, *directories], link_target)
    set_old_mtime(*expired_paths)
    expected = {path: describe_entry(path) for path in [*foreign_paths, *linked_files]}

    prune_workspace(workspace)
    assert [path for path in expected if describe_entry(path) != expected[path]] == []
    assert [file for file in unused_files if file.exists()] == []

    clean_workspace(workspace, workspace.serving, 0)
    assert [path for path in expected if describe_entry(path) != expected[path]] == []
    assert [file.parent.name for file in workspace.serving.glob("classifier/*/saved_model.pb")] == ["3"]


def test_cleanup_leaves_a_project_directory_that_is_used_as_the_workspace(workspace):
    names = ["unpacked/photos/cat/1.png", "checkpoints/notes.txt", "checkpoints/new.txt", "artifacts/plots/a/loss.png"]
    files = [write_file(workspace.root / name) for name in names]
    set_old_mtime(files[1])
    prune_workspace(workspace)
    assert clean_workspace(workspace, None, 0) == 0
    assert all(file.exists() for file in files)


def test_clean_removes_the_unused_directories_of_format_1(stored_workspace):
    clean_workspace(stored_workspace, None, 3)
    artifacts = stored_workspace.artifacts
    assert sorted(path.name for path in artifacts.glob("Evaluator/evaluation/*")) == ["34", "46"]
    assert len(list(artifacts.glob("Trainer/model*/*"))) == 2
    assert list(artifacts.glob("*/.system/*/*")) == []


def test_prune_removes_unpacked_files_that_have_no_journal(workspace, tmp_path):
    np.savez(tmp_path / "arrays.npz", x=np.zeros((2, 8, 8), np.uint8), y=[0, 1])
    for index, path in enumerate([create_archive(tmp_path), tmp_path / "arrays.npz"]):
        listing = SourceListing(path, workspace.unpacked)
        output_directory = write_file(
            workspace.artifacts / f"Ingest/images/{index}/source", listing.extraction_directory.name
        ).parent
        write_shard((0, listing.list_records()), output_directory, 32)
        assert len(ShardReader(output_directory).rows) > 0
        write_completion_marker(output_directory)
        for manifest in listing.extraction_directory.glob(".*"):
            manifest.unlink()
    prune_workspace(workspace)
    assert list_files(workspace.unpacked) == []


def test_prune_keeps_unpacked_files_that_a_run_has_read_as_its_data(workspace, tmp_path):
    data_directory = SourceListing(create_archive(tmp_path), workspace.unpacked).extraction_directory / "files"
    records = SourceListing(data_directory, workspace.unpacked).list_records()
    prune_workspace(workspace)
    assert [Path(record.file).exists() for record in records] == [True] * 4


def test_listing_extracts_partly_pruned_archive_again(workspace, tmp_path):
    archive = create_archive(tmp_path)
    write_file(SourceListing(archive, workspace.unpacked).extraction_directory / "files/cat/notes.txt")
    prune_workspace(workspace)
    records = SourceListing(archive, workspace.unpacked).list_records()
    assert len([record for record in records if record.file.endswith(".png")]) == 4
    assert len(list(workspace.unpacked.rglob("notes.txt"))) == 1


def test_prune_removes_the_journaled_output_of_a_killed_step(workspace):
    output_directory = workspace.artifacts / "Ingest/images/1"
    earlier_file = write_file(output_directory / "earlier.txt")
    script = """
import os, pathlib, signal, sys, time
from components.storage import ownership
directory = pathlib.Path(sys.argv[1])
with ownership.record_new_entries(directory):
    (directory / "00000.table").write_text("partial")
    while not ownership.list_recorded_entries(directory):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    process = subprocess.run([sys.executable, "-c", script, output_directory], cwd=ROOT, timeout=60)
    assert process.returncode == -signal.SIGKILL
    later_file = write_file(output_directory / "later.txt")
    backup_directory = shutil.copytree(output_directory, output_directory.with_name("backup"))
    prune_workspace(workspace)
    assert sorted(output_directory.iterdir()) == [earlier_file, later_file]
    assert (backup_directory / "00000.table").exists()


def test_cleanup_keeps_copies_of_an_output(workspace):
    original_file = create_output(workspace.artifacts / "Trainer/model" / DIGEST)
    for path in ("Trainer/model-backup", "saved/best"):
        shutil.copytree(workspace.artifacts / "Trainer/model", workspace.artifacts / path)
    prune_workspace(workspace)
    clean_workspace(workspace, None, 0)
    assert not original_file.exists()
    assert len(list(workspace.artifacts.rglob("saved_model.pb"))) == 2


def test_cleanup_deletes_unjournaled_output_only_if_ml_metadata_lists_it(stored_workspace):
    output_directory = stored_workspace.artifacts / "Evaluator/evaluation/10"
    write_completion_marker(output_directory)
    copied_files = list_files(shutil.copytree(output_directory, output_directory.with_name("my-best-model")))
    prune_workspace(stored_workspace)
    clean_workspace(stored_workspace, None, 3)
    assert list_files(output_directory) == []
    assert all(file.exists() for file in copied_files)


def test_cleanup_follows_only_links_of_built_in_nodes(workspace, tmp_path):
    workspace.artifacts.mkdir(parents=True)
    files = {}
    for node_id in ("Ingest", "archive"):
        (tmp_path / node_id).mkdir()
        (workspace.artifacts / node_id).symlink_to(tmp_path / node_id)
        files[node_id] = create_output(workspace.artifacts / node_id / "images" / DIGEST)
    clean_workspace(workspace, None, 0)
    assert [node_id for node_id, file in files.items() if file.exists()] == ["archive"]
    assert (workspace.artifacts / "Ingest").is_symlink()


def test_clean_reports_unpacked_files_that_it_cannot_delete(workspace, monkeypatch):
    messages = []
    monkeypatch.setattr(console, "print_message", messages.append)
    container_file = write_file(workspace.unpacked / DIGEST / "files/arrays.npz")
    clean_workspace(workspace, None, 0)
    assert container_file.exists()
    assert len(messages) == 1
    assert str(workspace.unpacked / DIGEST) in messages[0]


def test_prune_does_not_list_the_outputs_that_it_never_deletes(workspace, monkeypatch):
    outputs = [workspace.artifacts / name for name in ("Report/report", "Scorer/predictions", "Trainer/model_run")]
    for output in outputs:
        write_file(output / "1/file")
    scanned_directories = []
    scandir = os.scandir

    def record_scan(path):
        scanned_directories.append(Path(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", record_scan)
    prune_workspace(workspace)
    assert workspace.artifacts in scanned_directories
    assert not set(outputs) & set(scanned_directories)


@pytest.mark.parametrize(
    ("names", "message"),
    [([f"cat/{'x' * 300}.png"], "too long"), ([f"{'x' * 300}/1.png"], "too long"), (["cat", "cat/1.png"], "both")],
)
def test_extract_archive_with_invalid_member_name_raises_data_error(tmp_path, names, message):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        for name in names:
            archive.writestr(name, b"image")
    with pytest.raises(DataError, match=f"photos.zip.*{message}"):
        extract_archive(tmp_path / "photos.zip", tmp_path / "target")
    assert [path.name for path in tmp_path.iterdir()] == ["photos.zip"]
