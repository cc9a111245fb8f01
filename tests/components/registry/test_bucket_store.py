"""A registry in an in-memory bucket. tests/long/test_buckets.py uses a real S3 server."""

import pytest

from components.registry.registry import VersionConflictError
from tests.components.registry.registries import (
    create_registry,
    delete_directory,
    publish_version,
    publish_versions,
    write_file,
)
from tests.memory_bucket import MemoryBucket, make_s3_error
from trainer_module.errors import CorruptDataError, VisiongateError

RELEASE_FILE_COUNT = 6


@pytest.fixture
def registry(tmp_path, monkeypatch):
    return create_registry("bucket", tmp_path, monkeypatch)


def interrupt_after_copies(monkeypatch, copy_count):
    copy_object = MemoryBucket.cp_file
    completed_copies = []

    def copy_or_interrupt(*arguments):
        if len(completed_copies) == copy_count:
            raise KeyboardInterrupt
        completed_copies.append(arguments)
        copy_object(*arguments)

    monkeypatch.setattr(MemoryBucket, "cp_file", copy_or_interrupt)


def test_publish_interrupted_at_any_copy_is_invisible_until_finished(registry, monkeypatch):
    for copy_count in range(RELEASE_FILE_COUNT):
        version = copy_count + 1
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt_after_copies(patch, copy_count)
            publish_version(registry, version, f"killed{version}")
        assert version not in registry.list_versions()
        with pytest.raises(VersionConflictError):
            publish_version(registry, version, "late")
        registry.get_champion().verify_files()
        assert registry.get_champion().record.run_id == f"killed{version}"
    assert registry.get_version_uri(2) == "s3://team/prod/model/2"
    assert not [key for key in MemoryBucket().find("team") if "staging" in key]


def test_publish_rejects_store_without_conditional_writes(registry, monkeypatch):
    write_object = MemoryBucket.pipe_file
    monkeypatch.setattr(MemoryBucket, "pipe_file", lambda self, key, content, **_: write_object(self, key, content))
    with pytest.raises(VisiongateError, match="ignores conditional writes"):
        publish_versions(registry, 1)
    assert not MemoryBucket().find("team")


def test_publish_reuses_number_of_removed_version(registry):
    publish_versions(registry, 1, 2)
    delete_directory(registry.directory / "2")
    publish_version(registry, 2, "replacement")
    assert registry.get_champion().record.run_id == "replacement"


def test_verify_files_downloads_damaged_cached_copy_again(registry):
    publish_versions(registry, 1)
    cached_file = registry.get_champion().saved_model / "variables/data"
    cached_file.write_bytes(b"rUn1")
    registry.get_champion().verify_files()
    assert cached_file.read_bytes() == b"run1"
    write_file(registry.directory / "1/variables/data", b"rUn1")
    with pytest.raises(CorruptDataError, match="has changed"):
        registry.get_champion().verify_files()


def test_publish_retries_a_claim_that_conflicts_with_a_write_in_progress(registry, monkeypatch):
    pipe_file = MemoryBucket.pipe_file
    errors = [make_s3_error("ConditionalRequestConflict")]

    def write_or_conflict(bucket, key, *arguments, **options):
        if "claims" in key and errors:
            raise errors.pop()
        pipe_file(bucket, key, *arguments, **options)

    monkeypatch.setattr(MemoryBucket, "pipe_file", write_or_conflict)
    publish_versions(registry, 1)
    assert (registry.list_versions(), errors) == ([1], [])
