"""Builds MobileNetV3-Large (Howard et al., 2019) and EfficientNet (Tan and Le, 2019) from timm's weights."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras

from trainer_module.models.torch_weights import StateDict, check_unused_tensors

_Activation = Callable[[keras.KerasTensor], keras.KerasTensor]
_STAGE_STRIDES = (1, 2, 2, 2, 1, 2, 1)  # The stride of each stage's first block.


class _Activations(NamedTuple):
    block: _Activation
    squeeze: _Activation
    gate: _Activation


def build_mobilenet(weights_path: Path, image_shape: tuple[int, int], dropout: float) -> keras.Model:
    """Returns the network without its classifier."""
    state_dict = StateDict(weights_path)
    image = keras.Input((*image_shape, 3))
    x = keras.ops.hard_swish(state_dict.apply_conv_with_norm(image, "conv_stem", "bn1", stride=2))
    for stage_index, activation in enumerate([keras.ops.relu] * 3 + [keras.ops.hard_swish] * 3):
        x = _apply_stage(state_dict, x, stage_index, _Activations(activation, keras.ops.relu, keras.ops.hard_sigmoid))
    x = keras.ops.hard_swish(state_dict.apply_conv_with_norm(x, "blocks.6.0.conv", "blocks.6.0.bn1"))
    x = keras.layers.GlobalAveragePooling2D(keepdims=True)(x)
    x = keras.ops.hard_swish(state_dict.apply_conv(x, "conv_head"))
    check_unused_tensors(state_dict.unused_names)
    return keras.Model(image, keras.layers.Flatten()(x))


def build_efficientnet(weights_path: Path, image_shape: tuple[int, int], dropout: float) -> keras.Model:
    """Returns the network without its classifier. The weights file determines the depth and the width."""
    state_dict = StateDict(weights_path)
    image = keras.Input((*image_shape, 3))
    x = _apply_silu(state_dict.apply_conv_with_norm(image, "conv_stem", "bn1", stride=2))
    for stage_index in range(len(_STAGE_STRIDES)):
        x = _apply_stage(state_dict, x, stage_index, _Activations(_apply_silu, _apply_silu, keras.ops.sigmoid))
    x = _apply_silu(state_dict.apply_conv_with_norm(x, "conv_head", "bn2"))
    check_unused_tensors(state_dict.unused_names)
    return keras.Model(image, keras.layers.GlobalAveragePooling2D()(x))


def _apply_silu(x: keras.KerasTensor) -> keras.KerasTensor:
    """TensorFlow's own has a custom gradient, which is slow to trace and which a SavedModel cannot omit silently."""
    return x * keras.ops.sigmoid(x)


def _apply_stage(
    state_dict: StateDict, x: keras.KerasTensor, stage_index: int, activations: _Activations
) -> keras.KerasTensor:
    for block_index in range(state_dict.count_children(f"blocks.{stage_index}")):
        stride = _STAGE_STRIDES[stage_index] if block_index == 0 else 1
        y = _apply_block(state_dict, x, f"blocks.{stage_index}.{block_index}", stride, activations)
        x = x + y if stride == 1 and x.shape == y.shape else y
    return x


def _apply_block(
    state_dict: StateDict, x: keras.KerasTensor, prefix: str, stride: int, activations: _Activations
) -> keras.KerasTensor:
    """Applies an inverted residual block, without its shortcut. The first stage's blocks have no expansion layer."""
    conv_names = (
        ["conv_pw", "conv_dw", "conv_pwl"] if f"{prefix}.conv_pwl.weight" in state_dict else ["conv_dw", "conv_pw"]
    )
    *hidden_layers, projection = [
        (f"{prefix}.{name}", f"{prefix}.bn{index}") for index, name in enumerate(conv_names, 1)
    ]
    for conv_name, norm_name in hidden_layers:
        conv_stride = stride if conv_name.endswith("conv_dw") else 1
        x = activations.block(state_dict.apply_conv_with_norm(x, conv_name, norm_name, conv_stride))
    if f"{prefix}.se.conv_reduce.weight" in state_dict:
        y = keras.layers.GlobalAveragePooling2D(keepdims=True)(x)
        y = activations.squeeze(state_dict.apply_conv(y, f"{prefix}.se.conv_reduce"))
        x = x * activations.gate(state_dict.apply_conv(y, f"{prefix}.se.conv_expand"))
    return state_dict.apply_conv_with_norm(x, *projection)
