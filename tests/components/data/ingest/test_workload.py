import pytest
from PIL import Image, ImageFile

from components.data.ingest import workload
from components.data.ingest.workload import can_decode_in_process
from components.data.sources.records import ImageRecord
from tests.helpers import make_image, save_image


def create_record(file):
    return ImageRecord(str(file), "cat", "", str(file))


@pytest.fixture
def records(tmp_path):
    (tmp_path / "notes.txt").write_text("not an image")
    files = [save_image(make_image(0), tmp_path / f"image.{suffix}") for suffix in ("png", "jpg", "bmp")]
    return [create_record(file) for file in [*files, tmp_path / "notes.txt"]]


def test_can_decode_in_process_accepts_small_files(records):
    assert can_decode_in_process(records, 256)


@pytest.mark.parametrize(
    ("limit_name", "limit"),
    [("MAX_IN_PROCESS_IMAGES", 3), ("MAX_IN_PROCESS_FILE_BYTES", 4000), ("MAX_IN_PROCESS_DECODED_BYTES", 10_000)],
)
def test_can_decode_in_process_applies_each_limit_to_the_total(records, monkeypatch, limit_name, limit):
    monkeypatch.setattr(workload, limit_name, limit)
    assert all(can_decode_in_process([record], 256) for record in records)
    assert not can_decode_in_process(records, 256)


def test_can_decode_in_process_rejects_small_file_with_many_pixels(tmp_path):
    file = save_image(Image.new("1", (6000, 6000)), tmp_path / "large.png")
    assert file.stat().st_size < 100_000
    assert not can_decode_in_process([create_record(file)], 256)


@pytest.mark.parametrize("suffix", ["tif", "avif", "heic"])
def test_can_decode_in_process_rejects_formats_with_unbounded_frames(tmp_path, suffix):
    file = save_image(make_image(0), tmp_path / f"image.{suffix}")
    assert not can_decode_in_process([create_record(file)], 256)


def test_can_decode_in_process_rejects_unreadable_file(tmp_path):
    assert not can_decode_in_process([create_record(tmp_path / "missing.png")], 256)


def test_can_decode_in_process_rejects_host_that_loads_truncated_images(records, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert not can_decode_in_process(records, 256)
