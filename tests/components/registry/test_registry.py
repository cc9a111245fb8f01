"""Publishing to a local registry is atomic, idempotent and smoke-tested."""

import contextlib
import errno
import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from components.registry import local_store
from components.registry.local_store import LocalReleaseStore
from components.registry.registry import Registry, VersionConflictError
from components.registry.release import Release
from components.registry.release_files import LEARNED_IDS_FILE_NAME, RECORD_FILE
from components.registry.retirement import delete_old_versions
from components.registry.smoke_test import SmokeTestError
from components.storage.checksums import compute_checksums
from tests.components.registry.registries import (
    create_registry,
    publish_version,
    publish_versions,
    read_champion_graph,
    write_file,
)
from tests.helpers import ROOT, make_release_record, write_model_files
from trainer_module.errors import VisiongateError

MODEL_FILE_BYTES = 200_000
# Each child publishes in a loop until it is killed. Forking avoids 50 interpreter start-ups.
KILL_SCRIPT = f"""
import os, random, signal, sys, time
from pathlib import Path
from components.registry.registry import Registry
from components.storage.checksums import compute_checksums
from tests.helpers import make_release_record, write_model_files

registry = Registry(Path(sys.argv[1]))
model_directory, assets_directory = write_model_files(Path(sys.argv[2]), bytes({MODEL_FILE_BYTES}))
checksums = compute_checksums(model_directory)

def publish_next_version(registry):
    version = registry.get_next_version()
    record = make_release_record(version, f"run{{version}}")
    registry.publish_release(model_directory, assets_directory, record, tested_checksums=checksums)

publish_next_version(Registry(registry.serving_dir / "warm-up"))
random.seed(0)
interrupted_count = 0
while interrupted_count < 50:
    earlier_directories = set(registry.directory.glob(".staging-*"))
    child_pid = os.fork()
    while child_pid == 0:
        publish_next_version(registry)
    time.sleep(random.uniform(0.003, 0.03))
    os.kill(child_pid, signal.SIGKILL)
    assert os.waitpid(child_pid, 0)[1] == signal.SIGKILL
    if set(registry.directory.glob(".staging-*")) - earlier_directories:
        interrupted_count += 1
"""


@pytest.fixture
def registry(tmp_path, monkeypatch):
    return create_registry("local", tmp_path, monkeypatch)


def list_directory_names(registry):
    return sorted(path.name for path in registry.directory.iterdir() if path.is_dir())


def race_for_version_2(registry, run_ids):
    """Publishes version 2 from one thread for each run id, and returns the run ids that succeeded."""

    def try_publish(run_id):
        with contextlib.suppress(VersionConflictError):
            return publish_version(registry, 2, run_id).run_id
        return None

    with ThreadPoolExecutor(len(run_ids)) as executor:
        return list(filter(None, executor.map(try_publish, run_ids)))


def test_publish_is_atomic_under_sigkill(registry, tmp_path):
    command = [sys.executable, "-c", KILL_SCRIPT, registry.directory, tmp_path / "source"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=240)
    releases = registry.list_releases()
    assert list(releases) == list(range(1, len(releases) + 1))
    for version, release in releases.items():
        release.verify_files()
        assert release.record.version == version
        for path in ("saved_model.pb", "variables/data"):
            assert (release.directory / path).stat().st_size == MODEL_FILE_BYTES
    publish_versions(registry, len(releases) + 1)
    assert not list(registry.directory.glob(".staging-*"))


@pytest.mark.parametrize("successful_copy_count", range(5))
def test_publish_on_full_disk_keeps_champion(registry, monkeypatch, successful_copy_count):
    publish_versions(registry, 1)
    copy_file = shutil.copyfile
    copied_files = []

    def copy_until_full(source, destination, **options):
        if len(copied_files) == successful_copy_count:
            Path(destination).write_bytes(b"partial")
            raise OSError(errno.ENOSPC, "No space left on device")
        copied_files.append(source)
        return copy_file(source, destination, **options)

    with monkeypatch.context() as patch, pytest.raises(VisiongateError, match="No space left"):
        patch.setattr(shutil, "copyfile", copy_until_full)
        publish_versions(registry, 2)
    assert list_directory_names(registry) == ["1"]
    publish_versions(registry, 2)
    assert read_champion_graph(registry) == "run2"


def test_publish_succeeds_if_fsync_fails_after_rename(registry, monkeypatch):
    def fail_on_registry_directory(path):
        if path == registry.directory:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(local_store, "_fsync_path", fail_on_registry_directory)
    publish_versions(registry, 1)
    assert registry.list_versions() == [1]


def test_concurrent_publishes_have_one_winner(registry):
    publish_versions(registry, 1)
    assert race_for_version_2(registry, "abcdef") == [read_champion_graph(registry)]
    assert registry.list_versions() == [1, 2]


def test_concurrent_publishes_without_locks_have_one_winner(registry, monkeypatch):
    publish_versions(registry, 1)
    barrier = threading.Barrier(4, timeout=20)

    def get_stale_next_version(_):
        barrier.wait()
        return 2

    monkeypatch.setattr(LocalReleaseStore, "lock_for_writing", contextlib.nullcontext)
    monkeypatch.setattr(Registry, "get_next_version", get_stale_next_version)
    assert race_for_version_2(registry, "abcd") == [read_champion_graph(registry)]
    assert list_directory_names(registry) == ["1", "2"]


def test_publish_retry_is_idempotent(registry):
    publish_versions(registry, 1, 1, 2)
    assert registry.list_versions() == [1, 2]


def test_publish_rejects_retired_version_number(registry):
    publish_versions(registry, 1, 2, 3)
    delete_old_versions(registry, 0)
    with pytest.raises(VersionConflictError):
        publish_version(registry, 2, "stale")


def test_publish_runs_smoke_test_unless_checksums_match(tmp_path):
    """The stub model cannot be loaded, so it is published only if the real smoke test is skipped."""
    registry = Registry(tmp_path / "model")
    directories = write_model_files(tmp_path / "source")
    checksums = compute_checksums(directories[0])
    assert registry.publish_release(*directories, make_release_record(1), tested_checksums=checksums).version == 1

    write_model_files(tmp_path / "source", b"changed")
    with pytest.raises(SmokeTestError, match=f"{tmp_path}/source/model was not published.*does not load"):
        registry.publish_release(*directories, make_release_record(2, "later"), tested_checksums=checksums)
    assert list_directory_names(registry) == ["1"]


def test_publish_rejects_damaged_asset(registry, tmp_path):
    directories = write_model_files(tmp_path / "source")
    damaged_file = tmp_path / "source" / LEARNED_IDS_FILE_NAME
    damaged_file.write_bytes(b"")
    with pytest.raises(SmokeTestError, match=f"{damaged_file} is damaged") as error_info:
        registry.publish_release(*directories, make_release_record(1))
    assert error_info.value.path == damaged_file
    assert registry.find_champion() is None


def test_publish_marks_only_stored_record_as_promoted(registry, tmp_path):
    candidate_record = make_release_record(1, status="passed")
    stored_record = registry.publish_release(*write_model_files(tmp_path), candidate_record)
    assert stored_record.evaluation.verdict.status == "promoted"
    assert candidate_record.evaluation.verdict.status == "passed"


def test_record_reads_format_1_and_rejects_newer_format(tmp_path):
    fields = json.loads(Path(__file__).with_name("release-format-1.json").read_text())
    write_file(tmp_path / RECORD_FILE, json.dumps(fields).encode())
    assert Release(tmp_path, 1).record.model_dump(mode="json", exclude_unset=True) == fields
    write_file(tmp_path / RECORD_FILE, json.dumps(fields | {"format_version": 2}).encode())
    with pytest.raises(VisiongateError, match="newer visiongate"):
        _ = Release(tmp_path, 1).record
