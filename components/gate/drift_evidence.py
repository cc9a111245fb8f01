"""Distinguishes drift from wrong labels, in the batches on which the champion errs too often.

Mislabeled images look like other images of their true class. A candidate can therefore agree with their labels only as
often as it gives those labels to that class. After drift, it corrects the champion at no such cost. The other images
must include some from the same batch, or the candidate may only have learned to recognize the batch. And drift must
affect several classes, because foreign images under one label can also be learned at no cost.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from components.gate.inputs import HeldOutImages
from components.gate.label_batches import SuspectBatch

# An equally good model corrects about this fraction of the champion's errors, from training noise alone.
_CHANCE_CORRECTION_RATE = 0.3
_MAX_UNEXPLAINED_CORRECTION_RATE = 0.2
# A class is missing from a batch that has significantly few of its images, and under this fraction of the usual share.
_MAX_MISSING_CLASS_FRACTION = 0.2
_MIN_DRIFTED_CLASS_FRACTION = 1 / 3
_MIN_KOLMOGOROV_DISTANCE = 0.1
_MIN_OLD_IMAGES = 5
# Swapped classes leave the champion with almost no recall on them. Drift does not, on a class that it often predicts.
_MIN_UNSWAPPED_RECALL = 0.3
# A suspect batch is tested again with each night's candidate.
_ALPHA_FRACTION = 0.1


@dataclass(frozen=True)
class Corrections:
    """The candidate's results on groups of new test images that the champion misclassifies."""

    disputed_count: int
    corrected_count: int
    expected_rate: float  # How often it gives the same labels to images of the classes that the champion predicts.

    @property
    def rate(self) -> float:
        return self.corrected_count / max(self.disputed_count, 1)

    @property
    def net_rate(self) -> float:
        return self.rate - self.expected_rate


def explain_by_drift(
    images: HeldOutImages, batches: list[SuspectBatch], alpha: float
) -> tuple[Corrections | None, list[SuspectBatch]]:
    """Returns the evidence of drift, or None if there is none, and the batches that remain suspect."""
    if not batches:
        return None, []
    unverifiable_batches: list[SuspectBatch] = []
    verifiable_batches: list[SuspectBatch] = []
    for batch in batches:
        (unverifiable_batches if _lacks_predicted_class(images, batch, alpha) else verifiable_batches).append(batch)
    if not (verifiable_batches and _affects_several_classes(images, batches, alpha)):
        return None, batches
    counter = _CorrectionCounter(images, excluded_batches=unverifiable_batches)
    evidence = counter.count_corrections(verifiable_batches)
    null_rate = min(evidence.expected_rate + _CHANCE_CORRECTION_RATE, 1)
    if stats.binom.sf(evidence.corrected_count - 1, evidence.disputed_count, null_rate) > _ALPHA_FRACTION * alpha:
        return None, batches

    def is_unexplained(batch: SuspectBatch) -> bool:
        """Drift in most of the data must not excuse one mislabeled batch."""
        corrections = counter.count_corrections([batch])
        p_value = stats.binom.cdf(corrections.corrected_count, corrections.disputed_count, evidence.rate)
        return corrections.net_rate < _MAX_UNEXPLAINED_CORRECTION_RATE and p_value <= alpha / len(batches)

    return evidence, [*unverifiable_batches, *filter(is_unexplained, verifiable_batches)]


def _lacks_predicted_class(images: HeldOutImages, batch: SuspectBatch, alpha: float) -> bool:
    """Returns whether the champion mostly predicts classes that are missing from the batch's arrivals."""
    predicted_labels = images.champion_labels[batch.mask & (images.champion_labels != images.labels)]
    predicted_shares = pd.Series(predicted_labels).value_counts(normalize=True)
    new_labels = pd.Series(images.labels[_select_arrivals(images, batch.mask)])
    counts = new_labels.value_counts().reindex(predicted_shares.index, fill_value=0)
    old_shares = pd.Series(images.labels[~images.is_new]).value_counts(normalize=True)
    old_shares = old_shares.reindex(predicted_shares.index, fill_value=0)
    is_rare = counts <= _MAX_MISSING_CLASS_FRACTION * old_shares * len(new_labels)
    is_missing = is_rare & (stats.binom.cdf(counts, len(new_labels), old_shares) <= alpha)
    return predicted_shares[is_missing].sum() > 0.5


def _affects_several_classes(images: HeldOutImages, batches: list[SuspectBatch], alpha: float) -> bool:
    """Returns whether many classes are suspect, or the champion's probabilities have shifted on the others too."""
    suspect_classes = {batch.class_name for batch in batches} - {None}
    new_mask = _select_arrivals(images, np.any([batch.mask for batch in batches], axis=0))
    min_class_count = max(_MIN_DRIFTED_CLASS_FRACTION * len(set(images.labels[new_mask])), 2)
    if not 0 < len(suspect_classes) < min_class_count:
        return True
    table = pd.DataFrame({"label": images.labels, "probability": images.label_probabilities, "is_new": new_mask})
    table = table[(new_mask | ~images.is_new) & ~table["label"].isin(suspect_classes)]
    ranks = table.groupby("label")["probability"].rank(pct=True)
    if table["is_new"].nunique() < 2:
        return False
    test = stats.ks_2samp(ranks[table["is_new"]], ranks[~table["is_new"]], method="asymp")
    return test.statistic >= _MIN_KOLMOGOROV_DISTANCE and test.pvalue <= _ALPHA_FRACTION * alpha


def _select_arrivals(images: HeldOutImages, mask: np.ndarray) -> np.ndarray:
    """Returns a mask of the new images that arrived together with any image in `mask`."""
    return images.is_new & np.isin(images.arrivals, images.arrivals[mask])


class _CorrectionCounter:
    def __init__(self, images: HeldOutImages, excluded_batches: list[SuspectBatch]) -> None:
        self._images = images
        self._table = pd.DataFrame(
            {
                "group": images.group_ids,
                "label": images.labels,
                "champion": images.champion_labels,
                "candidate": images.candidate_labels,
                "is_corrected": images.candidate_labels == images.labels,
            }
        )
        is_disputed = images.is_test & (images.champion_labels != images.labels)
        self._disputed_mask = is_disputed & ~self._merge_masks(excluded_batches)

    def count_corrections(self, batches: list[SuspectBatch]) -> Corrections:
        mask = self._merge_masks(batches)
        rows = self._table[mask & self._disputed_mask]
        if rows.empty:
            return Corrections(0, 0, 1)
        images = self._images
        old_mask = images.is_test & ~images.is_new
        new_mask = images.is_test & _select_arrivals(images, mask)
        expected_rates = np.maximum(
            self._compute_confusion_rates(rows, old_mask | self._substitute_for_deleted_images(old_mask, new_mask)),
            self._compute_confusion_rates(rows, new_mask),
        )
        groups = rows.assign(expected_rate=expected_rates).groupby("group")[["is_corrected", "expected_rate"]].mean()
        return Corrections(len(groups), int((groups["is_corrected"] > 0.5).sum()), groups["expected_rate"].mean())

    def _substitute_for_deleted_images(self, old_mask: np.ndarray, new_mask: np.ndarray) -> np.ndarray:
        """Returns the new images that the champion still recognizes, of the classes that have few old images left."""
        labels = self._table["label"]
        is_correct = self._table["champion"] == labels
        old_counts = labels.map(labels[old_mask].value_counts()).fillna(0)
        new_recalls = labels.map(is_correct[new_mask].groupby(labels).mean())
        is_substitute = is_correct & (old_counts < _MIN_OLD_IMAGES) & (new_recalls >= _MIN_UNSWAPPED_RECALL)
        return new_mask & is_substitute.to_numpy()

    def _compute_confusion_rates(self, disputed_rows: pd.DataFrame, reference_mask: np.ndarray) -> np.ndarray:
        """Returns how often the candidate gives each row's label to reference images of the champion's class."""
        reference_rows = self._table[reference_mask]
        pair_counts = Counter(zip(reference_rows["label"], reference_rows["candidate"], strict=True))
        class_sizes = Counter(reference_rows["label"])
        # The extra half makes the rate 1 for a class with no reference images, where drift cannot be shown.
        pairs = zip(disputed_rows["champion"], disputed_rows["label"], strict=True)
        return np.array([(pair_counts[pair] + 0.5) / (class_sizes[pair[0]] + 0.5) for pair in pairs])

    def _merge_masks(self, batches: list[SuspectBatch]) -> np.ndarray:
        return np.any([np.zeros(len(self._table), bool), *(batch.mask for batch in batches)], axis=0)
