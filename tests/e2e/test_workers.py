"""`train.workers`, with processes on loopback in place of the Job's pods."""

import json
import os
import subprocess

import numpy as np
import pytest

from components.candidate.worker_job import POD_NAME_VARIABLE
from components.registry.registry import Registry
from pipeline import load_config, run
from tests.helpers import ROOT, write_digit_directories
from tests.long.servers import find_free_port


def run_local_workers(command, worker_count):
    addresses = [f"127.0.0.1:{find_free_port()}" for _ in range(worker_count)]
    configs = [{"cluster": {"worker": addresses}, "task": {"type": "worker", "index": i}} for i in range(worker_count)]
    processes = [
        subprocess.Popen(command, cwd=ROOT, env=os.environ | {"TF_CONFIG": json.dumps(config)}) for config in configs
    ]
    try:
        assert [process.wait(timeout=200) for process in processes] == [0] * worker_count
    finally:
        for process in processes:
            process.kill()


@pytest.fixture
def train_history(tmp_path, monkeypatch):
    """Runs the pipeline as a Kubeflow task would, and returns the release's epochs."""
    monkeypatch.setenv(POD_NAME_VARIABLE, "pod")
    monkeypatch.setattr("components.candidate.training.run_worker_job", run_local_workers)
    data_directory = write_digit_directories(tmp_path / "data", "abcd")

    def train(recipe, worker_count, overrides):
        overrides |= {"preprocess.size": 8, "preprocess.flip": False, "train.workers": worker_count}
        overrides |= {"train.epochs": 3, "train.batch_size": 32, "train.precision": "float32"}
        config = load_config(None, overrides, recipe=recipe, data=data_directory, workspace=tmp_path / "workspace")
        config = config.model_copy(update={"name": f"workers-{worker_count}"})
        assert run(config).status == "promoted"
        return Registry(config.registry).get_champion().record.training.history

    return train


def test_two_workers_follow_the_loss_curve_of_one(train_history):
    losses = [
        [(epoch.loss, epoch.validation_loss) for epoch in train_history("dense", worker_count, {"model.dropout": 0})]
        for worker_count in (1, 2)
    ]
    np.testing.assert_allclose(*losses, rtol=1e-3)


def test_two_workers_train_a_network_with_batch_normalization(train_history):
    assert train_history("fast", 2, {})[-1].validation_accuracy > 0.9
