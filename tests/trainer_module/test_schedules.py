import math
from typing import get_args

import keras
import numpy as np
import pytest

from trainer_module.config import OptimizerConfig, PhaseConfig, TrainConfig
from trainer_module.schedules import SCHEDULES
from trainer_module.training.keras_schedule import KerasSchedule
from trainer_module.training.optimizers import build_optimizer

LEARNING_RATE = 0.1
EPOCH_COUNT = 8
STEPS_PER_EPOCH = 3
STEP_COUNT = EPOCH_COUNT * STEPS_PER_EPOCH
EXPECTED_MULTIPLIERS = {
    "constant": lambda epoch, step: 1,
    "standard": lambda epoch, step: 1 / (1 + LEARNING_RATE / EPOCH_COUNT * step),
    "step": lambda epoch, step: 0.25 ** ((1 + math.floor(epoch)) // 3),
    "linear": lambda epoch, step: 1 - epoch / EPOCH_COUNT,
    "polynomial": lambda epoch, step: (1 - epoch / EPOCH_COUNT) ** 5,
    "exponential": lambda epoch, step: 0.25 ** (epoch / 3),
    "inverse-time": lambda epoch, step: 1 / (1 + 0.1 * epoch),
    "piecewise": lambda epoch, step: [1, 1, 0.25, 0.0625][int(epoch // 2)],
    "cosine": lambda epoch, step: (1 + math.cos(math.pi * epoch / EPOCH_COUNT)) / 2,
    "one-cycle": lambda epoch, step: np.interp(epoch, [0, 2, 8], [0.04, 1, 0]),
    "plateau": lambda epoch, step: 1,
}


def build_schedule(kind, epochs=EPOCH_COUNT, **schedule_keys):
    schedule = {"kind": kind, "every": 3, **schedule_keys}
    return KerasSchedule(PhaseConfig(epochs=epochs, learning_rate=LEARNING_RATE, schedule=schedule), STEPS_PER_EPOCH)


@pytest.mark.parametrize("per_batch", [True, False])
@pytest.mark.parametrize("kind", SCHEDULES)
def test_sgd_step_size_matches_schedule_formula(kind, per_batch):
    optimizer = build_optimizer(TrainConfig(optimizer={"momentum": 0}), build_schedule(kind, per_batch=per_batch))
    weight = keras.Variable(0.0)
    for step in range(STEP_COUNT):
        reported_rate = float(optimizer.learning_rate)
        weight.assign(0.0)
        optimizer.apply([keras.ops.ones(())], [weight])
        epoch = step / STEPS_PER_EPOCH if per_batch else step // STEPS_PER_EPOCH
        expected_rate = LEARNING_RATE * EXPECTED_MULTIPLIERS[kind](epoch, step)
        assert -float(weight) == reported_rate == pytest.approx(expected_rate, rel=1e-4)


@pytest.mark.parametrize("kind", SCHEDULES)
def test_deserialized_schedule_applies_linear_warmup_before_decay(kind):
    warmup_steps = 2 * STEPS_PER_EPOCH
    serialized_schedule = keras.optimizers.schedules.serialize(build_schedule(kind, EPOCH_COUNT + 2, warmup_epochs=2))
    rates = keras.optimizers.schedules.deserialize(serialized_schedule)(np.arange(warmup_steps + STEP_COUNT))
    decay_rates = build_schedule(kind)(np.arange(STEP_COUNT))
    assert np.allclose(rates[:warmup_steps], decay_rates[0] * np.arange(1, warmup_steps + 1) / warmup_steps)
    assert np.allclose(rates[warmup_steps:], decay_rates)


@pytest.mark.parametrize("kind", get_args(OptimizerConfig.model_fields["kind"].annotation))
def test_every_optimizer_follows_schedule(kind):
    optimizer = build_optimizer(TrainConfig(optimizer={"kind": kind}), build_schedule("linear"))
    weight = keras.Variable(np.ones(2, np.float32))
    for _ in range(STEPS_PER_EPOCH):
        optimizer.apply([keras.ops.ones(2)], [weight])
    assert type(optimizer).__name__.lower().endswith(kind)
    assert float(optimizer.learning_rate) == pytest.approx(LEARNING_RATE * 7 / 8)
    assert weight.numpy().max() < 1


@pytest.mark.parametrize("nesterov", [False, True])
def test_scheduled_sgd_momentum_matches_keras(nesterov):
    optimizer = build_optimizer(TrainConfig(optimizer={"nesterov": nesterov}), build_schedule("linear"))
    reference_optimizer = keras.optimizers.SGD(build_schedule("linear"), momentum=0.9, nesterov=nesterov)
    weight = keras.Variable(np.ones(5, np.float32))
    reference_weight = keras.Variable(np.ones(5, np.float32))
    for gradient in np.random.default_rng(0).normal(size=(10, 5)).astype(np.float32):
        optimizer.apply([keras.ops.array(gradient)], [weight])
        reference_optimizer.apply([keras.ops.array(gradient)], [reference_weight])
    assert np.allclose(weight.numpy(), reference_weight.numpy(), atol=1e-6)


def test_plateau_reduces_rate_after_epochs_without_improvement():
    validation_losses = [1, 0.9, 0.95, 0.92, 0.91, 0.93, 0.5, 0.6]
    schedule = PhaseConfig(schedule={"kind": "plateau", "patience": 2, "factor": 0.5}).schedule
    scales = [schedule.compute_scale(validation_losses[:epoch_count]) for epoch_count in range(9)]
    assert scales == [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.25]
