"""Saves and restores a phase's state after its last completed epoch, in one file that is replaced atomically."""

from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
from pydantic import BaseModel

from trainer_module.errors import translate_read_errors
from trainer_module.training.summary import EpochSummary
from trainer_module.utils.files import open_atomic


class _CheckpointMetadata(BaseModel):
    """The JSON in the entry `history`. Cleanup identifies a checkpoint by this stored format."""

    epochs: list[EpochSummary]
    best_count: int  # The number of arrays in the best weights.


class Checkpoint:
    """An .npz file at `path` with the values of `variables`, the best weights and the phase's history."""

    def __init__(self, path: Path, variables: Sequence[keras.Variable]) -> None:
        self.path = path
        self.variables = variables

    def save(self, history: list[EpochSummary], best_weights: list[np.ndarray]) -> None:
        """Replaces the file. `best_weights` is empty without early stopping."""
        metadata = _CheckpointMetadata(epochs=history, best_count=len(best_weights))
        with open_atomic(self.path) as file:
            np.savez(file, *self.variables, *best_weights, history=metadata.model_dump_json())

    def restore(self) -> tuple[list[EpochSummary], list[np.ndarray]]:
        """Assigns `variables`, and returns the arguments of the last `save`. Without a file, both are empty.

        Raises:
            CorruptDataError: The file cannot be read.
        """
        if not self.path.exists():
            return [], []
        with (
            translate_read_errors(self.path, "Delete it, and the next run trains that phase again."),
            np.load(self.path) as arrays,
        ):
            metadata = _CheckpointMetadata.model_validate_json(str(arrays["history"]))
            for index, variable in enumerate(self.variables):
                variable.assign(arrays[f"arr_{index}"])
            best_weights = [arrays[f"arr_{len(self.variables) + index}"] for index in range(metadata.best_count)]
            return metadata.epochs, best_weights
