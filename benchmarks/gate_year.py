"""Simulates years of nightly runs through the whole gate, with synthetic models whose true accuracy is known."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import loky
import numpy as np
import pandas as pd

from benchmarks.measure import BenchmarkConfig, BenchmarkResults
from tests.components.gate.nightly_gate import NightlyGate, SyntheticTask

NIGHT_COUNT = 365
DRAW_COUNT = 20
TEST_IMAGE_COUNTS = (200, 500, 2000)  # On the first night. The data doubles over the year.
INITIAL_ACCURACY = 0.85
GAIN_PER_DOUBLING = 0.02
TRAINING_NOISE = 0.003  # The standard deviation of a model's true accuracy.
YEARLY_DRIFT = 0.15  # The accuracy that a model loses on images that are one year newer than itself.
CHANGED_RECIPE = {"config_changes": ("train.epochs",)}


def _create_growing_task(seed: int, test_image_count: int, class_count: int = 2) -> SyntheticTask:
    test_counts = test_image_count * (1 + np.arange(NIGHT_COUNT + 1) / NIGHT_COUNT)
    return SyntheticTask(np.random.default_rng([test_image_count, seed]), test_counts, class_count)


def simulate_year(seed: int, test_image_count: int, yearly_drift: float) -> dict[str, float]:
    """Returns the mean regret in points against an oracle that always serves the best model so far.

    A recipe that is changed once and kept differs from the champion's only until the next release. Those nights are
    gated both ways: if no status differs, the whole year is the same.
    """
    task = _create_growing_task(seed, test_image_count)
    nights = np.arange(NIGHT_COUNT + 1)
    accuracies = INITIAL_ACCURACY + GAIN_PER_DOUBLING * np.log2(1 + nights / NIGHT_COUNT)
    accuracies += task.rng.normal(0, TRAINING_NOISE, len(nights))

    def train_model(night: int) -> Any:
        ages = np.maximum(task.stream.arrival_nights - night, 0) / NIGHT_COUNT
        return task.sample_model(accuracies[night] - yearly_drift * ages)

    gate = NightlyGate(task.stream, train_model(0))
    serving_nights = [0]
    is_held = [False]
    difference_count = 0
    for night in nights[1:]:
        candidate = train_model(night)
        previous_gate = copy.copy(gate)
        verdict = gate.submit(candidate, night).verdict
        if serving_nights[-1] == 0:
            difference_count += (
                previous_gate.submit(candidate, night, **CHANGED_RECIPE).verdict.status != verdict.status
            )
        serving_nights.append(night if verdict.status == "passed" else serving_nights[-1])
        is_held.append(bool(verdict.holds))

    # Every model loses the same accuracy each night, so differences in this value never change.
    qualities = accuracies + yearly_drift * nights / NIGHT_COUNT
    oracle_qualities = np.maximum.accumulate(qualities)
    return {
        "regret": 100 * (oracle_qualities - qualities[serving_nights]).mean(),
        "regret without a gate": 100 * (oracle_qualities - qualities).mean(),
        "releases": len(set(serving_nights)) - 1,
        "holds": (np.diff(np.array(is_held, int)) > 0).sum(),
        "held nights": sum(is_held),
        "statuses that a changed recipe alters": difference_count,
    }


def simulate_worse_candidates(seed: int, test_image_count: int) -> dict[str, float]:
    """Returns whether any of a year's candidates is released, when each is 3 points worse than the champion."""
    task = _create_growing_task(seed, test_image_count)
    gate = NightlyGate(task.stream, task.sample_model(INITIAL_ACCURACY))
    results = (gate.submit(task.sample_model(INITIAL_ACCURACY - 0.03), night) for night in range(1, NIGHT_COUNT + 1))
    return {"a worse model ships": any(result.verdict.status == "passed" for result in results)}


def simulate_class_decay(seed: int, test_image_count: int) -> dict[str, float]:
    """One of five classes falls from 83% to 29% recall over the year, while the others rise to compensate."""
    task = _create_growing_task(seed, test_image_count, class_count=5)
    recalls = np.linspace(0.83, 0.29, NIGHT_COUNT + 1)

    def train_model(night: int) -> Any:
        other_recall = recalls[0] + (recalls[0] - recalls[night]) / 4
        return task.sample_model(np.where(task.label_indices == 0, recalls[night], other_recall))

    gate = NightlyGate(task.stream, train_model(0))
    serving_night = 0
    for night in range(1, NIGHT_COUNT + 1):
        if gate.submit(train_model(night), night).verdict.status == "passed":
            serving_night = night
    class_size = (task.stream.is_test & (task.label_indices == 0) & (task.stream.arrival_nights == 0)).sum()
    return {
        "recall lost": 100 * (recalls[0] - recalls[serving_night]),
        "95% sampling error": 196 * (recalls[0] * (1 - recalls[0]) / class_size) ** 0.5,
    }


def simulate_recent_regression(seed: int) -> dict[str, float]:
    """Returns whether a candidate is released that is 30 points worse on the newest 40 of 2,000 test images."""
    task = SyntheticTask(np.random.default_rng(seed), [1960, 2000])
    gate = NightlyGate(task.stream, task.sample_model(INITIAL_ACCURACY))
    candidate = task.sample_model(INITIAL_ACCURACY - 0.3 * task.stream.arrival_nights)
    return {"worse on the newest 40 ships": gate.submit(candidate, 1).verdict.status == "passed"}


def simulate_coin_flips(seed: int, test_image_count: int) -> dict[str, float]:
    """Returns whether any of 30 first models that guess is released."""
    task = _create_growing_task(seed, test_image_count)
    gate = NightlyGate(task.stream, None)
    for night in range(30):
        guesses = task.rng.random(len(task.label_indices)) < 0.5
        candidate = task.sample_model(np.where(guesses, 1 - 1e-9, 1e-9))
        # The calibration check is off, because it would reject these confident guesses for another reason.
        if gate.submit(candidate, night, is_calibrated=False).verdict.status == "passed":
            return {"a coin flip ships": True}
    return {"a coin flip ships": False}


def _average_draws(simulate: Callable[[int], dict[str, float]], draw_count: int = DRAW_COUNT) -> dict[str, float]:
    executor = loky.get_reusable_executor(env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})
    return pd.DataFrame(executor.map(simulate, range(draw_count))).mean().round(3).to_dict()


def measure_yearly_regret(config: BenchmarkConfig) -> BenchmarkResults:
    """Yields the regret and the number of holds, with and without drift."""
    for yearly_drift in (0, YEARLY_DRIFT):
        for test_image_count in TEST_IMAGE_COUNTS:
            simulate = partial(simulate_year, test_image_count=test_image_count, yearly_drift=yearly_drift)
            yield {"test_image_count": test_image_count, "yearly_drift": yearly_drift} | _average_draws(simulate)


def measure_bad_releases(config: BenchmarkConfig) -> BenchmarkResults:
    """Yields how often, or how far, a bad model gets past the gate."""
    yield _average_draws(simulate_recent_regression, 400)
    for test_image_count in TEST_IMAGE_COUNTS:
        simulate = partial(simulate_coin_flips, test_image_count=test_image_count)
        yield {"test_image_count": test_image_count} | _average_draws(simulate, 200)
    for test_image_count in TEST_IMAGE_COUNTS:
        result: dict[str, float] = {"test_image_count": test_image_count}
        draw_count = 100 if test_image_count == 500 else DRAW_COUNT  # That rate is near its target.
        result |= _average_draws(partial(simulate_worse_candidates, test_image_count=test_image_count), draw_count)
        yield result | _average_draws(partial(simulate_class_decay, test_image_count=test_image_count))
