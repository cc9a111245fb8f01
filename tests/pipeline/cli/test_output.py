"""What commands print, and which output paths they accept."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from components.report.run_result import RunResult
from pipeline import Models, check, load_config
from pipeline.cli import visiongate
from pipeline.cli.output import echo_run_result, echo_table, exit_with_status
from trainer_module.errors import ConfigError
from trainer_module.utils import console

CLASS_NAME = "cat\x1b]0;title\x07\x1b[2J\r\x9b"
ESCAPED_CLASS_NAME = r"cat\x1b]0;title\x07\x1b[2J\r\x9b"


def make_run_result(**fields):
    defaults = {"status": "rejected", "name": "model", "run_id": "run-1", "version": None, "next_step": ""}
    empty_fields = {"reasons": [], "classes": [], "counts": {}, "findings": [], "seconds": {}, "report": ""}
    return RunResult(**(defaults | empty_fields | fields))


def run_command(*arguments):
    command = [sys.executable, "-c", "from pipeline.cli import main; main()", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=False)


def test_control_characters_are_escaped_in_text_and_exact_in_json(tmp_path):
    make_run_result(classes=[CLASS_NAME]).save(tmp_path / "runs/run-1")
    arguments = ("runs", "show", "run-1", "--workspace", tmp_path)
    assert f"Classes: 1 ({ESCAPED_CLASS_NAME})" in run_command(*arguments).stdout.decode()
    assert json.loads(run_command(*arguments, "--json").stdout)["classes"] == [CLASS_NAME]
    assert ESCAPED_CLASS_NAME in run_command("check", tmp_path / CLASS_NAME).stderr.decode()


def test_progress_and_table_cells_are_escaped(capsys):
    console.print_message(CLASS_NAME)
    echo_table(("a", "b"), [("x\n\r", "y")])
    assert capsys.readouterr() == ("a      b\nx\\n\\r  y\n", f"{ESCAPED_CLASS_NAME}\n")


def test_echo_table_prints_numeric_text_unchanged(capsys):
    echo_table(("1", "2.50"), [("007", "1e3"), (" 7", "1,000")])
    assert capsys.readouterr().out.splitlines() == ["1    2.50", "007  1e3", " 7   1,000"]


@pytest.mark.parametrize(
    ("status", "version", "expected"),
    [("rejected", None, False), ("promoted", 1, False), ("rejected", 1, True), ("promoted", 2, True)],
)
def test_challenger_count_is_printed_only_with_a_champion(capsys, status, version, expected):
    echo_run_result(make_run_result(status=status, version=version, challengers=3))
    assert ("faced this champion: 3" in capsys.readouterr().out) == expected


def test_echo_run_result_prints_the_scores_of_candidate_and_champion(capsys):
    echo_run_result(make_run_result(version=2, test_accuracy=0.8, serving_accuracy=0.9))
    expected = "of the candidate: 80.00%. Now serving: model version 2, which scores 90.00% on the same images."
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fields", "require_promotion", "expected_code"),
    [
        ({"status": "rejected"}, False, 0),
        ({"status": "rejected"}, True, 4),
        ({"status": "promoted"}, True, 0),
        ({"status": "promoted", "not_deployed": "timeout"}, False, 1),
        ({"status": "data_refused"}, True, 3),
    ],
)
def test_exit_with_status_uses_the_documented_codes(fields, require_promotion, expected_code):
    with pytest.raises(SystemExit) as exit_info:
        exit_with_status(make_run_result(**fields), require_promotion)
    assert exit_info.value.code == expected_code


@pytest.mark.parametrize(
    "command",
    [
        "predict missing --output",
        "export --format onnx --output",
        "init missing --output",
        "schedules missing.yaml --output",
        "kubeflow compile missing.yaml --image image --output",
        "check missing --report",
        "evaluate missing --report",
        "monitor missing --report",
    ],
)
def test_output_directory_is_rejected_before_inputs_are_read(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out.csv").mkdir()
    with pytest.raises(ConfigError, match=r"out\.csv names a directory"):
        CliRunner().invoke(visiongate, [*command.split(), "out.csv"], catch_exceptions=False)


def test_python_api_rejects_invalid_output_paths(tmp_path):
    models = Models(tmp_path / "workspace")
    config = load_config(workspace=tmp_path / "workspace")
    (tmp_path / "model.onnx.json").mkdir()
    for call_api in (
        lambda: models.predict_to_file("missing", tmp_path),
        lambda: models.evaluate("missing", report=tmp_path),
        lambda: models.monitor("missing", report=f"{tmp_path}/new/"),
        lambda: models.export("onnx", tmp_path / "model.onnx"),
        lambda: check(config, tmp_path),
    ):
        with pytest.raises(ConfigError, match="names a directory"):
            call_api()
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="is a file and not a directory"):
        models.predict_to_file("missing", tmp_path / "file/out.csv")
