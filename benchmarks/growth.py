"""The cost of a nightly run after 10 runs, and after 1,000 runs and 300 releases.

Two real runs, one that trains and one that is unchanged, are replicated to age a workspace. With `minio` on PATH, the
measurements are repeated with the serving directory in a bucket.
"""

import json
import os
import re
import resource
import secrets
import shutil
import socket
import socketserver
import sqlite3
import subprocess
import threading
import time
import urllib.request
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import fsspec
import numpy as np
from ml_metadata.proto.metadata_store_pb2 import Event, Execution
from PIL import Image

from benchmarks.measure import BenchmarkConfig, BenchmarkResults, measure_visiongate
from components.storage.checksums import JOURNAL_FILE_NAME
from components.storage.ownership import list_recorded_entries, record_entries

HISTORY_SIZES = ((10, 3), (1000, 300))  # (run_count, release_count)
MODEL_NAME = "classifier"
RECORD_PATH = "assets.extra/release.json"
INITIAL_IMAGE_COUNT = 1500
# The first model is undertrained, so that the run with new images is promoted at any significance level.
UNDERTRAINING_OPTION = "--set=train={epochs: 1, learning_rate: 0.0003}"
TIMEOUT_SECONDS = 60


class CountingProxy(socketserver.ThreadingTCPServer):
    """A loopback TCP proxy to `target_port` that counts HTTP requests."""

    daemon_threads = True

    def __init__(self, target_port: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.target_port = target_port
        self.request_lines: list[bytes] = []

    def finish_request(self, request: Any, client_address: Any) -> None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.target_port)) as upstream:
            threading.Thread(target=self._forward_responses, args=(upstream, request), daemon=True).start()
            for chunk in iter(lambda: request.recv(1 << 16), b""):
                self.request_lines += re.findall(rb"^[A-Z]+ /\S* HTTP/1\.1", chunk)
                upstream.sendall(chunk)

    def _forward_responses(self, upstream: socket.socket, client: socket.socket) -> None:
        with suppress(OSError):
            for chunk in iter(lambda: upstream.recv(1 << 16), b""):
                client.sendall(chunk)
            client.shutdown(socket.SHUT_RDWR)


def measure_growth(config: BenchmarkConfig) -> BenchmarkResults:
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(config.scratch_directory / "cache")):
        yield from compare_history_sizes(config.scratch_directory / "disk", None)
        if shutil.which("minio"):
            with start_minio(config.scratch_directory / "minio") as proxy:
                yield from compare_history_sizes(config.scratch_directory / "bucket", proxy)


def compare_history_sizes(directory: Path, proxy: CountingProxy | None) -> BenchmarkResults:
    """Yields each run's results, with their ratios to the same run at the first of HISTORY_SIZES."""
    baselines: dict[str, dict[str, Any]] = {}
    for run_count, release_count in HISTORY_SIZES:
        project = directory / str(run_count)
        serving_url = f"s3://growth/{run_count}" if proxy else str(project / "serving")
        create_project(project, serving_url)
        replicate_runs(project / "workspace", run_count, release_count)
        replicate_releases(f"{serving_url}/{MODEL_NAME}", release_count)
        for result in measure_nightly_runs(project, serving_url, proxy):
            baseline = baselines.setdefault(result["name"], result)
            ratios = {key: round(value / baseline[key], 2) for key, value in result.items() if type(value) is not str}
            history = {"serving_dir": "bucket" if proxy else "disk", "runs": run_count, "releases": release_count}
            yield history | result | {"ratios": ratios}


def create_project(project: Path, serving_url: str) -> None:
    write_digits(project / "data", slice(INITIAL_IMAGE_COUNT))
    for expected_status in ("promoted", "unchanged"):
        measure_run(project, serving_url, None, expected_status, UNDERTRAINING_OPTION)


def measure_nightly_runs(project: Path, serving_url: str, proxy: CountingProxy | None) -> BenchmarkResults:
    # The first run builds the indexes and prunes the replicated artifacts, as the earlier runs would have.
    yield {"name": "first after aging"} | measure_run(project, serving_url, proxy, "unchanged", UNDERTRAINING_OPTION)
    yield {"name": "unchanged"} | measure_run(project, serving_url, proxy, "unchanged", UNDERTRAINING_OPTION)
    write_digits(project / "data", slice(INITIAL_IMAGE_COUNT, None))
    yield {"name": "new images"} | measure_run(project, serving_url, proxy, "promoted", "--set=train.epochs=10")


def measure_run(
    project: Path, serving_url: str, proxy: CountingProxy | None, expected_status: str, training_option: str
) -> dict[str, Any]:
    if proxy:
        proxy.request_lines.clear()
    cpu_start = get_child_cpu_seconds()
    options = ["--data=data", "--recipe=dense", "--set=preprocess.size=8", f"--set=serving_dir={serving_url}"]
    measurement = measure_visiongate("run", *options, training_option, cwd=project)
    if measurement.json_output["status"] != expected_status:
        raise RuntimeError(f"Expected status {expected_status} in {project}, got {measurement.json_output['status']}.")
    cpu_seconds = round(get_child_cpu_seconds() - cpu_start, 2)
    result = {"wall_seconds": measurement.seconds, "cpu_seconds": cpu_seconds, "peak_mb": measurement.peak_mb}
    return result | ({"bucket_requests": len(proxy.request_lines)} if proxy else {})


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def write_digits(directory: Path, selection: slice) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    for index in range(len(digits.target))[selection]:
        path = directory / f"digit{digits.target[index]}" / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((digits.images[index] * 15).astype(np.uint8)).save(path)


def replicate_runs(workspace: Path, run_count: int, release_count: int) -> None:
    """Adds backdated copies of the two real runs, alternately, until `workspace` has `run_count` runs.

    The copies of the training run are promoted up to version `release_count`, and the rest are inconclusive.
    """
    templates = sorted(workspace.glob("runs/*/"))
    with closing(sqlite3.connect(workspace / "metadata.db")) as database, database:
        database.row_factory = sqlite3.Row
        for index in range(run_count - len(templates)):
            template = templates[index % 2]
            start_time = datetime.now(UTC) - timedelta(days=run_count - index)
            run_id = f"{start_time:%Y%m%d-%H%M%S}-{index:06x}"
            copy_run_directory(template, run_id, start_time, 2 + index // 2, release_count)
            copy_run_metadata(database, template.name, run_id, timedelta(days=run_count - index))


def copy_run_directory(template: Path, run_id: str, start_time: datetime, version: int, release_count: int) -> None:
    directory = template.with_name(run_id)
    shutil.copytree(template, directory, copy_function=os.link, ignore=shutil.ignore_patterns("*.json"))
    documents = {
        file.name: json.loads(file.read_text().replace(template.name, run_id)) for file in template.glob("*.json")
    }
    documents["run.json"]["started"] = start_time.isoformat()
    attempt = documents["attempt.json"]
    attempt["when"] = start_time.isoformat()
    attempt["record"]["version"] = min(version, release_count)
    if attempt["status"] != "unchanged" and version > release_count:
        attempt["status"] = "inconclusive"
        attempt["record"] |= {"version": release_count + 1, "model_id": run_id}
    for name, document in documents.items():
        (directory / name).write_text(json.dumps(document, indent=1))


def copy_run_metadata(database: sqlite3.Connection, template_id: str, run_id: str, age: timedelta) -> None:
    """Copies a run's ML Metadata rows and output directories. Cached executions share the template's artifacts."""

    def select_rows(table: str, column: str, value: object) -> list[sqlite3.Row]:
        return database.execute(f"SELECT * FROM {table} WHERE {column} = ?", [value]).fetchall()

    def copy_row(table: str, row: sqlite3.Row, **changes: object) -> int | None:
        values = dict(row) | changes
        values.pop("id", None)
        for column in values:
            if column.endswith("since_epoch"):
                values[column] -= age // timedelta(milliseconds=1)
        statement = f"INSERT OR IGNORE INTO {table} ({', '.join(values)}) VALUES ({', '.join('?' * len(values))})"
        return database.execute(statement, list(values.values())).lastrowid

    def copy_artifact(artifact_id: int) -> int | None:
        (artifact,) = select_rows("Artifact", "id", artifact_id)
        source = Path(artifact["uri"])
        destination = source.with_name(run_id if source.name == template_id else f"{run_id}-{artifact_id}")
        if source.is_dir():
            ignore_journal = shutil.ignore_patterns(JOURNAL_FILE_NAME)
            shutil.copytree(source, destination, copy_function=os.link, ignore=ignore_journal)
            # A journal is bound to its location. With the template's, the replica would be a user's backup.
            record_entries(destination, list_recorded_entries(source) or [])
        copy_id = copy_row("Artifact", artifact, uri=str(destination))
        for row in select_rows("ArtifactProperty", "artifact_id", artifact_id):
            copy_row("ArtifactProperty", row, artifact_id=copy_id)
        return copy_id

    (run_context,) = select_rows("Context", "name", template_id)
    run_context_id = copy_row("Context", run_context, name=run_id)
    artifact_ids: dict[int, int | None] = {}
    for association in select_rows("Association", "context_id", run_context["id"]):
        (execution,) = select_rows("Execution", "id", association["execution_id"])
        is_cached = execution["last_known_state"] == Execution.CACHED
        execution_id = copy_row("Execution", execution, name=str(uuid.uuid4()))
        for row in select_rows("ExecutionProperty", "execution_id", execution["id"]):
            copy_row("ExecutionProperty", row, execution_id=execution_id)
        context_ids = []
        for context in database.execute(_CONTEXTS_QUERY, [execution["id"]]).fetchall():
            context_id = run_context_id if context["id"] == run_context["id"] else context["id"]
            if not is_cached and select_rows("Type", "id", context["type_id"])[0]["name"] == "execution_cache":
                context_id = copy_row("Context", context, name=secrets.token_hex(32))
            context_ids.append(context_id)
            copy_row("Association", association, context_id=context_id, execution_id=execution_id)
        for event in select_rows("Event", "execution_id", execution["id"]):
            if event["type"] == Event.OUTPUT and not is_cached:
                artifact_ids[event["artifact_id"]] = copy_artifact(event["artifact_id"])
            artifact_id = artifact_ids.get(event["artifact_id"], event["artifact_id"])
            event_id = copy_row("Event", event, execution_id=execution_id, artifact_id=artifact_id)
            for row in select_rows("EventPath", "event_id", event["id"]):
                copy_row("EventPath", row, event_id=event_id)
            database.executemany(
                "INSERT OR IGNORE INTO Attribution (context_id, artifact_id) VALUES (?, ?)",
                [(context_id, artifact_id) for context_id in context_ids],
            )


# Association has no index on execution_id. The templates' rows come first, so the limit on id avoids a full scan.
_CONTEXTS_QUERY = """SELECT Context.* FROM Association JOIN Context ON Context.id = context_id
    WHERE Association.id BETWEEN 1 AND 1000 AND execution_id = ?"""


def replicate_releases(registry_url: str, release_count: int) -> None:
    """Copies version 1 to each version up to `release_count`. One in ten is marked as a manual promotion."""
    filesystem, root = fsspec.url_to_fs(registry_url, use_listings_cache=False, skip_instance_cache=True)
    contents = {path.removeprefix(f"{root}/1/"): filesystem.cat_file(path) for path in filesystem.find(f"{root}/1")}
    record = json.loads(contents[RECORD_PATH])
    claims = [filesystem.cat_file(path) for path in filesystem.find(f"{root}/.claims")]
    for version in range(2, release_count + 1):
        changes = {"version": version, "kind": "manual" if version % 10 == 2 else "gate"}
        contents[RECORD_PATH] = json.dumps(record | changes).encode()
        files = {f"{root}/{version}/{path}": content for path, content in contents.items()}
        files |= {f"{root}/.claims/{version}": claim for claim in claims}
        if "://" not in registry_url:
            for path in files:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
        filesystem.pipe(files)


@contextmanager
def start_minio(directory: Path) -> Iterator[CountingProxy]:
    """Starts MinIO on loopback with the bucket `growth`, and points the AWS environment variables at its proxy."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with CountingProxy(port) as proxy:
        environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_address[1]}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            **dict.fromkeys(("MINIO_ROOT_USER", "AWS_ACCESS_KEY_ID"), "benchmark"),
            **dict.fromkeys(("MINIO_ROOT_PASSWORD", "AWS_SECRET_ACCESS_KEY"), secrets.token_hex(16)),
        }
        command = ["minio", "server", "--quiet", f"--address=127.0.0.1:{port}", str(directory)]
        with mock.patch.dict(os.environ, environment), subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
            threading.Thread(target=proxy.serve_forever, daemon=True).start()
            try:
                wait_until_ready(f"http://127.0.0.1:{port}/minio/health/cluster")
                fsspec.filesystem("s3", skip_instance_cache=True).mkdir("growth")
                yield proxy
            finally:
                proxy.shutdown()
                server.terminate()


def wait_until_ready(health_url: str) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError), urllib.request.urlopen(health_url, timeout=TIMEOUT_SECONDS):
            return
        time.sleep(0.2)
    raise TimeoutError(f"{health_url} did not return 200 within {TIMEOUT_SECONDS} s.")
