"""Keras layers common to several models, and functions that locate a model's classification head."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer_module.utils.features import compute_feature_scale

_MAX_FEATURE_COUNT = 8192
JOINED_FEATURES_LAYER_NAME = "joined_features"
PATCH_TOKENS_COLLECTION = "visiongate_patch_tokens"

# A layer, the name of one of its methods, and the function that replaces that method.
MethodOverride = tuple[keras.Layer, str, Callable[..., tf.Tensor]]


class BatchNorm(keras.layers.BatchNormalization):
    """Batch normalization with TensorFlow's fused kernel. Keras 3's makes many passes over the activations.

    Attributes:
        is_foldable: Whether it is always frozen, and is the only consumer of a convolution that has no bias.
    """

    def __init__(self, momentum: float = 0.9, is_foldable: bool = False, **kwargs: Any) -> None:
        super().__init__(momentum=momentum, **kwargs)
        self.is_foldable = is_foldable

    def compute_scale(self) -> tf.Tensor:
        """Returns the factor that inference multiplies each channel by."""
        return tf.math.rsqrt(self.moving_variance + self.epsilon) * (self.gamma if self.scale else 1.0)

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        is_training = bool(training and self.trainable)
        outputs, batch_mean, batch_variance = tf.compat.v1.nn.fused_batch_norm(
            inputs,
            scale=self.gamma if self.scale else tf.ones_like(self.beta),
            offset=self.beta,
            mean=None if is_training else self.moving_mean,
            variance=None if is_training else self.moving_variance,
            epsilon=self.epsilon,
            is_training=is_training,
        )
        if is_training:
            self.moving_mean.assign(self.moving_mean * self.momentum + batch_mean * (1 - self.momentum))
            self.moving_variance.assign(self.moving_variance * self.momentum + batch_variance * (1 - self.momentum))
        return outputs


class Standardize(keras.Layer):
    """Scales each pretrained feature to zero mean and unit variance, so that a linear classifier converges faster.

    Attributes:
        second_start: The index of the first feature of the second backbone (`model.beside`), or None without one.
    """

    def __init__(self, second_start: int | None = None) -> None:
        super().__init__(trainable=False, dtype="float32")
        self.second_backbone_offset = second_start

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.mean = self.add_weight(input_shape[-1:], "zeros", trainable=False)
        self.deviation = self.add_weight(input_shape[-1:], "ones", trainable=False)

    def adapt(self, features: np.ndarray) -> None:
        """Fits the mean and standard deviation to the training `features`. Until then, the layer is the identity."""
        self.mean.assign(features.mean(0))
        self.deviation.assign(compute_feature_scale(features))

    def call(self, features: tf.Tensor) -> tf.Tensor:
        return (features - self.mean) / self.deviation


class PretrainedLayer(keras.Layer):
    """A layer with one variable for each of `initial_values`. Subclasses cast to the compute dtype explicitly."""

    def __init__(self, initial_values: dict[str, np.ndarray], name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.parameters = {
            key: self.add_weight(value.shape, "zeros", name=key, autocast=False)
            for key, value in initial_values.items()
        }
        for key, value in initial_values.items():
            self.parameters[key].assign(value)
        self.built = True

    def compute_output_spec(self, x: Any) -> keras.KerasTensor:
        return keras.KerasTensor(x.shape, self.compute_dtype)

    def apply_linear(self, x: tf.Tensor, layer_name: str) -> tf.Tensor:
        kernel = tf.cast(self.parameters[layer_name], self.compute_dtype)
        bias = tf.cast(self.parameters[f"{layer_name}_bias"], self.compute_dtype)
        return tf.nn.bias_add(tf.matmul(x, kernel), bias)

    def apply_mlp(self, x: tf.Tensor) -> tf.Tensor:
        return self.apply_linear(tf.nn.gelu(self.apply_linear(x, "widen")), "narrow")

    def apply_layer_norm(self, x: tf.Tensor, name_suffix: str = "") -> tf.Tensor:
        x = x - tf.reduce_mean(x, -1, keepdims=True)
        variance = tf.reduce_mean(x * x, -1, keepdims=True)
        x = x * tf.math.rsqrt(variance + 1e-6)
        return x * self.parameters[f"scale{name_suffix}"] + self.parameters[f"shift{name_suffix}"]


@contextmanager
def override_methods(overrides: list[MethodOverride]) -> Iterator[None]:
    """Replaces the methods for the block, so that the graphs traced in it use other kernels."""
    for layer, method_name, replacement in overrides:
        vars(layer)[method_name] = replacement
    try:
        yield
    finally:
        for layer, method_name, _ in overrides:
            del vars(layer)[method_name]


def mark_patch_tokens(tokens: tf.Tensor, grid_shape: tuple[int, int]) -> None:
    """Includes `tokens` in the heatmaps of the graph being traced. Its axis 1 ends with the patches of `grid_shape`."""
    if not tf.executing_eagerly():
        tokens.graph.add_to_collection(PATCH_TOKENS_COLLECTION, (tokens.ref(), grid_shape))


def apply_conv(x: keras.KerasTensor, filters: int, kernel_size: int = 3, stride: int = 1) -> keras.KerasTensor:
    """Applies a convolution with "same" padding, He initialization and no bias."""
    return keras.layers.Conv2D(filters, kernel_size, stride, "same", use_bias=False, kernel_initializer="he_normal")(x)


def apply_norm_relu(x: keras.KerasTensor) -> keras.KerasTensor:
    return keras.layers.ReLU()(BatchNorm()(x))


def build_classifier(image: keras.KerasTensor, features: keras.KerasTensor, class_count: int) -> keras.Model:
    """Returns a model from `image` to float32 logits, which a dense layer computes from `features`."""
    return keras.Model(image, keras.layers.Dense(class_count, name="logits", dtype="float32")(features))


def list_head_layers(model: keras.Model, output_layer: keras.Layer) -> list[keras.Layer]:
    """Returns `output_layer`, preceded by the Dropout and Standardize layers that come directly before it."""
    preceding_layers = model.layers[: model.layers.index(output_layer)]
    head_layers = [output_layer]
    while isinstance(preceding_layers[-1], keras.layers.Dropout | Standardize):
        head_layers.insert(0, preceding_layers.pop())
    return head_layers


def build_embedding_function(model: keras.Model) -> Callable[[tf.Tensor], list[tf.Tensor]]:
    """Returns a function from images to `[features, logits]`, where the features are the input of the head.

    The logits also serve as the features of a custom model whose head has no symbolic input, or has an input that is
    not a vector of at most _MAX_FEATURE_COUNT values.
    """
    with suppress(AttributeError, ValueError, IndexError, TypeError):  # A subclassed model has no layer graph.
        output_layer = [layer for layer in model.layers if layer.weights][-1]
        features = list_head_layers(model, output_layer)[0].input
        if len(features.shape) == 2 and features.shape[1] <= _MAX_FEATURE_COUNT:
            return partial(keras.Model(model.inputs[0], [features, model.outputs[0]]), training=False)
    return lambda images: [model(images, training=False)] * 2
