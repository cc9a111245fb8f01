from types import SimpleNamespace

import pytest

from trainer_module.training import phase_progress, time_budget
from trainer_module.training.phase_progress import PhaseProgress
from trainer_module.training.time_budget import MIN_HEAD_SECONDS, TimeBudget


@pytest.fixture
def clock(monkeypatch):
    """Replaces `time.monotonic` with `clock.seconds`."""
    fake_clock = SimpleNamespace(seconds=100.0, monotonic=lambda: fake_clock.seconds)
    monkeypatch.setattr(phase_progress, "time", fake_clock)
    monkeypatch.setattr(time_budget, "time", fake_clock)
    return fake_clock


def count_steps_until_complete(progress, clock):
    """Takes steps of one second. The first step's second is not charged to the schedule, but is to the budget."""
    while progress.completed_fraction < 1:
        clock.seconds += 1
        progress.record_step()
    return progress.completed_steps


@pytest.mark.parametrize(
    ("limit_seconds", "options", "expected_steps"),
    [
        pytest.param(None, {}, 12, id="no limit"),
        pytest.param(40, {}, 40, id="last phase takes all the time"),
        pytest.param(40, {"validation_steps": 10}, 36, id="validation time is reserved"),
        pytest.param(40, {"is_last": False}, 12, id="earlier phase keeps its epochs"),
        pytest.param(16, {"is_last": False}, 8, id="earlier phase gets half of the time"),
        pytest.param(40, {"is_head": True}, 12, id="head phase keeps its epochs"),
        pytest.param(0.01, {"is_head": True}, MIN_HEAD_SECONDS + 1, id="head phase has a minimum"),
        pytest.param(40, {"completed_epochs": 1, "elapsed_seconds": 30}, 4 + 10, id="restored time counts"),
    ],
)
def test_phase_completes_after_the_expected_steps(clock, limit_seconds, options, expected_steps):
    progress = PhaseProgress(TimeBudget(limit_seconds), epoch_count=3, steps_per_epoch=4, **options)
    assert count_steps_until_complete(progress, clock) == expected_steps


def test_is_finished_requires_one_epoch_past_the_deadline(clock):
    progress = PhaseProgress(TimeBudget(5), epoch_count=3, steps_per_epoch=4)
    clock.seconds += 60
    assert not progress.is_finished(0)
    assert progress.is_finished(1)


def test_iterate_within_budget_stops_before_the_reserved_time(clock):
    def generate_items():
        for index in range(10):
            clock.seconds += 2
            yield index

    assert list(TimeBudget(10).iterate_within_budget(generate_items(), reserved_seconds=3)) == [0, 1, 2]
    assert list(TimeBudget(1).iterate_within_budget(generate_items(), reserved_seconds=3)) == [0]
    assert len(list(TimeBudget(None).iterate_within_budget(generate_items(), reserved_seconds=3))) == 10
