"""The learning-rate range test: trains briefly with an exponentially increasing rate, and records the loss."""

import itertools
import math

import keras
import numpy as np
from scipy import ndimage

from trainer_module.training.context import TrainingContext, TrainingJob
from trainer_module.training.optimizers import compile_model
from trainer_module.training.phase import build_phase

MIN_LEARNING_RATE = 1e-6
MAX_LEARNING_RATE = 10.0
# The test stops when the loss exceeds this multiple of the first loss.
_DIVERGENCE_FACTOR = 4


def run_range_test(job: TrainingJob, step_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Trains the job's first phase for `step_count` batches, or until it diverges.

    Returns:
        The learning rate of each step, and the smoothed training loss at each.
    """
    context = TrainingContext(job)
    with context.use_fast_kernels():
        learning_rates, losses = _measure_losses(context, step_count)
    return np.array(learning_rates), ndimage.gaussian_filter1d(np.array(losses), step_count / 50, mode="nearest")


def _measure_losses(context: TrainingContext, step_count: int) -> tuple[list[float], list[float]]:
    setup = build_phase(context, context.config.phases[0])
    schedule = keras.optimizers.schedules.ExponentialDecay(
        MIN_LEARNING_RATE, step_count - 1, MAX_LEARNING_RATE / MIN_LEARNING_RATE
    )
    with context.strategy.scope():
        compile_model(setup.model, context.config, schedule)
    batches = itertools.chain.from_iterable(map(setup.sampler.build_epoch_dataset, itertools.count()))
    learning_rates: list[float] = []
    losses: list[float] = []
    for batch in itertools.islice(batches, step_count):
        learning_rate = float(setup.model.optimizer.learning_rate)
        setup.model.reset_metrics()
        loss = setup.model.train_on_batch(*batch, return_dict=True)["cross_entropy"]
        if not math.isfinite(loss) or (losses and loss > _DIVERGENCE_FACTOR * losses[0]):
            break
        learning_rates.append(learning_rate)
        losses.append(loss)
    return learning_rates, losses


def suggest_learning_rate(learning_rates: np.ndarray, losses: np.ndarray) -> float:
    """Returns a tenth of the rate with the lowest loss, because training is already unstable at that rate."""
    return float(learning_rates[np.argmin(losses)] / 10)
