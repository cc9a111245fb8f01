"""Data and releases on a real S3 server, MinIO: `make cluster-test`."""

import json
import multiprocessing
import random
import subprocess
import time
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
from aiobotocore.endpoint import AioEndpoint

from components.promotion.manual import record_manual_releases
from components.registry import registry as registry_module
from components.registry.bucket_store import BucketReleaseStore
from components.registry.registry import Registry, VersionConflictError
from components.registry.release_files import RECORD_FILE
from components.registry.retirement import delete_old_versions
from components.registry.rollback import publish_rollback
from components.storage.buckets import normalize_location
from components.storage.metadata_store import open_metadata_store
from components.storage.workspace import Workspace
from tests.e2e.test_lifecycle import LoadGenerator
from tests.helpers import (
    VISIONGATE_EXECUTABLE,
    make_release_record,
    run_cli,
    run_cli_json,
    write_digit_directories,
    write_model_files,
)
from tests.long.servers import find_free_port, wait_for_port
from trainer_module.errors import ConfigError

SECRET_KEY = "s3cr3t-of-the-bucket"
CLASS_NAMES = ["a b", "é&?", "[c]*", "100%", "e#f", "g+h", "seven", "eight"]
VERSION_CONFLICT_EXIT_CODE = 3
RUN_ARGUMENTS = [
    "run",
    "--data=s3://team/data",
    "--recipe=dense",
    "--set=preprocess.size=8",
    "--set=serving_dir=s3://team/prod",
]
SHORT_TRAINING_OPTION = "--set=train={epochs: 1, learning_rate: 0.0003}"


@pytest.fixture
def s3(tmp_path, start, monkeypatch):
    port = find_free_port()
    settings = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true"}
    settings |= dict.fromkeys(("MINIO_ROOT_USER", "AWS_ACCESS_KEY_ID"), "tester") | {"MINIO_UPDATE": "off"}
    settings |= dict.fromkeys(("MINIO_ROOT_PASSWORD", "AWS_SECRET_ACCESS_KEY"), SECRET_KEY) | {"MINIO_BROWSER": "off"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)

    def start_server():
        server = start("minio", "server", "--quiet", f"--address=127.0.0.1:{port}", tmp_path / "minio")
        wait_for_port(port)
        return server

    server = start_server()
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    filesystem = fsspec.filesystem("s3", use_listings_cache=False)
    filesystem.mkdir("team")
    return SimpleNamespace(server=server, start_server=start_server, filesystem=filesystem)


def upload_digits(s3, directory, start_index, stop_index):
    for file in write_digit_directories(directory, CLASS_NAMES, start_index, stop_index).glob("*/*"):
        s3.filesystem.pipe_file(f"team/data/{file.relative_to(directory)}", file.read_bytes())


def get_cached_mtimes(root):
    return {file: file.stat().st_mtime_ns for file in (root / "workspace/buckets").rglob("*.png")}


def test_model_lifecycle_with_data_and_releases_in_bucket(s3, tmp_path, monkeypatch):
    upload_digits(s3, tmp_path / "images", 0, 1500)
    first_result = run_cli_json(*RUN_ARGUMENTS, SHORT_TRAINING_OPTION, cwd=tmp_path)
    assert (first_result["status"], first_result["classes"]) == ("promoted", sorted(CLASS_NAMES))
    initial_mtimes = get_cached_mtimes(tmp_path)
    assert sum(first_result["counts"].values()) == len(initial_mtimes) > 1000
    assert "--serving-dir s3://team/prod" in first_result["next_step"]
    assert run_cli_json(*RUN_ARGUMENTS, SHORT_TRAINING_OPTION, cwd=tmp_path)["status"] == "unchanged"
    assert get_cached_mtimes(tmp_path) == initial_mtimes

    upload_digits(s3, tmp_path / "later", 1500, None)
    s3.filesystem.rm_file("team/data/a b/0.png")
    with LoadGenerator(tmp_path) as traffic:
        assert run_cli_json(*RUN_ARGUMENTS, cwd=tmp_path)["version"] == 2
        assert len(get_cached_mtimes(tmp_path).items() & initial_mtimes.items()) == len(initial_mtimes) - 1
        traffic.wait_for_version(2)
        assert run_cli_json("models", "rollback", cwd=tmp_path)["restored_from"] == 1
        traffic.wait_for_version(3)
    assert set(traffic.status_codes) == {200}
    run_cli("clean", "--keep=1", cwd=tmp_path)
    bucket_options = ("--serving-dir", "s3://team/prod", "--workspace", "none")
    assert [row["state"] for row in run_cli_json("models", "list", *bucket_options)] == [
        "record only",
        "kept",
        "serving",
    ]
    predictions = run_cli_json("predict", "s3://team/data/[c]*", "--version=2", *bucket_options)
    assert predictions[0]["path"].startswith("s3://team/data/[c]*/")
    assert sum(prediction["label"] == "[c]*" for prediction in predictions) > 0.9 * len(predictions)

    rows = [f"s3://team/data/{file.parent.name}/{file.name},{file.parent.name}" for file in tmp_path.glob("later/*/*")]
    (tmp_path / "listed.csv").write_text("\n".join(["path,label", *rows]))
    assert sum(run_cli_json("check", "listed.csv", cwd=tmp_path)["counts"].values()) == len(rows)

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-s3cr3t")
    stderr = run_cli(*RUN_ARGUMENTS, cwd=tmp_path, code=1).stderr
    assert "credentials" in stderr
    assert "s3cr3t" not in stderr
    expected_mtimes = get_cached_mtimes(tmp_path)
    assert "credentials" in run_cli("check", "listed.csv", cwd=tmp_path, code=1).stderr
    assert get_cached_mtimes(tmp_path) == expected_mtimes
    assert not any(b"s3cr3t" in file.read_bytes() for file in (tmp_path / "workspace").rglob("*") if file.is_file())
    assert not Path("/s3:").exists()


def test_run_succeeds_across_s3_server_restart(s3, tmp_path):
    upload_digits(s3, tmp_path / "images", 0, 1500)
    with subprocess.Popen(
        [VISIONGATE_EXECUTABLE, *RUN_ARGUMENTS, "--json"], cwd=tmp_path, stdout=subprocess.PIPE
    ) as process:
        while len(get_cached_mtimes(tmp_path)) < 50:
            time.sleep(0.05)
        s3.server.kill()
        s3.server.wait()
        time.sleep(2)
        s3.start_server()
        result = json.load(process.stdout)
    assert (result["status"], sum(result["counts"].values())) == ("promoted", len(list(tmp_path.glob("images/*/*"))))


def publish_stub_model(source_directory, run_id, version, barrier):
    """The target of a publisher process. It waits for `barrier`, so that publishers start at the same time."""
    registry_module.run_smoke_test = lambda *_: None
    registry = Registry(normalize_location("s3://team/prod/model"))
    directories = write_model_files(source_directory / run_id, run_id.encode() * 50_000)
    registry.list_versions()  # Opens the connection.
    barrier.wait()
    try:
        registry.publish_release(*directories, make_release_record(version, run_id))
    except VersionConflictError:
        raise SystemExit(VERSION_CONFLICT_EXIT_CODE) from None


@pytest.fixture
def process_context():
    """A fork server has the imports done, and none of this process's threads. It keeps its first environment."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "s3fs"])
    return context


def wait_for_exit(process):
    process.join()
    return process.exitcode


def test_publish_is_atomic_under_races_and_sigkill(s3, tmp_path, process_context):
    registry = Registry(normalize_location("s3://team/prod/model"))

    def start_publishers(*run_ids):
        """Returns one process for each run id, when they all begin to publish the next version."""
        barrier = process_context.Barrier(len(run_ids) + 1)
        version = len(registry.list_versions()) + 1
        processes = [
            process_context.Process(target=publish_stub_model, args=(tmp_path, run_id, version, barrier))
            for run_id in run_ids
        ]
        for process in processes:
            process.start()
        barrier.wait()
        return processes

    for race_index in range(20):
        processes = start_publishers(f"race-{race_index}-a", f"race-{race_index}-b")
        start_time = time.monotonic()
        assert sorted(map(wait_for_exit, processes)) == [0, VERSION_CONFLICT_EXIT_CODE]
        publish_seconds = time.monotonic() - start_time
    assert len(registry.list_versions()) == 20

    generator = random.Random(0)
    kill_count = 0
    recovered_count = 0
    while kill_count < 50:
        (process,) = start_publishers(f"kill-{time.monotonic_ns()}")
        time.sleep(generator.uniform(0, publish_seconds))
        process.kill()
        if wait_for_exit(process) < 0:
            kill_count += 1
        registry.get_champion().verify_files()
        earlier_versions = registry.list_versions()
        registry.finish_pending_pushes()
        if registry.list_versions() != earlier_versions:
            recovered_count += 1
    assert recovered_count > 0

    (process,) = start_publishers("last")
    assert wait_for_exit(process) == 0
    for release in registry.list_releases().values():
        release.verify_files()
        assert (release.directory / "variables/data").read_bytes().startswith(release.record.run_id.encode())
    assert not [key for key in s3.filesystem.find("team/prod") if ".staging" in key]


@pytest.fixture
def registry(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(registry_module, "run_smoke_test", lambda *_: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Registry(normalize_location("s3://team/prod/model"))


def test_clean_and_rollback_do_not_serve_unfinished_push(s3, registry, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    for version in (1, 2):
        registry.publish_release(*write_model_files(tmp_path), make_release_record(version, f"run{version}"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BucketReleaseStore, "_finish_commit", raise_interrupt)
        registry.publish_release(*write_model_files(tmp_path), make_release_record(3, "run3"))
    delete_old_versions(registry, 1)
    assert registry.list_versions() == [1, 2]
    assert publish_rollback(registry, "bad").model_id == "run1"
    with pytest.raises(ConfigError, match="no earlier version"):
        publish_rollback(registry, "again")
    s3.filesystem.pipe_file("team/prod/model/1/notes.txt", b"foreign")
    assert delete_old_versions(registry, 0) > 0
    assert (registry.list_versions(), registry.get_champion().record.model_id) == ([4], "run1")
    assert s3.filesystem.find("team/prod/model/1") == ["team/prod/model/1/notes.txt"]


def test_request_count_per_run_is_independent_of_release_count(s3, registry, tmp_path, monkeypatch):
    workspace = Workspace(tmp_path / "workspace")
    workspace.create()
    requests = []
    send_request = AioEndpoint._send

    def count_request(endpoint, request):
        requests.append(request.method)
        return send_request(endpoint, request)

    def simulate_run():
        """Makes the registry calls of Ingest's driver, Champion and Pusher, for a run that releases."""
        registry.find_champion().get_intensity_ranges()
        registry.finish_pending_pushes()
        with open_metadata_store(workspace, None) as metadata:
            record_manual_releases(metadata, workspace, registry)
        champion = registry.find_champion()
        champion.verify_files()
        registry.list_comparisons(champion.record.network_id)
        registry.add_comparison(champion.record.network_id, 1, "comparison")
        registry.publish_release(
            *write_model_files(tmp_path), make_release_record(champion.version + 1, f"run{champion.version + 1}")
        )
        registry.list_versions()

    def measure_run(release_count):
        paths = ["saved_model.pb", *(f"assets.extra/file{index}" for index in range(10))]
        for version in range(max(registry.list_versions(), default=0) + 1, release_count - 1):
            objects = dict.fromkeys(paths, b"x") | {
                RECORD_FILE: make_release_record(version).model_dump_json().encode()
            }
            s3.filesystem.pipe({f"team/prod/model/{version}/{path}": content for path, content in objects.items()})
        registry.publish_release(*write_model_files(tmp_path), make_release_record(release_count - 1, "previous"))
        simulate_run()
        requests.clear()
        start_time = time.monotonic()
        simulate_run()
        costs = {"requests": len(requests), "seconds": time.monotonic() - start_time}
        tracemalloc.start()
        simulate_run()
        costs["peak_bytes"] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(registry.read_records()) == release_count + 2
        requests.clear()
        registry.read_records()
        costs["listing_requests"] = len(requests)
        print(release_count, costs)
        return costs

    monkeypatch.setattr(AioEndpoint, "_send", count_request)
    small_costs = measure_run(10)
    large_costs = measure_run(300)
    assert 0 < large_costs["requests"] <= 1.5 * small_costs["requests"]
    assert large_costs["listing_requests"] < 10
