"""What the release of format 1 stored must open, whole, in every later release. make_format_1.py wrote it."""

import json
from pathlib import Path

import pytest

from tests.helpers import run_cli, run_cli_json
from tests.stored.extraction import extract_project
from tests.stored.make_format_1 import LONGER


@pytest.fixture
def project(tmp_path):
    return extract_project("format-1.tar.xz", tmp_path)


def test_format_1_project_stays_usable(project):
    def run_models_command(*arguments, **options):
        return run_cli_json("models", *arguments, "--name", "classifier", cwd=project, **options)

    def measure_accuracy():
        predictions = run_cli_json("predict", "images", "--name", "classifier", cwd=project)
        return sum(prediction["label"] == Path(prediction["path"]).parent.name for prediction in predictions) / len(
            predictions
        )

    versions = [(row["version"], row["kind"], row["state"]) for row in run_models_command("list")]
    assert versions == [(1, "gate", "kept"), (2, "gate", "kept"), (3, "rollback", "serving")]
    stored = json.loads((project / "workspace/serving/classifier/3/assets.extra/release.json").read_text())
    assert is_superset(run_models_command("show"), stored)
    assert Path(run_cli("report", cwd=project).stdout.strip()).exists()
    assert measure_accuracy() < 0.7
    model_options = ("--name", "classifier")
    assert run_cli_json("predict", "images", *model_options, cwd=project)[0]["unfamiliar"] is None
    assert run_cli_json("evaluate", "images", *model_options, cwd=project)["images"] == 111
    assert "retrain" in run_cli("monitor", "images", *model_options, cwd=project, code=2).stderr
    assert (
        "retrain" in run_cli("export", "--format=onnx", "--output=m.onnx", *model_options, cwd=project, code=2).stderr
    )
    assert "promoted" in [row["status"] for row in run_cli_json("runs", "list", cwd=project)]

    # The stored rollback holds a candidate whose config and code are both new.
    result = run_cli_json("run", "config.yaml", *LONGER.split(), "--set", "seed=1", cwd=project)
    assert (result["status"], result["version"]) == ("held", 3)
    assert result["counts"] == {"train": 339, "validation": 53, "test": 111}

    run_cli("clean", cwd=project)
    stored_run_id = sorted(project.glob("workspace/runs/*"))[2].name
    assert run_models_command("promote", stored_run_id, "--reason", "checked")["version"] == 4
    assert measure_accuracy() > 0.95
    assert run_models_command("rollback", "2")["restored_from"] == 2

    run_cli("models", "promote", "--name", "approved", "--reason", "checked", cwd=project)
    assert (project / "prod/approved/1/saved_model.pb").exists()
    assert not (project / "workspace/serving/approved").exists()


def test_rollback_refuses_a_corrupt_format_1_release(project):
    weights = next(project.glob("workspace/serving/classifier/2/variables/*.data*"))
    weights.write_bytes(weights.read_bytes()[:500])
    assert "Version 2 is damaged" in run_cli("models", "rollback", "2", cwd=project, code=1).stderr
    assert not (project / "workspace/serving/classifier/4").exists()


def is_superset(actual, expected):
    if isinstance(expected, dict):
        return all(key in actual and is_superset(actual[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_superset, actual, expected))
    return actual == expected
