import errno
import functools
import gzip
import hashlib
import http.server
import io
import json
import os
import pickle
import shutil
import struct
import tarfile
import threading
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from components.data.config import DOWNLOADS, DataConfig
from components.data.images.codec import decode_image
from components.data.sources import archives
from components.data.sources.archives import extract_archive
from components.data.sources.errors import SourceError
from components.data.sources.listing import SourceListing, locate_source
from components.data.sources.records import read_file_range
from components.storage.workspace import Workspace
from tests.helpers import encode_test_image, make_image, save_image, write_class_directories
from trainer_module.errors import DataError

PIXELS = np.stack([np.asarray(make_image(seed)) for seed in range(4)])
CIFAR_ROWS = PIXELS.transpose(0, 3, 1, 2).reshape(4, -1)


@pytest.fixture
def create_listing(tmp_path):
    return lambda path: SourceListing(path, tmp_path / "unpacked")


def read_pixels(record):
    return np.asarray(decode_image(read_file_range(record.file, record.offset, record.length)).rgb)


def list_splits_and_labels(listing):
    return [(record.split, record.label) for record in listing.list_records() if record.is_declared_image]


def list_labels(listing):
    return [record.label for record in listing.list_records()]


def create_archive(directory, archive_format):
    return Path(shutil.make_archive(directory, archive_format, directory.parent, directory.name))


def write_cifar(directory, is_cifar100=False, is_binary=False):
    directory.mkdir(parents=True)
    batch_names = ["train", "test"] if is_cifar100 else ["data_batch_1", "test_batch"]
    key_prefix = b"fine_" if is_cifar100 else b""
    for name, row_slice in zip(batch_names, (slice(0, 3), slice(3, 4)), strict=True):
        labels = [1, 0, 1, 0][row_slice]
        if is_binary:
            label_columns = [[7] * len(labels), labels] if is_cifar100 else [labels]
            np.column_stack([*label_columns, CIFAR_ROWS[row_slice]]).astype(np.uint8).tofile(directory / f"{name}.bin")
        else:
            batch = {key_prefix + b"labels": labels, b"data": CIFAR_ROWS[row_slice]}
            (directory / name).write_bytes(pickle.dumps(batch, 2))
    if is_binary:
        (directory / ("fine_label_names.txt" if is_cifar100 else "batches.meta.txt")).write_text("cat\ndog\n\n")
    else:
        metadata = {key_prefix + b"label_names": [b"cat", b"dog"]}
        (directory / ("meta" if is_cifar100 else "batches.meta")).write_bytes(pickle.dumps(metadata, 2))
    return directory


def test_listing_normalizes_split_and_class_names_and_ignores_system_files(tmp_path, create_listing):
    composed_name = unicodedata.normalize("NFC", "café <b>")
    write_class_directories(tmp_path / "data/Training", [composed_name, "dog"], 1)
    write_class_directories(tmp_path / "data/VAL", [unicodedata.normalize("NFD", composed_name)], 1)
    for system_file in ("__MACOSX/x/a.png", "Training/dog/._a.png", "Training/.ipynb_checkpoints/a.png"):
        save_image(make_image(0), tmp_path / "data" / system_file)
    (tmp_path / "data/Training/dog/Thumbs.db").touch()
    records = create_listing(tmp_path / "data").list_records()
    assert sorted((record.split, record.label) for record in records) == [
        ("train", composed_name),
        ("train", "dog"),
        ("validation", composed_name),
    ]


def test_listing_accepts_class_named_train_and_skips_workspace(tmp_path, create_listing):
    data_directory = write_class_directories(tmp_path / "data", ["bus", "train", "workspace"], 1)
    Workspace(data_directory / "workspace").create()
    (data_directory / "bus/loop").symlink_to(data_directory / "bus")
    assert list_splits_and_labels(create_listing(data_directory)) == [("", "bus"), ("", "train")]


def test_fingerprint_changes_when_image_is_relabeled(tmp_path, create_listing):
    data_directory = write_class_directories(tmp_path / "data", count=2)
    fingerprint = create_listing(data_directory).compute_fingerprint()
    assert create_listing(data_directory).compute_fingerprint() == fingerprint
    (data_directory / "cat/0.png").rename(data_directory / "dog/moved.png")
    assert create_listing(data_directory).compute_fingerprint() != fingerprint


@pytest.mark.parametrize("data_path", ["pets/inner/manifest.csv", "pets/inner", "pets", "pets.zip"])
def test_fingerprint_changes_when_image_outside_manifest_directory_is_modified(tmp_path, create_listing, data_path):
    image_file = save_image(make_image(0), tmp_path / "external/a.png")
    (tmp_path / "pets/inner").mkdir(parents=True)
    (tmp_path / "pets/inner/manifest.csv").write_text(f"path,label\n{image_file},cat\n")
    shutil.make_archive(tmp_path / "pets", "zip", tmp_path / "pets")
    fingerprint = create_listing(tmp_path / data_path).compute_fingerprint()
    assert create_listing(tmp_path / data_path).compute_fingerprint() == fingerprint
    save_image(make_image(1, side=40), image_file)
    assert create_listing(tmp_path / data_path).compute_fingerprint() != fingerprint


def test_list_records_extracts_embedded_images_once_per_version_and_location(tmp_path, create_listing):
    npz_file = tmp_path / "data.npz"
    np.savez(npz_file, x=PIXELS, y=[0, 1, 0, 1])
    fingerprint = create_listing(npz_file).compute_fingerprint()
    records = create_listing(npz_file).list_records()
    inode = os.stat(records[0].file).st_ino
    assert create_listing(npz_file).list_records() == records
    assert os.stat(records[0].file).st_ino == inode
    moved_directory = (tmp_path / "unpacked").rename(tmp_path / "moved")
    assert (read_pixels(SourceListing(npz_file, moved_directory).list_records()[3]) == PIXELS[3]).all()
    np.savez(npz_file, x=PIXELS[:2], y=[1, 0])
    assert create_listing(npz_file).compute_fingerprint() != fingerprint
    assert list_labels(SourceListing(npz_file, moved_directory)) == ["1", "0"]


@pytest.mark.parametrize("is_archived", [False, True])
@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("is_cifar100", [False, True])
def test_listing_reads_every_cifar_format(tmp_path, create_listing, is_cifar100, is_binary, is_archived):
    directory = write_cifar(tmp_path / "cifar", is_cifar100, is_binary)
    listing = create_listing(create_archive(directory, "gztar") if is_archived else directory)
    assert list_splits_and_labels(listing) == [("train", "dog"), ("train", "cat"), ("train", "dog"), ("test", "cat")]
    assert (np.stack([read_pixels(record) for record in listing.list_records()]) == PIXELS).all()


def test_cifar_reader_does_not_execute_pickled_code(tmp_path, create_listing):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    directory = write_cifar(tmp_path / "cifar")
    (directory / "data_batch_1").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(SourceError, match="mkdir, which is not allowed"):
        create_listing(directory).list_records()
    assert not (tmp_path / "executed").exists()


def test_locate_source_verifies_download_checksum(tmp_path, create_listing, monkeypatch):
    archive = create_archive(write_cifar(tmp_path / "site/cifar-10-python"), "gztar")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        config = DataConfig(path="cifar10", mirror=f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(DataError, match="checksum"):
            locate_source(config, Workspace(tmp_path))
        monkeypatch.setitem(DOWNLOADS, "cifar10", (archive.name, hashlib.sha256(archive.read_bytes()).hexdigest()))
        locate_source(config, Workspace(tmp_path))
        server.shutdown()
    assert len(create_listing(locate_source(config, Workspace(tmp_path))).list_records()) == 4


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": PIXELS, "y": np.array(["b", "a", "b", "a"])},
        {"x": np.asfortranarray(PIXELS.astype(np.int16)), "y": np.array(["b", "a", "b", "a"])},
        {"images": PIXELS.transpose(0, 3, 1, 2) / 255, "labels": [1, 0, 1, 0], "class_names": ["a", "b"]},
        {"train_images": PIXELS, "train_labels": np.eye(2)[[1, 0, 1, 0]], "classes": ["a", "b"]},
    ],
)
def test_listing_reads_npz_layouts(tmp_path, create_listing, arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    listing = create_listing(tmp_path / "data.npz")
    assert list_labels(listing) == ["b", "a", "b", "a"]
    assert (read_pixels(listing.list_records()[2]) == PIXELS[2]).all()


def test_listing_rejects_npz_with_normalized_pixels(tmp_path, create_listing):
    np.savez(tmp_path / "data.npz", x_train=PIXELS / 128 - 1, y_train=[0, 1, 0, 1])
    with pytest.raises(SourceError, match="from 0 to 1 or from 0 to 255"):
        create_listing(tmp_path / "data.npz").list_records()


def test_listing_reads_parquet_with_hugging_face_class_names(tmp_path, create_listing):
    directory = tmp_path / "pets/data"
    directory.mkdir(parents=True)
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["cat", "dog"]}}}})}
    for split, labels in (("train", [1, 0]), ("test", [-1, 1])):
        table = pa.table({"image": [{"bytes": encode_test_image(make_image(0)), "path": None}] * 2, "label": labels})
        pq.write_table(table.replace_schema_metadata(metadata), directory / f"{split}-0.parquet")
    listing = create_listing(tmp_path / "pets")
    assert list_splits_and_labels(listing) == [("test", ""), ("test", "dog"), ("train", "dog"), ("train", "cat")]
    assert all((read_pixels(record) == PIXELS[0]).all() for record in listing.list_records())


def test_listing_reads_idx_files_and_rejects_truncation(tmp_path, create_listing):
    directory = tmp_path / "mnist"
    directory.mkdir()
    for prefix, count in (("train", 3), ("t10k", 1)):
        image_data = struct.pack(">4I", 2051, count, 2, 4) + bytes(range(8 * count))
        label_data = struct.pack(">2I", 2049, count) + bytes([7, 0, 7][:count])
        (directory / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(image_data))
        (directory / f"{prefix}-labels.idx1-ubyte").write_bytes(label_data)
    expected_images = [("test", "7"), ("train", "7"), ("train", "0"), ("train", "7")]
    assert list_splits_and_labels(create_listing(directory)) == expected_images
    assert list_labels(create_listing(directory / "train-labels.idx1-ubyte")) == ["7", "0", "7"]
    (directory / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(image_data[:-1]))
    with pytest.raises(SourceError, match="not a valid IDX file"):
        create_listing(directory).list_records()


def test_listing_reads_tfds_tfrecords_with_class_names(tmp_path, create_listing):
    import tensorflow as tf

    directory = tmp_path / "set/1.0.0"
    directory.mkdir(parents=True)
    class_names_file = directory / "label.labels.txt"
    class_names_file.write_text("sea lion\ndog\n")
    for split, label in (("test", 1), ("train", 0)):
        features = {
            "image": {"bytes_list": {"value": [encode_test_image(make_image(0))]}},
            "label": {"int64_list": {"value": [label]}},
        }
        with tf.io.TFRecordWriter(str(directory / f"set-{split}.tfrecord-00000-of-00001")) as writer:
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    listing = create_listing(tmp_path / "set")
    assert list_splits_and_labels(listing) == [("test", "dog"), ("train", "sea lion")]
    assert (read_pixels(listing.list_records()[1]) == PIXELS[0]).all()

    train_file = next(directory.glob("*train*"))
    fingerprint = create_listing(train_file).compute_fingerprint()
    class_names_file.write_text("seal\ndog\n")
    assert create_listing(train_file).compute_fingerprint() != fingerprint
    assert list_labels(create_listing(train_file)) == ["seal"]

    class_names_file.write_text("seal\ndog\n", "utf-16")
    with pytest.raises(SourceError, match="label.labels.txt: the class names must be UTF-8"):
        create_listing(train_file).list_records()

    class_names_file.unlink()
    fingerprint = create_listing(train_file).compute_fingerprint()
    (directory / "features.json").write_text('{"featuresDict": {"features": {"label": {"classLabel": {}}}}}')
    assert create_listing(train_file).compute_fingerprint() == fingerprint
    assert list_labels(create_listing(train_file)) == ["0"]


@pytest.mark.parametrize("archive_format", ["zip", "tar"])
def test_list_records_shows_member_paths_under_archive(tmp_path, create_listing, archive_format):
    archive = create_archive(write_class_directories(tmp_path / "pets", count=1), archive_format)
    paths = [record.path for record in create_listing(archive).list_records()]
    assert paths == [f"{archive}/pets/cat/0.png", f"{archive}/pets/dog/0.png"]


def test_listing_error_shows_member_path_under_archive(tmp_path, create_listing):
    directory = write_class_directories(tmp_path / "pets", count=1)
    (directory / "manifest.csv").write_text("path,label\ncat/0.png,cat,large\n")
    archive = create_archive(directory, "zip")
    with pytest.raises(SourceError) as error_info:
        create_listing(archive)
    for error in (error_info.value, pickle.loads(pickle.dumps(error_info.value))):
        assert error.path == archive / "pets/manifest.csv"
        assert str(error).startswith(f"Cannot read {archive}/pets/manifest.csv, line 2: more cells")


def test_build_summary_shows_member_path_under_archive(tmp_path, create_listing):
    directory = write_class_directories(tmp_path / "pets", count=1)
    (directory / "prices.csv").write_text("item,price\napple,1\n")
    archive = create_archive(directory, "zip")
    summary = create_listing(archive).build_summary()
    assert summary.findings[0].paths == [f"{archive}/pets/prices.csv"]
    assert str(tmp_path / "unpacked") not in summary.model_dump_json()


@pytest.mark.parametrize("uses_symlink", [False, True])
def test_extract_archive_rejects_member_outside_output_directory(tmp_path, uses_symlink):
    member = tarfile.TarInfo("link" if uses_symlink else "../../escaped")
    if uses_symlink:
        member.type = tarfile.SYMTYPE
        member.linkname = str(tmp_path)
    with tarfile.open(tmp_path / "data.tar", "w") as tar_file:
        tar_file.addfile(member, io.BytesIO())
        tar_file.addfile(tarfile.TarInfo("link/escaped"), io.BytesIO())
    with pytest.raises(SourceError):
        extract_archive(tmp_path / "data.tar", tmp_path / "output")
    assert [path.name for path in tmp_path.iterdir()] == ["data.tar"]


def test_extract_archive_limits_expansion_ratio(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "data.zip", "w", zipfile.ZIP_DEFLATED) as zip_file:
        zip_file.writestr("cat/a.png", bytes(10**6))
    with pytest.raises(SourceError, match="200 times"):
        extract_archive(tmp_path / "data.zip", tmp_path / "output")


@pytest.mark.parametrize("name", ["data.npz", "data.tfrecord"])
def test_listing_reports_deleted_container(tmp_path, create_listing, name):
    (tmp_path / name).touch()
    listing = create_listing(tmp_path / name)
    (tmp_path / name).unlink()
    message = f"Cannot read {tmp_path / name}: No such file or directory. Restore it"
    with pytest.raises(SourceError, match=message):
        listing.list_records()
    with pytest.raises(SourceError, match=message):
        create_listing(tmp_path / name)


def test_listing_does_not_report_disk_full_as_data_error(tmp_path, create_listing, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    archive = create_archive(write_class_directories(tmp_path / "pets", count=1), "tar")
    np.savez(tmp_path / "data.npz", x=np.zeros((1, 8, 8)), y=[0])
    for target in ("shutil.copyfileobj", "os.fsync", "pooch.retrieve"):
        monkeypatch.setattr(target, raise_disk_full)
    with pytest.raises(OSError, match="No space left"):
        create_listing(archive)
    with pytest.raises(OSError, match="No space left"):
        create_listing(tmp_path / "data.npz").list_records()
    with pytest.raises(OSError, match="No space left"):
        locate_source(DataConfig(path="cifar10"), Workspace(tmp_path))
