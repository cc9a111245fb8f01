"""Adapts a phase's learning-rate schedule to the interface that Keras's optimizers take."""

from typing import Any, Self

import keras
import tensorflow as tf

from trainer_module.config import PhaseConfig
from trainer_module.schedules import DecayPeriod


@keras.saving.register_keras_serializable("visiongate")
class KerasSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """A linear warm-up, followed by the decay of `phase.schedule` over the remaining epochs.

    Attributes:
        scale: A further multiplier, which the training loop sets from the validation losses.
        time_fraction: Under a time limit, the completed fraction of the phase, which then replaces the step count.
            Otherwise negative.
    """

    def __init__(self, phase: PhaseConfig, steps_per_epoch: int, scale: float = 1.0) -> None:
        self.phase = phase
        self.steps_per_epoch = steps_per_epoch
        self.scale = tf.Variable(scale, trainable=False)
        self.time_fraction = tf.Variable(-1.0, trainable=False)
        self._warmup_steps = int(phase.schedule.warmup_epochs * steps_per_epoch)
        decay_epochs = phase.epochs - self._warmup_steps / steps_per_epoch
        self._decay_period = DecayPeriod(decay_epochs, steps_per_epoch, phase.learning_rate)

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        schedule = self.phase.schedule
        time_based_step = self.time_fraction * self.phase.epochs * self.steps_per_epoch
        effective_step = tf.where(time_based_step < 0, tf.cast(step, tf.float32), time_based_step)
        warmup_multiplier = tf.minimum((effective_step + 1) / max(self._warmup_steps, 1), 1)
        decay_epoch = tf.maximum(effective_step - self._warmup_steps, 0) / self.steps_per_epoch
        if not schedule.updates_every_batch:
            decay_epoch = tf.floor(decay_epoch)
        decay_multiplier = schedule.compute_multiplier(decay_epoch, self._decay_period)
        return self.phase.learning_rate * self.scale * warmup_multiplier * decay_multiplier

    def get_config(self) -> dict[str, Any]:
        phase = self.phase.model_dump(include=set(PhaseConfig.model_fields))
        return {"phase": phase, "steps_per_epoch": self.steps_per_epoch, "scale": float(self.scale)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(PhaseConfig(**config["phase"]), config["steps_per_epoch"], config["scale"])
