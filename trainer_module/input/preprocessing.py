"""All preprocessing and augmentation, as one tf.Transform graph.

The graph has three entry points. A caller gets the outputs that can be computed from the inputs it provides:

    image          -> decoded     upright and resized; training does this once and stores the result
    pixels         -> centred     normalization and center crop, for validation and serving
    pixels, seed   -> augmented   random geometry and color, normalization and cutout, for training

These names are stored in Transform's output.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf
import tensorflow_transform as tft

from trainer_module.input.augmentation import apply_cutout, augment_pixels
from trainer_module.input.config import Normalization, PreprocessConfig
from trainer_module.input.decoding import decode_images
from trainer_module.utils.files import create_glob_safe_path

TensorDict = dict[str, tf.Tensor]
TensorFunction = Callable[[tf.Tensor], tf.Tensor]
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_COLOR_STATISTICS = ("red", "green", "blue", "brightness", "contrast")


def build_feature_spec(config: PreprocessConfig) -> dict[str, tf.io.FixedLenFeature]:
    """Returns the graph's inputs. Ingest computes each image's color statistics, so the analysis decodes nothing."""
    return {
        "image": tf.io.FixedLenFeature([], tf.string),
        "pixels": tf.io.FixedLenFeature([*config.decoded_shape, 3], tf.float32),
        "seed": tf.io.FixedLenFeature([], tf.int64),
        **{name: tf.io.FixedLenFeature([], tf.float32) for name in _COLOR_STATISTICS},
    }


def preprocessing_fn(inputs: TensorDict, custom_config: dict[str, Any]) -> TensorDict:
    """Builds the graph. This is tf.Transform's callback.

    Args:
        inputs: The features of `build_feature_spec`.
        custom_config: `preprocess` is a dumped PreprocessConfig. `normalisation` is a dumped Normalization, or None
            to use the mean and standard deviation of the training split.
    """
    config = PreprocessConfig(**custom_config["preprocess"])
    normalize: TensorFunction
    if custom_config["normalisation"]:
        normalize = functools.partial(
            _apply_normalization, normalization=Normalization(**custom_config["normalisation"])
        )
    else:
        normalize = _build_standardizer(inputs, config.channels)
    augmented = normalize(augment_pixels(inputs["pixels"], inputs["seed"], config))
    return {
        "decoded": tf.cast(_build_decoder(config.decoded_shape, config.fit)(inputs["image"]), tf.float32),
        "centred": normalize(_crop_center(inputs["pixels"], config.crop_shape)),
        "augmented": tf.ensure_shape(apply_cutout(augmented, inputs["seed"], config), [None, *config.input_shape]),
    }


@functools.cache
def _build_decoder(shape: tuple[int, int], fit: str) -> TensorFunction:
    """Returns `decode_images` as a function that is traced once. tf.Transform traces `preprocessing_fn` nine times."""
    signature = [tf.TensorSpec([None], tf.string)]
    return tf.function(lambda images: decode_images(images, shape, fit), input_signature=signature, autograph=False)


def _apply_normalization(pixels: tf.Tensor, normalization: Normalization) -> tf.Tensor:
    normalized_pixels = (pixels - normalization.mean) / normalization.deviation
    return normalized_pixels[..., ::-1] if normalization.blue_first else normalized_pixels


def _build_standardizer(inputs: TensorDict, channel_count: int) -> TensorFunction:
    """Returns a function that subtracts the training split's channel means, and divides by its luma's deviation."""
    luma_second_moment = inputs["brightness"] ** 2 + inputs["contrast"] ** 2
    statistics = tf.stack([inputs["red"], inputs["green"], inputs["blue"], inputs["brightness"], luma_second_moment], 1)
    # In float64, so that the result does not depend on how Beam batches the rows.
    means = tft.mean(tf.cast(statistics, tf.float64), reduce_instance_dims=False)
    luma_variance = means[4] - means[3] ** 2
    standard_deviation = tf.cast(tf.sqrt(tf.maximum(luma_variance, 1.0)), tf.float32)
    means = tf.cast(means, tf.float32)
    if channel_count == 1:
        return lambda pixels: (tf.reduce_sum(pixels * _LUMA_WEIGHTS, -1, keepdims=True) - means[3]) / standard_deviation
    return lambda pixels: (pixels - means[:3]) / standard_deviation


def _crop_center(pixels: tf.Tensor, crop_shape: tuple[int, ...]) -> tf.Tensor:
    height, width = crop_shape
    top = (pixels.shape[1] - height) // 2
    left = (pixels.shape[2] - width) // 2
    return pixels[:, top : top + height, left : left + width]


class Preprocessor(tf.Module):
    """The three entry points of an analyzed Transform graph, each a `tf.function` on a batch.

    Attributes:
        pixel_shape: The shape of one decoded image.
        decode: Maps encoded images to uint8 pixels.
        center_crop: Maps pixels to the network's input, for validation and serving.
        augment: Maps pixels and a seed per image to the network's input, for training.
    """

    def __init__(self, transform: Callable[[TensorDict], TensorDict], pixel_shape: Sequence[int]) -> None:
        super().__init__()
        self._transform_layer = transform
        pixels_spec = tf.TensorSpec([None, *pixel_shape], tf.uint8)
        seeds_spec = tf.TensorSpec([None], tf.int64)
        self.pixel_shape = tuple(pixels_spec.shape[1:])
        self.decode = tf.function(self._decode_images, input_signature=[tf.TensorSpec([None], tf.string)])
        self.center_crop = tf.function(self._crop_pixels, input_signature=[pixels_spec])
        self.augment = tf.function(self._augment_pixels, input_signature=[pixels_spec, seeds_spec])

    @classmethod
    def load(cls, transform_directory: str) -> Self:
        """Returns the entry points of Transform's output."""
        with create_glob_safe_path(transform_directory) as safe_path:
            transform_output = tft.TFTransformOutput(safe_path)
            return cls(transform_output.transform_features_layer(), transform_output.raw_feature_spec()["pixels"].shape)

    @classmethod
    def from_normalization(cls, config: PreprocessConfig, normalization: Normalization) -> Self:
        """Returns the same entry points without running Transform, which has nothing to analyze for this graph."""
        custom_config = {"preprocess": config.model_dump(), "normalisation": normalization.model_dump()}

        def transform_features(inputs: TensorDict) -> TensorDict:
            # Grappler prunes the outputs that depend on these placeholders.
            placeholders = {
                name: tf.zeros([tf.shape(next(iter(inputs.values())))[0], *feature.shape], feature.dtype)
                for name, feature in build_feature_spec(config).items()
            }
            return preprocessing_fn(placeholders | inputs, custom_config)

        return cls(transform_features, (*config.decoded_shape, 3))

    def build_portable_center_crop(self) -> TensorFunction:
        """Returns `center_crop` as a slice and a 1x1 convolution, for runtimes that cannot run the Transform graph.

        The normalization is affine, so the graph's outputs for black and the three primary colors determine it.
        """
        probe_colors = np.array([[0, 0, 0], *np.eye(3) * 255], np.uint8)
        probe_outputs = self.center_crop(np.broadcast_to(probe_colors[:, None, None], (4, *self.pixel_shape))).numpy()
        crop_shape = probe_outputs.shape[1:3]
        bias = probe_outputs[0, 0, 0]
        color_matrix = (probe_outputs[1:, 0, 0] - bias) / 255

        def crop_and_normalize(pixels: tf.Tensor) -> tf.Tensor:
            cropped_pixels = _crop_center(tf.cast(pixels, tf.float32), crop_shape)
            return tf.nn.conv2d(cropped_pixels, color_matrix[None, None], 1, "VALID") + bias

        return crop_and_normalize

    def _decode_images(self, images: tf.Tensor) -> tf.Tensor:
        return tf.cast(self._transform_layer({"image": images})["decoded"], tf.uint8)

    def _crop_pixels(self, pixels: tf.Tensor) -> tf.Tensor:
        return self._transform_layer({"pixels": tf.cast(pixels, tf.float32)})["centred"]

    def _augment_pixels(self, pixels: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
        return self._transform_layer({"pixels": tf.cast(pixels, tf.float32), "seed": seeds})["augmented"]
