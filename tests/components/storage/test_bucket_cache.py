"""The bucket cache recovers from damage, and deletes only files that its index proves it downloaded."""

from datetime import UTC, datetime, timedelta

import pytest

from components.storage.bucket_cache import BucketCache
from tests.memory_bucket import MemoryBucket, install_memory_bucket
from trainer_module.errors import VisiongateError

DATA_URL = "s3://team/data"
FUTURE_TIME = datetime.now(UTC) + timedelta(days=30)


@pytest.fixture
def bucket(monkeypatch):
    """Three objects of 5 bytes each, whose content is their name."""
    bucket = install_memory_bucket(monkeypatch)
    for name in ("cat/1", "cat/2", "dog/3"):
        bucket.pipe_file(f"team/data/{name}", name.encode())
    return bucket


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_text() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("content", ["", '{"team/data/cat/1": ["5 ', "[]", '{"key": 1}', '{"key": ["size", 1]}'])
def test_sync_prefix_rebuilds_a_damaged_index(bucket, tmp_path, content):
    cache = BucketCache(tmp_path)
    cache.sync_prefix(DATA_URL)
    (tmp_path / "s3.index").write_text(content)
    bucket.rm_file("team/data/dog/3")
    assert cache.delete_unused(FUTURE_TIME) == 0
    assert read_files(cache.sync_prefix(DATA_URL)) == {"cat/1": "cat/1", "cat/2": "cat/2"}
    assert list(read_files(tmp_path / "quarantine").values()) == ["dog/3"]
    assert cache.delete_unused(FUTURE_TIME) == 10


def test_sync_prefix_skips_an_object_deleted_after_the_listing(bucket, tmp_path, monkeypatch):
    listing = bucket.find("team/data", detail=True)
    bucket.rm_file("team/data/dog/3")
    monkeypatch.setattr(MemoryBucket, "find", lambda *_, **__: listing)
    directory = BucketCache(tmp_path).sync_prefix(DATA_URL)
    assert sorted(read_files(directory)) == ["cat/1", "cat/2"]
    assert not (directory / "dog").exists()
    assert not list(tmp_path.glob(".partial-*"))


def test_sync_objects_updates_only_the_requested_objects(bucket, tmp_path):
    cache = BucketCache(tmp_path)
    urls = [f"{DATA_URL}/{name}" for name in ("cat/1", "dog/3", "missing/4")]
    cache.sync_objects(urls)
    assert read_files(cache.get_local_path(DATA_URL)) == {"cat/1": "cat/1", "dog/3": "dog/3"}
    bucket.pipe_file("team/data/cat/1", b"changed")
    bucket.rm_file("team/data/dog/3")
    cache.sync_objects(urls)
    assert read_files(cache.get_local_path(DATA_URL)) == {"cat/1": "changed"}


def test_user_files_survive_sync_and_expiry(bucket, tmp_path):
    user_files = {".partial-1": "a", ".partial-x/notes": "b", "book.index": "c", "s3/team/data/cat/notes": "d"}
    for name, text in user_files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    cache = BucketCache(tmp_path)
    (cache.sync_prefix(DATA_URL) / "dog/3").write_text("replaced by the user")
    assert cache.delete_unused(FUTURE_TIME) == 10
    assert read_files(tmp_path).items() >= (user_files | {"s3/team/data/dog/3": "replaced by the user"}).items()
    assert (cache.sync_prefix(DATA_URL) / "dog/3").read_text() == "dog/3"
    assert list(read_files(tmp_path / "quarantine").values()) == ["replaced by the user"]


def test_cache_deletes_nothing_through_a_symlink(bucket, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "cache").symlink_to(tmp_path / "disk")
    cache = BucketCache(tmp_path / "cache")
    link = cache.sync_prefix(DATA_URL) / "dog"
    link.symlink_to(link.rename(tmp_path / "photos"))
    bucket.rm_file("team/data/dog/3")
    with pytest.raises(VisiongateError, match="dog is a symbolic link"):
        cache.sync_prefix(DATA_URL)
    assert cache.delete_unused(FUTURE_TIME) == 10
    assert read_files(tmp_path / "photos") == {"3": "dog/3"}
