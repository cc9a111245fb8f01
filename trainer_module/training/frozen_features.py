"""Computes the features of a model's frozen layers once per image, and caches them for later runs."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from trainer_module.input.dataset import DecodedSplit
from trainer_module.input.feature_cache import FeatureCache
from trainer_module.input.preprocessing import Preprocessor
from trainer_module.utils.progress import Progress

# Maps a batch of decoded pixels to a model's float32 outputs.
InferenceFunction = Callable[[np.ndarray], tf.Tensor]
_IMAGES_PER_CACHE_WRITE = 64


def compute_features_name(backbone: keras.Model, variant: str, features_key: str) -> str:
    """Returns a name that identifies the features of `backbone`. It hashes the weights, which training may change.

    Args:
        backbone: The layers that compute the features.
        variant: Describes how they are run, such as the precision and the views.
        features_key: Covers the code and the preprocessing.
    """
    hasher = hashlib.sha256(f"{variant} {backbone.output_shape}".encode())  # Pooling changes the shape and no weight.
    for variable in backbone.weights:
        hasher.update(np.ascontiguousarray(variable.numpy()).data)
    return f"{features_key}-{hasher.hexdigest()[:24]}"


def build_inference_function(model: keras.Model, preprocessor: Preprocessor, is_mirrored: bool) -> InferenceFunction:
    """Returns a `tf.function` that runs `model` on each image's center crop, flipped horizontally if `is_mirrored`."""

    @tf.function(input_signature=preprocessor.center_crop.input_signature, autograph=False)
    def run_model(pixels: tf.Tensor) -> tf.Tensor:
        images = preprocessor.center_crop(pixels)
        return tf.cast(model(images[:, :, ::-1] if is_mirrored else images, training=False), tf.float32)

    return run_model


class FrozenBackbone:
    """Extracts features with frozen networks, for one view of each image per entry of `mirror_flags`.

    Args:
        variants: The networks, whose features are concatenated, each with its `variant` for `compute_features_name`.
        preprocessor: Provides the center crop.
        mirror_flags: For each view, whether it is flipped horizontally.
        cache_prefix: The path prefix of the cache directories, one per network and view. None disables caching.
    """

    def __init__(
        self,
        variants: dict[keras.Model, str],
        preprocessor: Preprocessor,
        mirror_flags: list[bool],
        cache_prefix: Path | None,
    ) -> None:
        def build_extractor(network: keras.Model, is_mirrored: bool) -> tuple[InferenceFunction, FeatureCache | None]:
            cache = None
            if cache_prefix:
                name = compute_features_name(network, f"{variants[network]} {is_mirrored}", cache_prefix.name)
                cache = FeatureCache(cache_prefix.with_name(name))
            return build_inference_function(network, preprocessor, is_mirrored), cache

        self._views = [[build_extractor(network, is_mirrored) for network in variants] for is_mirrored in mirror_flags]

    def iterate_features(
        self,
        split: DecodedSplit,
        encoded_images: Iterable[bytes],
        progress: Progress | None = None,
        view_count: int | None = None,
    ) -> Iterator[np.ndarray]:
        """Yields the features of `encoded_images` in blocks of [images, views, features].

        `split` decodes the images that are not cached. With `view_count`, only that many views are computed.
        """
        decode_images = lru_cache(1)(split.decode_images)  # The views of a block share one decoding.

        def compute_features(run_backbone: InferenceFunction, images: list[bytes]) -> np.ndarray:
            return _run_in_padded_batches(run_backbone, decode_images(tuple(images)), split.batch_size)

        image_iterator = iter(encoded_images)
        while block := list(itertools.islice(image_iterator, _IMAGES_PER_CACHE_WRITE)):
            view_features = []
            for extractors in self._views[:view_count]:
                network_features = []
                for run_backbone, cache in extractors:
                    compute_view = partial(compute_features, run_backbone)
                    network_features.append(cache.get_or_compute(block, compute_view) if cache else compute_view(block))
                view_features.append(np.concatenate(network_features, 1))
            if progress:
                progress.advance(len(block))
            yield np.stack(view_features, 1)


def _run_in_padded_batches(function: InferenceFunction, pixels: np.ndarray, batch_size: int) -> np.ndarray:
    """Pads every batch to `batch_size`, so that the number of uncached images cannot change the choice of kernels."""
    outputs = []
    for start in range(0, len(pixels), batch_size):
        batch = pixels[start : start + batch_size]
        padded_batch = np.resize(batch, (batch_size, *batch.shape[1:]))
        outputs.append(np.asarray(function(padded_batch))[: len(batch)])
    return np.concatenate(outputs)
