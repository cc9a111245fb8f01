"""User-defined nodes and backbones, and the lineage that runs record in ML Metadata."""

import json
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import yaml
from ml_metadata.proto.metadata_store_pb2 import Event
from safetensors.numpy import load_file, save_file
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import Model, ModelBlessing

from components.scoring.prediction_table import PredictionTable
from components.storage.metadata_store import open_metadata_store
from components.storage.workspace import Workspace
from pipeline import load_config, run
from tests.helpers import ROOT, run_cli, run_cli_json
from trainer_module.input.config import Normalization
from trainer_module.models.backbones import BACKBONES, Backbone

LONGER_TRAINING = {"train.epochs": 8, "train.learning_rate": 0.003}


@pytest.fixture(autouse=True)
def working_directory(project, monkeypatch):
    monkeypatch.chdir(project)


@component
def Rejector(model: InputArtifact[Model], blessing: OutputArtifact[ModelBlessing]):
    blessing.set_int_custom_property("blessed", 0)


def add_rejector(nodes):
    rejector = Rejector(model=nodes["Trainer"].outputs["model"]).with_id("SafetyReview")
    nodes["Pusher"].inputs["blessing"] = rejector.outputs["blessing"]
    return [rejector]


def find_upstream_artifacts(store, artifact):
    """Returns the artifacts that `artifact` transitively derives from, by type name."""
    artifacts_by_id = {}
    frontier_ids = [artifact.id]
    while frontier_ids:
        events = store.get_events_by_artifact_ids(frontier_ids)
        producer_ids = [event.execution_id for event in events if event.type == Event.OUTPUT]
        events = store.get_events_by_execution_ids(producer_ids) if producer_ids else []
        frontier_ids = list({event.artifact_id for event in events if event.type == Event.INPUT} - set(artifacts_by_id))
        artifacts_by_id |= {upstream.id: upstream for upstream in store.get_artifacts_by_id(frontier_ids)}
    return {upstream.type: upstream for upstream in artifacts_by_id.values()}


def test_custom_blessing_applies_to_one_run_and_every_release_has_lineage(project):
    config = load_config("config.yaml", LONGER_TRAINING)
    rejected_result = run(config, add_rejector)
    assert (rejected_result.status, rejected_result.version) == ("rejected", 1)
    assert rejected_result.reasons[0].startswith("SafetyReview did not bless")
    assert not (project / "workspace/serving/classifier/2").exists()

    result = run(config)
    assert result.status == "promoted"
    run(load_config("config.yaml", {"train.epochs": 2}))
    run_cli("models", "promote", "--reason", "manual review")
    run_cli("models", "rollback")

    with open_metadata_store(Workspace(project / "workspace"), None) as metadata:
        pushed_models = {
            artifact.custom_properties["pushed_version"].string_value: artifact
            for artifact in metadata.store.get_artifacts_by_type("PushedModel")
        }
        for version in ("2", "3", "4"):
            upstream = find_upstream_artifacts(metadata.store, pushed_models[version])
            data_path = upstream["visiongate.Images"].custom_properties["data_path"].string_value
            assert data_path == str(project / "data.csv")
            summary = json.loads(Path(upstream["Examples"].uri, "summary.json").read_text())
            assert summary["digest"] == run_cli_json("models", "show", version)["data_digest"]
        executions = metadata.list_node_executions(result.run_id)
        model = metadata.store.get_artifacts_by_uri(str(executions["Trainer"].outputs["model"]))[-1]
    assert model.custom_properties["model_id"].string_value == run_cli_json("models", "show", "2")["model_id"]

    predictions = PredictionTable(executions["Scorer"].outputs["predictions"])
    rows = predictions.read_rows()
    classes = np.array(predictions.read_metadata().classes)
    assert len(rows) == result.counts["test"]
    assert (rows["predicted"] == rows["label"]).mean() == pytest.approx(result.test_accuracy)
    assert (classes[predictions.read_probabilities().argmax(1)] == rows["predicted"]).all()


def build_tiny_backbone(weights_file, size, dropout):
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Dense(64, "relu", False)])
    model.set_weights([load_file(weights_file)["kernel"]])
    return keras.Model(model.inputs[0], model.outputs[0])


def test_backbone_trains_after_one_registry_entry(project, monkeypatch):
    normalizations = {".safetensors": Normalization(mean=(80, 80, 80), deviation=(90, 90, 90))}
    (project / "tiny.py").write_text(f"from {__name__} import build_tiny_backbone")
    monkeypatch.syspath_prepend(project)
    backbone = Backbone("team/tiny", "0" * 40, "MIT", 8, normalizations, "tiny:build_tiny_backbone")
    monkeypatch.setitem(BACKBONES, "tiny", backbone)
    save_file({"kernel": np.random.default_rng(0).normal(0, 0.1, (192, 64)).astype(np.float32)}, "tiny.safetensors")
    model = {"kind": "tiny", "weights": "tiny.safetensors", "dropout": 0}
    train = {"trainable": "head", "epochs": 5, "learning_rate": 0.02}
    result = run(load_config("config.yaml", {"preprocess.channels": 3}, name="tiny", model=model, train=train))
    assert result.status == "promoted"
    assert result.test_accuracy > 0.85


def test_kubeflow_spec_includes_documented_config_dependent_node(project):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    (project / "my_gate.py").write_text(next(example for example in examples if "def NoMissedDefects" in example))

    def compile_with_node_resources(*options, code):
        settings = ["--set=extend=my_gate:extend", "--set=kubeflow.resources.NoMissedDefects.memory=9Gi"]
        return run_cli("kubeflow", "compile", "config.yaml", "--image=image", *settings, *options, code=code)

    assert "no step NoMissedDefects" in compile_with_node_resources(code=2).stderr
    compile_with_node_resources("--set=name=shop_floor", code=0)
    spec = next(yaml.safe_load_all((project / "pipeline.yaml").read_text()))
    assert (
        spec["deploymentSpec"]["executors"]["exec-release"]["container"]["resources"]["resourceMemoryRequest"] == "9Gi"
    )
