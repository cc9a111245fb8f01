from types import SimpleNamespace

import pytest

from trainer_module.utils.progress import Progress


@pytest.mark.parametrize("first_fraction", [0, 2e-8])
def test_remaining_time_excludes_slow_first_step(monkeypatch, first_fraction):
    """Under train.time_limit the completed fraction restarts near 0 after the first step, which includes tracing."""
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    messages = []
    monkeypatch.setattr("trainer_module.utils.progress.time", clock)
    monkeypatch.setattr("trainer_module.utils.console.print_message", messages.append)
    with Progress("Training", 1, 1e-8) as progress:
        clock.seconds = 40
        progress.advance(first_fraction - progress.completed)
        clock.seconds = 100
        progress.advance(0.25 - progress.completed)
    assert messages in (["  Training: 25%, 03:00 left"], ["  Training: 25%, 02:59 left"])
