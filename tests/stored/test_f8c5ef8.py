"""What commit f8c5ef8 stored must open, whole, in every later release. make_f8c5ef8.py wrote it.

These tests use only the CLI, so that they do not depend on any internal name.
"""

import json
import socket
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from tests.helpers import run_cli, run_cli_json
from tests.stored.extraction import extract_project
from tests.stored.make_f8c5ef8 import BUCKET, BUCKET_SERVING_DIR, IN_BUCKET, MORE_EPOCHS
from tests.stored.test_format_1 import is_superset

STORED_VERSIONS = [(1, "gate", "kept"), (2, "gate", "kept"), (3, "rollback", "serving")]
STORED_COUNTS = {"train": 352, "validation": 50, "test": 101}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Yields the stored project, with the paths in its metadata relocated, and its bucket at s3://BUCKET."""
    root = extract_project("f8c5ef8.tar.xz", tmp_path)
    with zipfile.ZipFile(root / "images.zip") as archive:
        archive.extractall(root / "images")

    monkeypatch.setenv("FAKE_S3_DIRECTORY", str(root / "objects"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with socket.socket() as closed_endpoint:  # It refuses any client that bypasses the fake.
        closed_endpoint.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed_endpoint.getsockname()[1]}")
        yield root


def list_versions(project, *options):
    return [
        (row["version"], row["kind"], row["state"]) for row in run_cli_json("models", "list", *options, cwd=project)
    ]


def measure_accuracy(project, *options):
    rows = run_cli_json("predict", "images", *options, cwd=project)
    return sum(row["label"] == Path(row["path"]).parent.name for row in rows) / len(rows)


def read_record(release_directory):
    return json.loads((release_directory / "assets.extra/release.json").read_text())


def test_stored_workspace_and_serving_directory_stay_usable(project):
    model = ("--name", "classifier")
    assert list_versions(project, *model) == STORED_VERSIONS
    assert is_superset(run_cli_json("models", "show", *model, cwd=project), read_record(project / "prod/classifier/3"))
    statuses = [row["status"] for row in run_cli_json("runs", "list", cwd=project)]
    assert sorted(statuses) == ["held", *["promoted"] * 4]
    assert Path(run_cli("report", cwd=project).stdout.strip()).exists()
    assert measure_accuracy(project, *model) < 0.8
    stored_run_id = sorted(project.glob("workspace/runs/*"))[2].name
    stored_outputs = list(project.glob("workspace/artifacts/Evaluator/*/*"))

    # The stored rollback holds a new candidate, and the stored ledger keeps the splits.
    result = run_cli_json("run", "config.yaml", *MORE_EPOCHS.split(), "--set", "seed=1", cwd=project)
    assert (result["status"], result["version"], result["counts"]) == ("held", 3, STORED_COUNTS)
    assert "missing_images" not in [finding["kind"] for finding in result["findings"]]

    run_cli("clean", cwd=project)
    assert not all(directory.exists() for directory in stored_outputs)
    assert run_cli_json("models", "promote", stored_run_id, "--reason", "checked", *model, cwd=project)["version"] == 4
    assert measure_accuracy(project, *model) > 0.95
    assert run_cli_json("models", "rollback", "1", *model, cwd=project)["restored_from"] == 1
    run_cli("clean", "--keep", "1", cwd=project)
    assert [state for *_, state in list_versions(project, *model)] == [*["record only"] * 3, "kept", "serving"]


def test_stored_bucket_stays_usable(project):
    model = ("--name", "remote")
    without_workspace = (*model, "--serving-dir", BUCKET_SERVING_DIR, "--workspace", "none")
    objects = project / "objects" / BUCKET / "prod/remote"
    assert list_versions(project, *without_workspace) == STORED_VERSIONS
    assert is_superset(run_cli_json("models", "show", *without_workspace, cwd=project), read_record(objects / "3"))
    assert measure_accuracy(project, *without_workspace) < 0.8

    result = run_cli_json("run", "config.yaml", *IN_BUCKET.split(), *MORE_EPOCHS.split(), cwd=project)
    assert (result["status"], result["version"], result["counts"]) == ("held", 3, STORED_COUNTS)
    assert run_cli_json("models", "promote", "--reason", "checked", *model, cwd=project)["version"] == 4
    assert run_cli_json("models", "rollback", "2", *model, cwd=project)["restored_from"] == 2
    run_cli("clean", "--keep", "1", cwd=project)
    assert [state for *_, state in list_versions(project, *model)] == [*["record only"] * 3, "kept", "serving"]
    assert sorted(file.parent.name for file in objects.glob("*/saved_model.pb")) == ["4", "5"]
    assert measure_accuracy(project, *without_workspace) > 0.95


def test_check_reports_the_images_missing_from_a_stored_champion(project):
    for index, file in enumerate(sorted(project.glob("images/*/*"))):
        if index % 10 < 3:
            Image.open(file).save(file.with_name(f"renamed-{index}.tiff"))
        file.unlink()
    result = run_cli_json("check", "images", "--config", "config.yaml", "--workspace", "workspace", cwd=project)
    (message,) = (finding["message"] for finding in result["findings"] if finding["kind"] == "missing_images")
    assert "350 of the 503" in message
