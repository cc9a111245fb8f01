"""Builds the ImageNet ResNets of He et al. (2015), of any depth, from timm's weights."""

from pathlib import Path

import keras

from trainer_module.models.torch_weights import StateDict, check_unused_tensors


def build_backbone(weights_path: Path, image_shape: tuple[int, int], dropout: float) -> keras.Model:
    """Returns the network without its classifier. The weights file determines the depth and the block type."""
    state_dict = StateDict(weights_path)
    image = keras.Input((*image_shape, 3))
    x = keras.ops.relu(state_dict.apply_conv_with_norm(image, "conv1", "bn1", stride=2))
    x = keras.layers.MaxPooling2D(3, 2)(keras.layers.ZeroPadding2D(1)(x))
    conv_count = 3 if "layer1.0.conv3.weight" in state_dict else 2
    for stage_number in range(1, 5):
        for block_index in range(state_dict.count_children(f"layer{stage_number}")):
            stride = 2 if stage_number > 1 and block_index == 0 else 1
            x = _apply_residual_block(state_dict, x, f"layer{stage_number}.{block_index}", conv_count, stride)
    check_unused_tensors(state_dict.unused_names)
    return keras.Model(image, keras.layers.GlobalAveragePooling2D()(x))


def _apply_residual_block(
    state_dict: StateDict, x: keras.KerasTensor, prefix: str, conv_count: int, stride: int
) -> keras.KerasTensor:
    """Applies a basic block (2 convolutions) or a bottleneck block (3). The second to last convolution is strided."""
    residual = x
    for conv_number in range(1, conv_count + 1):
        if conv_number > 1:
            residual = keras.ops.relu(residual)
        conv_stride = stride if conv_number == conv_count - 1 else 1
        residual = state_dict.apply_conv_with_norm(
            residual, f"{prefix}.conv{conv_number}", f"{prefix}.bn{conv_number}", conv_stride
        )
    shortcut = x
    if f"{prefix}.downsample.0.weight" in state_dict:
        shortcut = state_dict.apply_conv_with_norm(x, f"{prefix}.downsample.0", f"{prefix}.downsample.1", stride)
    return keras.ops.relu(shortcut + residual)
