"""The learning-rate schedules: one config class for each value of `train.schedule.kind`.

A schedule multiplies the phase's learning rate. In the formulas, e is the fractional number of epochs since the end
of the warmup, and E is the total number of epochs after the warmup. TensorFlow is imported only to compute a rate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from trainer_module.utils.base_config import TaggedConfig, build_tagged_union

OpenFraction = Annotated[float, Field(gt=0, lt=1)]


@dataclass(frozen=True)
class DecayPeriod:
    """The part of a phase that follows its warmup. `learning_rate` is the rate before any multiplier."""

    epochs: float
    steps_per_epoch: int
    learning_rate: float


class BaseScheduleConfig(TaggedConfig):
    """The `schedule` section. A subclass adds its keys, implements `compute_multiplier`, and is listed in SCHEDULES."""

    warmup_epochs: NonNegativeFloat = 0
    per_batch: bool = True

    @property
    def updates_every_batch(self) -> bool:
        """Whether the rate changes after every batch, rather than once per epoch."""
        return self.per_batch

    def compute_multiplier(self, epoch: Any, period: DecayPeriod) -> Any:
        """Returns the learning-rate multiplier at `epoch`, which is e as a float32 tensor."""
        raise NotImplementedError

    def compute_scale(self, validation_losses: Sequence[float]) -> float:
        """Returns an additional multiplier for the next epoch, from the losses of the phase's completed epochs."""
        return 1.0


class ConstantScheduleConfig(BaseScheduleConfig):
    """No decay: the multiplier is 1."""

    def compute_multiplier(self, epoch: Any, period: DecayPeriod) -> Any:
        return 1 + 0 * epoch  # The result has the shape of `epoch`.


class StandardScheduleConfig(BaseScheduleConfig):
    """Time-based decay after every batch, as with the `decay` argument of Keras's legacy optimizers.

    After t batches, the multiplier is 1 / (1 + t * rate / E).
    """

    @property
    def updates_every_batch(self) -> bool:
        return True

    def compute_multiplier(self, epoch: Any, period: DecayPeriod) -> Any:
        return 1 / (1 + epoch * period.steps_per_epoch * period.learning_rate / period.epochs)


class StepScheduleConfig(BaseScheduleConfig):
    """Step decay: multiplies the rate by `factor` at intervals of `every` epochs.

    The multiplier is factor ^ floor((1 + e) / every).
    """

    factor: OpenFraction = 0.25
    every: PositiveInt = 15

    def compute_multiplier(self, epoch: Any, period: DecayPeriod) -> Any:
        return self.factor ** ((1 + epoch) // self.every)


class LinearScheduleConfig(BaseScheduleConfig):
    """Linear decay to 0.

    The multiplier is 1 - e / E.
    """

    def compute_multiplier(self, epoch: Any, period: DecayPeriod) -> Any:
        return 1 - epoch / period.epochs


class PolynomialScheduleConfig(BaseScheduleConfig):
    """Polynomial decay to 0.

    The multiplier is (1 - e / E) ^ power.
    """

    power: PositiveFloat = 5

    def compute_multiplier(self, epoch: Any, period: DecayPeriod) -> Any:
        return abs(1 - epoch / period.epochs) ** self.power  # Rounding may take the last step just past E.


class ExponentialScheduleConfig(BaseScheduleConfig):
    """Continuous exponential decay, by `factor` per `every` epochs.

    The multiplier is factor ^ (e / every).
    """

    factor: OpenFraction = 0.25
    every: PositiveInt = 15

    def compute_multiplier(self, epoch: Any, period: DecayPeriod) -> Any:
        return self.factor ** (epoch / self.every)


class InverseTimeScheduleConfig(BaseScheduleConfig):
    """Inverse time decay.

    The multiplier is 1 / (1 + decay * e).
    """

    decay: PositiveFloat = 0.1

    def compute_multiplier(self, epoch: Any, period: DecayPeriod) -> Any:
        return 1 / (1 + self.decay * epoch)


def _validate_milestones(milestones: list[float]) -> list[float]:
    if milestones != sorted(set(milestones)):
        raise ValueError(f"must be strictly increasing, not {milestones}")
    return milestones


class PiecewiseScheduleConfig(BaseScheduleConfig):
    """Piecewise constant decay at the epochs in `milestones`, which default to E / 2 and 3 * E / 4.

    The multiplier is factor ^ (the number of milestones reached).
    """

    factor: OpenFraction = 0.25
    milestones: Annotated[list[PositiveFloat], AfterValidator(_validate_milestones)] = []

    def compute_multiplier(self, epoch: Any, period: DecayPeriod) -> Any:
        import tensorflow as tf

        milestones = self.milestones or [period.epochs / 2, period.epochs * 3 / 4]
        return self.factor ** sum(tf.cast(epoch >= milestone, tf.float32) for milestone in milestones)


class CosineScheduleConfig(BaseScheduleConfig):
    """Cosine annealing to 0.

    The multiplier is (1 + cos(pi * e / E)) / 2.
    """

    def compute_multiplier(self, epoch: Any, period: DecayPeriod) -> Any:
        import tensorflow as tf

        return (1 + tf.cos(math.pi * epoch / period.epochs)) / 2


class OneCycleScheduleConfig(BaseScheduleConfig):
    """The one-cycle policy, with linear segments.

    The multiplier increases from 1/25 at e = 0 to 1 at e = peak * E, and then decreases to 0 at e = E.
    """

    peak: OpenFraction = 0.25

    def compute_multiplier(self, epoch: Any, period: DecayPeriod) -> Any:
        import tensorflow as tf

        peak_epoch = self.peak * period.epochs
        ramp_up = 0.04 + 0.96 * epoch / peak_epoch
        ramp_down = (period.epochs - epoch) / (period.epochs - peak_epoch)
        return tf.minimum(ramp_up, ramp_down)


class PlateauScheduleConfig(ConstantScheduleConfig):
    """Reduces the rate when the validation loss plateaus.

    The rate is multiplied by `factor` after every `patience` consecutive epochs without a new lowest validation loss.
    """

    factor: OpenFraction = 0.25
    patience: PositiveInt = 3

    def compute_scale(self, validation_losses: Sequence[float]) -> float:
        reduction_count = 0
        for epoch_count in range(1, len(validation_losses) + 1):
            epochs_since_best = count_epochs_since_best(validation_losses[:epoch_count])
            if epochs_since_best > 0 and epochs_since_best % self.patience == 0:
                reduction_count += 1
        return self.factor**reduction_count


def count_epochs_since_best(losses: Sequence[float]) -> int:
    """Returns the number of epochs after the first occurrence of the lowest loss, or 0 if `losses` is empty."""
    return len(losses) - 1 - losses.index(min(losses)) if losses else 0


SCHEDULES: dict[str, type[BaseScheduleConfig]] = {
    "constant": ConstantScheduleConfig,
    "standard": StandardScheduleConfig,
    "step": StepScheduleConfig,
    "linear": LinearScheduleConfig,
    "polynomial": PolynomialScheduleConfig,
    "exponential": ExponentialScheduleConfig,
    "inverse-time": InverseTimeScheduleConfig,
    "piecewise": PiecewiseScheduleConfig,
    "cosine": CosineScheduleConfig,
    "one-cycle": OneCycleScheduleConfig,
    "plateau": PlateauScheduleConfig,
}
DEFAULT_SCHEDULE = LinearScheduleConfig(kind="linear")

if TYPE_CHECKING:
    ScheduleConfig = BaseScheduleConfig
else:
    # A schedule ignores the keys of other kinds, so that a recipe or a sweep can hold the keys of several.
    ScheduleConfig = build_tagged_union(lambda: SCHEDULES, default_kind=DEFAULT_SCHEDULE.kind)
