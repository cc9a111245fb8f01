"""Ingest on TFX's launcher and on Beam, when reading or writing fails."""

import errno
import os

import pytest

from components.data.images import codec
from components.data.ingest import ingest, shard_writer
from components.data.ingest.shard_reader import ShardReader
from components.data.sources.listing import SourceListing
from components.data.sources.records import ImageRecord, read_file_range
from pipeline import load_config
from pipeline.runners.local import create_run
from tests.helpers import write_class_directories


@pytest.fixture
def run_ingest(tmp_path):
    """Returns a function that runs Ingest on 40 images, and returns its output directory and the count that it read.

    So few images are decoded in this process, where the injected errors apply.
    """
    data_directory = write_class_directories(tmp_path / "data")
    config = load_config(recipe="dense", data=data_directory, workspace=tmp_path / "workspace")

    def launch_ingest_node():
        pipeline_run = create_run(config)
        pipeline_run.launch_node("Ingest")
        output_directory = pipeline_run.get_output("Ingest", "images")
        return output_directory, (ShardReader(output_directory).rows["error"] == "").sum()

    return launch_ingest_node


def test_ingest_caches_read_error_only_while_it_persists(run_ingest, tmp_path, monkeypatch):
    (tmp_path / "data/dog/0.png").write_bytes(b"corrupt")
    failing_files = {str(tmp_path / f"data/cat/{index}.png") for index in range(3)}
    read_files = []

    def read_or_fail(file, *arguments):
        read_files.append(file)
        if file in failing_files:
            raise OSError(errno.EIO, os.strerror(errno.EIO), file)
        return read_file_range(file, *arguments)

    monkeypatch.setattr(shard_writer, "read_file_range", read_or_fail)
    assert run_ingest()[1] == 36
    failing_files.pop()
    output_directory, image_count = run_ingest()
    assert image_count == 37
    read_files.clear()
    assert run_ingest() == (output_directory, 37)
    assert sorted(read_files) == sorted(failing_files)
    failing_files.clear()
    assert run_ingest()[1] == 39


def test_ingest_does_not_cache_listing_error_after_fingerprint(run_ingest, tmp_path, monkeypatch):
    original_scandir = os.scandir
    original_compute_fingerprint = SourceListing.compute_fingerprint

    def scan_or_fail(directory):
        if str(directory) == str(tmp_path / "data/cat"):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), directory)
        return original_scandir(directory)

    with monkeypatch.context() as patch:

        def fail_after_fingerprint(listing):
            patch.setattr(os, "scandir", scan_or_fail)
            return original_compute_fingerprint(listing)

        patch.setattr(SourceListing, "compute_fingerprint", fail_after_fingerprint)
        assert run_ingest()[1] == 20
    assert run_ingest()[1] == 40


def test_ingest_does_not_cache_memory_error(run_ingest, monkeypatch):
    def fail_to_allocate(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(codec, "_load_upright", fail_to_allocate)
        assert run_ingest()[1] == 0
    assert run_ingest()[1] == 40


def test_ingest_images_propagates_disk_full_from_beam(tmp_path, monkeypatch):
    def fail_to_write(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(ingest, "write_shard", fail_to_write)
    with pytest.raises(OSError) as error_info:
        ingest.ingest_images([ImageRecord("0.png", "cat", "", "0.png")], tmp_path, 256, ["--runner=FnApiRunner"])
    assert error_info.value.errno == errno.ENOSPC
