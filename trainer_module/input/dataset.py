"""Training data: decoded once to disk, then batched in an order that depends only on the seed and the epoch."""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import tensorflow as tf

from trainer_module.input.config import get_inference_batch_size
from trainer_module.input.preprocessing import Preprocessor
from trainer_module.utils.progress import Progress

# Each call iterates over a split in blocks of (encoded images, class names).
BlockReader = Callable[[], Iterable[tuple[list[bytes], list[str]]]]

# Each use of the seed has an independent random stream.
_FLIP_STREAM = 0
_CROP_STREAM = 1
_SHUFFLE_STREAM = 2


class DecodedSplit:
    """A split's labels and images. The images are decoded only when their pixels are first needed.

    Attributes:
        labels: Each image's index in `classes`.
        pixel_count: The height times the width of a decoded image.
        batch_size: The number of images in an inference batch.
    """

    def __init__(
        self, read_blocks: BlockReader, classes: list[str], preprocessor: Preprocessor, scratch_directory: Path
    ) -> None:
        self._read_blocks = read_blocks
        self._preprocessor = preprocessor
        self._scratch_directory = scratch_directory
        index_by_class = {name: index for index, name in enumerate(classes)}
        self.labels = np.array([index_by_class[name] for _, class_names in read_blocks() for name in class_names])
        self.pixel_count = math.prod(preprocessor.pixel_shape[:2])
        self.batch_size = get_inference_batch_size(self.pixel_count)

    def __len__(self) -> int:
        return len(self.labels)

    def iterate_images(self) -> Iterator[bytes]:
        """Yields the encoded images, in the order of `labels`."""
        return (image for images, _ in self._read_blocks() for image in images)

    def decode_images(self, images: Sequence[bytes]) -> np.ndarray:
        """Returns uint8 pixels of shape [images, height, width, 3]."""
        return self._preprocessor.decode(tf.constant(images)).numpy()

    def decode_first_images(self, image_count: int) -> np.ndarray:
        """Returns the pixels of up to `image_count` images, without decoding the rest of the split."""
        return self.decode_images(list(itertools.islice(self.iterate_images(), image_count)))

    @cached_property
    def pixels(self) -> np.ndarray:
        """All decoded images, memory-mapped from a temporary file."""
        # Not Dataset.from_generator: in TensorFlow 2.21 it retunes malloc for the process, which slows training.
        return write_memmap(self._decode_blocks(), self._scratch_directory)

    def map_batches(self, function: Callable[[np.ndarray], tf.Tensor]) -> Iterator[np.ndarray]:
        """Yields the result of `function` on each inference batch of `pixels`."""
        for start in range(0, len(self), self.batch_size):
            yield np.asarray(function(self.pixels[start : start + self.batch_size]))

    def _decode_blocks(self) -> Iterator[np.ndarray]:
        with Progress("Decoding", len(self)) as progress:
            for images, _ in self._read_blocks():
                yield self.decode_images(images)
                progress.advance(len(images))


def write_memmap(arrays: Iterable[np.ndarray], scratch_directory: Path) -> np.ndarray:
    """Concatenates one or more `arrays` into a read-only memory map, so that their size is not limited by memory.

    The file is unlinked from the start, so a crash leaves nothing in `scratch_directory`.
    """
    scratch_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=scratch_directory) as file:
        for array in arrays:
            file.write(array.tobytes())
        file.flush()
        return np.asarray(np.memmap(file, array.dtype, "r")).reshape(-1, *array.shape[1:])


def generate_augmentation_seeds(image_count: int, seed: int, epoch: int) -> np.ndarray:
    """Returns a seed per image for `Preprocessor.augment`.

    The lowest bit selects the flip. It alternates, so that any two consecutive epochs show both orientations.
    """
    flip_bits = (np.random.default_rng([seed, _FLIP_STREAM]).integers(2, size=image_count) + epoch) % 2
    crop_seeds = np.random.default_rng([seed, _CROP_STREAM, epoch]).integers(1 << 40, size=image_count)
    return crop_seeds * 2 + flip_bits


@dataclass(frozen=True)
class BatchSampler:
    """Builds each epoch's shuffled batches of (inputs, one-hot labels, sample weights).

    Attributes:
        examples: A row per image, of either pixels or precomputed features.
        augment: Maps a batch of `examples` and their augmentation seeds to the model's inputs.
        sampling_weights: By class. If they differ, an epoch draws each image in proportion to its class's.
    """

    examples: np.ndarray
    augment: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    labels: np.ndarray
    class_weights: np.ndarray
    sampling_weights: np.ndarray
    batch_size: int
    seed: int

    @property
    def step_count(self) -> int:
        """The number of batches in an epoch."""
        return math.ceil(len(self.labels) / self.batch_size)

    def build_epoch_dataset(self, epoch: int) -> tf.data.Dataset:
        """Returns the batches of `epoch`, which counts from 0 across all phases."""
        example_count = len(self.labels)
        batch_size = min(self.batch_size, example_count)
        generator = np.random.default_rng([self.seed, _SHUFFLE_STREAM, epoch])
        permutation = generator.permutation(example_count)
        epoch_seeds = generate_augmentation_seeds(example_count, self.seed, epoch)[permutation]
        if np.ptp(self.sampling_weights):
            # Systematic sampling: each image is drawn within one of its expected number of times.
            totals = np.cumsum(self.sampling_weights[self.labels[permutation]])
            thresholds = (np.arange(example_count) + generator.random()) * (totals[-1] / example_count)
            permutation = generator.permutation(permutation[np.searchsorted(totals[:-1], thresholds)])
        # The last batch wraps around, because a batch of one or two would distort batch normalization.
        order = np.resize(permutation, self.step_count * batch_size)

        def load_batch(indices: tf.Tensor, seeds: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, ...]:
            dtype = tf.as_dtype(self.examples.dtype)
            examples = tf.numpy_function(self.examples.__getitem__, [indices], dtype, stateful=False)
            inputs = self.augment(tf.ensure_shape(examples, [batch_size, *self.examples.shape[1:]]), seeds)
            return inputs, tf.one_hot(labels, len(self.class_weights)), tf.gather(self.class_weights, labels)

        dataset = tf.data.Dataset.from_tensor_slices((order, np.resize(epoch_seeds, len(order)), self.labels[order]))
        dataset = dataset.batch(batch_size, drop_remainder=True)
        dataset = dataset.map(tf.autograph.experimental.do_not_convert(load_batch))
        # In TensorFlow 2.21 the end of an epoch can wait up to a minute for the autotuner's thread to wake.
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False  # They delay each epoch and gain nothing.
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
        return dataset.prefetch(2).with_options(options)
