"""Selects the distribution strategy and the numeric precision of training."""

import functools
from pathlib import Path

import tensorflow as tf
from tensorflow.python.util import _pywrap_util_port

from trainer_module.config import TrainConfig
from trainer_module.errors import ConfigError

_MIN_BFLOAT16_COMPUTE_CAPABILITY = (8, 0)
_BFLOAT16_CPU_FLAGS = {"avx512_bf16", "amx_bf16"}
_multi_worker_strategies: list[tf.distribute.Strategy] = []


def start_multi_worker_strategy() -> None:
    """Joins the workers in TF_CONFIG, for all later training. It must precede every other TensorFlow operation."""
    _multi_worker_strategies.append(tf.distribute.MultiWorkerMirroredStrategy())


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Returns whether this process writes the files that all the workers share."""
    return not (strategy.cluster_resolver and strategy.cluster_resolver.task_id)


def average_over_workers(strategy: tf.distribute.Strategy, value: float) -> float:
    """Returns the same number on every worker, so that rounding cannot make them take different decisions."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return value
    return float(strategy.reduce("MEAN", strategy.run(lambda: tf.identity(value)), axis=None))


def create_strategy(config: TrainConfig) -> tf.distribute.Strategy:
    """Returns a MirroredStrategy over `train.devices` or over several GPUs, and otherwise the default strategy.

    Raises:
        ConfigError: `train.devices` names a device that this machine does not have.
    """
    if _multi_worker_strategies:
        return _multi_worker_strategies[0]
    available_devices = [device.name.removeprefix("/device:") for device in tf.config.list_logical_devices()]
    missing_devices = set(config.devices) - set(available_devices)
    if missing_devices:
        raise ConfigError(
            f"train.devices: there is no {min(missing_devices)}. This machine has {', '.join(available_devices)}."
        )
    devices = config.devices or [name for name in available_devices if name.startswith("GPU")]
    if config.devices or len(devices) > 1:
        return _get_mirrored_strategy(tuple(devices))
    return tf.distribute.get_strategy()


@functools.cache
def _get_mirrored_strategy(devices: tuple[str, ...]) -> tf.distribute.Strategy:
    """Cached, because a second instance in one process would reuse the first one's collective ids, and fail."""
    return tf.distribute.MirroredStrategy(list(devices))


def select_precision(config: TrainConfig) -> str:
    """Returns "float32" or "bfloat16". For `train.precision: auto`, the one that is faster on this machine."""
    if config.precision != "auto":
        return config.precision
    gpu_capabilities = [
        tf.config.experimental.get_device_details(gpu).get("compute_capability", (0, 0))
        for gpu in tf.config.list_physical_devices("GPU")
    ]
    cpu_flags = set(Path("/proc/cpuinfo").read_text().split())
    is_onednn_enabled = _pywrap_util_port.IsMklEnabled()
    return "bfloat16" if is_bfloat16_faster(gpu_capabilities, cpu_flags, is_onednn_enabled) else "float32"


def is_bfloat16_faster(gpu_capabilities: list[tuple[int, int]], cpu_flags: set[str], is_onednn_enabled: bool) -> bool:
    """Returns whether there are native bfloat16 instructions and kernels that use them. Emulation is much slower."""
    if gpu_capabilities:
        return min(gpu_capabilities) >= _MIN_BFLOAT16_COMPUTE_CAPABILITY
    return is_onednn_enabled and bool(cpu_flags & _BFLOAT16_CPU_FLAGS)
