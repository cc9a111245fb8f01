"""The results of earlier releases on each test image, so that small regressions cannot accumulate.

Each release stores them in its label snapshot, and the gate updates them when a candidate passes. No earlier model has
to be kept or run. In every array, NaN marks an image that has no history: the champion is then the reference.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

# The weight of the newest release in `average_correct`. The maximum over single releases would be the luckiest one,
# which no later candidate could match on every class.
_NEWEST_RELEASE_WEIGHT = 1 / 3
# The stored name of each field, in the order of the fields.
_COLUMNS = ("shortfall", "average_correct", "best_correct")


@dataclass(frozen=True)
class ReleaseHistory:
    """Every array has one row for each test image."""

    brier_regression: np.ndarray  # The champion's Brier score minus that of the best release.
    average_correct: np.ndarray  # The exponential moving average of whether the releases were correct.
    best_correct: np.ndarray  # `average_correct` when its mean over the image's class was highest.

    @classmethod
    def create_empty(cls, image_count: int) -> Self:
        return cls(*np.full((len(_COLUMNS), image_count), np.nan))

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> Self:
        """Reads the stored columns. A missing one gives NaN."""
        return cls(*table.reindex(columns=list(_COLUMNS)).to_numpy(float).T)

    def to_table(self) -> pd.DataFrame:
        return pd.DataFrame(dict(zip(_COLUMNS, self._stack_fields(), strict=True)), dtype=np.float32)

    def select_rows(self, mask: np.ndarray) -> Self:
        return type(self)(*self._stack_fields()[:, mask])

    def expand_rows(self, mask: np.ndarray) -> Self:
        """Inverts `select_rows`. The rows outside `mask` have no history."""
        fields = np.full((len(_COLUMNS), len(mask)), np.nan)
        fields[:, mask] = self._stack_fields()
        return type(self)(*fields)

    def fill_missing(self, champion_correct: np.ndarray) -> Self:
        """Gives an image with no history the champion's outcome, and the mean regression of the other images."""
        is_known = ~np.isnan(self.brier_regression)
        mean_regression = self.brier_regression[is_known].mean() if is_known.any() else 0
        return type(self)(
            np.where(is_known, self.brier_regression, mean_regression),
            np.where(np.isnan(self.average_correct), champion_correct, self.average_correct),
            np.where(np.isnan(self.best_correct), champion_correct, self.best_correct),
        )

    def add_release(
        self,
        brier_regression: np.ndarray,
        is_correct: np.ndarray,
        label_indices: np.ndarray,
        weights: np.ndarray,
        reset_mask: np.ndarray,
    ) -> Self:
        """Returns the history after a release. This one must have no missing values.

        Args:
            brier_regression: The new release's.
            is_correct: Whether the new release is correct on each image.
            label_indices: The class of each image.
            weights: The weight of each image.
            reset_mask: The images of the classes for which the new release replaces all earlier ones.
        """
        average_correct = self.average_correct + _NEWEST_RELEASE_WEIGHT * (is_correct - self.average_correct)
        average_correct = np.where(reset_mask, is_correct, average_correct)
        class_gains = np.bincount(label_indices, weights * (average_correct - self.best_correct))
        is_new_best = reset_mask | (class_gains >= 0)[label_indices]
        return type(self)(brier_regression, average_correct, np.where(is_new_best, average_correct, self.best_correct))

    def _stack_fields(self) -> np.ndarray:
        return np.stack([self.brier_regression, self.average_correct, self.best_correct])
