import errno
import os
import subprocess
import sys

import cv2
import loky
import numpy as np
import pytest

from components.data.images.codec import decode_image, to_downscaled_bmp
from components.data.images.model_input import to_model_input
from components.data.ingest import ingest, shard_writer, workload
from components.data.ingest.ingest import ingest_images
from components.data.ingest.shard_reader import ShardReader
from components.data.ingest.shard_writer import write_shard
from components.data.sources.listing import SourceListing
from components.data.sources.records import ImageRecord
from tests.helpers import ROOT, make_image, save_image, write_class_directories
from trainer_module.errors import VisiongateError

GRADIENT = np.linspace(0, 1, 1024, dtype=np.float32).reshape(32, 32)


def list_records(data_directory):
    return SourceListing(data_directory, data_directory.parent / "unpacked").list_records()


def create_record(file):
    return ImageRecord(str(file), "cat", "", str(file))


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def raise_disk_full(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
def records(tmp_path):
    return list_records(write_class_directories(tmp_path / "data", count=1))


def test_ingest_images_writes_identical_shards_in_process_and_in_pool(tmp_path, monkeypatch):
    data_directory = write_class_directories(tmp_path / "data")
    save_image(make_image(0, 600), data_directory / "cat/large.jpg")
    (data_directory / "dog/corrupt.png").write_bytes(b"not an image")
    records = list_records(data_directory)
    with monkeypatch.context() as patch:
        patch.delattr(loky, "ProcessPoolExecutor")
        ingest_images(records, tmp_path / "in-process", 256, [])
    monkeypatch.setattr(workload, "MAX_IN_PROCESS_IMAGES", 0)
    ingest_images(records, tmp_path / "pool", 256, [])
    assert len(read_files(tmp_path / "pool")) == 6
    assert read_files(tmp_path / "in-process") == read_files(tmp_path / "pool")


def test_worker_modules_import_no_heavy_library():
    script = "import sys, components.data.ingest.shard_writer, components.data.images.model_input; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert not {"tensorflow", "apache_beam", "pandas", "cv2"} & set(result.stdout.split())


@pytest.mark.parametrize(
    ("suffix", "convert_values"),
    [
        (".png", lambda values: (values * 1023).astype(np.uint16)),
        (".tif", lambda values: (values * 2000 - 1000).astype(np.int16)),
        (".tif", lambda values: values * 1.05),
        (".tif", lambda values: values.astype(float) * 1e-3),
        (".png", lambda values: np.dstack([values * 4095] * 3).astype(np.uint16)),
        (".tif", lambda values: np.dstack([values * 1000] * 3)),
    ],
)
def test_ingest_images_applies_one_intensity_range_that_serving_reproduces(
    tmp_path, monkeypatch, suffix, convert_values
):
    monkeypatch.setattr(ingest, "can_decode_in_process", lambda *_: True)
    for class_name, gain in (("bright", 1), ("dim", 0.5)):
        (tmp_path / "data" / class_name).mkdir(parents=True)
        cv2.imwrite(str(tmp_path / "data" / class_name / f"0{suffix}"), convert_values(GRADIENT * gain))
    intensity_ranges = ingest_images(list_records(tmp_path / "data"), tmp_path / "shards", 256, [])
    with ShardReader(tmp_path / "shards") as reader:
        images = reader.read_resized_images(reader.rows)
    bright_pixels, dim_pixels = (np.asarray(decode_image(image).rgb) for image in images)
    assert len(np.unique(bright_pixels)) >= 250
    assert dim_pixels.mean() == pytest.approx(bright_pixels.mean() / 2, abs=1.5)
    data = (tmp_path / f"data/dim/0{suffix}").read_bytes()
    for model_input in (to_model_input(data, intensity_ranges), to_downscaled_bmp(data, 256, intensity_ranges)):
        assert (np.asarray(decode_image(model_input).rgb) == dim_pixels).all()


def test_shard_reader_reports_files_deleted_or_modified_around_ingest(tmp_path):
    files = [save_image(make_image(seed), tmp_path / f"{seed}.tif") for seed in range(3)]
    files[0].unlink()
    write_shard((0, [create_record(file) for file in files]), tmp_path, 256)
    files[1].unlink()
    save_image(make_image(3), files[2])
    with ShardReader(tmp_path) as reader:
        assert "Restore it, or run again" in reader.rows["error"][0]
        with pytest.raises(VisiongateError, match=f"{files[1]} became unreadable .* Restore it, or run again"):
            reader.attach_original_images(reader.rows[1:2], {})
        with pytest.raises(VisiongateError, match=f"{files[2]} changed"):
            reader.attach_original_images(reader.rows[2:], {})


def test_shard_reader_concatenates_shard_that_starts_with_unreadable_file(records, tmp_path):
    (tmp_path / "corrupt.png").write_bytes(b"not an image")
    write_shard((0, [create_record(tmp_path / "corrupt.png")]), tmp_path, 256)
    write_shard((1, records[:1]), tmp_path, 256)
    assert [bool(error) for error in ShardReader(tmp_path).rows["error"]] == [True, False]


@pytest.mark.parametrize("suffix", [".images", ".sketches", ".table"])
def test_write_shard_propagates_disk_full_from_each_output(records, tmp_path, monkeypatch, suffix):
    def open_output(path, **_):
        return open("/dev/full" if path.suffix == suffix else path, "wb", buffering=0)

    monkeypatch.setattr(shard_writer, "open_atomic", open_output)
    with pytest.raises(OSError) as error_info:
        write_shard((0, records), tmp_path, 256)
    assert error_info.value.errno == errno.ENOSPC


def test_write_shard_does_not_record_disk_full_as_image_error(records, tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writer, "read_file_range", raise_disk_full)
    with pytest.raises(OSError, match="No space left"):
        write_shard((0, records), tmp_path, 256)


def test_ingest_images_propagates_disk_full_from_pool_worker(records, tmp_path, monkeypatch):
    def fail_to_write(*_, **__):  # A local function is pickled by value, so the worker does not import this module.
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(ingest, "write_shard", fail_to_write)
    monkeypatch.setattr(workload, "MAX_IN_PROCESS_IMAGES", 0)
    with pytest.raises(OSError) as error_info:
        ingest_images(records, tmp_path, 256, [])
    assert error_info.value.errno == errno.ENOSPC
