"""The state that all phases of a training job share: the model, the distribution strategy and the splits."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from trainer_module.config import PhaseConfig, TrainingSettings, compute_class_weights
from trainer_module.errors import ConfigError
from trainer_module.input.dataset import BlockReader, DecodedSplit, generate_augmentation_seeds
from trainer_module.input.preprocessing import Preprocessor
from trainer_module.models.base import ModelInputSpec
from trainer_module.models.layers import JOINED_FEATURES_LAYER_NAME, list_head_layers
from trainer_module.postprocessing.calibration import compute_loss_and_accuracy
from trainer_module.training.cluster_folds import Folds
from trainer_module.training.frozen_features import FrozenBackbone
from trainer_module.training.hardware import create_strategy, select_precision
from trainer_module.training.norm_folding import fold_frozen_norms
from trainer_module.training.time_budget import TimeBudget
from trainer_module.training.winograd import patch_convolutions

# The size of the sample that a model may initialize its weights from.
_INITIALIZATION_SAMPLE_PIXELS = 1 << 21
_MIN_INITIALIZATION_IMAGES = 8
_AUGMENTATION_EXAMPLE_IMAGES = 6
_AUGMENTATION_EXAMPLE_EPOCHS = 4


@dataclass(frozen=True)
class TrainingJob:
    """The inputs of training. It is pickled for Beam's workers.

    Attributes:
        train: Reads the training split.
        validation: Reads the validation split.
        transform_directory: The output of Transform. A pretrained model that is not exported needs none.
        checkpoint_directory: Holds checkpoints and temporary files. It must be unique to the data, config and code.
        feature_cache: The path prefix of the frozen feature caches. It must be unique to the code, the kind of model
            and the preprocessing.
        train_groups: A group id per training image. Cross-validation keeps each group in one fold.
    """

    settings: TrainingSettings
    classes: list[str]
    train: BlockReader
    validation: BlockReader
    transform_directory: str | None
    checkpoint_directory: Path
    feature_cache: Path | None = None
    train_groups: np.ndarray | None = None

    def load_preprocessor(self) -> Preprocessor:
        normalization = None if self.transform_directory else self.settings.model.normalization
        if normalization:
            return Preprocessor.from_normalization(self.settings.preprocess, normalization)
        return Preprocessor.load(str(self.transform_directory))


class TrainingContext:
    """Builds the model and opens the splits of `job`. `train.time_limit` counts from its construction.

    Raises:
        ConfigError: `train.devices`, `train.class_weights` or a phase's `trainable` names something that is absent.
    """

    def __init__(self, job: TrainingJob) -> None:
        self.job = job
        self.config = job.settings.train
        self.time_budget = TimeBudget(self.config.time_limit)
        self.strategy = create_strategy(self.config)
        self.precision = select_precision(self.config)
        self.preprocessor = job.load_preprocessor()
        self.train = DecodedSplit(job.train, job.classes, self.preprocessor, job.checkpoint_directory)
        self.validation = DecodedSplit(job.validation, job.classes, self.preprocessor, job.checkpoint_directory)
        self.class_sizes = np.bincount(self.train.labels)
        self.class_weights = np.array(
            compute_class_weights(self.config.class_weights, job.classes, self.class_sizes), np.float32
        )
        # How often an epoch draws an image of each class, relative to the others.
        self.sampling_weights = self.class_sizes.astype(float) ** -self.config.balanced_sampling
        self.model = self._build_model(self.precision, self.strategy)
        self.time_budget.reserve_export_time(self.model.count_params())
        # Listed before any phase freezes a layer.
        self.learnable_layers = [layer for layer in self.model.layers if layer.trainable and layer.weights]
        for phase in self.config.phases:
            self.select_trainable_layers(phase)  # Rejects an invalid later phase before any training.

    def build_export_model(self) -> keras.Model:
        """Returns the trained model in float32 and on one device, as it is exported."""
        if self.precision == "float32" and not isinstance(self.strategy, tf.distribute.MirroredStrategy):
            return self.model
        model = self._build_model("float32", tf.distribute.get_strategy())
        model.set_weights(self.model.get_weights())
        return model

    @contextmanager
    def use_fast_kernels(self) -> Iterator[None]:
        """For the block, the model folds frozen normalization, and uses Winograd convolutions where they are faster."""
        with fold_frozen_norms(self.model), patch_convolutions(self.model, self.config.batch_size):
            yield

    def select_trainable_layers(self, phase: PhaseConfig) -> list[keras.Layer]:
        """Returns the layers that `phase` trains. Raises ConfigError if `phase.trainable` is invalid."""
        start_indices = {"all": 0, "top": len(self.learnable_layers) // 2, "head": -1}
        for index, layer in enumerate(self.learnable_layers):
            if layer.name not in ("all", "head"):
                start_indices[layer.name] = index
        if phase.trainable not in start_indices:
            raise ConfigError(f"train.trainable: {phase.trainable} is not one of {', '.join(start_indices)}")
        return self.learnable_layers[start_indices[phase.trainable] :]

    @property
    def train_groups(self) -> np.ndarray:
        """A group id for each training image."""
        return np.arange(len(self.train)) if self.job.train_groups is None else self.job.train_groups

    def build_cluster_folds(self, *feature_sets: np.ndarray) -> Folds:
        """Returns folds of the first training images, whose standardized features are each of `feature_sets`."""
        labels = self.train.labels[: len(feature_sets[0])]
        weights = (self.class_weights * self.sampling_weights)[labels]
        return Folds.from_clusters(labels, weights, self.train_groups[: len(labels)], list(feature_sets))

    def evaluate_validation_logits(self, logits: np.ndarray) -> tuple[float, float]:
        """Returns the loss and the accuracy. Under a time limit, `logits` may cover only the first images."""
        return compute_loss_and_accuracy(logits, self.validation.labels[: len(logits)])

    def generate_augmentation_examples(self) -> np.ndarray:
        """Returns uint8 [images, views, height, width, channels]: the serving view, then the first epochs' views."""
        pixels = self.train.decode_first_images(_AUGMENTATION_EXAMPLE_IMAGES)
        views = [self.preprocessor.center_crop(pixels)]
        for epoch in range(_AUGMENTATION_EXAMPLE_EPOCHS):
            seeds = generate_augmentation_seeds(len(pixels), self.job.settings.seed, epoch)
            views.append(self.preprocessor.augment(pixels, seeds))
        examples = np.stack(views, 1)
        normalization = self.job.settings.model.normalization
        if normalization and normalization.blue_first:
            examples = examples[..., ::-1]
        return (255 * (examples - examples.min()) / (np.ptp(examples) + 1e-6)).astype(np.uint8)

    def build_frozen_backbone(self, first_head_layer: keras.Layer) -> FrozenBackbone:
        """Returns the layers before the head as a feature extractor, with caches for their current weights."""
        outputs = [first_head_layer.input]
        if getattr(first_head_layer, "second_backbone_offset", None):
            outputs = self.model.get_layer(JOINED_FEATURES_LAYER_NAME).input
        variants = {}
        for output in outputs:
            network = keras.Model(self.model.inputs[0], output)
            # The batch size determines which convolutions use Winograd's method, which rounds differently.
            has_convolutions = any(isinstance(layer, keras.layers.Conv2D) for layer in network.layers)
            variants[network] = f"{self.precision} {self.config.batch_size if has_convolutions else None}"
        mirror_flags = [False, True] if self.job.settings.preprocess.flip else [False]
        return FrozenBackbone(variants, self.preprocessor, mirror_flags, self.job.feature_cache)

    def cache_features(self, images: list[bytes]) -> None:
        """Writes the frozen features of the encoded `images` to the cache that an initial `head` phase reads."""
        with self.use_fast_kernels():
            for _ in self._initial_backbone.iterate_features(self.train, images):
                pass

    @cached_property
    def _initial_backbone(self) -> FrozenBackbone:
        return self.build_frozen_backbone(list_head_layers(self.model, self.learnable_layers[-1])[0])

    def _build_model(self, precision: str, strategy: tf.distribute.Strategy) -> keras.Model:
        settings = self.job.settings
        input_spec = ModelInputSpec(settings.preprocess.input_shape, len(self.job.classes), self._load_sample)
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(settings.seed)
        keras.config.set_dtype_policy("mixed_bfloat16" if precision == "bfloat16" else "float32")
        try:
            with strategy.scope():
                return settings.model.build_model(input_spec)
        finally:
            keras.config.set_dtype_policy("float32")

    def _load_sample(self) -> np.ndarray:
        image_count = max(_MIN_INITIALIZATION_IMAGES, _INITIALIZATION_SAMPLE_PIXELS // self.train.pixel_count)
        return self.preprocessor.center_crop(self.train.decode_first_images(image_count)).numpy()
