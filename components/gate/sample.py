"""The sampling design of a set of test images: which of them are related, and how much each one counts."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from components.gate.hypothesis_tests import PairedBinaryTest, PairedScoreTest, PairedTest, compute_binomial_interval

# A pseudo-observation of this size has the variance of two errors.
ACCURACY_PSEUDO_GAIN = 2**0.5


@dataclass(frozen=True)
class Sample:
    """Computes means, intervals and paired tests from arrays that have one row for each of these images."""

    group_ids: np.ndarray  # Related images have the same id, and count as one independent observation.
    weights: np.ndarray  # The duplicates of one image share a total weight of 1.

    @classmethod
    def from_groups(cls, group_ids: np.ndarray) -> Self:
        """Returns a sample with no duplicates."""
        return cls(group_ids, np.ones(len(group_ids)))

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> Self:
        """Takes the columns `group` and `weight`."""
        return cls(table["group"].to_numpy(), table["weight"].to_numpy(float))

    @property
    def image_count(self) -> int:
        return len(self.group_ids)

    @property
    def group_count(self) -> int:
        return len(pd.unique(self.group_ids))

    def select_rows(self, mask: np.ndarray) -> Self:
        return type(self)(self.group_ids[mask], self.weights[mask])

    def compute_mean(self, values: np.ndarray) -> float:
        return float((self.weights * values).sum() / self.weights.sum())

    def compute_accuracy_interval(self, is_correct: np.ndarray, alpha: float) -> tuple[float, float]:
        """Returns the confidence interval of the accuracy, with `alpha` in each tail."""
        return compute_binomial_interval(is_correct, self.group_ids, self.weights, alpha)

    def build_score_test(self, gains: np.ndarray, pseudo_gain: float) -> PairedScoreTest:
        return PairedScoreTest.from_gains(gains, self.group_ids, self.weights, pseudo_gain)

    def build_accuracy_test(
        self, candidate_correct: np.ndarray, reference_correct: np.ndarray, alpha: float
    ) -> PairedTest:
        """Returns the exact test if every outcome is a boolean of weight 1, and otherwise the test of scores."""
        if reference_correct.dtype == bool and (self.weights == 1).all():
            return PairedBinaryTest.from_outcomes(candidate_correct, reference_correct, self.group_ids, alpha)
        return self.build_score_test(candidate_correct.astype(float) - reference_correct, ACCURACY_PSEUDO_GAIN)
