"""One workspace, shared by several models and many runs."""

import subprocess

from components.promotion.cleanup import prune_workspace
from components.storage.workspace import Workspace
from pipeline import load_config, run
from tests.helpers import VISIONGATE_EXECUTABLE, run_cli, run_cli_json


def test_run_is_not_blocked_by_another_model_in_training(project):
    arguments = ["run", "config.yaml", "--set=name=slow", "--set=train.epochs=100000"]
    with subprocess.Popen(
        [VISIONGATE_EXECUTABLE, *arguments], cwd=project, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            next(line for line in process.stderr if "Epoch 1/" in line)
            assert run_cli_json("run", "config.yaml", cwd=project)["status"] == "unchanged"
            assert "Another run" in run_cli(*arguments, cwd=project, code=1).stderr
            assert "Another run" in run_cli("clean", cwd=project, code=1).stderr
            assert process.poll() is None
        finally:
            process.kill()


def test_pruning_keeps_three_held_candidates_and_all_run_records(project, monkeypatch):
    monkeypatch.chdir(project)

    def count_paths(pattern):
        return len(list(project.glob(f"workspace/{pattern}")))

    def run_candidate(index, prune):
        """Each recall threshold gives a different model id, but the network is trained only once."""
        gate = {"require_approval": True, "metric": "balanced-accuracy", "min_class_recall": (index + 1) / 100}
        train = {"epochs": 6, "learning_rate": 0.003}
        return run(load_config("config.yaml", train=train, gate=gate, prune=prune))

    results = [run_candidate(index, prune=False) for index in range(4)]
    assert [result.status for result in results] == ["held"] * 4
    predictions_count = count_paths("artifacts/Scorer/predictions/*")
    prune_workspace(Workspace(project / "workspace"))  # As another model's run would.
    assert count_paths("artifacts/Trainer/model/*") == 5

    run_candidate(3, prune=True)
    assert count_paths("artifacts/Trainer/model/*") == 3
    assert count_paths("artifacts/Ingest/images/*") == 1
    assert count_paths("artifacts/Trainer/model_run/*") == 5
    assert count_paths("artifacts/Scorer/predictions/*") == predictions_count
    assert count_paths("runs/*/report.html") == 6
    assert results[0].run_id in run_cli("models", "promote", results[0].run_id, "--reason=late", code=2).stderr
    assert run_cli_json("models", "promote", results[1].run_id, "--reason=checked")["version"] == 2
