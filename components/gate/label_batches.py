"""Detects mislabeled batches among the images that are new or relabeled since the champion's release.

Such a batch also corrupts the test images that are split from it, which favors the candidate that was trained on it.
The champion was not, so its errors on the batch expose the problem. Every run tests each batch again, on its own, so
a suspect one stays suspect however many clean images follow it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from components.gate.inputs import ErrorCounts, HeldOutImages

_MIN_ERROR_COUNT = 4
# The check is in every run, so it uses this fraction of gate.alpha.
_ALPHA_FRACTION = 0.05
# Each class is tested on two kinds of error, in two kinds of window. The classes together get half of the level.
_TEST_KIND_COUNT = 2 * 2 * 2
# A false positive must not last for ever, so a window's level is divided by the square of its age in arrivals, up to
# this age. Wrong labels still pass that test: clean arrivals enlarge the reference, which makes them more significant.
_MAX_WINDOW_AGE = 10


@dataclass(frozen=True)
class SuspectBatch:
    """New images on which the champion errs significantly more often than on old ones."""

    class_name: str | None  # None for the new images of every class together.
    mask: np.ndarray  # The rows of `HeldOutImages`.
    is_single_arrival: bool  # Otherwise it has every image from the champion's release up to some arrival.
    old_error_rate: float  # The champion's, on old images of the same classes.


def find_suspect_batches(images: HeldOutImages, alpha: float, min_excess: float) -> list[SuspectBatch]:
    """Compares the champion's errors on windows of new images with those on the old ones, by Fisher's exact test.

    A window is one arrival, or all the arrivals up to one. `alpha` is gate.alpha, and `min_excess` is the smallest
    increase in the error rate that matters.
    """
    if not images.is_new.any():
        return []
    counter = _ErrorCounter(images)
    is_error = images.champion_labels != images.labels
    sizes = counter.count_groups(np.ones(len(is_error), bool))
    errors = counter.count_groups(is_error)
    # Wrong labels tend to be improbable under the champion, whereas half of its own errors are near misses.
    old_error_probabilities = images.label_probabilities[is_error & ~images.is_new]
    max_probability = np.median(old_error_probabilities) if len(old_error_probabilities) else 1
    confident_errors = counter.count_groups(is_error & (images.label_probabilities <= max_probability))

    for index, class_name in enumerate(counter.classes):
        recorded_errors = images.release_errors.get(class_name, ErrorCounts())
        if 2 * counter.old_image_counts[index] < recorded_errors.sample_size:
            errors[0, index], sizes[0, index] = recorded_errors
            confident_errors[0, index] = recorded_errors.error_count

    ages = np.arange(len(sizes) - 1, 0, -1).clip(max=_MAX_WINDOW_AGE)
    levels = _ALPHA_FRACTION * alpha / _TEST_KIND_COUNT / _stack_windows(ages, ages) ** 2

    def test_all_windows(is_included: np.ndarray) -> np.ndarray:
        results = [
            _test_windows(_count_windows(counts * is_included, sizes * is_included, includes_later), levels, min_excess)
            for counts in (errors, confident_errors)
            for includes_later in (False, True)
        ]
        return np.any(results, axis=0)

    is_included = np.ones(sizes.shape, bool)
    is_suspect = test_all_windows(is_included)
    class_results, pooled_results = np.split(is_suspect[: len(ages)], [-1], axis=1)
    if class_results.any() or pooled_results.any():
        # A window of several arrivals is suspect only if it still is without the single arrivals that are.
        is_included[1:] = ~np.where(class_results.any(1, keepdims=True), class_results, pooled_results)
        is_suspect[len(ages) :] = test_all_windows(is_included)[len(ages) :]
    return list(_list_batches(is_suspect, counter, errors[0] / np.maximum(sizes[0], 1)))


class _ErrorCounter:
    """Counts independent observations by arrival and class. Row 0 has the old images."""

    def __init__(self, images: HeldOutImages) -> None:
        self.label_indices, self.classes = pd.factorize(images.labels, sort=True)
        self.old_image_counts = np.bincount(self.label_indices[~images.is_new], minlength=len(self.classes))
        # The images of one group and class are one observation, in the group's first arrival since the release.
        group_indices = pd.factorize(images.group_ids)[0]
        observation_keys = (group_indices * len(self.classes) + self.label_indices) * 2 + images.is_new
        self._observation_indices = pd.factorize(observation_keys)[0]
        self._observation_sizes = np.bincount(self._observation_indices)
        new_arrivals = np.unique(images.arrivals[images.is_new])
        arrival_rows = np.where(images.is_new, np.searchsorted(new_arrivals, images.arrivals) + 1, 0)
        observation_rows = np.full(len(self._observation_sizes), len(new_arrivals))
        np.minimum.at(observation_rows, self._observation_indices, arrival_rows)
        self.arrival_rows = observation_rows[self._observation_indices]
        self._shape = (len(new_arrivals) + 1, len(self.classes))
        self._observation_cells = np.zeros(len(observation_rows), int)
        self._observation_cells[self._observation_indices] = self.arrival_rows * self._shape[1] + self.label_indices

    def count_groups(self, mask: np.ndarray) -> np.ndarray:
        """Returns the number of observations that have most of their images in `mask`."""
        is_counted = 2 * np.bincount(self._observation_indices, mask) > self._observation_sizes
        counts = np.bincount(self._observation_cells[is_counted], minlength=self._shape[0] * self._shape[1])
        return counts.reshape(self._shape)


class _WindowCounts(NamedTuple):
    """Each array has a row for each window, and a column for each class."""

    errors: np.ndarray
    sizes: np.ndarray
    reference_errors: np.ndarray
    reference_sizes: np.ndarray


def _stack_windows(single_values: np.ndarray, cumulative_values: np.ndarray) -> np.ndarray:
    """Returns a row for each single arrival, and then a row for the first two, the first three, and so on."""
    return np.concatenate([single_values, cumulative_values[1:]])


def _count_windows(errors: np.ndarray, sizes: np.ndarray, includes_later: bool) -> _WindowCounts:
    """The reference is the old images and, with `includes_later`, the arrivals after the window."""

    def count_window(counts: np.ndarray) -> np.ndarray:
        return _stack_windows(counts[1:], counts[1:].cumsum(0)) * (sizes[0] > 0)

    def count_reference(counts: np.ndarray) -> np.ndarray:
        later_counts = counts[1:].sum(0) - counts[1:].cumsum(0)
        return counts[0] + includes_later * _stack_windows(later_counts, later_counts)

    return _WindowCounts(count_window(errors), count_window(sizes), count_reference(errors), count_reference(sizes))


def _test_windows(counts: _WindowCounts, window_levels: np.ndarray, min_excess: float) -> np.ndarray:
    """Returns which windows are suspect, with a column for each class and a last one for all the classes."""
    # The reference for all the classes is standardized to the window's mix, because some classes are harder.
    total_sizes = counts.sizes.sum(1)
    class_shares = counts.sizes / np.maximum(total_sizes, 1)[:, None]
    share_per_reference = class_shares / np.maximum(counts.reference_sizes, 1)
    pooled_reference_sizes = 1 / np.maximum((class_shares * share_per_reference).sum(1), 1e-12)
    pooled_reference_errors = (share_per_reference * counts.reference_errors).sum(1) * pooled_reference_sizes

    error_counts = np.column_stack([counts.errors, counts.errors.sum(1)])
    sample_sizes = np.column_stack([counts.sizes, total_sizes])
    reference_errors = np.column_stack([counts.reference_errors, pooled_reference_errors.round()])
    reference_sizes = np.column_stack([counts.reference_sizes, pooled_reference_sizes.round()])
    class_counts = np.maximum((counts.sizes > 0).sum(1), 1)
    class_levels = np.broadcast_to((window_levels / class_counts)[:, None], counts.sizes.shape)
    levels = np.column_stack([class_levels, window_levels * (class_counts > 1)])

    reference_rates = reference_errors / np.maximum(reference_sizes, 1)
    excess = error_counts / np.maximum(sample_sizes, 1) - reference_rates
    is_suspect = (error_counts >= _MIN_ERROR_COUNT) & (excess > min_excess)
    # The exact test is slow, and a window within two standard errors of its reference cannot pass it.
    is_suspect &= excess**2 * sample_sizes > 4 * reference_rates * (1 - reference_rates)
    if is_suspect.any():
        p_values = stats.hypergeom.sf(
            error_counts[is_suspect] - 1,
            (sample_sizes + reference_sizes)[is_suspect],
            (error_counts + reference_errors)[is_suspect],
            sample_sizes[is_suspect],
        )
        is_suspect[is_suspect.copy()] = p_values <= levels[is_suspect]
    return is_suspect


def _list_batches(is_suspect: np.ndarray, counter: _ErrorCounter, old_rates: np.ndarray) -> Iterator[SuspectBatch]:
    """Yields each suspect single arrival, and each column's longest suspect window of several arrivals."""
    arrival_count = (len(is_suspect) + 1) // 2
    rows = counter.arrival_rows
    for column in np.flatnonzero(is_suspect.any(0)):
        is_pooled = column == len(counter.classes)
        class_name = None if is_pooled else counter.classes[column]
        class_mask = is_pooled | (counter.label_indices == column)
        windows = [(rows == index + 1, True) for index in np.flatnonzero(is_suspect[:arrival_count, column])]
        longer_windows = np.flatnonzero(is_suspect[arrival_count:, column])
        if len(longer_windows):
            windows.append(((rows > 0) & (rows <= longer_windows[-1] + 2), False))
        for window_mask, is_single_arrival in windows:
            mask = class_mask & window_mask
            yield SuspectBatch(class_name, mask, is_single_arrival, old_rates[counter.label_indices[mask]].mean())
