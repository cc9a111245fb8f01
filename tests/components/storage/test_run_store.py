"""Runs of a format 1 workspace are migrated to run.json when they are first read."""

import json
import tarfile
from pathlib import Path

import pytest

from components.storage.run_store import RunStore
from components.storage.workspace import Workspace
from trainer_module.errors import CorruptDataError

FORMAT_1_ARCHIVE = Path(__file__).parents[2] / "stored/format-1.tar.xz"


def create_kubeflow_run(workspace, config):
    run_directory = workspace.get_run_directory("run-1")
    run_directory.mkdir(parents=True)
    (run_directory / "steps.json").write_text("{}")
    (run_directory / "config.json").write_text(json.dumps(config))


def test_list_runs_migrates_local_runs_from_ml_metadata(tmp_path):
    with tarfile.open(FORMAT_1_ARCHIVE) as archive:
        prefixes = ("project/workspace/runs", "project/workspace/metadata.db")
        archive.extractall(tmp_path, [member for member in archive if member.name.startswith(prefixes)], filter="data")
    workspace = Workspace(tmp_path / "project/workspace")
    runs = RunStore(workspace).list_runs()
    expected = [("classifier", Path("serving"))] * 3 + [("approved", Path("/example/project/prod"))]
    assert [(run.name, run.serving_dir) for run in runs] == expected
    workspace.metadata.unlink()
    assert RunStore(workspace).list_runs() == runs


def test_find_run_migrates_a_kubeflow_run_from_its_config(tmp_path):
    workspace = Workspace(tmp_path)
    create_kubeflow_run(workspace, {"name": "model", "workspace": "/mnt/workspace", "serving_dir": None, "mysql": None})
    run = RunStore(workspace).find_run("run-1")
    assert (run.name, run.serving_dir, run.workspace) == ("model", Path("serving"), Path("/mnt/workspace"))


def test_find_run_names_a_damaged_kubeflow_config(tmp_path):
    workspace = Workspace(tmp_path)
    create_kubeflow_run(workspace, {})
    with pytest.raises(CorruptDataError, match="config.json is damaged"):
        RunStore(workspace).find_run("run-1")
