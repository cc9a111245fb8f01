"""Decodes and resizes images with TensorFlow ops only, so that the exported model can include it."""

from functools import partial

import tensorflow as tf

from trainer_module.input.config import MAX_ASPECT_RATIO, PADDING_GRAY, WORKING_SIDE
from trainer_module.input.orientation import (
    JPEG_SIGNATURE,
    apply_orientation,
    detect_metadata,
    is_transposed,
    read_orientation,
)

# In RE2, \C matches any byte.
_PNG_OR_WEBP_PATTERN = r"(\CPNG|RIFF)\C*"
_JPEG_DOWNSCALE_RATIOS = (1, 2, 4, 8)
# Low, because each iteration may hold a full-resolution photo in memory.
_PARALLEL_DECODES = 4


def decode_images(encoded_images: tf.Tensor, shape: tuple[int, int], fit: str = "crop") -> tf.Tensor:
    """Decodes a batch of images to uint8 [batch, *shape, 3]. `fit` is the value of `preprocess.fit`."""

    def decode_image(element: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        encoded_image, has_metadata = element
        image = _decode_rgb(encoded_image, max(*shape, WORKING_SIDE))

        def resize_and_orient() -> tf.Tensor:
            orientation = read_orientation(encoded_image)
            stored_shape = tf.where(is_transposed(orientation), shape[::-1], shape)
            return apply_orientation(_resize_image(image, stored_shape, fit), orientation)

        pixels = tf.cond(has_metadata, resize_and_orient, lambda: _resize_image(image, tf.constant(shape), fit))
        return tf.ensure_shape(pixels, [*shape, 3])

    return tf.map_fn(
        decode_image,
        (encoded_images, detect_metadata(encoded_images)),
        fn_output_signature=tf.TensorSpec([*shape, 3], tf.uint8),
        parallel_iterations=_PARALLEL_DECODES,
    )


def _decode_rgb(encoded_image: tf.Tensor, min_side: int) -> tf.Tensor:
    def decode_non_jpeg() -> tf.Tensor:
        return tf.cond(
            tf.strings.regex_full_match(encoded_image, _PNG_OR_WEBP_PATTERN),
            lambda: _decode_over_white(encoded_image),
            lambda: tf.io.decode_image(encoded_image, 3, expand_animations=False),
        )

    is_jpeg = tf.strings.substr(encoded_image, 0, len(JPEG_SIGNATURE)) == JPEG_SIGNATURE
    image = tf.cond(is_jpeg, lambda: _decode_jpeg(encoded_image, min_side), decode_non_jpeg)
    return tf.ensure_shape(image, [None, None, 3])


def _decode_jpeg(encoded_image: tf.Tensor, min_side: int) -> tf.Tensor:
    """Decodes at the smallest scale that keeps the short side at least `min_side`, as Ingest does for training."""
    short_side = tf.reduce_min(tf.image.extract_jpeg_shape(encoded_image)[:2])
    required_sides = [min_side * ratio for ratio in _JPEG_DOWNSCALE_RATIOS[1:]]
    ratio_index = tf.reduce_sum(tf.cast(short_side >= required_sides, tf.int32))
    decode_at_ratio = partial(tf.io.decode_jpeg, encoded_image, 3, dct_method="INTEGER_ACCURATE")
    return tf.switch_case(ratio_index, [partial(decode_at_ratio, ratio) for ratio in _JPEG_DOWNSCALE_RATIOS])


def _decode_over_white(encoded_image: tf.Tensor) -> tf.Tensor:
    """Decodes to RGB, compositing any alpha channel over a white background."""
    # Uses the file's channel count: with channels=4, TensorFlow 2.21 corrupts palette PNGs and rejects opaque WebP.
    image = tf.io.decode_image(encoded_image, 0, expand_animations=False)
    channel_count = tf.shape(image)[2]
    rgb = tf.cond(channel_count < 3, lambda: tf.tile(image[..., :1], [1, 1, 3]), lambda: image[..., :3])

    def composite_alpha() -> tf.Tensor:
        alpha = tf.cast(image[..., -1:], tf.float32) / 255
        return tf.cast(tf.round(255 + (tf.cast(rgb, tf.float32) - 255) * alpha), tf.uint8)

    return tf.cond(channel_count % 2 == 0, composite_alpha, lambda: rgb)


def _resize_image(image: tf.Tensor, shape: tf.Tensor, fit: str) -> tf.Tensor:
    """Resizes `image` to the height and width in `shape`. `InputGeometry.locate_crop` is the inverse of this."""
    image_shape = tf.shape(image)[:2]

    def crop_and_resize() -> tf.Tensor:
        if fit == "crop":
            crop_shape = tf.clip_by_value(image_shape[::-1] * shape // shape[::-1], 1, image_shape)
        else:
            crop_shape = tf.minimum(image_shape, tf.reduce_min(image_shape) * MAX_ASPECT_RATIO)
        top, left = tf.unstack((image_shape - crop_shape) // 2)
        cropped_image = image[top : top + crop_shape[0], left : left + crop_shape[1]]
        if fit == "pad":
            # Opposite margins are equal, so that applying the orientation afterwards gives the same result.
            content_shape = tf.minimum(shape, shape[::-1] * crop_shape // crop_shape[::-1])
            margins = tf.minimum((shape - content_shape) // 2, (shape - 1) // 2)
            resized_image = tf.image.resize(cropped_image, shape - 2 * margins, antialias=True)
            paddings = tf.stack([tf.concat([margins, [0]], 0)] * 2, 1)
            resized_image = tf.pad(resized_image, paddings, constant_values=PADDING_GRAY)
        else:
            resized_image = tf.image.resize(cropped_image, shape, antialias=True)
        return tf.saturate_cast(tf.round(resized_image), tf.uint8)

    return tf.cond(tf.reduce_all(image_shape == shape), lambda: image, crop_and_resize)
