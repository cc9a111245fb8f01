"""3x3 convolutions with a quarter of the multiplications: Winograd's F(4x4, 3x3), after Lavin and Gray (2015).

Each 6x6 input patch and each kernel is transformed to a basis in which convolution is an elementwise product, and each
product gives a 4x4 output tile. GPU libraries do this themselves; oneDNN does not. The implementation consists of
matrix products, so the gradients are faster by the same factor.
"""

import math
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer_module.models.layers import override_methods

_TILE_SIDE = 4
_PATCH_SIDE = 6
_PATCH_AREA = _PATCH_SIDE**2
# These points keep rounding errors small. The sixth is at infinity.
_INTERPOLATION_POINTS = (0, 1, -1, 0.5, -2)
# The measured cost of a change of basis, in multiplications per input or output value.
_TRANSFORM_COST_PER_VALUE = 55
# The patches take 2.25 times the memory of a layer's activations, and are retained for the gradient.
_MAX_TRANSFORMED_VALUES = 25_000_000


def _build_vandermonde_matrix(coefficient_count: int) -> np.ndarray:
    """Returns the matrix that evaluates a polynomial at the interpolation points and at infinity."""
    finite_rows = np.vander(_INTERPOLATION_POINTS, coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


def _build_2d_transform(side: int) -> np.ndarray:
    matrix = _build_vandermonde_matrix(side)
    return np.kron(matrix, matrix).astype(np.float32)


_KERNEL_TRANSFORM = _build_2d_transform(3)
_OUTPUT_TRANSFORM = _build_2d_transform(_TILE_SIDE).T


def _count_tiles(length: int) -> int:
    return math.ceil(length / _TILE_SIDE)


def _build_input_transform(length: int) -> np.ndarray:
    """Returns one matrix that pads an axis of `length` pixels, cuts it into overlapping patches and transforms them."""
    tile_count = _count_tiles(length)
    patch_transform = np.linalg.inv(_build_vandermonde_matrix(_PATCH_SIDE)).T
    matrix = np.zeros((_PATCH_SIDE, tile_count, _TILE_SIDE * tile_count + 2), np.float32)
    for tile_index in range(tile_count):
        start = _TILE_SIDE * tile_index
        matrix[:, tile_index, start : start + _PATCH_SIDE] = patch_transform
    return matrix[..., 1 : length + 1].reshape(-1, length)


def convolve_with_winograd(images: tf.Tensor, kernel: Any) -> tf.Tensor:
    """Returns `tf.nn.conv2d(images, kernel, 1, "SAME")` for a 3x3 `kernel`, up to rounding errors."""
    batch_size = tf.shape(images)[0]
    _, height, width, input_channels = images.shape
    output_channels = kernel.shape[-1]
    tile_rows = _count_tiles(height)
    tile_columns = _count_tiles(width)

    # Transform the input along the height, and then along the width.
    x = tf.matmul(_build_input_transform(height), tf.reshape(images, [batch_size, height, width * input_channels]))
    x = tf.transpose(tf.reshape(x, [batch_size, _PATCH_SIDE, tile_rows, width, input_channels]), [1, 3, 2, 0, 4])
    x = tf.matmul(_build_input_transform(width), tf.reshape(x, [_PATCH_SIDE, width, -1]))

    # Multiply by the transformed kernel, summing over the input channels.
    transformed_kernel = tf.matmul(_KERNEL_TRANSFORM, tf.reshape(kernel, [9, -1]))
    transformed_kernel = tf.reshape(transformed_kernel, [_PATCH_AREA, input_channels, output_channels])
    x = tf.matmul(tf.reshape(x, [_PATCH_AREA, -1, input_channels]), transformed_kernel)

    # Transform the products to tiles, and assemble those.
    x = tf.matmul(_OUTPUT_TRANSFORM, tf.reshape(x, [_PATCH_AREA, -1]))
    x = tf.reshape(x, [_TILE_SIDE, _TILE_SIDE, tile_columns, tile_rows, batch_size, output_channels])
    x = tf.transpose(x, [4, 3, 0, 2, 1, 5])
    x = tf.reshape(x, [batch_size, _TILE_SIDE * tile_rows, _TILE_SIDE * tile_columns, output_channels])
    return x[:, :height, :width] if height % _TILE_SIDE or width % _TILE_SIDE else x


def is_winograd_faster(input_shape: tf.TensorShape, output_channels: int, batch_size: int) -> bool:
    """Returns whether Winograd's method costs less than a direct convolution, and fits the memory limit."""
    if input_shape.rank != 4 or not input_shape[1:].is_fully_defined():
        return False
    _, height, width, input_channels = input_shape
    values_per_channel = _PATCH_AREA * _count_tiles(height) * _count_tiles(width)
    transform_cost = _TRANSFORM_COST_PER_VALUE * (input_channels + output_channels)
    winograd_cost = values_per_channel * (input_channels * output_channels + transform_cost)
    direct_cost = 9 * height * width * input_channels * output_channels
    value_count = batch_size * values_per_channel * max(input_channels, output_channels)
    return winograd_cost < direct_cost and value_count < _MAX_TRANSFORMED_VALUES


def _is_supported_convolution(layer: keras.Layer) -> bool:
    if type(layer) is not keras.layers.Conv2D or layer.compute_dtype != "float32":
        return False
    options = (layer.kernel_size, layer.strides, layer.dilation_rate, layer.groups, layer.padding, layer.data_format)
    return options == ((3, 3), (1, 1), (1, 1), 1, "same", "channels_last")


def patch_convolutions(model: keras.Model, batch_size: int) -> AbstractContextManager[None]:
    """Makes `model` use Winograd's method within the block, where that is faster. Does nothing if there is a GPU."""

    def convolve_images(layer: keras.layers.Conv2D, images: tf.Tensor, kernel: Any) -> tf.Tensor:
        if is_winograd_faster(images.shape, layer.filters, batch_size):
            return convolve_with_winograd(images, kernel)
        return keras.layers.Conv2D.convolution_op(layer, images, kernel)

    has_gpu = bool(tf.config.list_logical_devices("GPU"))
    layers = [] if has_gpu else [layer for layer in model.layers if _is_supported_convolution(layer)]
    return override_methods([(layer, "convolution_op", partial(convolve_images, layer)) for layer in layers])
