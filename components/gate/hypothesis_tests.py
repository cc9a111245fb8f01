"""Paired hypothesis tests and confidence intervals for test images that may be correlated within groups.

A gain is the candidate's score minus the champion's, so a positive gain favors the candidate. All tests are one-sided.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import optimize, signal, special, stats

_POWER = 0.8


@dataclass(frozen=True)
class PairedBinaryTest:
    """Compares the accuracy of two models on the same images."""

    image_count: int
    candidate_only_correct: int
    champion_only_correct: int
    design_effect: float = 1
    group_gains: np.ndarray | None = None  # Each group's gain in correct predictions. None for independent images.

    @classmethod
    def from_outcomes(
        cls,
        candidate_correct: np.ndarray,
        champion_correct: np.ndarray,
        group_ids: np.ndarray | None = None,
        alpha: float = 0.05,
    ) -> Self:
        """Builds the test from a boolean for each model and image. `alpha` only affects the design effect."""
        image_count = len(candidate_correct)
        candidate_only_correct = int((candidate_correct & ~champion_correct).sum())
        champion_only_correct = int((champion_correct & ~candidate_correct).sum())
        group_indices, unique_ids = pd.factorize(np.array([]) if group_ids is None else group_ids)
        if len(unique_ids) in (0, image_count):
            return cls(image_count, candidate_only_correct, champion_only_correct)
        gains = candidate_correct.astype(float) - champion_correct
        return cls(
            image_count,
            candidate_only_correct,
            champion_only_correct,
            design_effect=compute_design_effect(gains, group_indices, np.ones(image_count), alpha),
            group_gains=np.bincount(group_indices, gains).astype(int),
        )

    @property
    def group_count(self) -> int:
        return self.image_count if self.group_gains is None else len(self.group_gains)

    @property
    def mean_gain(self) -> float:
        return (self.candidate_only_correct - self.champion_only_correct) / self.image_count

    def swap_models(self) -> Self:
        """Returns the test of the champion's gain over the candidate."""
        return replace(
            self,
            candidate_only_correct=self.champion_only_correct,
            champion_only_correct=self.candidate_only_correct,
            group_gains=None if self.group_gains is None else -self.group_gains,
        )

    def compute_p_value(self, null_gain: float = 0) -> float:
        """Returns the p-value for the alternative that the true gain in accuracy exceeds `null_gain`.

        At 0 this is McNemar's exact test, in which the images of a group change sides together. Elsewhere it is
        Tango's score test (1998), which SciPy lacks.
        """
        if null_gain:
            return float(special.ndtr(-self._compute_tango_statistic(null_gain)))
        if self.group_gains is not None:
            return compute_sign_flip_p_value(self.group_gains)
        discordant_count = self.candidate_only_correct + self.champion_only_correct
        return float(special.bdtrc(self.candidate_only_correct - 1, discordant_count, 0.5))

    def compute_lower_bound(self, alpha: float) -> float:
        """Returns the lower confidence bound of the gain at level 1 - `alpha`, by inverting Tango's test."""
        critical_value = -special.ndtri(alpha)
        if self._compute_tango_statistic(-1) <= critical_value:
            return -1.0
        return float(
            optimize.brentq(lambda gain: self._compute_tango_statistic(gain) - critical_value, -1, self.mean_gain)
        )

    def _compute_tango_statistic(self, null_gain: float) -> float:
        """Returns the z statistic, with the counts divided by the design effect and a continuity correction."""
        sample_size = self.image_count / self.design_effect
        win_count = self.candidate_only_correct / self.design_effect
        loss_count = self.champion_only_correct / self.design_effect
        # The maximum likelihood estimate of the loss rate under the null hypothesis is the root of a quadratic.
        linear_term = -win_count - loss_count + (2 * sample_size - win_count + loss_count) * null_gain
        discriminant = linear_term * linear_term + 8 * sample_size * loss_count * null_gain * (1 - null_gain)
        loss_rate = (math.sqrt(max(discriminant, 0)) - linear_term) / (4 * sample_size)
        variance = sample_size * (2 * loss_rate + null_gain * (1 - null_gain))
        return (win_count - loss_count - sample_size * null_gain - 0.5) / math.sqrt(max(variance, 1e-12))


@dataclass(frozen=True)
class PairedScoreTest:
    """Compares real-valued scores of two models on the same images. It has the interface of `PairedBinaryTest`."""

    image_count: int
    group_gains: np.ndarray  # The weighted sum of the gains in each group.
    group_sizes: np.ndarray  # The sum of the weights in each group.
    # The magnitude of one extra gain that is added to the sample, so that a few images that agree are not significant.
    pseudo_observation: float

    @classmethod
    def from_gains(cls, gains: np.ndarray, group_ids: np.ndarray, weights: np.ndarray, pseudo_gain: float) -> Self:
        """Builds the test from each image's gain. `pseudo_gain` is the pseudo-observation for a group of one image."""
        group_indices = pd.factorize(group_ids)[0]
        group_sizes = np.bincount(group_indices, weights)
        pseudo_observation = pseudo_gain * (group_sizes**2).sum() / weights.sum()
        return cls(len(gains), np.bincount(group_indices, weights * gains), group_sizes, pseudo_observation)

    @property
    def group_count(self) -> int:
        return len(self.group_sizes)

    @property
    def mean_gain(self) -> float:
        return float(self.group_gains.sum() / self.group_sizes.sum())

    @property
    def standard_error(self) -> float:
        residuals = self.group_gains - self.group_sizes * self.mean_gain
        return math.sqrt((residuals**2).sum() + self.pseudo_observation**2) / self.group_sizes.sum()

    @property
    def degrees_of_freedom(self) -> float:
        return max(self.group_sizes.sum() ** 2 / (self.group_sizes**2).sum() - 1, 1)

    def swap_models(self) -> Self:
        """Returns the test of the champion's gain over the candidate."""
        return replace(self, group_gains=-self.group_gains)

    def compute_p_value(self, null_gain: float = 0) -> float:
        """Returns the p-value for the alternative that the true mean gain exceeds `null_gain`.

        At 0 this is a sign-flip permutation test on the groups. Elsewhere it is Student's t-test on the groups.
        """
        if null_gain:
            return float(special.stdtr(self.degrees_of_freedom, (null_gain - self.mean_gain) / self.standard_error))
        magnitudes = np.append(np.abs(self.group_gains[self.group_gains != 0]), self.pseudo_observation)
        continuity_correction = magnitudes.min()
        return _approximate_tail_probability(magnitudes, self.group_gains.sum() - continuity_correction)

    def compute_lower_bound(self, alpha: float) -> float:
        """Returns the lower confidence bound of the mean gain at level 1 - `alpha`."""
        return float(self.mean_gain + special.stdtrit(self.degrees_of_freedom, alpha) * self.standard_error)


PairedTest = PairedBinaryTest | PairedScoreTest


def compute_detectable_effect(standard_error: float, alpha: float) -> float:
    """Returns the minimum effect that a one-sided z-test at level `alpha` detects with 80% power."""
    return float((special.ndtri(_POWER) - special.ndtri(alpha)) * standard_error)


def compute_fisher_p_value(event_count: int, sample_size: int, reference_count: int, reference_size: int) -> float:
    """Returns the p-value of Fisher's exact test that the event rate is higher in the sample than in the reference."""
    contingency_table = [[event_count, sample_size - event_count], [reference_count, reference_size - reference_count]]
    return float(stats.fisher_exact(contingency_table, alternative="greater").pvalue)


def compute_binomial_interval(
    is_correct: np.ndarray, group_ids: np.ndarray, weights: np.ndarray, alpha: float
) -> tuple[float, float]:
    """Returns the Clopper-Pearson interval of the accuracy, with `alpha` in each tail.

    The counts are divided by the design effect, so they need not be integers, as `scipy.stats.binomtest` requires.
    """
    design_effect = compute_design_effect(is_correct.astype(float), group_ids, weights, alpha)
    correct_count = weights[is_correct].sum() / design_effect
    error_count = weights[~is_correct].sum() / design_effect
    lower_bound = stats.beta.ppf(alpha, correct_count, error_count + 1) if correct_count else 0
    upper_bound = stats.beta.isf(alpha, correct_count + 1, error_count) if error_count else 1
    return float(lower_bound), float(upper_bound)


def compute_design_effect(values: np.ndarray, group_ids: np.ndarray, weights: np.ndarray, alpha: float) -> float:
    """Returns the number of these images that estimate the mean of `values` as well as one independent image.

    This is the variance of the mean with groups as samples, divided by its variance with images as samples
    (Kish, 1965). Two perfectly correlated pseudo-groups of typical size are added, so that when `values` barely
    varies, a group counts as exactly one image. An image counts as the fraction of one that `weights` gives.
    """
    group_indices = pd.factorize(group_ids)[0]
    group_sizes = np.bincount(group_indices, weights)
    typical_size = max((group_sizes**2).sum() / weights.sum(), 1)
    if len(group_sizes) == 1 or typical_size == 1:
        return float(typical_size)
    residuals = values - np.average(values, weights=weights)
    group_variance = (np.bincount(group_indices, weights * residuals) ** 2).sum() + 2 * typical_size**2
    image_variance = (weights * residuals**2).sum() + 2 * typical_size
    # The variance is itself an estimate, from few groups if they are large. Student's t corrects for that.
    group_count = max(weights.sum() / typical_size, 2)
    quantile_ratio = stats.t.isf(alpha, group_count - 1) / stats.norm.isf(alpha)
    small_sample_factor = group_count / (group_count - 1) * quantile_ratio**2
    return float(np.clip(group_variance / image_variance * small_sample_factor, 1, typical_size))


def compute_sign_flip_p_value(group_gains: np.ndarray) -> float:
    """Returns the exact probability of a total gain at least this large if each integer gain has a random sign.

    For groups of one image, this is McNemar's exact test.
    """
    distribution = np.ones(1)  # Of the sum of the positive gains.
    magnitudes, counts = np.unique(np.abs(group_gains[group_gains != 0]), return_counts=True)
    for magnitude, count in zip(magnitudes, counts, strict=True):
        term_distribution = np.zeros(magnitude * count + 1)
        term_distribution[::magnitude] = stats.binom.pmf(np.arange(count + 1), count, 0.5)
        distribution = signal.convolve(distribution, term_distribution)
    observed_sum = group_gains[group_gains > 0].sum()
    return float(np.clip(distribution[observed_sum:].sum(), 0, 1))


def _approximate_tail_probability(magnitudes: np.ndarray, total: float) -> float:
    """Returns the probability that the sum of `magnitudes` with random signs is at least `total`.

    The saddlepoint approximation (Barndorff-Nielsen, 1986), unlike the normal one, is accurate far into the tail.
    """
    standard_deviation = math.sqrt((magnitudes**2).sum())
    z_score = total / standard_deviation
    if z_score > 1:
        z_score = _adjust_z_score(magnitudes / standard_deviation, z_score)
    return math.erfc(z_score / math.sqrt(2)) / 2


def _adjust_z_score(magnitudes: np.ndarray, z_score: float) -> float:
    """Returns Barndorff-Nielsen's r* statistic. `magnitudes` must have unit norm."""
    saddlepoint = optimize.brentq(lambda x: magnitudes @ np.tanh(x * magnitudes) - z_score, 0, 1e9, rtol=1e-6)
    cumulant = (np.logaddexp(saddlepoint * magnitudes, -saddlepoint * magnitudes) - math.log(2)).sum()
    signed_root = math.sqrt(2 * (saddlepoint * z_score - cumulant))
    curvature = magnitudes**2 @ (1 - np.tanh(saddlepoint * magnitudes) ** 2)
    return signed_root + math.log(saddlepoint * math.sqrt(curvature) / signed_root) / signed_root
