"""12-bit images, with glob and quote characters in every path, from `check` to `serve`. The tests share two runs."""

import base64
import html
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import requests
from PIL import Image

from tests.helpers import VISIONGATE_EXECUTABLE, run_cli, run_cli_json, write_digit_directories

SPECIAL_NAME = """photos [2024] *? 'a" 5%d #é\\"""
CLASS_NAMES = ["zero", "one [1]", "<two>"]


def write_16_bit_digits(data_directory, gain, stop=None):
    """Writes digits whose values reach 240 times `gain`, and returns their count."""
    files = list(write_digit_directories(data_directory, CLASS_NAMES, stop=stop).glob("*/*.png"))
    for file in files:
        Image.fromarray(np.asarray(Image.open(file), np.uint16) * gain).save(file)
    return len(files)


def request_prediction(serving_directory, image_file):
    """Starts `visiongate serve`, and returns its prediction for one image."""
    command = [VISIONGATE_EXECUTABLE, "serve", "--port", "0", "--serving-dir", serving_directory]
    with subprocess.Popen(command, cwd=serving_directory.parent, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1\S+", server.stderr.readline())[0]
            body = {"instances": [{"b64": base64.b64encode(image_file.read_bytes()).decode()}]}
            (prediction,) = requests.post(f"{url}:predict", json=body, timeout=60).json()["predictions"]
        finally:
            server.terminate()
    return prediction


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    """Checks, trains on and serves 12-bit data, and then retrains on more data with 16 times lower values."""
    root = tmp_path_factory.mktemp("unusual")
    data_directory = root / SPECIAL_NAME / "data [x]"
    serving_directory = root / SPECIAL_NAME / "serving [x]"
    report_file = root / SPECIAL_NAME / "check [x].html"
    image_count = write_16_bit_digits(data_directory, gain=16, stop=1400)
    (data_directory / "zero/up").symlink_to("..")
    (data_directory / "zero/self").symlink_to("self")
    settings = [f"serving_dir={serving_directory}", "preprocess.size=8", "train.epochs=6", "train.warm_start=true"]
    run_arguments = ["run", "--recipe=dense", "--data", data_directory, "--workspace", root / SPECIAL_NAME / "work [x]"]
    run_arguments += [f"--set={setting}" for setting in settings]

    check_process = run_cli("check", data_directory, "--report", report_file, cwd=root)
    first_result = run_cli_json(*run_arguments, cwd=root)
    predictions = run_cli_json("predict", data_directory, "--serving-dir", serving_directory, cwd=root)
    served_prediction = request_prediction(serving_directory, Path(predictions[0]["path"]))
    write_16_bit_digits(data_directory, gain=1)
    second_result = run_cli_json(*run_arguments, "--set=gate.require_approval=true", cwd=root)
    return SimpleNamespace(
        root=root,
        data_directory=data_directory,
        image_count=image_count,
        check_process=check_process,
        check_report=report_file.read_text(),
        first_result=first_result,
        predictions=predictions,
        served_prediction=served_prediction,
        second_result=second_result,
    )


def test_check_reports_intensity_range_and_escapes_class_names(scenario):
    assert "0 is black and 4095 is white" in scenario.check_process.stdout
    assert "<two>" in scenario.check_process.stdout
    assert "Ingest" not in scenario.check_process.stderr
    assert "<two>" not in scenario.check_report
    image_paths = [html.unescape(text) for text in re.findall(r'alt="([^"]*)"', scenario.check_report)]
    assert sum(Path(path).parent == scenario.data_directory / "<two>" for path in image_paths) >= 10


def test_run_trains_on_every_image_and_promotes(scenario):
    assert scenario.first_result["status"] == "promoted"
    assert sum(scenario.first_result["counts"].values()) == scenario.image_count
    assert scenario.first_result["test_accuracy"] > 0.95


def test_predict_applies_training_intensity_range(scenario):
    assert len(scenario.predictions) == scenario.image_count
    is_correct = [prediction["label"] == Path(prediction["path"]).parent.name for prediction in scenario.predictions]
    assert np.mean(is_correct) > 0.95


def test_serve_matches_predict(scenario):
    expected_confidence = scenario.predictions[0]["confidence"]
    assert max(scenario.served_prediction["probabilities"]) == pytest.approx(expected_confidence, abs=1e-5)


def test_gate_scores_champion_with_its_own_intensity_range(scenario):
    assert scenario.second_result["challengers"] == 1
    assert scenario.second_result["test_accuracy"] > 0.95
    assert scenario.second_result["serving_accuracy"] < 0.8


def test_commands_write_nothing_outside_configured_directories(scenario):
    assert [path.name for path in scenario.root.iterdir()] == [SPECIAL_NAME]
