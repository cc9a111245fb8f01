"""Builds Keras layers from a PyTorch state dict in a .safetensors file."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NoReturn

import keras
import numpy as np
from safetensors.numpy import load_file

from trainer_module.models.layers import BatchNorm

# Feature extraction omits the classifier head, BatchNorm's step counter and DINOv2's token for masked pretraining.
_OPTIONAL_TENSOR_PATTERN = re.compile(
    r"(fc|classifier|head|head\.fc|pooler\.dense)\.(weight|bias)|.*\.num_batches_tracked|mask_token"
)
_MAX_REPORTED_NAMES = 8


def check_unused_tensors(unused_names: Iterable[str]) -> None:
    """Raises ValueError if `unused_names` has a tensor that affects the features of the original network."""
    unexpected_names = sorted(name for name in unused_names if not _OPTIONAL_TENSOR_PATTERN.fullmatch(name))
    if not unexpected_names:
        return
    name_list = ", ".join(unexpected_names[:_MAX_REPORTED_NAMES])
    if len(unexpected_names) > _MAX_REPORTED_NAMES:
        name_list += f" and {len(unexpected_names) - _MAX_REPORTED_NAMES} more"
    raise ValueError(f"it has tensors that this architecture does not use ({name_list})")


class StateDict(dict[str, np.ndarray]):
    """The float32 tensors of a .safetensors file, by name. Reading a missing name raises ValueError.

    Args:
        path: The file.
        renames: Regular expressions and their replacements, which are applied to each name in order.

    Attributes:
        unused_names: The names of the tensors that have not been read.
    """

    def __init__(self, path: Path, renames: Sequence[tuple[str, str]] = ()) -> None:
        for name, tensor in load_file(path).items():
            for pattern, replacement in renames:
                name = re.sub(pattern, replacement, name, count=1)
            self[name] = tensor.astype(np.float32, copy=False)
        self.unused_names = set(self)

    def __getitem__(self, name: str) -> np.ndarray:
        self.unused_names.discard(name)
        return super().__getitem__(name)

    def __missing__(self, name: str) -> NoReturn:
        raise ValueError(f"it has no tensor {name}, so it is for a different architecture")

    def read_linear(self, name: str, key: str) -> dict[str, np.ndarray]:
        """Returns a linear layer or a 1x1 convolution as the variables that `PretrainedLayer.apply_linear` reads."""
        kernel = self[f"{name}.weight"]
        return {key: kernel.reshape(len(kernel), -1).T, f"{key}_bias": self[f"{name}.bias"]}

    def read_norm(self, name: str, key_suffix: str = "") -> dict[str, np.ndarray]:
        """Returns a layer normalization as the variables that `PretrainedLayer.apply_layer_norm` reads."""
        return {f"scale{key_suffix}": self[f"{name}.weight"], f"shift{key_suffix}": self[f"{name}.bias"]}

    def apply_conv(self, x: keras.KerasTensor, conv_name: str, stride: int = 1) -> keras.KerasTensor:
        """Applies the convolution `conv_name` with PyTorch's symmetric padding, which differs from Keras's "same"."""
        kernel = self[f"{conv_name}.weight"]
        biases = [self[f"{conv_name}.bias"]] if f"{conv_name}.bias" in self else []
        filters, input_channels, kernel_size, _ = kernel.shape
        if stride > 1 and kernel_size not in (1, stride):  # A kernel as large as its stride only divides the image.
            x = keras.layers.ZeroPadding2D(kernel_size // 2)(x)
        options = {
            "padding": "valid" if stride > 1 else "same",
            "use_bias": bool(biases),
            "name": conv_name.replace(".", "_"),
        }
        if input_channels == 1 and x.shape[-1] > 1:
            layer = keras.layers.DepthwiseConv2D(kernel_size, stride, depthwise_initializer="zeros", **options)
            kernel = kernel.transpose(1, 0, 2, 3)
        else:
            layer = keras.layers.Conv2D(filters, kernel_size, stride, kernel_initializer="zeros", **options)
        return _apply_with_weights(layer, x, [kernel.transpose(2, 3, 1, 0), *biases])

    def apply_conv_with_norm(
        self, x: keras.KerasTensor, conv_name: str, norm_name: str, stride: int = 1
    ) -> keras.KerasTensor:
        """Applies a convolution and its batch normalization, which is frozen because small batches are too noisy."""
        norm_weights = [self[f"{norm_name}.{suffix}"] for suffix in ("weight", "bias", "running_mean", "running_var")]
        x = self.apply_conv(x, conv_name, stride)
        norm = BatchNorm(epsilon=1e-5, trainable=False, is_foldable=f"{conv_name}.bias" not in self)
        return _apply_with_weights(norm, x, norm_weights)

    def count_children(self, prefix: str) -> int:
        """Returns the number of direct submodules of the PyTorch module `prefix`."""
        return len({name[len(prefix) :].split(".")[1] for name in self if name.startswith(f"{prefix}.")})


def _apply_with_weights(layer: keras.Layer, x: keras.KerasTensor, weights: list[np.ndarray]) -> keras.KerasTensor:
    y = layer(x)  # The first call creates the layer's variables.
    layer.set_weights(weights)
    return y
