"""The graph under TFX's own runner and as a compiled KFP spec."""

import re
import shutil
import sys
from pathlib import Path

import kfp.dsl
import pytest
import yaml
from tfx.orchestration.beam.beam_dag_runner import BeamDagRunner

from components.registry.registry import Registry
from components.registry.watermark import RegistryBehindError
from components.report.run_result import RunResult
from components.storage.run_store import RunStore
from components.storage.workspace import Workspace
from pipeline import load_config
from pipeline.graph import build_pipeline
from pipeline.runners.launcher import PipelineRun
from tests.e2e.kfp_local import list_spec_tasks, run_spec_in_process
from tests.helpers import ROOT, run_cli

KUBEFLOW_CONFIG = """
data: images
kubeflow:
  secrets: {db: {password: VISIONGATE_MYSQL_PASSWORD}}
  resources: {default: {memory: 4Gi}, Trainer: {gpus: 1}, Evaluator: {gpus: 1}}
  node_selector: {cloud.google.com/gke-spot: "true"}
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoExecute, tolerationSeconds: 60}]
  image_pull_secrets: [registry]
  labels: {app.kubernetes.io/part-of: inspection}
  annotations: {sidecar.istio.io/inject: "false"}
"""


def test_beam_dag_runner_runs_pipeline_with_documented_extension(project, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    (project / "my_steps.py").write_text(next(example for example in examples if "def Announce" in example))
    monkeypatch.syspath_prepend(project)
    monkeypatch.chdir(project)
    config = load_config("config.yaml", {"train.warm_start": True, "train.epochs": 8, "extend": "my_steps:extend"})
    registry = Registry(config.registry)
    pipeline = build_pipeline(config)

    BeamDagRunner().run(pipeline)
    record = registry.get_champion().record
    assert record.version == 2
    assert record.training.history[0].loss < registry.get_release(1).record.training.history[0].loss
    assert (project / "releases.txt").read_text() == "2\n"
    assert RunStore(Workspace(config.workspace)).find_run(record.run_id).name == config.name

    BeamDagRunner().run(pipeline)  # The promotion of a warm-started model does not cause another training.
    assert registry.list_versions() == [1, 2]
    assert len(list(project.glob("workspace/artifacts/Report/figures/*"))) == 2

    shutil.rmtree(config.registry / "2")
    # Beam may re-raise a node's exception as a RuntimeError with the same text.
    with pytest.raises((RegistryBehindError, RuntimeError), match="models reset"):
        BeamDagRunner().run(pipeline)


def test_compiled_spec_reproduces_local_result_and_pusher_is_idempotent(first_run, project, monkeypatch):
    monkeypatch.setattr("pipeline.process.configure_process", lambda: None)
    monkeypatch.setattr("pipeline.process.exit_process", sys.exit)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "2")  # A task would otherwise set it for the rest of the tests.
    shutil.rmtree(project / "workspace")
    options = [f"--set=kubeflow.mount_path={project}", "--set=train.epochs=9", "--image=image", "--output=spec.yaml"]
    run_cli("kubeflow", "compile", "config.yaml", *options, cwd=project)
    output_artifacts = {
        "verdict": kfp.dsl.Markdown(uri=str(project / "verdict.md")),
        "report": kfp.dsl.HTML(uri=str(project / "kfp-report.html")),
        "metrics": kfp.dsl.Metrics(),
        "confusion_matrix": kfp.dsl.ClassificationMetrics(),
        "model": kfp.dsl.Model(),
    }

    def run_tasks(run_id):
        return run_spec_in_process(project / "spec.yaml", run_id, output_artifacts, overrides=["train.epochs=1"])

    assert run_tasks("run-1") == ["data", "training", "release"]
    result = RunResult.load(project / "workspace/runs/run-1")
    assert (result.status, result.version) == ("promoted", 1)
    assert (result.test_accuracy, result.counts) == (first_run.result["test_accuracy"], first_run.result["counts"])
    assert (project / "kfp-report.html").read_text() == Path(result.report).read_text()
    assert output_artifacts["metrics"].metadata["promoted"] == 1
    assert (project / "verdict.md").read_text().startswith("## Promoted")
    assert output_artifacts["model"].uri == "pvc://visiongate/workspace/serving/classifier/1"
    matrix_rows = output_artifacts["confusion_matrix"].metadata["confusionMatrix"]["rows"]
    assert sum(sum(row["row"]) for row in matrix_rows) == result.counts["test"]

    retried_run = PipelineRun(load_config(project / "config.yaml", workspace=project / "workspace"), "run-1")
    shutil.rmtree(retried_run.get_output("Pusher", "pushed_model"))
    retried_run.launch_node("Report")
    assert retried_run.load_result().status == "promoted"
    assert Registry(retried_run.config.registry).list_versions() == [1]

    assert run_tasks("run-2") == ["data"]
    assert RunResult.load(project / "workspace/runs/run-2").status == "unchanged"


def test_schedule_uploads_spec_with_configured_resources_and_no_secrets(tmp_path, kfp_server, monkeypatch):
    (tmp_path / "config.yaml").write_text(KUBEFLOW_CONFIG)
    monkeypatch.setenv("KFP_TOKEN", kfp_server.token)
    monkeypatch.setenv("VISIONGATE_MYSQL_PASSWORD", "secret-password")
    arguments = ["config.yaml", "--host", kfp_server.url, "--namespace", "team"]
    process = run_cli("kubeflow", "schedule", *arguments, "--image", "image:1", "--cron", "0 3 * * 1-5", cwd=tmp_path)
    assert len(re.findall(r"(Mon|Tue|Wed|Thu|Fri) \S+ 03:00 UTC", process.stdout)) == 3
    kfp_server.run_states = iter(["FAILED"])
    kfp_server.task_log = 'Starting task data\nTask status: {"error": "No such file.", "exit_code": 2}\n'
    wait_arguments = ["kubeflow", "run", *arguments, "--image", "image:1", "--wait"]
    assert "Error: No such file." in run_cli(*wait_arguments, cwd=tmp_path, code=2).stderr

    (version,) = kfp_server.store["pipeline_versions"]  # Compilation is deterministic.
    assert "secret-" not in version["description"] + process.stdout + process.stderr
    spec, platform_spec = yaml.safe_load_all(version["description"])
    assert spec["root"]["inputDefinitions"]["parameters"]["data"]["defaultValue"] == "/mnt/visiongate/images"
    tasks = list_spec_tasks(spec)
    assert set(tasks) == {"data", "training", "release", "failure"}
    del tasks["failure"]
    kubernetes_executors = platform_spec["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    for task_name, task in tasks.items():
        executor_label = spec["components"][task["componentRef"]["name"]]["executorLabel"]
        resources = spec["deploymentSpec"]["executors"][executor_label]["container"]["resources"]
        assert ("accelerator" in resources) == (task_name != "data")
        assert resources["resourceMemoryLimit"] == "4Gi"
        assert task["cachingOptions"] == {}
        assert task["retryPolicy"]["maxRetryCount"] == 2
        pod_settings = kubernetes_executors[executor_label]
        assert {"pvcMount", "secretAsEnv"} <= set(pod_settings)
        assert pod_settings["nodeSelector"]["labels"] == {"cloud.google.com/gke-spot": "true"}
        assert pod_settings["tolerations"] == [
            {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": "60"}
        ]
        assert pod_settings["imagePullSecret"][0]["secretName"] == "registry"
        assert pod_settings["podMetadata"] == {
            "labels": {"app.kubernetes.io/part-of": "inspection"},
            "annotations": {"sidecar.istio.io/inject": "false"},
        }

    run_cli("kubeflow", "unschedule", *arguments, cwd=tmp_path)
    assert kfp_server.store["recurringRuns"] == []
