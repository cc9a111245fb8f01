"""Builds ViT (Dosovitskiy et al., 2021) and DINOv2 (Oquab et al., 2023) from Transformers' or timm's weights.

An image is a sequence of tokens: the class token, any register tokens, and then one token per patch. Tokens stay in
float32 between blocks, and only the matrix multiplications use the model's compute dtype.
"""

import math
from pathlib import Path
from typing import Any

import cv2
import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from trainer_module.models.layers import PretrainedLayer, mark_patch_tokens
from trainer_module.models.torch_weights import StateDict, check_unused_tensors

_HEAD_WIDTH = 64
_MAX_WIDTH = 1024  # Wider models have other head widths, which their weights do not show.
_POOLED_BLOCK_COUNT = 4
_CLASS_TOKEN_NAME = "whole"
# Each format's names are rewritten to these, in order. The results for a block are the names of its variables.
_TENSOR_RENAMES = (
    (r"^(vit\.|dinov2\w*\.)?(embeddings\.|encoder\.)?", ""),
    (r"^layer\.", "blocks."),
    (r"^layernorm\.", "norm."),
    (r"^position_embeddings", "pos_embed"),
    (r"^patch_embeddings\.projection", "patch_embed.proj"),
    (r"attention\.output\.dense|attn\.proj", "attention_output"),
    (r"attention\.attention\.|attn\.", ""),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"\.output\.dense", ".mlp.fc2"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
)


def build_backbone(weights_path: Path, image_shape: tuple[int, int], dropout: float) -> keras.Model:
    """Returns a model from images to the features of DINOv2's linear evaluation.

    The features are the class token after each of the last four blocks, and then the mean of the final patch tokens.
    """
    state_dict = StateDict(weights_path, _TENSOR_RENAMES)
    width, _, patch_size, _ = state_dict["patch_embed.proj.weight"].shape
    if width > _MAX_WIDTH:
        raise ValueError(f"its tokens have {width} channels, and at most {_MAX_WIDTH} are supported")
    if any(side % patch_size for side in image_shape):
        raise ValueError(f"preprocess.size must be a multiple of its patch size, {patch_size}")
    grid_shape = (image_shape[0] // patch_size, image_shape[1] // patch_size)
    image = keras.Input((*image_shape, 3))
    x = _PatchEmbedding(_read_embedding_weights(state_dict, grid_shape), "embedding", grid_shape)(image)
    block_outputs = []
    block_count = state_dict.count_children("blocks")
    for block_index in range(block_count):
        block = _TransformerBlock(
            _read_block_weights(state_dict, f"blocks.{block_index}"), f"block_{block_index}", grid_shape
        )
        block.is_pooled = block_index >= block_count - _POOLED_BLOCK_COUNT
        x = block(x)
        block_outputs.append(x)
    pooling = _TokenPooling(state_dict.read_norm("norm"), "pool", grid_shape)
    check_unused_tensors(state_dict.unused_names)
    return keras.Model(image, pooling(block_outputs[-_POOLED_BLOCK_COUNT:]))


def _read_embedding_weights(state_dict: StateDict, grid_shape: tuple[int, int]) -> dict[str, np.ndarray]:
    """Returns the weights of _PatchEmbedding, with position embeddings resized to `grid_shape` patches."""
    position_embeddings = state_dict["pos_embed"][0]
    kernel = state_dict["patch_embed.proj.weight"]
    pretrained_grid_size = math.isqrt(len(position_embeddings) - 1)
    planes = position_embeddings[1:].T.reshape(-1, pretrained_grid_size, pretrained_grid_size)
    class_token = state_dict["cls_token"].ravel() + position_embeddings[0]
    # Both match PyTorch's bicubic interpolation, with and without antialiasing. TensorFlow's does not.
    if "register_tokens" in state_dict:
        class_token = np.concatenate([class_token, state_dict["register_tokens"].ravel()])
        resized_planes = [np.asarray(Image.fromarray(plane).resize(grid_shape[::-1])) for plane in planes]
    else:
        resized_planes = [cv2.resize(plane, grid_shape[::-1], interpolation=cv2.INTER_CUBIC) for plane in planes]
    return {
        "kernel": kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel)),
        # These two are one-dimensional, which excludes them from weight decay.
        "positions": (np.stack(resized_planes, -1) + state_dict["patch_embed.proj.bias"]).ravel(),
        _CLASS_TOKEN_NAME: class_token,
    }


def _read_block_weights(state_dict: StateDict, prefix: str) -> dict[str, np.ndarray]:
    """Returns the weights of _TransformerBlock, in the order that SavedModels store. Sublayer 1 is the attention."""
    weights = state_dict.read_linear(f"{prefix}.attention_output", "output")
    weights |= state_dict.read_linear(f"{prefix}.mlp.fc1", "widen")
    weights |= state_dict.read_linear(f"{prefix}.mlp.fc2", "narrow")
    for index, name in enumerate(("query", "key", "value")):
        if f"{prefix}.qkv.weight" in state_dict:
            fused_weights = state_dict.read_linear(f"{prefix}.qkv", name)
            weights |= {key: np.split(value, 3, -1)[index] for key, value in fused_weights.items()}
        else:
            weights |= state_dict.read_linear(f"{prefix}.{name}", name)
    for sublayer in "12":
        weights |= state_dict.read_norm(f"{prefix}.norm{sublayer}", sublayer)
        if f"{prefix}.layer_scale1.lambda1" in state_dict:
            weights[f"gain{sublayer}"] = state_dict[f"{prefix}.layer_scale{sublayer}.lambda1"]
    return weights


class _TokenLayer(PretrainedLayer):
    def __init__(self, initial_values: dict[str, np.ndarray], name: str, grid_shape: tuple[int, int]) -> None:
        super().__init__(initial_values, name)
        self.grid_shape = grid_shape


class _PatchEmbedding(_TokenLayer):
    def compute_output_spec(self, image: Any) -> keras.KerasTensor:
        width = self.parameters["kernel"].shape[1]
        token_count = self.parameters[_CLASS_TOKEN_NAME].shape[0] // width + math.prod(self.grid_shape)
        return keras.KerasTensor((None, token_count, width))

    def call(self, image: tf.Tensor) -> tf.Tensor:
        patch_values, width = self.parameters["kernel"].shape
        row_count, column_count = self.grid_shape
        patch_size = image.shape[1] // row_count
        patches = tf.reshape(image, [-1, row_count, patch_size, column_count, patch_size * 3])
        patches = tf.reshape(tf.transpose(patches, [0, 1, 3, 2, 4]), [-1, patch_values])
        x = tf.matmul(patches, self.parameters["kernel"])
        x = tf.reshape(x, [-1, row_count * column_count * width]) + self.parameters["positions"]
        patch_tokens = tf.reshape(x, [-1, row_count * column_count, width])
        leading_tokens = tf.reshape(self.parameters[_CLASS_TOKEN_NAME], [-1, width])
        return tf.concat([tf.zeros_like(patch_tokens[:, :1]) + leading_tokens, patch_tokens], 1)


class _TransformerBlock(_TokenLayer):
    is_pooled = False  # Whether its class token is among the features.

    def compute_output_spec(self, tokens: Any) -> keras.KerasTensor:
        return keras.KerasTensor(tokens.shape)

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        _, token_count, width = tokens.shape
        hidden_states = tf.reshape(tokens, [-1, width])

        x = tf.cast(self.apply_layer_norm(hidden_states, "1"), self.compute_dtype)
        hidden_states += self._apply_gain(self._apply_attention(x, token_count, width), "gain1")

        x = tf.cast(self.apply_layer_norm(hidden_states, "2"), self.compute_dtype)
        hidden_states += self._apply_gain(self.apply_mlp(x), "gain2")
        return tf.reshape(hidden_states, [-1, token_count, width])

    def _apply_gain(self, x: tf.Tensor, name: str) -> tf.Tensor:
        x = tf.cast(x, tf.float32)
        return x * self.parameters[name] if name in self.parameters else x

    def _apply_attention(self, x: tf.Tensor, token_count: int, width: int) -> tf.Tensor:
        """Applies multi-head self-attention to `x`, whose shape is (batch size * token_count, width)."""
        query, key, value = (
            tf.reshape(self.apply_linear(x, name), [-1, token_count, width // _HEAD_WIDTH, _HEAD_WIDTH])
            for name in ("query", "key", "value")
        )
        if self.is_pooled:
            mark_patch_tokens(value, self.grid_shape)
        query, key, value = (tf.transpose(heads, [0, 2, 1, 3]) for heads in (query, key, value))
        attention_weights = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) * _HEAD_WIDTH**-0.5)
        y = tf.transpose(tf.matmul(attention_weights, value), [0, 2, 1, 3])
        return self.apply_linear(tf.reshape(y, [-1, width]), "output")


class _TokenPooling(_TokenLayer):
    def compute_output_spec(self, block_outputs: Any) -> keras.KerasTensor:
        return keras.KerasTensor((None, (len(block_outputs) + 1) * block_outputs[0].shape[-1]))

    def call(self, block_outputs: list[tf.Tensor]) -> tf.Tensor:
        class_tokens = [self.apply_layer_norm(tokens[:, 0]) for tokens in block_outputs]
        patch_tokens = self.apply_layer_norm(block_outputs[-1][:, -math.prod(self.grid_shape) :])
        mark_patch_tokens(patch_tokens, self.grid_shape)
        return tf.concat([*class_tokens, tf.reduce_mean(patch_tokens, 1)], 1)
