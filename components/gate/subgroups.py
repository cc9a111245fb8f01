"""Compares the models on each class, each slice and the recent images, so that an overall gain cannot hide a loss."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from components.gate.comparison import ModelComparison, summarize_test
from components.gate.hypothesis_tests import PairedTest
from components.gate.schemas import Comparison

RECENT_IMAGES_NAME = "recent images"
_MIN_RECENT_GROUPS = 40
_MAX_EXTENDED_RECENT_GROUPS = 2 * _MIN_RECENT_GROUPS
_MIN_ZERO_ACCURACY_IMAGES = 20


@dataclass(frozen=True)
class Regression:
    """A significant loss of more than gate.tolerance on one subgroup."""

    comparison: Comparison  # Its `champion` is the score of the reference.
    is_cumulative: bool  # The reference is the class's best earlier releases, and not the champion.


@dataclass(frozen=True)
class SubgroupComparisons:
    comparisons: list[Comparison]  # With the champion, for each class and slice.
    recent: Comparison | None  # None if all the test images arrived together.
    regressions: list[Regression]  # The worst is first.
    history_reset_mask: np.ndarray  # The compared images of the classes whose earlier releases no longer matter.

    @property
    def has_zero_accuracy_regression(self) -> bool:
        return any(regression.comparison.candidate == 0 for regression in self.regressions)


def compare_subgroups(comparison: ModelComparison) -> SubgroupComparisons:
    """Tests each subgroup for a loss against the champion or, for a class, against its best releases."""
    class_masks = {
        f"class {name}": comparison.label_indices == index for index, name in enumerate(comparison.shared_classes)
    }
    slice_masks = {f"slice {name}": mask[comparison.row_mask] for name, mask in comparison.inputs.slice_masks.items()}
    masks = {name: mask for name, mask in (class_masks | slice_masks).items() if mask.any()}
    corrected_alpha = comparison.config.alpha / len(masks)
    subgroups = [
        _Subgroup(comparison, name, mask, corrected_alpha, name in class_masks) for name, mask in masks.items()
    ]
    summaries = [subgroup.summarize() for subgroup in subgroups]

    history_reset_mask = np.zeros(len(comparison.label_indices), bool)
    for subgroup in subgroups:
        if subgroup.is_class and (subgroup.has_intended_loss or subgroup.has_large_gain()):
            history_reset_mask |= subgroup.mask

    recent_summary = None
    recent_mask = select_recent_images(comparison.inputs.arrivals[comparison.row_mask], comparison.sample.group_ids)
    if not recent_mask.all():
        subgroups.append(_Subgroup(comparison, RECENT_IMAGES_NAME, recent_mask, None, is_class=False))
        recent_summary = subgroups[-1].summarize()

    regressions = [regression for subgroup in subgroups if (regression := subgroup.find_regression())]
    regressions.sort(key=lambda regression: regression.comparison.candidate - regression.comparison.champion)
    return SubgroupComparisons(summaries, recent_summary, regressions, history_reset_mask)


def select_recent_images(arrivals: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Returns a mask of the newest batch, which small earlier batches extend to _MIN_RECENT_GROUPS groups.

    `arrivals` is the batch number of each image. The oldest batch is included only if there is no other.
    """
    batches = np.unique(arrivals)[::-1]
    recent_mask = arrivals == batches[0]
    for batch in batches[1:-1]:
        extended_mask = arrivals >= batch
        is_large_enough = len(pd.unique(group_ids[recent_mask])) >= _MIN_RECENT_GROUPS
        if is_large_enough or len(pd.unique(group_ids[extended_mask])) > _MAX_EXTENDED_RECENT_GROUPS:
            break
        recent_mask = extended_mask
    return recent_mask


class _Subgroup:
    """The models' outcomes on the compared images in `mask`.

    `corrected_alpha` is the significance level for one of many subgroups. It is None for the recent images, which are
    a single hypothesis that is stated in advance.
    """

    def __init__(
        self, comparison: ModelComparison, name: str, mask: np.ndarray, corrected_alpha: float | None, is_class: bool
    ) -> None:
        self.mask = mask
        self.is_class = is_class
        self._name = name
        self._corrected_alpha = corrected_alpha
        self._config = comparison.config
        self._sample = comparison.sample.select_rows(mask)
        self._candidate_correct = comparison.candidate_correct[mask]
        self._champion_correct = comparison.champion_correct[mask]
        self._best_correct = comparison.history.best_correct[mask]
        self._candidate_score = self._sample.compute_mean(self._candidate_correct)
        self._champion_score = self._sample.compute_mean(self._champion_correct)
        self._relabeled_champion_score = self._sample.compute_mean(comparison.relabeled_champion_correct[mask])
        self._champion_test = self._build_test(self._champion_correct)

        # The user asked for a loss that comes from the decision rule or from a new class.
        decision_loss = self._champion_score - self._relabeled_champion_score
        new_class_loss = self._sample.compute_mean(self._champion_correct & comparison.predicts_new_class[mask])
        min_intended_loss = 0 if comparison.context.has_champion_weights else self._config.tolerance
        self.has_intended_loss = decision_loss + new_class_loss > min_intended_loss

    def summarize(self) -> Comparison:
        return self._summarize_test(self._champion_test, self._champion_score)

    def has_large_gain(self) -> bool:
        """Returns whether the candidate is significantly more than gate.tolerance above the best releases."""
        tolerance = self._config.tolerance
        if self._candidate_score - self._sample.compute_mean(self._best_correct) <= tolerance:
            return False
        return self._build_test(self._best_correct).compute_p_value(tolerance) <= (self._corrected_alpha or 0)

    def find_regression(self) -> Regression | None:
        """A candidate that matches the champion never regresses, so no subgroup can block every candidate."""
        if self._candidate_score >= self._champion_score:
            return None
        tolerance = self._config.tolerance
        if self.has_intended_loss and self._relabeled_champion_score - self._candidate_score <= tolerance:
            return None
        if self._is_loss_significant(self._champion_test, self._corrected_alpha) or self._has_dropped_to_zero():
            return Regression(self.summarize(), is_cumulative=False)

        best_score = self._sample.compute_mean(self._best_correct)
        if not self.is_class or self.has_intended_loss or best_score <= self._champion_score:
            return None
        best_test = self._build_test(self._best_correct)
        # A class on which the champion is already behind is a hypothesis that is stated in advance.
        is_champion_behind = best_score - self._champion_score > tolerance
        if self._is_loss_significant(best_test, None if is_champion_behind else self._corrected_alpha):
            return Regression(self._summarize_test(best_test, best_score), is_cumulative=True)
        return None

    def _is_loss_significant(self, test: PairedTest, corrected_alpha: float | None) -> bool:
        """The loss must exceed gate.tolerance: significantly with `corrected_alpha`, and otherwise as an estimate."""
        if -test.mean_gain <= self._config.tolerance:
            return False
        if corrected_alpha is None:
            return test.swap_models().compute_p_value() <= self._config.alpha
        return test.swap_models().compute_p_value(self._config.tolerance) <= corrected_alpha

    def _has_dropped_to_zero(self) -> bool:
        """Among 100 classes, the Bonferroni correction would let the recall of a small one drop to 0 undetected."""
        has_enough_images = self._sample.image_count >= _MIN_ZERO_ACCURACY_IMAGES
        return self._candidate_score == 0 and has_enough_images and self._is_loss_significant(self._champion_test, None)

    def _build_test(self, reference_correct: np.ndarray) -> PairedTest:
        return self._sample.build_accuracy_test(self._candidate_correct, reference_correct, self._config.alpha)

    def _summarize_test(self, test: PairedTest, reference_score: float) -> Comparison:
        return summarize_test(self._name, test, self._candidate_score, reference_score, self._config.alpha)
