"""The training loop: phases, epochs, early stopping and resuming from checkpoints."""

import math
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import tensorflow as tf

from trainer_module.errors import TrainingDivergedError
from trainer_module.schedules import count_epochs_since_best
from trainer_module.training.checkpoint import Checkpoint
from trainer_module.training.context import TrainingContext
from trainer_module.training.hardware import average_over_workers, is_chief
from trainer_module.training.keras_schedule import KerasSchedule
from trainer_module.training.label_scoring import LabelScoreCollector
from trainer_module.training.optimizers import compile_model
from trainer_module.training.phase import PhaseSetup, build_phase
from trainer_module.training.phase_progress import PhaseProgress
from trainer_module.training.steps import StepRunner
from trainer_module.training.summary import EpochSummary
from trainer_module.utils import console
from trainer_module.utils.progress import Progress


def train_phases(
    context: TrainingContext, collector: LabelScoreCollector, log_directory: Path
) -> tuple[list[EpochSummary], np.ndarray, PhaseSetup]:
    """Trains each phase, resuming from its checkpoint if it has one. Writes TensorBoard's logs to `log_directory`.

    Returns:
        The epochs of all phases, the validation logits of the final weights, and the last phase's setup.

    Raises:
        TrainingDivergedError: The loss became NaN or infinite.
    """
    history: list[EpochSummary] = []
    with (
        closing(tf.summary.create_file_writer(str(log_directory))) as writer,
        writer.as_default(),
        context.use_fast_kernels(),
    ):
        for phase_index, phase in enumerate(context.config.phases):
            setup = build_phase(context, phase)
            collector.on_phase_begin(setup)
            trainer = _PhaseTrainer(context, collector, setup, phase_index, len(history))
            validation_logits = trainer.train_remaining_epochs()
            history += trainer.history
        if validation_logits is None:
            validation_logits = setup.compute_validation_logits()
    return history, validation_logits, setup


class _PhaseTrainer:
    """Compiles a phase's model and restores its checkpoint. `epoch_offset` counts the epochs of earlier phases."""

    def __init__(
        self,
        context: TrainingContext,
        collector: LabelScoreCollector,
        setup: PhaseSetup,
        phase_index: int,
        epoch_offset: int,
    ) -> None:
        self._context = context
        self._collector = collector
        self._setup = setup
        self._phase_index = phase_index
        self._epoch_offset = epoch_offset
        self._phase = context.config.phases[phase_index]
        self._schedule = KerasSchedule(self._phase, setup.sampler.step_count)
        with context.strategy.scope():
            compile_model(setup.model, context.config, self._schedule)
        self._step_runner = StepRunner(setup.model, context.strategy)

        variables = [*setup.model.variables, *setup.model.optimizer.variables, *collector.variables]
        self._checkpoint = Checkpoint(context.job.checkpoint_directory / f"phase-{phase_index}.npz", variables)
        self.history, self._best_weights = self._checkpoint.restore()
        for epoch_index, epoch in enumerate(self.history, epoch_offset):
            _write_epoch_scalars(epoch, epoch_index)
        if self.history:
            console.print_message(f"  Resuming after epoch {self._total_epoch_count}")

        self._progress = PhaseProgress(
            context.time_budget,
            epoch_count=self._phase.epochs,
            steps_per_epoch=setup.sampler.step_count,
            validation_steps=len(context.validation) / setup.sampler.batch_size,
            completed_epochs=len(self.history),
            elapsed_seconds=sum(epoch.seconds for epoch in self.history),
            is_head=setup.is_head,
            is_last=phase_index == len(context.config.phases) - 1,
        )
        self._update_time_fraction()

    def train_remaining_epochs(self) -> np.ndarray | None:
        """Returns the validation logits of the phase's final weights, or None if they have not been computed."""
        config = self._context.config
        patience = config.early_stopping or math.inf
        title = f"Phase {self._phase_index + 1} of {len(config.phases)}" if config.pre_phases else "Training"
        validation_logits = None
        with Progress(title, 1, self._progress.completed_fraction) as progress_bar:
            while not self._progress.is_finished(len(self.history)) and self._epochs_since_best < patience:
                validation_logits = self._run_epoch(progress_bar)
        if self._progress.completed_steps < self._setup.sampler.step_count:
            console.print_message(
                f"  train.time_limit ended this phase after only {self.history[0].images:,} images. Increase it."
            )
        if not self._best_weights:
            return validation_logits
        self._setup.model.set_weights(self._best_weights)
        best_epoch = self._total_epoch_count - self._epochs_since_best
        console.print_message(f"  Restoring the weights of epoch {best_epoch}, which had the lowest validation loss")
        return None

    @property
    def _total_epoch_count(self) -> int:
        """The number of completed epochs, including those of earlier phases."""
        return self._epoch_offset + len(self.history)

    @property
    def _validation_losses(self) -> list[float]:
        return [epoch.validation_loss for epoch in self.history]

    @property
    def _epochs_since_best(self) -> int:
        return count_epochs_since_best(self._validation_losses)

    def _run_epoch(self, progress_bar: Progress) -> np.ndarray:
        """Trains, checkpoints and logs one epoch. Returns the validation logits."""
        title = self._format_epoch_title()
        self._schedule.scale.assign(self._phase.schedule.compute_scale(self._validation_losses))
        epoch, validation_logits = self._fit_epoch(progress_bar, title)
        self.history.append(epoch)
        self._collector.on_epoch_end(self._setup, self._progress.completed_fraction, validation_logits)
        if self._context.config.early_stopping and self._epochs_since_best == 0:
            self._best_weights = self._setup.model.get_weights()
        if is_chief(self._context.strategy):
            self._checkpoint.save(self.history, self._best_weights)
        _write_epoch_scalars(epoch, self._total_epoch_count - 1)
        progress_bar.print_message(
            f"  {title}: loss {epoch.loss:.3f}, accuracy {epoch.accuracy:.1%}, validation "
            f"{epoch.validation_accuracy:.1%}, rate {epoch.learning_rate:.3g}, {epoch.seconds:.1f} s"
        )
        return validation_logits

    def _fit_epoch(self, progress_bar: Progress, title: str) -> tuple[EpochSummary, np.ndarray]:
        sampler = self._setup.sampler
        progress = self._progress
        start_time = time.perf_counter()
        start_step = progress.completed_steps
        learning_rate = float(self._setup.model.optimizer.learning_rate)
        dataset = sampler.build_epoch_dataset(self._total_epoch_count)
        for metrics in self._step_runner.iterate_steps(dataset, sampler.step_count):
            _check_finite_loss(metrics["loss"])
            progress.record_step()
            self._update_time_fraction()
            status = f"{title.lower()}, loss {metrics['cross_entropy']:.3f}, accuracy {metrics['accuracy']:.1%}"
            progress_bar.advance(progress.completed_fraction - progress_bar.completed, status)
            if progress.completed_fraction >= 1:
                break
        validation_logits = self._setup.compute_validation_logits()
        validation_loss, validation_accuracy = self._context.evaluate_validation_logits(validation_logits)
        validation_loss = average_over_workers(self._context.strategy, validation_loss)
        _check_finite_loss(validation_loss)
        epoch = EpochSummary(
            phase=self._phase_index,
            learning_rate=learning_rate,
            loss=metrics["cross_entropy"],
            accuracy=metrics["accuracy"],
            validation_loss=validation_loss,
            validation_accuracy=validation_accuracy,
            seconds=time.perf_counter() - start_time,
            images=min((progress.completed_steps - start_step) * sampler.batch_size, len(sampler.examples)),
        )
        return epoch, validation_logits

    def _format_epoch_title(self) -> str:
        title = f"Epoch {self._total_epoch_count + 1}"
        if self._progress.is_open_ended:
            return title
        remaining_phases = self._context.config.phases[self._phase_index :]
        return f"{title}/{self._epoch_offset + sum(phase.epochs for phase in remaining_phases)}"

    def _update_time_fraction(self) -> None:
        if self._context.time_budget.is_limited:
            self._schedule.time_fraction.assign(self._progress.completed_fraction)


def _check_finite_loss(loss: float) -> None:
    if not math.isfinite(loss):
        raise TrainingDivergedError(
            f"Training diverged: the loss is {loss}, and no model was pushed.",
            remedy="Lower train.learning_rate (the find-lr command suggests one), or set train.schedule.warmup_epochs.",
        )


def _write_epoch_scalars(epoch: EpochSummary, epoch_index: int) -> None:
    for name, value in epoch.model_dump().items():
        tf.summary.scalar(name, value, step=epoch_index)
    tf.summary.flush()
