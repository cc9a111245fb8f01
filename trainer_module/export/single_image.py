"""An alternative graph for batches of one image, which avoids the oneDNN kernels that are slow at that size.

Grappler fuses Conv2D and FusedBatchNormV3 into one oneDNN convolution with four binary post-ops. At batch size 1,
oneDNN 3.7 runs that with its GEMM fallback, which makes a network 10 to 40 times slower. Even an unfused oneDNN
convolution reorders its variable filter on every call, a cost that a single image cannot amortize. A Dense layer
becomes _MklNativeFusedMatMul, whose overhead per call dominates the latency of a small fully connected network.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

import keras
import tensorflow as tf

from trainer_module.models.layers import BatchNorm, MethodOverride, override_methods

# Above about this many weights, oneDNN's higher throughput outweighs its overhead per call.
_MAX_EIGEN_DENSE_WEIGHTS = 1 << 21


def dispatch_by_batch_size(
    model: keras.Model,
    forward: Callable[[tf.Tensor], tf.Tensor],
    traced_forward: Callable[[tf.Tensor], tf.Tensor],
    images: tf.Tensor,
) -> tf.Tensor:
    """Returns `traced_forward(images)`, or for one image a second trace of `forward`, which calls `model`."""
    overrides = list(_iterate_overrides(model))
    if not overrides:
        return traced_forward(images)

    def forward_single_image() -> tf.Tensor:
        with override_methods(overrides):
            return forward(images)

    return tf.cond(tf.equal(tf.shape(images)[0], 1), forward_single_image, lambda: traced_forward(images))


def unfuse_batch_norm(model: keras.Model) -> AbstractContextManager[None]:
    """Returns a context in which a trace of `model` avoids the slow fused convolution, and stays differentiable."""
    return override_methods([override for override in _iterate_overrides(model) if type(override[0]) is BatchNorm])


def _iterate_overrides(model: keras.Model) -> Iterator[MethodOverride]:
    for layer in model._flatten_layers():
        if _is_supported_convolution(layer):
            yield layer, "convolution_op", partial(_convolve_with_eigen, layer)
        elif _is_small_dense_layer(layer):
            yield layer, "call", partial(_apply_dense_with_eigen, layer)
        elif type(layer) is BatchNorm:
            yield layer, "call", partial(_normalize_elementwise, layer)


def _is_supported_convolution(layer: keras.Layer) -> bool:
    """Returns whether the CPU kernel of the Conv op can compute `layer`."""
    if type(layer) is not keras.layers.Conv2D:
        return False
    options = (layer.groups, layer.dilation_rate, layer.data_format, layer.compute_dtype)
    return options == (1, (1, 1), "channels_last", "float32")


def _is_small_dense_layer(layer: keras.Layer) -> bool:
    if type(layer) is not keras.layers.Dense or not layer.built or layer.compute_dtype != "float32":
        return False
    return layer.quantization_mode is None and math.prod(layer.kernel.shape) <= _MAX_EIGEN_DENSE_WEIGHTS


def _convolve_with_eigen(layer: keras.layers.Conv2D, images: tf.Tensor, kernel: keras.Variable) -> tf.Tensor:
    """Conv, from TensorFlow 2.14, shares Conv2D's Eigen and cuDNN kernels, but is never rewritten for oneDNN."""
    strides = [1, *layer.strides, 1]
    return tf.raw_ops.Conv(input=images, filter=kernel, strides=strides, padding=layer.padding.upper())


def _apply_dense_with_eigen(layer: keras.layers.Dense, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
    """Computes `layer` as a 1x1 Conv. A sequence of tokens is a batch of many rows, where oneDNN is faster."""
    if inputs.shape.rank != 2:
        return keras.layers.Dense.call(layer, inputs, training)
    kernel = tf.reshape(layer.kernel, [1, 1, *layer.kernel.shape])
    feature_maps = tf.reshape(inputs, [-1, 1, 1, layer.kernel.shape[0]])
    outputs = tf.raw_ops.Conv(input=feature_maps, filter=kernel, strides=[1, 1, 1, 1], padding="VALID")
    outputs = tf.reshape(outputs, [-1, layer.units])
    return layer.activation(outputs + layer.bias if layer.use_bias else outputs)


def _normalize_elementwise(layer: BatchNorm, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
    scale = layer.compute_scale()
    return inputs * scale + (layer.beta - layer.moving_mean * scale)
