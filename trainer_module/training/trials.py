"""Short trainings that rank recipes. They write no checkpoint and export nothing."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from trainer_module.config import PhaseConfig
from trainer_module.models.layers import list_head_layers
from trainer_module.training.context import TrainingContext, TrainingJob
from trainer_module.training.keras_schedule import KerasSchedule
from trainer_module.training.optimizers import compile_model
from trainer_module.training.phase import PhaseSetup, build_phase
from trainer_module.training.steps import StepRunner
from trainer_module.utils.progress import Progress


def extract_training_features(job: TrainingJob) -> list[np.ndarray]:
    """Returns the features of the training images from each of the model's backbones. Trainer finds them cached."""
    context = TrainingContext(job)
    first_layer = list_head_layers(context.model, context.learnable_layers[-1])[0]
    backbone = context.build_frozen_backbone(first_layer)
    with context.use_fast_kernels(), Progress("Extracting features", len(context.train)) as progress:
        blocks = backbone.iterate_features(context.train, context.train.iterate_images(), progress, view_count=1)
        features = np.concatenate(list(blocks))[:, 0]
    second_offset = getattr(first_layer, "second_backbone_offset", None)
    return np.split(features, [second_offset] if second_offset else [], 1)


def iterate_trial_logits(job: TrainingJob, example_counts: Iterable[int]) -> Iterator[np.ndarray]:
    """Yields the validation logits after each further number of training examples in the job's last phase.

    Each number gets the phase's whole schedule, and continues from the previous weights.
    """
    context = TrainingContext(job)
    with context.use_fast_kernels():
        for phase in context.config.pre_phases:
            runner = _PhaseRunner(context, phase)
            runner.train_examples(phase.epochs * len(context.train))
        runner = _PhaseRunner(context, context.config)
        for example_count in example_counts:
            runner.train_examples(example_count)
            yield runner.setup.compute_validation_logits()


class _PhaseRunner:
    def __init__(self, context: TrainingContext, phase: PhaseConfig) -> None:
        self.setup: PhaseSetup = build_phase(context, phase)
        sampler = self.setup.sampler
        self._schedule = KerasSchedule(phase, sampler.step_count)
        with context.strategy.scope():
            compile_model(self.setup.model, context.config, self._schedule)
        step_runner = StepRunner(self.setup.model, context.strategy)
        datasets = map(sampler.build_epoch_dataset, itertools.count())
        self._steps = (step for dataset in datasets for step in step_runner.iterate_steps(dataset, sampler.step_count))

    def train_examples(self, example_count: int) -> None:
        step_count = max(example_count // self.setup.sampler.batch_size, 1)
        with Progress("Training", step_count) as progress:
            for step_index in range(step_count):
                self._schedule.time_fraction.assign(step_index / step_count)
                next(self._steps)
                progress.advance()
