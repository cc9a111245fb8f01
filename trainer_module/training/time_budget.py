"""Tracks the time that remains of `train.time_limit`. Imports no TensorFlow."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

# An estimate of the time for calibration and export, which follow the last epoch.
_EXPORT_BASE_SECONDS = 1.0
_EXPORT_SECONDS_PER_PARAMETER = 1e-7
# A head phase gets at least this long even past the limit, because an untrained head makes the model useless.
MIN_HEAD_SECONDS = 3

Item = TypeVar("Item")


class TimeBudget:
    """A deadline `limit_seconds` after construction. With None, the remaining time is infinite."""

    def __init__(self, limit_seconds: float | None) -> None:
        self.is_limited = limit_seconds is not None
        self._deadline = time.monotonic() + (limit_seconds or math.inf)

    def get_remaining_seconds(self) -> float:
        """Returns the time until the deadline, which is negative once it has passed."""
        return self._deadline - time.monotonic()

    def deduct_seconds(self, seconds: float) -> None:
        """Accounts for time that is spent elsewhere, such as in an earlier, interrupted run."""
        self._deadline -= seconds

    def reserve_export_time(self, parameter_count: int) -> None:
        """Deducts the estimated time to calibrate and export a model with `parameter_count` parameters."""
        self.deduct_seconds(_EXPORT_BASE_SECONDS + _EXPORT_SECONDS_PER_PARAMETER * parameter_count)

    def iterate_within_budget(self, items: Iterable[Item], reserved_seconds: float) -> Iterator[Item]:
        """Yields the first of the lazily computed `items`, and then more while `reserved_seconds` would remain.

        Each item is assumed to take as long as the previous one.
        """
        previous_remaining_seconds = self.get_remaining_seconds()
        for item in items:
            yield item
            remaining_seconds = self.get_remaining_seconds()
            item_seconds = previous_remaining_seconds - remaining_seconds
            if self.is_limited and remaining_seconds - item_seconds < reserved_seconds:
                return
            previous_remaining_seconds = remaining_seconds
