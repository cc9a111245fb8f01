"""Builds the graph that shows which parts of an image are evidence for a class.

The evidence at a position is the activation there times the gradient of the class's log-odds, summed over channels
(HiResCAM, Draelos and Carin, 2020). It is taken at the last feature maps of a convolutional network, and at the tokens
that a transformer marks. Both are found in the traced graph, so a custom model needs no support of its own.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import tensorflow as tf

from trainer_module.models.layers import PATCH_TOKENS_COLLECTION

_MAX_HEATMAP_SIDE = 112
_CONVOLUTION_OPS = ("Conv2D", "DepthwiseConv2dNative")
_POOLING_OPS = ("MaxPool", "AvgPool")


class _CellGrid(NamedTuple):
    """Where the cells of a feature map are centered, in pixel indices. Each field is for rows, then columns."""

    offsets: np.ndarray
    strides: np.ndarray


def compute_heatmaps(images: tf.Tensor, logits: tf.Tensor, class_indices: tf.Tensor) -> tf.Tensor:
    """Returns [batch, rows, columns] of evidence for `class_indices`, whose cells evenly divide `images`.

    The caller is a `tf.function` that has computed `logits` from `images` without calling another one.
    """
    is_selected = tf.one_hot(class_indices, logits.shape[1], True, False)
    other_logits = tf.where(is_selected, -np.inf, logits)
    log_odds = tf.reduce_sum(tf.where(is_selected, logits, 0.0), 1) - tf.reduce_logsumexp(other_logits, 1)

    grid_shapes = dict(images.graph.get_collection(PATCH_TOKENS_COLLECTION))
    feature_maps = list(_find_last_feature_maps(logits))
    tensors = [*feature_maps, *(reference.deref() for reference in grid_shapes)]
    if not tensors or any(_locate_cells(feature_map, images) is None for feature_map in feature_maps):
        tensors = [images]
    heatmaps = []
    for tensor, gradient in zip(tensors, tf.gradients(log_odds, tensors, unconnected_gradients="zero"), strict=True):
        evidence = tf.cast(tensor, tf.float32) * tf.cast(gradient, tf.float32)
        if grid_shape := grid_shapes.get(tensor.ref()):
            evidence = tf.reduce_sum(evidence, list(range(2, evidence.shape.rank)))
            evidence = tf.reshape(evidence[:, -math.prod(grid_shape) :], [-1, *grid_shape])
            grid = _divide_evenly(images, evidence)
        else:
            evidence = tf.reduce_sum(evidence, 3)
            grid = cast(_CellGrid, _locate_cells(tensor, images))
        row_weights, column_weights = map(_build_interpolation, images.shape[1:3], evidence.shape[1:], *grid)
        heatmaps.append(tf.einsum("ir,brc,jc->bij", row_weights, evidence, column_weights))
    return tf.add_n(heatmaps)


def _is_feature_map(tensor: tf.Tensor) -> bool:
    shape = tensor.shape
    return shape.rank == 4 and shape[0] is None and shape[1:].is_fully_defined() and shape[1] * shape[2] > 1


def _find_last_feature_maps(logits: tf.Tensor) -> Iterator[tf.Tensor]:
    """Yields each feature map that reaches `logits` through no other one, and through no sequence of tokens."""
    pending_tensors = [logits]
    visited_names = set()
    while pending_tensors:
        tensor = pending_tensors.pop()
        if tensor.name in visited_names or not tensor.dtype.is_floating:
            continue
        visited_names.add(tensor.name)
        if _is_feature_map(tensor):
            yield tensor
        elif tensor.shape.rank != 3:
            pending_tensors.extend(tensor.op.inputs)


def _divide_evenly(images: tf.Tensor, feature_map: tf.Tensor) -> _CellGrid:
    strides = np.divide(images.shape[1:3], feature_map.shape[1:3])
    return _CellGrid((strides - 1) / 2, strides)


def _locate_cells(feature_map: tf.Tensor, images: tf.Tensor) -> _CellGrid | None:
    """Follows one path back to `images`. The padding of strided layers shifts the cells by up to half of their side.

    Returns None if the path has another op that changes the shape, such as a crop.
    """
    offsets, strides = np.zeros(2), np.ones(2)
    tensor = feature_map
    while tensor is not images:
        op = tensor.op
        source = next(filter(_is_feature_map, op.inputs), None)
        if source is None:
            return None
        input_shape, output_shape = np.array(source.shape[1:3]), np.array(tensor.shape[1:3])
        if op.type in _CONVOLUTION_OPS + _POOLING_OPS:
            kernel_shape = np.array(op.get_attr("ksize")[1:3] if op.type in _POOLING_OPS else op.inputs[1].shape[:2])
            op_strides = np.array(op.get_attr("strides")[1:3])
            paddings = np.maximum((output_shape - 1) * op_strides + kernel_shape - input_shape, 0) // 2
            offsets = offsets * op_strides + (kernel_shape - 1) / 2 - paddings
            strides = strides * op_strides
        elif op.type in ("Pad", "PadV2") and (constant := tf.get_static_value(op.inputs[1])) is not None:
            offsets = offsets - constant[1:3, 0]
        elif op.type.startswith("Resize"):
            resized = _divide_evenly(source, tensor)
            offsets, strides = offsets * resized.strides + resized.offsets, strides * resized.strides
        elif (input_shape != output_shape).any():
            return None
        tensor = source
    return _CellGrid(offsets, strides)


def _build_interpolation(pixel_count: int, cell_count: int, offset: float, stride: float) -> np.ndarray:
    """Returns the matrix that resamples cells along one axis. It preserves their sum, so that maps can be added."""
    sample_count = min(pixel_count, _MAX_HEATMAP_SIDE)
    sample_spacing = pixel_count / sample_count
    sample_centers = (np.arange(sample_count) + 0.5) * sample_spacing - 0.5
    distances = np.abs(sample_centers[:, None] - (offset + stride * np.arange(cell_count)))
    width = max(stride, sample_spacing)
    return (np.maximum(1 - distances / width, 0) * sample_spacing / width).astype(np.float32)
