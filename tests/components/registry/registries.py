"""Creates and modifies registries of stub models, on disk or in an in-memory bucket."""

import shutil
import tempfile
from pathlib import Path

import pytest

from components.registry.registry import Registry
from components.storage.buckets import is_bucket, normalize_location, parse_bucket_url
from tests.helpers import make_release_record, write_model_files
from tests.memory_bucket import MemoryBucket, install_memory_bucket

STORE_KINDS = ["local", "bucket"]


def create_registry(store_kind, tmp_path, monkeypatch):
    """Returns an empty registry for the model named "model", and disables the smoke test."""
    monkeypatch.setattr("components.registry.registry.run_smoke_test", lambda *_: None)
    if store_kind == "local":
        return Registry(tmp_path / "project/prod/model")
    install_memory_bucket(monkeypatch)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("components.registry.bucket_store._refetched_entries", set())
    return Registry(normalize_location("s3://team/prod/model"))


def publish_version(registry, version, run_id):
    """Publishes a model whose id and file contents are `run_id`."""
    with tempfile.TemporaryDirectory() as source_directory:
        directories = write_model_files(Path(source_directory), run_id.encode())
        return registry.publish_release(*directories, make_release_record(version, run_id))


def publish_versions(registry, *versions, run_prefix="run"):
    for version in versions:
        publish_version(registry, version, f"{run_prefix}{version}")


def interrupt_push(bucket_registry, version):
    """Leaves `version` claimed and staged, as a process that is killed before its first copy does."""

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MemoryBucket, "cp_file", raise_interrupt)
        publish_versions(bucket_registry, version)


def read_champion_graph(registry):
    return (registry.get_champion().saved_model / "saved_model.pb").read_text()


def write_file(path, content=b"foreign"):
    if is_bucket(path):
        MemoryBucket().pipe_file(parse_bucket_url(path)[1], content)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def read_file(path):
    """Returns the content of a file or object, or None if it does not exist."""
    try:
        return MemoryBucket().cat_file(parse_bucket_url(path)[1]) if is_bucket(path) else path.read_bytes()
    except FileNotFoundError:
        return None


def delete_directory(path):
    if is_bucket(path):
        for key in MemoryBucket().find(parse_bucket_url(path)[1]):
            MemoryBucket().rm_file(key)
    else:
        shutil.rmtree(path)
