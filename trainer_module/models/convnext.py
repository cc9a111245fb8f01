"""Builds ConvNeXt (Liu et al., 2022), of any depth and width, from timm's weights."""

from pathlib import Path

import keras
import tensorflow as tf

from trainer_module.models.layers import PretrainedLayer
from trainer_module.models.torch_weights import StateDict, check_unused_tensors


def build_backbone(weights_path: Path, image_shape: tuple[int, int], dropout: float) -> keras.Model:
    """Returns the network without its classifier."""
    state_dict = StateDict(weights_path)

    def apply_norm(x: keras.KerasTensor, name: str) -> keras.KerasTensor:
        return _LayerNorm(state_dict.read_norm(name), name=name.replace(".", "_"))(x)

    image = keras.Input((*image_shape, 3))
    x = apply_norm(state_dict.apply_conv(image, "stem.0", stride=4), "stem.1")
    for stage_index in range(state_dict.count_children("stages")):
        stage = f"stages.{stage_index}"
        if stage_index:
            x = state_dict.apply_conv(apply_norm(x, f"{stage}.downsample.0"), f"{stage}.downsample.1", stride=2)
        for block_index in range(state_dict.count_children(f"{stage}.blocks")):
            block = f"{stage}.blocks.{block_index}"
            weights = state_dict.read_norm(f"{block}.norm") | {"gain": state_dict[f"{block}.gamma"]}
            weights |= state_dict.read_linear(f"{block}.mlp.fc1", "widen")
            weights |= state_dict.read_linear(f"{block}.mlp.fc2", "narrow")
            x = x + _Mlp(weights, name=f"{block}.mlp".replace(".", "_"))(state_dict.apply_conv(x, f"{block}.conv_dw"))
    features = apply_norm(keras.layers.GlobalAveragePooling2D()(x), "head.norm")
    check_unused_tensors(state_dict.unused_names)
    return keras.Model(image, features)


class _LayerNorm(PretrainedLayer):
    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.cast(self.apply_layer_norm(tf.cast(x, tf.float32)), self.compute_dtype)


class _Mlp(_LayerNorm):
    def call(self, feature_map: tf.Tensor) -> tf.Tensor:
        x = super().call(tf.reshape(feature_map, [-1, feature_map.shape[-1]]))
        x = self.apply_mlp(x) * tf.cast(self.parameters["gain"], self.compute_dtype)
        return tf.reshape(x, [-1, *feature_map.shape[1:]])
