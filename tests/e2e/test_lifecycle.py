"""One model through the command line: its first run, promotion, rejection, rollback and cleanup."""

import base64
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import requests

from components.examples import Examples
from components.storage.metadata_store import open_metadata_store
from components.storage.workspace import Workspace
from tests.e2e.conftest import NAMES
from tests.helpers import ROOT, VISIONGATE_EXECUTABLE, run_cli, run_cli_json

DATA_NODES = {"Ingest", "Ledger", "ImageAudit", "StatisticsGen", "SchemaGen"}
NODES = DATA_NODES | {"Champion", "ExampleValidator", "DataGate", "Transform", "Trainer", "Scorer", "LabelAudit"}
NODES |= {"Evaluator", "Pusher", "Report"}
LONGER_TRAINING = ("--set", "train.epochs=12", "--set", "train.learning_rate=0.003")
TIMEOUT_SECONDS = 30
TENSORFLOW_ONLY_SCRIPT = """
import json, sys
for package in ("pipeline", "components", "trainer_module", "tfx", "tensorflow_transform"):
    sys.modules[package] = None
import tensorflow as tf
serve = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
images = tf.constant([open(path, "rb").read() for path in sys.argv[2:]])
first_outputs = serve(image_bytes=images)
second_outputs = serve(image_bytes=images)
assert sorted(first_outputs) == ["class_names", "label", "probabilities", "unfamiliar"]
assert (first_outputs["probabilities"].numpy() == second_outputs["probabilities"].numpy()).all()
print(json.dumps([label.decode() for label in first_outputs["label"].numpy()]))
"""


class LoadGenerator(threading.Thread):
    """A context manager that starts `visiongate serve` in `project`, and sends it requests continuously."""

    def __init__(self, project):
        super().__init__(daemon=True)
        command = [VISIONGATE_EXECUTABLE, "serve", "--port", "0", "--max-request-mb", "1"]
        self.process = subprocess.Popen(command, cwd=project, stderr=subprocess.PIPE, text=True)
        self.url = re.search(r"http://127\.0\.0\.1\S+", self.process.stderr.readline())[0]
        self.image_file = next(project.glob("images/*/*"))
        self.status_codes = []  # The status code of each request, or None if it raised.
        self._stop_event = threading.Event()

    def post_image(self, image_bytes):
        body = {"instances": [{"b64": base64.b64encode(image_bytes).decode()}]}
        return requests.post(f"{self.url}:predict", json=body, timeout=TIMEOUT_SECONDS)

    def run(self):
        while not self._stop_event.wait(0.2):
            self.status_codes.append(None)
            self.status_codes[-1] = self.post_image(self.image_file.read_bytes()).status_code

    def wait_for_version(self, version):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            (status,) = requests.get(self.url, timeout=TIMEOUT_SECONDS).json()["model_version_status"]
            if status["version"] == str(version):
                return
            time.sleep(0.1)
        raise AssertionError(f"Version {version} was not served within {TIMEOUT_SECONDS} seconds.")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception_info):
        self._stop_event.set()
        self.join()
        self.process.kill()
        self.process.wait()


def run_pipeline(project, *arguments, code=0):
    return run_cli_json("run", "config.yaml", *arguments, cwd=project, code=code)


def list_cached_nodes(project, result):
    with open_metadata_store(Workspace(project / "workspace"), None) as metadata:
        executions = metadata.list_node_executions(result["run_id"])
    return {node_id for node_id, execution in executions.items() if execution.reused}


def assert_request_handling(project, server):
    """Checks the README's curl example, and the status codes of invalid requests."""
    example = re.search(r"^printf .*?curl .*?$", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)[0]
    shutil.copy(server.image_file, project / "photo.jpg")
    command = example.replace("http://127.0.0.1:8501/v1/models/classifier", server.url)
    (prediction,) = json.loads(subprocess.check_output(command, shell=True, cwd=project))["predictions"]
    assert prediction["label"] in NAMES
    assert prediction["class_names"] == sorted(NAMES)

    response = server.post_image(b"not an image")
    assert response.status_code == 400
    assert "cannot be" in response.json()["error"]
    assert requests.post(f"{server.url}:predict", data="[", timeout=TIMEOUT_SECONDS).status_code == 400
    assert requests.get(f"{server.url}x", timeout=TIMEOUT_SECONDS).status_code == 404
    connection = http.client.HTTPConnection(server.url.split("/")[2], timeout=TIMEOUT_SECONDS)
    connection.request("POST", "/v1/models/classifier:predict", headers={"Content-Length": str(2 << 20)})
    assert connection.getresponse().status == 413


def test_first_run_promotes_version_1_and_records_it(first_run):
    result = first_run.result
    assert (result["status"], result["version"], result["classes"]) == ("promoted", 1, sorted(NAMES))
    assert set(result["seconds"]) == NODES
    assert sum(result["counts"].values()) == len(list(first_run.root.glob("images/*/*")))
    assert run_cli("report", cwd=first_run.root).stdout.strip() == result["report"]
    record = run_cli_json("models", "show", cwd=first_run.root)
    assert record["run_id"] == result["run_id"]
    slices = record["evaluation"]["metrics"]["slices"]
    assert [metrics["name"] for metrics in slices] == ["site=a", "site=b"]
    assert sum(metrics["images"] for metrics in slices) == result["counts"]["test"]


def test_release_needs_only_tensorflow_and_reproduces_gate_accuracy(first_run, project, tmp_path):
    examples = Examples(next(project.glob("workspace/artifacts/ImageAudit/examples/*")))
    test_rows = examples.columns("test", "path", "label")
    predictions = run_cli_json("predict", *test_rows["path"], cwd=project)
    model_directory = shutil.copytree(project / "workspace/serving/classifier/1", tmp_path / "model")
    shutil.rmtree(project)
    command = [sys.executable, "-c", TENSORFLOW_ONLY_SCRIPT, model_directory, *test_rows["path"]]
    labels = json.loads(subprocess.check_output(command))
    assert (test_rows["label"] == labels).mean() == pytest.approx(first_run.result["test_accuracy"], abs=1e-9)
    assert [prediction["label"] for prediction in predictions] == labels


def test_release_history_through_promotion_rollback_hold_and_clean(project):
    # Every file has a new path, and only the gate's config has changed.
    result = run_pipeline(project, "--set", "gate.alpha=0.01", "--require-promotion", code=4)
    assert (result["status"], result["version"]) == ("unchanged", 1)
    assert "Trainer" in list_cached_nodes(project, result)

    result = run_pipeline(project, *LONGER_TRAINING, "--set", "gate.min_accuracy=1", "--set", "gate.max_size_mb=0.01")
    assert (result["status"], result["version"]) == ("rejected", 1)
    assert "Trainer" not in list_cached_nodes(project, result)

    with LoadGenerator(project) as server:
        assert_request_handling(project, server)
        result = run_pipeline(project, *LONGER_TRAINING)
        assert (result["status"], result["version"], result["challengers"]) == ("promoted", 2, 1)
        assert "Trainer" in list_cached_nodes(project, result)
        server.wait_for_version(2)

        result = run_pipeline(project, *LONGER_TRAINING)
        assert result["status"] == "unchanged"
        assert list_cached_nodes(project, result) >= DATA_NODES | {"Transform", "Trainer"}

        assert run_cli_json("models", "rollback", "--reason", "complaints", cwd=project)["restored_from"] == 1
        server.wait_for_version(3)
    assert len(server.status_codes) > 10
    assert set(server.status_codes) == {200}

    manifest = project / "data.csv"
    manifest.write_text(manifest.read_text().replace(",five,", ",six,", 9))
    result = run_pipeline(project, *LONGER_TRAINING)
    assert (result["status"], result["version"]) == ("held", 3)
    assert "Trainer" not in list_cached_nodes(project, result)

    project = project.rename(project.with_name("moved"))
    run_cli("clean", "--keep", "1", cwd=project)
    run_cli("models", "promote", cwd=project, code=2)
    record = run_cli_json("models", "promote", "--reason", "checked", cwd=project)
    assert (record["version"], record["holds"], record["why"]) == (4, [], "checked")
    states = [(row["version"], row["state"]) for row in run_cli_json("models", "list", cwd=project)]
    assert states == [(1, "record only"), (2, "kept"), (3, "kept"), (4, "serving")]

    result = run_pipeline(project, "--set", "seed=1", "--set", "preprocess.size=12")
    assert (result["status"], result["version"]) == ("rejected", 4)
    assert any("worse than the champion" in reason for reason in result["reasons"])
    assert run_cli_json("models", "rollback", "2", cwd=project)["version"] == 5


def test_run_stops_on_refused_data_and_writes_report(project):
    truncated_files = sorted(project.glob("images/*/*"))[::10]
    for path in truncated_files:
        path.write_bytes(path.read_bytes()[:40])
    result = run_pipeline(project, code=3)
    assert (result["status"], result["version"]) == ("data_refused", 1)
    assert "Transform" not in result["seconds"]
    assert "unreadable" in Path(result["report"]).read_text()
    check_result = run_cli_json("check", "data.csv", cwd=project, code=3)
    for findings in (result["findings"], check_result["findings"]):
        unreadable_paths = [sorted(finding["paths"]) for finding in findings if finding["kind"] == "unreadable"]
        assert unreadable_paths == [list(map(str, truncated_files))]


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_command_deletes_temporary_files_on_exit(project, tmp_path, is_interrupted):
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    command = [VISIONGATE_EXECUTABLE, "find-lr", "config.yaml", "--steps", "100000" if is_interrupted else "20"]
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    with subprocess.Popen(command, cwd=project, env=environment, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Transform"))
        assert list(temporary_directory.iterdir())
        if is_interrupted:
            process.send_signal(signal.SIGINT)
        assert process.wait() == int(is_interrupted)
    assert not list(temporary_directory.iterdir())


def test_usage_errors_print_one_line(tmp_path):
    def get_error_line(*arguments, code):
        (line,) = run_cli(*arguments, cwd=tmp_path, code=code).stderr.splitlines()
        return line

    assert "There is no data at" in get_error_line("run", "--data", "nowhere", code=2)
    assert "No model has been promoted" in get_error_line("predict", ".", code=2)
    (tmp_path / "file").touch()
    assert "Cannot write to the workspace" in get_error_line("run", "--workspace", "file/below", code=1)
    with Workspace(tmp_path / "workspace").lock_for_run("digits-demo"):
        assert "Another run is using" in get_error_line("run", code=1)


def test_report_loads_offline_and_escapes_class_names(first_run):
    chromium_path = shutil.which("chromium")
    if not chromium_path:
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path)
        page = browser.new_page(viewport={"width": 380, "height": 800})
        requested_urls = []
        dialogs = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("dialog", dialogs.append)
        report_url = Path(first_run.result["report"]).as_uri()
        page.goto(report_url)
        assert [url for url in requested_urls if not url.startswith("data:")] == [report_url]
        assert dialogs == []
        assert page.locator("script").count() == 0
        assert NAMES[0] in page.inner_text("body")
        assert page.evaluate("document.images.length > 20 && [...document.images].every(image => image.naturalWidth)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
