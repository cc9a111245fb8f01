"""`delete_old_versions` deletes only this registry's unused models, on disk and in a bucket."""

import shutil

import pytest

from components.registry.registry import Registry
from components.registry.release_files import RECORD_FILE, compute_record_hash
from components.registry.retirement import delete_old_versions
from tests.components.registry.registries import (
    STORE_KINDS,
    create_registry,
    delete_directory,
    interrupt_push,
    publish_versions,
    read_file,
    write_file,
)
from tests.helpers import make_release_record

FOREIGN_PATHS = [
    "1/notes.txt",
    "1/variables/notes.txt",
    "1/assets.extra/notes.txt",
    ".pinned/1/notes.txt",
    ".pinned/1/1/notes.txt",
    ".staging-notes/notes.txt",
    f".staging-1-{'a' * 32}/saved_model.pb",
    ".claims/notes.txt",
    ".deployed/notes.txt",
    "retired-1/notes.txt",
    "0/saved_model.pb",
]


@pytest.fixture(params=STORE_KINDS)
def registry(request, tmp_path, monkeypatch):
    return create_registry(request.param, tmp_path, monkeypatch)


@pytest.fixture
def local_registry(tmp_path, monkeypatch):
    return create_registry("local", tmp_path, monkeypatch)


def deploy_version(registry, version):
    """Records a complete rollout, and returns the path of the graph that the service loads."""
    pinned_directory = registry.pin_version(version)
    registry.mark_deployed(version)
    return pinned_directory / str(version) / "saved_model.pb"


def remove_and_reset(registry, *versions):
    for version in versions:
        delete_directory(registry.directory / str(version))
    registry.add_reset()


def test_delete_old_versions_keeps_every_record(registry):
    publish_versions(registry, 1, 2, 3)
    delete_old_versions(registry, 1)
    releases = registry.list_releases().values()
    assert [(release.record.version, release.is_retired) for release in releases] == [(1, True), (2, False), (3, False)]


def test_delete_old_versions_keeps_newest_undamaged_version(registry):
    publish_versions(registry, 1, 2, 3)
    write_file(registry.directory / "3/saved_model.pb", b"cut")
    delete_old_versions(registry, 0)
    assert registry.list_versions() == [2, 3]


def test_delete_old_versions_keeps_deployed_version_during_canary(registry):
    publish_versions(registry, 1, 2, 3, 4)
    served_graph = deploy_version(registry, 1)
    delete_old_versions(registry, 0)
    assert registry.list_versions() == [1, 4]
    assert read_file(served_graph) == b"run1"


def test_delete_old_versions_honors_legacy_marker_until_next_rollout(registry):
    publish_versions(registry, 1, 2, 3)
    registry.store.write_marker("deployed", "1")
    delete_old_versions(registry, 0)
    assert registry.list_versions() == [1, 3]
    deploy_version(registry, 3)
    delete_old_versions(registry, 0)
    assert registry.list_versions() == [3]


@pytest.mark.parametrize("has_legacy_marker", [False, True])
def test_delete_old_versions_ignores_markers_from_before_reset(registry, has_legacy_marker):
    for version in (1, 2):
        publish_versions(registry, version)
        deploy_version(registry, version)
    if has_legacy_marker:
        registry.store.write_marker("deployed", "2")
    remove_and_reset(registry, 1, 2)
    publish_versions(registry, 1, run_prefix="new")
    served_graph = deploy_version(registry, 1)
    publish_versions(registry, 2, run_prefix="new")
    registry.pin_version(2)
    delete_old_versions(registry, 0)
    assert registry.list_versions() == [1, 2]
    assert read_file(served_graph) == b"new1"


def test_delete_old_versions_retires_reused_version_numbers(registry):
    publish_versions(registry, 1, 2, 3)
    old_record_json = registry.store.read_record("1")
    delete_old_versions(registry, 0)
    remove_and_reset(registry, 3)
    publish_versions(registry, 1, 2, 3, run_prefix="new")
    assert delete_old_versions(registry, 0) > 0
    assert registry.list_versions() == [3]
    assert [record.run_id for record in registry.read_records().values()] == ["new1", "new2", "new3"]
    assert registry.store.read_record(f"retired-1-{compute_record_hash(old_record_json)}") == old_record_json


def test_delete_old_versions_deletes_lost_release_pin_only_after_next_rollout(registry):
    publish_versions(registry, 1, 2)
    deploy_version(registry, 1)
    old_graph = deploy_version(registry, 2)
    remove_and_reset(registry, 2)
    publish_versions(registry, 2, run_prefix="new")
    delete_old_versions(registry, 0)
    assert read_file(old_graph) == b"run2"

    new_graph = deploy_version(registry, 2)
    delete_old_versions(registry, 0)
    assert read_file(old_graph) is None
    assert read_file(new_graph) == b"new2"
    assert deploy_version(registry, 2) == new_graph


def test_delete_old_versions_deletes_pin_of_reused_version_number(registry):
    publish_versions(registry, 1)
    old_directory = registry.pin_version(1)
    delete_directory(registry.directory / "1")
    publish_versions(registry, 1, 2, run_prefix="new")
    new_directory = registry.pin_version(1)
    assert new_directory != old_directory
    assert read_file(new_directory / "1/saved_model.pb") == b"new1"
    delete_old_versions(registry, 0)
    assert read_file(new_directory / "1/saved_model.pb") is None


def test_delete_old_versions_keeps_foreign_files(registry):
    publish_versions(registry, 1, 2)
    pinned_directory = registry.pin_version(1)
    for path in FOREIGN_PATHS:
        write_file(registry.directory / path)
    publish_versions(registry, 3)
    assert delete_old_versions(registry, 0) > 0
    assert delete_old_versions(registry, 0) == 0
    assert {read_file(registry.directory / path) for path in FOREIGN_PATHS} == {b"foreign"}
    assert registry.list_versions() == [0, 3]
    assert list(registry.read_records()) == [1, 2, 3]
    assert read_file(pinned_directory / "1/saved_model.pb") is None


def test_delete_old_versions_does_not_follow_symlink(local_registry, tmp_path):
    publish_versions(local_registry, 1, 2, 3)
    pinned_directory = local_registry.pin_version(1)
    write_file(tmp_path / "outside/data")
    shutil.rmtree(local_registry.directory / "2/variables")
    (local_registry.directory / "2/variables").symlink_to(tmp_path / "outside")
    assert delete_old_versions(local_registry, 0) == 2 * len("run1") + len("run2")
    assert read_file(local_registry.directory / "2/variables/data") == b"foreign"
    assert not pinned_directory.exists()


def test_delete_old_versions_does_not_write_to_backup_or_foreign_directory(local_registry, tmp_path):
    publish_versions(local_registry, 1, 2, 3)
    backup_directory = shutil.copytree(local_registry.directory, local_registry.serving_dir / "model-backup")
    for path in ("2019/a.jpg", "2020/a.jpg", "2021/a.jpg", "retired-1/a.jpg"):
        write_file(tmp_path / "photos" / path)
    expected_paths = set(tmp_path.rglob("*"))
    assert delete_old_versions(Registry(backup_directory), 0) == 0
    assert delete_old_versions(Registry(tmp_path / "photos"), 0) == 0
    assert set(tmp_path.rglob("*")) == expected_paths


def test_delete_old_versions_without_checksums_deletes_only_format_1_files(local_registry):
    publish_versions(local_registry, 1, 2)
    directory = local_registry.directory / "1"
    (directory / RECORD_FILE).write_text(make_release_record(1).model_dump_json(exclude={"checksums"}))
    (directory / "variables/data").rename(directory / "variables/variables.index")
    write_file(directory / "variables/notes.txt")
    delete_old_versions(local_registry, 0)
    assert [path.name for path in directory.rglob("*")] == ["variables", "notes.txt"]
    assert list(local_registry.read_records()) == [1, 2]


def test_delete_old_versions_does_not_finish_pending_push(tmp_path, monkeypatch):
    registry = create_registry("bucket", tmp_path, monkeypatch)
    publish_versions(registry, 1, 2)
    interrupt_push(registry, 3)
    delete_old_versions(registry, 0)
    assert registry.list_versions() == [2]
    registry.finish_pending_pushes()
    assert registry.get_champion().record.run_id == "run3"
