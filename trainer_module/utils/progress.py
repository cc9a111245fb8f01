"""Reports the completed fraction and the estimated remaining time of a long operation."""

import time
from typing import Self

from tqdm import tqdm

from trainer_module.utils import console

_LOG_INTERVAL_SECONDS = 30


class Progress:
    """A progress bar on a terminal. On other streams, such as a pod's log, it prints a line periodically.

    Attributes:
        title: The text before the bar.
        total: The total amount of work, in any unit.
        done: The completed amount of work, in the same unit.
    """

    def __init__(self, title: str, total: float, done: float = 0) -> None:
        self.title = title
        self.total = total
        self.completed = done
        self._start_time = time.monotonic()
        self._last_log_time = self._start_time
        self._initial_amount = done
        self._has_advanced = False
        stream = console.get_stream()
        self._bar = tqdm(
            total=total,
            initial=done,
            file=stream,
            leave=False,
            delay=0.5,
            disable=not stream.isatty(),
            dynamic_ncols=True,
            bar_format="  {desc}{percentage:3.0f}%|{bar}| {remaining} left{postfix}",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._bar.close()

    def advance(self, amount: float = 1, postfix: str = "") -> None:
        """Adds `amount` to `done`, which never decreases or exceeds `total`, and shows `postfix` after the bar."""
        amount = max(min(amount, self.total - self.completed), 0)
        self.completed += amount
        if not self._has_advanced:  # The first step includes startup costs, such as tracing, so the rate excludes it.
            self._has_advanced = True
            self._start_time = time.monotonic()
            self._initial_amount = self.completed
            self._bar.unpause()
        self._bar.set_description(self.title, refresh=False)
        self._bar.set_postfix_str(postfix, refresh=False)
        self._bar.update(amount)
        if self._bar.disable:
            self._log_progress_if_due()

    def print_message(self, message: str) -> None:
        """Prints `message` above the bar."""
        self._bar.clear()
        console.print_message(message)
        self._last_log_time = time.monotonic()

    def _log_progress_if_due(self) -> None:
        current_time = time.monotonic()
        timed_amount = self.completed - self._initial_amount
        if not timed_amount or current_time - self._last_log_time <= _LOG_INTERVAL_SECONDS:
            return
        remaining_seconds = (current_time - self._start_time) * (self.total - self.completed) / timed_amount
        remaining_time = tqdm.format_interval(remaining_seconds)
        self.print_message(f"  {self.title}: {self.completed / self.total:.0%}, {remaining_time} left")
