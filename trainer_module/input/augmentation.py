"""The random transformations of training images. Each is a pure function of the image's seed.

A seed is a mixed-radix number. From the least significant digit: flip, crop row, crop column, cutout position.
The transformations of `preprocess.augment` draw from a generator that the seed initializes.
"""

import math

import tensorflow as tf

from trainer_module.input.config import PreprocessConfig

# The Lehmer generator of Park and Miller.
_MODULUS = 2**31 - 1
_MULTIPLIER = 48271
_DRAW_NAMES = ("vertical_flip", "rotation", "scale", "brightness", "contrast")


def augment_pixels(pixels: tf.Tensor, seeds: tf.Tensor, config: PreprocessConfig) -> tf.Tensor:
    """Returns a random crop of each image, with the flips, rotation, scale and color changes of `config`.

    `pixels` and the result are RGB values from 0 to 255. Beyond its edges, an image is reflected.
    """
    augment = config.augment
    rows = _compute_crop_coordinates(seeds // 2, config, axis=0)
    columns = _compute_crop_coordinates(seeds // 2 // _count_offsets(config, 0), config, axis=1)
    if config.flip:
        columns = tf.where((seeds % 2 == 1)[:, None], columns[:, ::-1], columns)
    if augment.vertical_flip:
        rows = tf.where((_draw_uniform(seeds, "vertical_flip") > 0)[:, None], rows[:, ::-1], rows)
    if augment.rotation_degrees or augment.scale:
        angles = _draw_uniform(seeds, "rotation") * math.radians(augment.rotation_degrees)
        scales = (1 + augment.scale) ** _draw_uniform(seeds, "scale")
        images = _warp_crops(pixels, tf.cast(rows, tf.float32), tf.cast(columns, tf.float32), angles, scales)
    else:
        images = _gather_reflected(_gather_reflected(pixels, rows, axis=1), columns, axis=2)
    if not (augment.brightness or augment.contrast):
        return images
    gains = 1 + augment.brightness * _draw_uniform(seeds, "brightness")[:, None, None, None]
    contrasts = 1 + augment.contrast * _draw_uniform(seeds, "contrast")[:, None, None, None]
    means = tf.reduce_mean(images, [1, 2, 3], keepdims=True)
    return tf.clip_by_value(images * (gains * contrasts) + means * gains * (1 - contrasts), 0, 255)


def apply_cutout(images: tf.Tensor, seeds: tf.Tensor, config: PreprocessConfig) -> tf.Tensor:
    """Sets one square of `config.cutout` pixels a side to zero in each normalized image."""
    if not config.cutout:
        return images
    seeds //= 2 * _count_offsets(config, 0) * _count_offsets(config, 1)
    masks = []
    for side in config.crop_shape:
        offset_count = side - config.cutout + 1
        offsets = tf.range(side) - tf.cast(seeds % offset_count, tf.int32)[:, None]
        masks.append((offsets >= 0) & (offsets < config.cutout))
        seeds //= offset_count
    return tf.where(masks[0][:, :, None, None] & masks[1][:, None, :, None], 0.0, images)


def _draw_uniform(seeds: tf.Tensor, name: str) -> tf.Tensor:
    """Returns a number from -1 to 1 for each seed. The draws of different `_DRAW_NAMES` are uncorrelated."""
    multiplier = pow(_MULTIPLIER, _DRAW_NAMES.index(name) + 2, _MODULUS)
    return tf.cast(seeds % _MODULUS * multiplier % _MODULUS, tf.float32) * (2 / _MODULUS) - 1


def _count_offsets(config: PreprocessConfig, axis: int) -> int:
    return config.decoded_shape[axis] + 2 * config.pad - config.crop_shape[axis] + 1


def _compute_crop_coordinates(seeds: tf.Tensor, config: PreprocessConfig, axis: int) -> tf.Tensor:
    """Returns the source index of each pixel of each crop along `axis`. It may be outside the image."""
    offsets = tf.cast(seeds % _count_offsets(config, axis), tf.int32) - config.pad
    return offsets[:, None] + tf.range(config.crop_shape[axis])


def _gather_reflected(pixels: tf.Tensor, indices: tf.Tensor, axis: int) -> tf.Tensor:
    last_index = pixels.shape[axis] - 1
    return tf.gather(pixels, last_index - tf.abs(last_index - tf.abs(indices)), axis=axis, batch_dims=1)


def _warp_crops(
    pixels: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor, angles: tf.Tensor, scales: tf.Tensor
) -> tf.Tensor:
    """Samples the crops at `rows` and `columns`, each rotated and scaled about its center."""
    height, width = rows.shape[1], columns.shape[1]
    row_steps = (rows[:, 1] - rows[:, 0]) / scales  # Negative for a flip.
    column_steps = (columns[:, 1] - columns[:, 0]) / scales
    cosines, sines = tf.cos(angles), tf.sin(angles)

    def build_matrix_row(by_column: tf.Tensor, by_row: tf.Tensor, coordinates: tf.Tensor) -> list[tf.Tensor]:
        offset = tf.reduce_mean(coordinates, 1) - by_column * (width - 1) / 2 - by_row * (height - 1) / 2
        return [by_column, by_row, offset]

    transforms = [
        *build_matrix_row(column_steps * cosines, -row_steps * sines, columns),
        *build_matrix_row(column_steps * sines, row_steps * cosines, rows),
        *[tf.zeros_like(angles)] * 2,
    ]
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=pixels,
        transforms=tf.stack(transforms, 1),
        output_shape=[height, width],
        fill_value=0.0,
        interpolation="BILINEAR",
        fill_mode="REFLECT",
    )
