"""Using a release: evaluation, batch prediction, monitoring, export, serving metrics, run history and the webhook."""

import http.server
import json
import re
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import requests
from PIL import Image, ImageEnhance

from pipeline import Models, load_config, run
from tests.e2e.conftest import NAMES
from tests.helpers import run_cli, run_cli_json, write_class_directories, write_digit_directories
from tests.pipeline.server.helpers import build_request_body, start_server
from trainer_module.errors import ConfigError

EDGE_CLIENT_SCRIPT = Path(__file__).with_name("edge_client.py")
WEBHOOK_SECRET = "s3cr3t"


@pytest.fixture(scope="module")
def noisy_run(tmp_path_factory):
    """An accurate model of five digits with 16 mislabeled images. One class name looks like a spreadsheet formula."""
    root = tmp_path_factory.mktemp("noisy")
    write_digit_directories(root / "data", ["=zero", "one", "two", "three", "four"], stop=1300)
    mislabeled_files = [file.rename(root / "data/one" / file.name) for file in sorted(root.glob("data/[tf]*/*"))[::26]]
    settings = {"model.kind": "fastnet", "preprocess.size": 16, "train.epochs": 12, "gate.costs": {"two": {"one": 3}}}
    return SimpleNamespace(
        root=root,
        result=run(load_config(None, settings, recipe="digits", data=root / "data", workspace=root / "workspace")),
        models=Models(root / "workspace"),
        image_files=sorted(root.glob("data/*/*")),
        mislabeled_paths=set(map(str, mislabeled_files)),
    )


@pytest.fixture
def webhook_server():
    class WebhookHandler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.payloads.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_error(server.status_code)

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        server.payloads = []
        server.status_code = 200
        server.url = f"http://127.0.0.1:{server.server_port}/T000/B000/{WEBHOOK_SECRET}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_label_audit_lists_mislabeled_images(noisy_run):
    (finding,) = (finding for finding in noisy_run.result.findings if finding.kind == "suspect_label")
    assert len(noisy_run.mislabeled_paths) == 16
    assert len(noisy_run.mislabeled_paths & set(finding.paths)) >= max(10, 0.8 * len(finding.paths))
    suspects = pd.read_csv(Path(noisy_run.result.report).with_name("suspect-labels.csv"))
    assert list(suspects["path"]) == finding.paths
    assert suspects["suggested"][0] in ("two", "three", "four")


def test_result_displays_report_in_notebook(noisy_run):
    assert "Accuracy against coverage" in noisy_run.result._repr_html_()


def test_evaluate_excludes_training_images_after_reencoding(project):
    release_metrics = Models(project / "workspace").records()[1].evaluation.metrics
    image_files = list(project.glob("images/*/*"))
    for file in image_files:
        Image.open(file).resize((16, 16), Image.Resampling.NEAREST).save(file)
    result = run_cli_json("evaluate", "data.csv", "--report=page.html", cwd=project)
    assert result["images"] == release_metrics.images
    assert result["left_out"] == len(image_files) - release_metrics.images
    assert result["interval"][0] < result["accuracy"] < result["interval"][1]
    assert result["accuracy"] == pytest.approx(release_metrics.accuracy, abs=0.05)
    assert {"slice site=a", "class 007"} <= result["intervals"].keys()
    assert "<script>" not in (project / "page.html").read_text()


def test_evaluate_uses_label_and_group_columns_of_release(tmp_path):
    def get_patient_id(image_file):
        return f"p{int(image_file.stem) % 60}"

    def write_manifest(name, image_files):
        rows = [f"{file},wrong,{file.parent.name},{get_patient_id(file)}" for file in image_files]
        (tmp_path / name).write_text("\n".join(["path,label,verified,patient_id", *rows]))
        return tmp_path / name

    training_files = write_digit_directories(tmp_path / "old", list("abc"), stop=1200).glob("*/*")
    training_manifest = write_manifest("old.csv", training_files)
    settings = {"data.columns.label": "verified", "preprocess.size": 8, "train.epochs": 10}
    run(load_config(None, settings, recipe="dense", data=training_manifest, workspace=tmp_path / "workspace"))

    new_files = sorted(write_digit_directories(tmp_path / "new", list("abc"), 1200).glob("*/*"))
    files_by_patient = {get_patient_id(file): file for file in new_files}
    result = Models(tmp_path / "workspace").evaluate(write_manifest("new.csv", files_by_patient.values()))
    assert result.accuracy > 0.8
    assert result.left_out > 0.7 * len(files_by_patient)


@pytest.mark.parametrize(
    ("suffix", "read_table", "first_label"), [("csv", pd.read_csv, "'=zero"), ("parquet", pd.read_parquet, "=zero")]
)
def test_predict_to_file_matches_predict(noisy_run, tmp_path, suffix, read_table, first_label):
    image_files = noisy_run.image_files[::30]
    manifest_file = tmp_path / "unlabeled.csv"
    manifest_file.write_text("\n".join(["image", *map(str, image_files)]))
    output_file = tmp_path / f"predictions.{suffix}"
    assert noisy_run.models.predict_to_file(manifest_file, output_file) == len(image_files)

    table = read_table(output_file)
    expected = noisy_run.models.predict(image_files)
    assert list(table["path"]) == [prediction.path for prediction in expected]
    assert table["label"][0] == first_label
    expected_probabilities = [prediction.probabilities["two"] for prediction in expected]
    assert np.allclose(table["probability_two"], expected_probabilities, atol=1e-5)
    assert list(table["unfamiliar"]) == [prediction.unfamiliar for prediction in expected]


def test_predict_to_file_refuses_to_overwrite_input(noisy_run, tmp_path):
    manifest_file = tmp_path / "images.csv"
    manifest_file.write_text(f"path,label\n{noisy_run.image_files[0]},one")
    with pytest.raises(ConfigError, match="part of the input"):
        noisy_run.models.predict_to_file(tmp_path, manifest_file)


def test_monitor_reports_no_drift_on_training_images(noisy_run):
    assert not noisy_run.models.monitor(noisy_run.image_files[::5]).drifted


def test_monitor_detects_class_and_brightness_drift(noisy_run, tmp_path):
    new_directory = write_digit_directories(tmp_path / "new", list("abcde"), 1300, 1600)
    assert not any("darker" in finding.message for finding in noisy_run.models.monitor(new_directory).findings)
    single_class_findings = noisy_run.models.monitor(new_directory.glob("d/*")).findings
    assert any("many more three" in finding.message for finding in single_class_findings)

    for file in new_directory.glob("*/*"):
        ImageEnhance.Brightness(Image.open(file)).enhance(0.6).save(file)
    result = run_cli_json("monitor", new_directory, cwd=noisy_run.root)
    assert result["drifted"]
    assert "darker" in result["findings"][0]["message"]
    assert len(set(result["to_label"])) == 50
    assert Path(result["report"]).exists()


def test_out_of_distribution_images_are_flagged(noisy_run, tmp_path):
    result = noisy_run.models.monitor(write_class_directories(tmp_path / "photos"))
    assert result.unfamiliar_share > 0.7
    assert any("out-of-distribution" in finding.message for finding in result.findings)


@pytest.mark.parametrize("file_format", ["onnx", "litert"])
def test_exported_model_matches_served_labels_without_tensorflow(noisy_run, tmp_path, file_format):
    image_files = noisy_run.image_files[::3]
    model_file = tmp_path / f"model.{file_format}"
    noisy_run.models.export(file_format, model_file)
    labels = json.loads(subprocess.check_output([sys.executable, EDGE_CLIENT_SCRIPT, model_file, *image_files]))
    expected_labels = [prediction.label for prediction in noisy_run.models.predict(image_files)]
    assert np.mean(np.array(labels) == expected_labels) >= 0.99


def test_serve_exposes_metadata_health_and_metrics(first_run):
    request_body = build_request_body(next(first_run.root.glob("images/*/*")).read_bytes())
    with start_server(first_run.root) as (predict_url, _):
        (prediction,) = requests.post(predict_url, request_body, timeout=30).json()["predictions"]
        base_url = predict_url.partition("/v1")[0]
        metadata = requests.get(predict_url.replace(":predict", "/metadata"), timeout=30).json()["metadata"]
        health = requests.get(f"{base_url}/health", timeout=30).json()
        metrics_text = requests.get(f"{base_url}/metrics", timeout=30).text
    assert metadata["signature_def"]["signature_def"]["serving_default"]["outputs"].keys() == prediction.keys()
    assert health["version"] == 1
    assert prediction["label"] in NAMES
    assert f'class="{prediction["label"]}"' in metrics_text
    for name in ("request_latency_seconds_count", "confidence_count", "unfamiliar_total"):
        assert re.search(rf"^visiongate_{name}{{", metrics_text, re.MULTILINE)


def test_every_run_reaches_webhook_and_history_and_python_api_is_quiet(project, webhook_server, monkeypatch, capfd):
    """One scenario, because all of it needs a second release."""
    overrides = {"train.epochs": 9, "notify.webhook": webhook_server.url}
    assert run(load_config(project / "config.yaml", overrides, workspace=project / "workspace")).version == 2
    assert capfd.readouterr() == ("", "")
    assert_failures_reach_webhook(project, webhook_server, monkeypatch)
    assert_history_lists_runs(project)

    models = Models(project / "workspace")
    assert models.rollback("a test").restored_from == 1
    assert [record.kind for record in models.records().values()] == ["gate", "gate", "rollback"]
    assert models.evaluate(project / "data.csv", version=2).accuracy > models.evaluate(project / "data.csv").accuracy
    assert capfd.readouterr() == ("", "")
    with pytest.raises(ConfigError, match="The versions are 1, 2, 3"):
        models.predict(project / "images", version=7)


def assert_failures_reach_webhook(project, webhook_server, monkeypatch):
    webhook_option = f"--set=notify.webhook={webhook_server.url}"
    failed_run = run_cli("run", "config.yaml", webhook_option, "--data=missing", cwd=project, code=2)
    monkeypatch.setenv("VISIONGATE_WEBHOOK", webhook_server.url)
    webhook_server.status_code = 500
    refused_run = run_cli("run", "config.yaml", "--data=images/digit0", cwd=project, code=3)
    assert [payload["status"] for payload in webhook_server.payloads] == ["promoted", "failed", "data_refused"]
    assert all(payload["text"].startswith("classifier: ") for payload in webhook_server.payloads)
    assert re.search(r"webhook.* 500", refused_run.stderr)

    assert not any(WEBHOOK_SECRET.encode() in file.read_bytes() for file in project.rglob("*") if file.is_file())
    assert not any(WEBHOOK_SECRET in process.stdout + process.stderr for process in (failed_run, refused_run))
    compilation = run_cli("kubeflow", "compile", "config.yaml", webhook_option, "--image=image", cwd=project, code=2)
    assert "kubeflow.secrets" in compilation.stderr


def assert_history_lists_runs(project):
    rows = run_cli_json("runs", "list", cwd=project)
    assert [(row["status"], row["version"]) for row in rows] == [("promoted", 1), ("promoted", 2), ("data_refused", 2)]
    history_page = project / "workspace/history/classifier.html"
    links = re.findall(r'href="(.*?)"', history_page.read_text())
    assert len(links) == 3
    assert all((history_page.parent / link).exists() for link in links)

    first_run_id, second_run_id = (row["run_id"] for row in rows[:2])
    assert run_cli_json("runs", "show", second_run_id[-6:], cwd=project)["run_id"] == second_run_id
    differences = run_cli_json("runs", "compare", first_run_id, second_run_id, cwd=project)["differences"]
    assert differences["config.train.epochs"] == [1, 9]
