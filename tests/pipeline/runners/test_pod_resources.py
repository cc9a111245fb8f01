import os

import loky
import pytest

from pipeline.runners.kubeflow.resources import check_gpus, limit_worker_count
from trainer_module.errors import VisiongateError


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch):
    variables = {name: value for name, value in os.environ.items() if name != "LOKY_MAX_CPU_COUNT"}
    monkeypatch.setattr(os, "environ", variables)


@pytest.mark.parametrize(("cpu", "expected"), [(None, 2), ("0", 1), ("250m", 1), ("2.5", 3), ("16000m", 16)])
def test_worker_count_follows_the_cpu_request(cpu, expected):
    available_count = loky.cpu_count()
    limit_worker_count(cpu)
    assert os.environ["LOKY_MAX_CPU_COUNT"] == str(expected)
    assert loky.cpu_count() == min(expected, available_count)


def test_step_fails_without_its_gpus():
    with pytest.raises(VisiongateError, match="training task has gpus: 99, but TensorFlow can use"):
        check_gpus(99, "training")
