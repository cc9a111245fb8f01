"""Out-of-fold logits of the head on the training images, for calibration and for ranking the variants of a sweep."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import tensorflow as tf

from trainer_module.config import TrainingSettings
from trainer_module.training.cluster_folds import Folds, HeldOutScore
from trainer_module.training.context import TrainingContext, TrainingJob
from trainer_module.training.keras_schedule import KerasSchedule
from trainer_module.training.optimizers import compile_model
from trainer_module.training.phase import MAX_FOLD_IMAGES, PhaseSetup, build_phase, compute_head_logits
from trainer_module.training.trials import extract_training_features
from trainer_module.utils.features import standardize_features

_SUFFICIENT_VALIDATION_IMAGES = 100
_SUFFICIENT_OUT_OF_FOLD_IMAGES = 500
_FOLD_COUNT = 5


def is_head_repeatable(settings: TrainingSettings) -> bool:
    """Returns whether only a head is trained, from zero weights and for a fixed number of steps, as each fold needs."""
    config = settings.train
    is_repeatable = not (config.pre_phases or config.warm_start or config.time_limit or config.early_stopping)
    return is_repeatable and settings.uses_frozen_features(config)


def can_cross_validate(context: TrainingContext, setup: PhaseSetup) -> bool:
    """Returns whether validation is small and the last phase, `setup`, is cheap and safe to repeat on each fold."""
    is_small = len(context.validation) < _SUFFICIENT_VALIDATION_IMAGES
    return setup.is_head and is_small and is_head_repeatable(context.job.settings)


def compute_calibration_logits(context: TrainingContext, setup: PhaseSetup) -> tuple[np.ndarray, np.ndarray]:
    """Retrains the head without each fold in turn, until there are enough logits. Then restores its weights.

    Returns:
        The logits on the held-out folds, and their labels. Both are empty if all images are in one group.
    """
    trained_weights = [np.array(variable) for variable in setup.model.trainable_weights]
    fold_ids = np.unique(context.train_groups, return_inverse=True)[1] % _FOLD_COUNT
    logits = np.zeros((0, len(context.job.classes)), np.float32)
    labels = setup.sampler.labels[:0]
    for rows, fold_logits in _iterate_fold_logits(context, setup, fold_ids, _FOLD_COUNT):
        logits = np.concatenate([logits, fold_logits])
        labels = np.concatenate([labels, setup.sampler.labels[rows]])
        if len(labels) >= _SUFFICIENT_OUT_OF_FOLD_IMAGES:
            break
    for variable, value in zip(setup.model.trainable_weights, trained_weights, strict=True):
        variable.assign(value)
    return logits, labels


def score_heads_on_clusters(jobs: list[TrainingJob]) -> list[HeldOutScore] | None:
    """Trains the head of each job on the same cluster folds. Returns None if no class is in both folds.

    The jobs have the same images and pretrained models, and `is_head_repeatable` holds for each.
    """
    jobs_by_network = {(job.feature_cache, job.settings.model): job for job in jobs}
    feature_sets = [
        standardize_features(features[:MAX_FOLD_IMAGES])
        for job in jobs_by_network.values()
        for features in extract_training_features(job)
    ]
    folds: Folds | None = None
    scores = []
    for job in jobs:
        context = TrainingContext(job)
        with context.use_fast_kernels():
            setup = build_phase(context, context.config)
        folds = folds or context.build_cluster_folds(*feature_sets)
        if not folds.is_scorable.any():
            return None
        logits = np.zeros((len(folds.labels), len(job.classes)))
        for rows, fold_logits in _iterate_fold_logits(context, setup, folds.is_second, 2):
            logits[rows] = fold_logits
        scores.append(folds.score_logits(logits))
    return scores


def _iterate_fold_logits(
    context: TrainingContext, setup: PhaseSetup, fold_ids: np.ndarray, fold_count: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each fold's rows, and their logits from a head that is retrained on the other rows of `fold_ids`."""
    head = setup.model
    sampler = setup.sampler
    config = context.config
    serving_view_count = len(context.job.settings.preprocess.serving_mirror_flags)
    # Every fold has the same number of steps, so that one traced training function serves all of them.
    steps_per_epoch = math.ceil(math.ceil(len(fold_ids) / sampler.batch_size) * (fold_count - 1) / fold_count)
    examples_per_epoch = max(min(steps_per_epoch * sampler.batch_size, len(fold_ids)), 1)
    with context.strategy.scope():
        compile_model(head, config, KerasSchedule(config, steps_per_epoch))
    initial_values = [(variable, np.array(variable)) for variable in head.optimizer.variables]
    initial_values += [(variable, np.zeros(variable.shape)) for variable in head.trainable_weights]
    for fold_id in np.unique(fold_ids):
        is_held_out = fold_ids == fold_id
        if is_held_out.all():
            return
        for variable, value in initial_values:
            variable.assign(value)
        train_rows = np.resize(np.flatnonzero(~is_held_out), examples_per_epoch)
        fold_sampler = replace(sampler, examples=sampler.examples[train_rows], labels=sampler.labels[train_rows])
        epoch_datasets = map(fold_sampler.build_epoch_dataset, range(config.epochs))
        head.fit(functools.reduce(tf.data.Dataset.concatenate, epoch_datasets), shuffle=False, verbose=0)
        rows = np.flatnonzero(is_held_out)
        yield rows, compute_head_logits(head, sampler.examples[rows, :serving_view_count])
