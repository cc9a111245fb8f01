"""Builds the model and the dataset of one training phase."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from trainer_module.config import PhaseConfig
from trainer_module.input.dataset import BatchSampler, write_memmap
from trainer_module.models.layers import Standardize, list_head_layers
from trainer_module.training.context import TrainingContext
from trainer_module.training.feature_weighting import compute_backbone_scales
from trainer_module.training.frozen_features import FrozenBackbone, build_inference_function
from trainer_module.training.time_budget import MIN_HEAD_SECONDS
from trainer_module.utils import console
from trainer_module.utils.progress import Progress

_MAX_STANDARDIZATION_IMAGES = 20_000
MAX_FOLD_IMAGES = 1000
_MAX_TIME_LIMITED_VALIDATION_IMAGES = 256


@dataclass(frozen=True)
class PhaseSetup:
    """What one phase fits: the full model on pixels, or its head on precomputed features.

    Attributes:
        compute_validation_logits: Runs `model` with its current weights, averaging over the serving views.
        validation_features: In a head phase, the features of each validation image's center crop.
    """

    model: keras.Model
    sampler: BatchSampler
    compute_validation_logits: Callable[[], np.ndarray]
    validation_features: np.ndarray | None = None

    @property
    def is_head(self) -> bool:
        """Whether `model` is only the head, and `sampler.examples` is [images, views, features]."""
        return self.validation_features is not None


def build_phase(context: TrainingContext, phase: PhaseConfig) -> PhaseSetup:
    """Freezes the layers of `context.model` that `phase` does not train, and prepares the phase's data."""
    trainable_layers = context.select_trainable_layers(phase)
    for layer in context.learnable_layers:
        layer.trainable = layer in trainable_layers
    if context.job.settings.uses_frozen_features(phase) and isinstance(context.model, keras.Function):
        return _build_head_phase(context, trainable_layers[0])
    return _build_full_model_phase(context)


def compute_head_logits(head: keras.Model, features: np.ndarray) -> np.ndarray:
    """Returns the logits of `head`, averaged over the views of `features`, which is [images, views, features]."""
    return np.mean([np.asarray(head(view), np.float32) for view in features.swapaxes(0, 1)], 0)


def _build_full_model_phase(context: TrainingContext) -> PhaseSetup:
    view_functions = [
        build_inference_function(context.model, context.preprocessor, is_mirrored)
        for is_mirrored in context.job.settings.preprocess.serving_mirror_flags
    ]

    def compute_validation_logits() -> np.ndarray:
        view_logits = [np.concatenate(list(context.validation.map_batches(function))) for function in view_functions]
        return np.mean(view_logits, 0)

    sampler = _build_sampler(context, context.train.pixels, context.preprocessor.augment)
    return PhaseSetup(context.model, sampler, compute_validation_logits)


def _build_head_phase(context: TrainingContext, output_layer: keras.Layer) -> PhaseSetup:
    """Runs the frozen layers once, on each image's center crop and its mirror image, instead of in every epoch."""
    first_layer = list_head_layers(context.model, output_layer)[0]
    head_input = first_layer.input
    train_features, validation_features = _extract_features(context, context.build_frozen_backbone(first_layer))
    # An output layer that has been trained must keep the feature scale that it was trained on.
    if isinstance(first_layer, Standardize) and not output_layer.kernel.numpy().any():
        _adapt_standardization(first_layer, train_features[:_MAX_STANDARDIZATION_IMAGES, 0], context)
    with context.strategy.scope():
        head = keras.Model(head_input, context.model.outputs[0])
    view_count = train_features.shape[1]

    def select_views(features: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
        return tf.gather(features, seeds % view_count, batch_dims=1)

    return PhaseSetup(
        model=head,
        sampler=_build_sampler(context, train_features, select_views),
        compute_validation_logits=lambda: compute_head_logits(head, validation_features),
        validation_features=validation_features[:, 0],
    )


def _adapt_standardization(layer: Standardize, features: np.ndarray, context: TrainingContext) -> None:
    """Fits `layer` to the first training images' `features`, including the relative weight of a second backbone."""
    layer.adapt(features)
    if layer.second_backbone_offset:
        sample = layer(features[:MAX_FOLD_IMAGES]).numpy()
        scales = compute_backbone_scales(sample, context.build_cluster_folds(sample), layer.second_backbone_offset)
        layer.deviation.assign(layer.deviation / scales)


def _extract_features(context: TrainingContext, backbone: FrozenBackbone) -> tuple[np.ndarray, np.ndarray]:
    """Returns the features of the training and validation splits. A time limit may truncate either."""
    time_budget = context.time_budget
    scratch_directory = context.job.checkpoint_directory
    serving_view_count = len(context.job.settings.preprocess.serving_mirror_flags)
    reserved_seconds: float = MIN_HEAD_SECONDS
    validation_count = len(context.validation)
    if time_budget.is_limited:
        validation_count = min(validation_count, _MAX_TIME_LIMITED_VALIDATION_IMAGES)
        if context.config.pre_phases:  # Later phases get half of the remaining time.
            reserved_seconds = time_budget.get_remaining_seconds() / 2

    with Progress("Extracting features", len(context.train) + validation_count) as progress:
        validation_images = itertools.islice(context.validation.iterate_images(), validation_count)
        blocks = backbone.iterate_features(context.validation, validation_images, progress, serving_view_count)
        validation_features = write_memmap(blocks, scratch_directory)
        blocks = backbone.iterate_features(context.train, context.train.iterate_images(), progress)
        train_features = write_memmap(time_budget.iterate_within_budget(blocks, reserved_seconds), scratch_directory)

    _report_truncation("training", len(train_features), len(context.train))
    _report_truncation("validation", len(validation_features), len(context.validation))
    return train_features, validation_features


def _report_truncation(split_name: str, used_count: int, total_count: int) -> None:
    if used_count < total_count:
        console.print_message(
            f"  Under train.time_limit, this phase uses {used_count:,} of {total_count:,} {split_name} images."
        )


def _build_sampler(
    context: TrainingContext, examples: np.ndarray, augment: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
) -> BatchSampler:
    return BatchSampler(
        examples=examples,
        augment=augment,
        labels=context.train.labels[: len(examples)],
        class_weights=context.class_weights,
        sampling_weights=context.sampling_weights,
        batch_size=context.config.batch_size,
        seed=context.job.settings.seed,
    )
