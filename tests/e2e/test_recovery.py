"""Recovery from cleanup during a run, missing outputs, corrupt state and a full disk."""

import errno
import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from components.report.run_result import RunResult
from components.scoring.batch_scoring import score_test_split
from components.storage.metadata_store import open_metadata_store
from components.storage.run_store import RunStore
from components.storage.workspace import Workspace
from pipeline import load_config, run
from pipeline.config.overrides import load_overrides
from pipeline.runners.kubeflow.task import run_task
from tests.helpers import run_cli
from trainer_module.errors import CorruptDataError, VisiongateError

LONGER_TRAINING = {"train.epochs": 8, "train.learning_rate": 0.003}


@pytest.fixture(autouse=True)
def working_directory(project, monkeypatch):
    monkeypatch.chdir(project)


def test_kubeflow_run_survives_clean_and_recreates_missing_outputs(project, monkeypatch):
    monkeypatch.setattr("pipeline.process.configure_process", lambda: None)
    monkeypatch.setattr("pipeline.process.exit_process", sys.exit)
    overrides_json = load_overrides(project / "config.yaml", [("workspace", "workspace")]).model_dump_json()
    run_store = RunStore(Workspace(project / "workspace"))

    run_task("training", overrides_json, "", [], "run-1")
    run_cli("clean", "--keep", "0")
    run_task("training", overrides_json, "", [], "run-1")
    assert run_store.find_run("run-1").restarts == 0

    shutil.rmtree(project / "workspace/artifacts/Trainer/model")
    with open_metadata_store(Workspace(project / "workspace"), None) as metadata:
        examples_directory = metadata.list_node_executions("run-1")["ImageAudit"].outputs["examples"]
    for path in examples_directory.glob("Split-test/*"):
        path.write_bytes(b"truncated")
    # This file keeps the directory in existence, which is all that TFX's cache checks.
    user_file = examples_directory / "Split-test/notes.txt"
    user_file.write_text("notes")
    run_task("release", overrides_json, "", [], "run-1")
    assert RunResult.load(project / "workspace/runs/run-1").status == "unchanged"
    assert run_store.find_run("run-1").restarts > 0
    assert list(project.glob("workspace/artifacts/Trainer/model/*/Format-Serving/saved_model.pb"))
    assert user_file.read_text() == "notes"


def test_run_survives_deleted_input_and_reports_full_disk_after_push(project, monkeypatch):
    @functools.wraps(score_test_split)
    def delete_input_and_score(*arguments):
        monkeypatch.setattr("components.nodes.scorer.score_test_split", score_test_split)
        shutil.rmtree(project / "workspace/artifacts/ImageAudit")
        score_test_split(*arguments)

    config = load_config("config.yaml", LONGER_TRAINING)
    monkeypatch.setattr("components.nodes.scorer.score_test_split", delete_input_and_score)
    full_disk_error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with (
        mock.patch("components.nodes.report.write_run_report", side_effect=full_disk_error),
        pytest.raises(VisiongateError, match="version 2 went live.*No space left.*Free some space"),
    ):
        run(config)
    assert run(config).status == "unchanged"

    # `clean` deletes version 1's artifacts, and keeps those that the latest run needs.
    run_cli("clean")
    assert len(list(project.glob("workspace/artifacts/Trainer/model/*"))) == 1
    result = run(config)
    assert (result.status, result.version) == ("unchanged", 2)
    with open_metadata_store(Workspace(config.workspace), None) as metadata:
        assert metadata.list_node_executions(result.run_id)["Ingest"].reused


def test_failed_node_deletes_only_files_that_it_wrote(project):
    user_file = project / "workspace/artifacts/Champion/model/none/notes.txt"
    user_file.write_text("notes")
    with (
        mock.patch("components.nodes.champion.AttemptStore", side_effect=RuntimeError("executor failure")),
        pytest.raises(RuntimeError, match="executor failure"),
    ):
        run(load_config("config.yaml", name="second"))
    assert user_file.read_text() == "notes"


@pytest.mark.parametrize(
    ("pattern", "content"),
    [
        pytest.param("serving/classifier/1/variables/*.data*", b"truncated", id="weights"),
        pytest.param("serving/classifier/1/assets.extra/learned.npy", b"", id="learned_ids"),
        pytest.param("serving/classifier/1/assets.extra/release.json", b"[]", id="release_record"),
        pytest.param("metadata.db", b"not a database" * 100, id="metadata_store"),
        pytest.param("splits/classifier/validation-*.npy", b"truncated", id="ledger_splits"),
        pytest.param("splits/classifier/pictures.npy", b"truncated", id="ledger_images"),
    ],
)
def test_run_names_corrupt_file_and_remedy(project, pattern, content):
    corrupt_file = next(project.glob(f"workspace/{pattern}"))
    corrupt_file.write_bytes(content)
    with pytest.raises(CorruptDataError, match=f"{re.escape(str(corrupt_file))}.*Restore it"):
        run(load_config("config.yaml", LONGER_TRAINING))


def test_run_restores_deleted_ledger_from_release_and_skips_corrupt_attempt(first_run, project, capfd):
    shutil.rmtree(project / "workspace/splits")
    attempt_file = next(project.glob("workspace/runs/*/attempt.json"))
    attempt_file.write_text("{")
    result = run(load_config("config.yaml"), verbose=True)
    assert (result.status, result.counts) == ("unchanged", first_run.result["counts"])
    assert (project / "workspace/splits/classifier/exposed.npy").exists()  # Only a merge writes this file.
    assert str(attempt_file) in capfd.readouterr().err
    assert str(attempt_file) in run_cli("models", "promote", "--reason", "reviewed", code=1).stderr


def test_crashed_check_keeps_log_file_that_it_names(tmp_path):
    script = "import pipeline.api, pipeline.cli; pipeline.api.check = lambda *_, **__: 1 / 0; pipeline.cli.main()"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    process = subprocess.run([sys.executable, "-c", script, "check", "images"], capture_output=True, env=environment)
    log_file = Path(re.search(r"Details are in (.*)\.", process.stderr.decode())[1])
    assert "ZeroDivisionError" in log_file.read_text()
