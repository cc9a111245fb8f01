"""Assigns each image to a split: stratified by class, by split group, and stable from run to run.

grouping.py defines the columns `family` (leakage group id) and `group` (split group id). `group_members` is the result
of `list_group_members`, and `recorded_splits` is the ledger's split of each file id.
"""

from collections import Counter, defaultdict

import numpy as np
import pandas as pd

from trainer_module.config import MIN_CALIBRATION_IMAGES

TRAIN = 0
VALIDATION = 1
TEST = 2
REMOVED = -1
# The validation split grows up to this fraction if data.validation_share gives too few images for calibration.
_MAX_CALIBRATION_FRACTION = 0.2
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing.


def encode_supplied_splits(split_names: pd.Series) -> np.ndarray:
    """Returns TRAIN, VALIDATION or TEST for each split name that the source supplies.

    If there is no test split, the validation split is used as one. An image with no split is TRAIN.
    """
    is_validation = np.asarray(split_names == "validation", bool)
    is_test = np.asarray(split_names == "test", bool)
    return np.select([is_test, is_validation], [TEST, VALIDATION if is_test.any() else TEST], TRAIN)


def get_previous_splits(group_members: pd.DataFrame, recorded_splits: pd.Series) -> dict[int, int]:
    """Returns the split of each split group that has a current or deleted file in `recorded_splits`.

    A group that is recorded in several splits gets TRAIN, because a model must not be tested on its training data.
    """
    previous_splits = _compute_split_ranges(group_members, recorded_splits)["min"].to_dict()
    return previous_splits | dict.fromkeys(find_cross_split_groups(group_members, recorded_splits), TRAIN)


def find_cross_split_groups(group_members: pd.DataFrame, recorded_splits: pd.Series) -> list[int]:
    """Returns the ids of the split groups whose files are recorded in more than one split."""
    split_ranges = _compute_split_ranges(group_members, recorded_splits)
    return split_ranges.index[split_ranges["min"] != split_ranges["max"]].tolist()


def _compute_split_ranges(group_members: pd.DataFrame, recorded_splits: pd.Series) -> pd.DataFrame:
    recorded_members = group_members[group_members["id"].isin(recorded_splits.index)]
    return recorded_members["id"].map(recorded_splits).groupby(recorded_members["group"]).agg(["min", "max"])


def assign_splits(
    images: pd.DataFrame,
    split_fractions: dict[int, float],
    previous_splits: dict[int, int],
    non_test_group_ids: set[int],
) -> np.ndarray:
    """Returns the split of each image, which is REMOVED for one that leaks into a later supplied split.

    Args:
        images: Has the columns `label`, `family`, `group` and `supplied_split`.
        split_fractions: The splits to hold out from the training images, each with its fraction of every class.
        previous_splits: The split of each group that already has one. Only other groups fill the fractions.
        non_test_group_ids: Groups that a model may have been trained on. They are the last choice for TEST.
    """
    is_leaked = images["supplied_split"] < images.groupby("family")["supplied_split"].transform("max")
    pool = images[(images["supplied_split"] == TRAIN) & ~is_leaked]
    allocator = _SplitAllocator(pool, previous_splits)
    new_group_ids = allocator.shuffle_new_groups()
    if TEST in split_fractions:
        test_order = sorted(new_group_ids, key=lambda group_id: group_id in non_test_group_ids)
        allocator.fill_split(TEST, split_fractions[TEST], test_order)
    if VALIDATION in split_fractions:
        # Rounding can cost each class half an image.
        calibration_image_count = MIN_CALIBRATION_IMAGES + len(allocator.class_sizes) / 2
        calibration_fraction = min(calibration_image_count / max(len(pool), 1), _MAX_CALIBRATION_FRACTION)
        allocator.fill_split(VALIDATION, max(split_fractions[VALIDATION], calibration_fraction), new_group_ids[::-1])
    splits = images["supplied_split"].where(~is_leaked, REMOVED)
    splits[pool.index] = pool["group"].map(allocator.split_by_group)
    return splits.to_numpy()


class _SplitAllocator:
    """Tracks the split of each group in `pool`. A group starts in its previous split, or else in TRAIN."""

    def __init__(self, pool: pd.DataFrame, previous_splits: dict[int, int]) -> None:
        self._previous_splits = previous_splits
        self._label_counts_by_group: dict[int, dict[str, int]] = defaultdict(dict)
        for (group_id, label), count in pool.groupby(["group", "label"]).size().items():
            self._label_counts_by_group[group_id][label] = count
        self.class_sizes = pool["label"].value_counts().to_dict()
        self.split_by_group = {
            group_id: previous_splits.get(group_id, TRAIN) for group_id in self._label_counts_by_group
        }
        self._label_counts_by_split = {split: Counter[str]() for split in (TRAIN, VALIDATION, TEST)}
        for group_id, split in self.split_by_group.items():
            for label, count in self._label_counts_by_group[group_id].items():
                self._label_counts_by_split[split][label] += count
        for label in sorted(self.class_sizes):
            # Every class needs a training image, even a new class whose images were all held out under other labels.
            if not self._label_counts_by_split[TRAIN][label]:
                self._move_group(pool["group"][pool["label"] == label].max(), TRAIN)

    def shuffle_new_groups(self) -> list[int]:
        """Returns the ids of the groups with no previous split, in an order that depends only on their content."""
        group_ids = np.array(
            [group_id for group_id in self.split_by_group if group_id not in self._previous_splits], np.int64
        )
        # A group's id is the minimum of its hashes, so large groups have small ids. Rehashing removes that bias.
        return group_ids[np.argsort(group_ids.astype(np.uint64) * _HASH_MULTIPLIER)].tolist()

    def fill_split(self, split: int, fraction: float, group_ids: list[int]) -> None:
        """Moves to `split` each group, in order, that brings its classes closer to `fraction`.

        If that leaves the split empty, the smallest movable group is moved.
        """
        for group_id in group_ids:
            if self._is_movable(group_id) and self._compute_error_reduction(group_id, split, fraction) > 0:
                self._move_group(group_id, split)
        if self._label_counts_by_split[split].total():
            return
        movable_group_ids = [group_id for group_id in group_ids if self._is_movable(group_id)]
        if movable_group_ids:
            self._move_group(min(movable_group_ids, key=self._count_images), split)

    def _compute_error_reduction(self, group_id: int, split: int, fraction: float) -> float:
        """Returns how much closer to `fraction` the group's classes would be, in total, if it moved to `split`."""
        reductions = []
        for label, count in self._label_counts_by_group[group_id].items():
            deficit = fraction * self.class_sizes[label] - self._label_counts_by_split[split][label]
            reductions.append((abs(deficit) - abs(deficit - count)) / self.class_sizes[label])
        return sum(reductions)

    def _count_images(self, group_id: int) -> int:
        return sum(self._label_counts_by_group[group_id].values())

    def _is_movable(self, group_id: int) -> bool:
        """Returns whether the group is in TRAIN, and each of its classes has a training image outside it."""
        train_counts = self._label_counts_by_split[TRAIN]
        return self.split_by_group[group_id] == TRAIN and all(
            train_counts[label] > count for label, count in self._label_counts_by_group[group_id].items()
        )

    def _move_group(self, group_id: int, split: int) -> None:
        for label, count in self._label_counts_by_group[group_id].items():
            self._label_counts_by_split[self.split_by_group[group_id]][label] -= count
            self._label_counts_by_split[split][label] += count
        self.split_by_group[group_id] = split
