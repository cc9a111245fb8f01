"""Images and manifests in an in-memory bucket."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from components.data.config import DataConfig
from components.data.sources.listing import SourceListing, locate_source
from components.storage.bucket_cache import BucketCache
from components.storage.workspace import Workspace
from pipeline import Models
from tests.helpers import encode_test_image, make_image, save_image
from tests.memory_bucket import install_memory_bucket
from trainer_module.errors import ConfigError, DataError

IMAGE_COUNT = 6


@pytest.fixture
def bucket(monkeypatch):
    return install_memory_bucket(monkeypatch)


@pytest.fixture
def images_by_url(bucket):
    images = {f"s3://team/images/{index}.png": encode_test_image(make_image(index)) for index in range(IMAGE_COUNT)}
    for url, content in images.items():
        bucket.pipe_file(url.removeprefix("s3://"), content)
    return images


def read_source_images(workspace_directory, **settings):
    workspace = Workspace(workspace_directory)
    config = DataConfig(**settings)
    records = SourceListing(locate_source(config, workspace), workspace.unpacked, config).list_records()
    return {record.path: Path(record.file).read_bytes() for record in records}


def build_manifest(path_template):
    rows = (f"{path_template.format(index)},{'ab'[index % 2]}" for index in range(IMAGE_COUNT))
    return "\n".join(["path,label", *rows]).encode()


def test_manifest_url_is_not_resolved_to_local_file_with_same_name(images_by_url, tmp_path):
    for index in range(IMAGE_COUNT):
        save_image(make_image(index + 10), tmp_path / f"data/images/{index}.png")
    manifest_file = tmp_path / "data/list.csv"
    manifest_file.write_bytes(build_manifest("s3://team/images/{}.png"))
    assert read_source_images(tmp_path / "workspace", path=str(manifest_file)) == images_by_url


@pytest.mark.parametrize(("path_template", "columns"), [("../images/{}.png", {}), ("{}.png", {"folder": "../images"})])
def test_bucket_manifest_syncs_images_outside_its_prefix(bucket, images_by_url, tmp_path, path_template, columns):
    bucket.pipe_file("team/labels/list.csv", build_manifest(path_template))
    settings = {"path": "s3://team/labels/list.csv", "columns": columns}
    assert read_source_images(tmp_path, **settings) == images_by_url
    new_content = encode_test_image(make_image(99))
    bucket.pipe_file("team/images/0.png", new_content)
    assert read_source_images(tmp_path, **settings)["s3://team/images/0.png"] == new_content


def test_missing_bucket_manifest_downloads_nothing(images_by_url, tmp_path):
    with pytest.raises(DataError, match="no data at s3://team/images/lables.csv"):
        read_source_images(tmp_path, path="s3://team/images/lables.csv")
    assert not list(tmp_path.rglob("*.png"))


def test_sync_prefix_follows_changes_and_escapes_parent_components(bucket, tmp_path):
    for key in ("cat/1", "cat/2", "dog/3", "../../out"):
        bucket.pipe_file(f"team/data/{key}", b"old")
    local_directory = BucketCache(tmp_path / "cache").sync_prefix("s3://team/data")
    unchanged_inode = (local_directory / "cat/1").stat().st_ino
    bucket.pipe_file("team/data/cat/2", b"new")
    bucket.rm_file("team/data/dog/3")
    BucketCache(tmp_path / "cache").sync_prefix("s3://team/data")
    assert (local_directory / "cat/1").stat().st_ino == unchanged_inode
    assert (local_directory / "cat/2").read_bytes() == b"new"
    assert sorted(path.name for path in local_directory.iterdir()) == ["%2E%2E", "cat"]


def test_delete_unused_deletes_only_expired_downloads(images_by_url, tmp_path):
    cache = BucketCache(tmp_path)
    local_directory = cache.sync_prefix("s3://team/images")
    assert cache.delete_unused(datetime.now(UTC) - timedelta(days=7)) == 0
    assert cache.delete_unused(datetime.now(UTC) + timedelta(days=2)) == sum(map(len, images_by_url.values()))
    assert not local_directory.exists()


def test_predict_to_file_rejects_bucket_output(tmp_path):
    with pytest.raises(ConfigError, match="s3://team/out.csv"):
        Models(tmp_path).predict_to_file(tmp_path, "s3://team/out.csv")
