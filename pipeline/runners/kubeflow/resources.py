"""Makes a pod's process use the CPUs and GPUs that its task requested."""

import math
import os

from kubernetes.utils import parse_quantity

from trainer_module.errors import VisiongateError

_DEFAULT_WORKER_COUNT = 2


def limit_worker_count(cpu_request: str | None) -> None:
    """A CPU request sets no limit, so loky would otherwise start a worker for every core of the node."""
    worker_count = max(math.ceil(parse_quantity(cpu_request)), 1) if cpu_request else _DEFAULT_WORKER_COUNT
    os.environ.setdefault("LOKY_MAX_CPU_COUNT", str(worker_count))


def check_gpus(expected_count: int, task_name: str) -> None:
    """Raises VisiongateError if TensorFlow can use fewer GPUs than the task has, and would silently use the CPU."""
    if not expected_count:
        return
    import tensorflow as tf

    gpu_count = len(tf.config.list_physical_devices("GPU"))
    if gpu_count < expected_count:
        raise VisiongateError(
            f"The {task_name} task has gpus: {expected_count}, but TensorFlow can use {gpu_count}.",
            remedy="Build its image with GPU=1, and check that the node's NVIDIA driver is mounted.",
        )
