"""Tracks the completed fraction of a phase: by steps, or under `train.time_limit` by time. Imports no TensorFlow."""

import time

from trainer_module.training.time_budget import MIN_HEAD_SECONDS, TimeBudget

# The duration of a forward pass, as a fraction of a training step on the same batch.
_FORWARD_PASS_FRACTION = 0.4
_MIN_PHASE_SECONDS = 1


class PhaseProgress:
    """Decides when a phase ends.

    Under a time limit, the last phase takes all of the remaining time, and its schedule is stretched to fit. An earlier
    phase or a head phase keeps its number of epochs, unless they would exceed its time, which for an earlier phase is
    half of what remains.

    Args:
        time_budget: The job's budget. `elapsed_seconds` is deducted from it.
        epoch_count: The phase's configured number of epochs.
        steps_per_epoch: The number of training batches in an epoch.
        validation_steps: The size of the validation split, in training batches.
        completed_epochs: The number of epochs restored from a checkpoint.
        elapsed_seconds: The duration of those epochs.
        is_head: Whether the phase trains only the head, on precomputed features.
        is_last: Whether it is the job's last phase.

    Attributes:
        is_open_ended: Whether only the time limit ends the phase.
        completed_steps: The number of steps so far, including those of restored epochs.
        completed_fraction: From 0 to 1, as of the last step.
    """

    def __init__(
        self,
        time_budget: TimeBudget,
        *,
        epoch_count: int,
        steps_per_epoch: int,
        validation_steps: float = 0,
        completed_epochs: int = 0,
        elapsed_seconds: float = 0,
        is_head: bool = False,
        is_last: bool = True,
    ) -> None:
        self.is_open_ended = time_budget.is_limited and is_last and not is_head
        self.completed_steps = completed_epochs * steps_per_epoch
        self._epoch_count = epoch_count
        self._total_steps = epoch_count * steps_per_epoch
        # The cost, in training steps, of the validation that follows the last step.
        self._reserved_steps = 0 if is_head else _FORWARD_PASS_FRACTION * validation_steps

        self._restored_seconds = elapsed_seconds
        self._start_time = time.monotonic()
        self._min_seconds = MIN_HEAD_SECONDS if is_head else _MIN_PHASE_SECONDS
        available_seconds = time_budget.get_remaining_seconds() / (1 if is_last else 2)
        self._allotted_seconds = max(available_seconds, self._min_seconds)
        time_budget.deduct_seconds(elapsed_seconds)

        self._seconds_per_step = 0.0
        self._last_step_time: float | None = None
        self.completed_fraction = self._compute_completed_fraction()

    def record_step(self) -> None:
        """Counts one training step, and updates `completed_fraction`."""
        now = time.monotonic()
        if self._last_step_time is None:
            # The phase's first step includes tracing, which must not consume the schedule's warm-up.
            self._allotted_seconds = max(self._allotted_seconds - (now - self._start_time), self._min_seconds)
            self._start_time = now
        else:
            # The minimum, because an epoch's first interval includes the previous epoch's validation.
            interval_seconds = now - self._last_step_time
            self._seconds_per_step = min(self._seconds_per_step or interval_seconds, interval_seconds)
        self._last_step_time = now
        self.completed_steps += 1
        self.completed_fraction = self._compute_completed_fraction()

    def is_finished(self, completed_epochs: int) -> bool:
        """Returns whether the phase ends after `completed_epochs`. It always has one epoch, which may be partial."""
        if completed_epochs == 0:
            return False
        if self._compute_completed_fraction() >= 1:
            return True
        return not self.is_open_ended and completed_epochs >= self._epoch_count

    def _compute_completed_fraction(self) -> float:
        elapsed_seconds = self._restored_seconds + time.monotonic() - self._start_time
        validation_seconds = self._reserved_steps * self._seconds_per_step
        training_seconds = max(self._allotted_seconds - validation_seconds, self._allotted_seconds / 2)
        step_fraction = 0 if self.is_open_ended else self.completed_steps / self._total_steps
        return min(max(elapsed_seconds / training_seconds, step_fraction), 1)
