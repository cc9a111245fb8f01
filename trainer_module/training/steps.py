"""Runs a compiled model's training steps. Keras 3's `fit` fails under MultiWorkerMirroredStrategy."""

from collections.abc import Iterator

import keras
import tensorflow as tf


class StepRunner:
    """Traces `model.train_step` once, for every epoch of a phase."""

    def __init__(self, model: keras.Model, strategy: tf.distribute.Strategy) -> None:
        self._model = model
        self._strategy = strategy
        self._run_step = tf.function(self._train_on_batch, autograph=False)

    def iterate_steps(self, dataset: tf.data.Dataset, step_count: int) -> Iterator[dict[str, float]]:
        """Trains on each batch, and yields the metrics since the first. All workers yield the same values."""
        is_first_call = not self._run_step.experimental_get_tracing_count()
        if is_first_call and isinstance(self._strategy, tf.distribute.MirroredStrategy):
            # This only builds the metrics, whose variables cannot be created inside a step on several local devices.
            self._model.fit(dataset, epochs=0, shuffle=False, verbose=0)
        self._model.reset_metrics()
        batches = iter(self._strategy.experimental_distribute_dataset(dataset))
        for _ in range(step_count):
            yield {name: float(value) for name, value in self._run_step(next(batches)).items()}

    def _train_on_batch(self, batch: tuple[tf.Tensor, ...]) -> dict[str, tf.Tensor]:
        metrics = self._strategy.run(self._model.train_step, (batch,))
        return {name: self._strategy.reduce("MEAN", value, axis=None) for name, value in metrics.items()}
