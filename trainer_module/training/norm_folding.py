"""Folds frozen batch normalization into the preceding convolution, which saves a pass over each feature map."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from trainer_module.models.layers import BatchNorm, MethodOverride, override_methods


def fold_frozen_norms(model: keras.Model) -> AbstractContextManager[None]:
    """Returns a context in which `model` scales each kernel in place of its output. The variables keep their values."""
    return override_methods(list(_iterate_overrides(model)))


def _iterate_overrides(model: keras.Model) -> Iterator[MethodOverride]:
    for norm in model._flatten_layers():
        if type(norm) is BatchNorm and norm.is_foldable:
            convolution = norm.input._keras_history.operation
            yield convolution, "call", partial(_convolve_with_scale, convolution, norm.compute_scale)
            yield norm, "call", partial(_add_shift, norm)


def _convolve_with_scale(layer: Any, compute_scale: Callable[[], tf.Tensor], images: tf.Tensor) -> tf.Tensor:
    scale = tf.cast(compute_scale(), layer.compute_dtype)
    if isinstance(layer, keras.layers.DepthwiseConv2D):
        return keras.ops.depthwise_conv(images, layer.kernel * scale[:, None], layer.strides, layer.padding)
    return layer.convolution_op(images, layer.kernel * scale)


def _add_shift(norm: BatchNorm, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
    return tf.nn.bias_add(inputs, tf.cast(norm.beta - norm.moving_mean * norm.compute_scale(), inputs.dtype))
