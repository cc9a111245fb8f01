"""Replaces the end of a convolutional backbone, for `model.output_stride` and `model.pooling`."""

import math

import keras


def replace_pooling(backbone: keras.Model, output_stride: int, uses_maximum: bool) -> keras.Model:
    """Returns a model that pools the last feature map of `backbone` with at most `output_stride` pixels per cell.

    The features are the mean of each channel and, with `uses_maximum`, then its maximum. A mean dilutes a small defect.
    """
    (image,) = backbone.inputs
    outputs = [layer.output for layer in backbone.operations if not isinstance(layer, keras.layers.ZeroPadding2D)]
    feature_map = [
        tensor
        for tensor in outputs
        if len(tensor.shape) == 4
        and tensor.shape[1] > 1
        and image.shape[1] / tensor.shape[1] < output_stride * math.sqrt(2)
    ][-1]
    features = keras.layers.GlobalAveragePooling2D()(feature_map)
    if uses_maximum:
        features = keras.layers.Concatenate()([features, keras.layers.GlobalMaxPooling2D()(feature_map)])
    return keras.Model(image, features)
