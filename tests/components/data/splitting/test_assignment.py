import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from components.data.splitting.assignment import (
    REMOVED,
    TEST,
    TRAIN,
    VALIDATION,
    assign_splits,
    encode_supplied_splits,
    get_previous_splits,
)

SPLIT_FRACTIONS = {TEST: 0.2, VALIDATION: 0.1}
# Each row is an image's label and duplicate id.
IMAGE_ROWS = st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 40)), min_size=1, max_size=60)


def make_image_table(rows, seed=0):
    images = pd.DataFrame(rows, columns=["label", "picture"]).assign(supplied_split=TRAIN)
    images["id"] = np.random.default_rng(seed).integers(2**63, size=len(rows))
    group_ids = images.groupby("picture")["id"].transform("min")
    return images.assign(family=group_ids, group=group_ids)


def compute_splits(images, previous_splits=(), non_test_group_ids=()):
    """Assigns splits, given those of the first `len(previous_splits)` images."""
    recorded_splits = pd.Series(previous_splits, images["id"][: len(previous_splits)], int)
    return assign_splits(images, SPLIT_FRACTIONS, get_previous_splits(images, recorded_splits), set(non_test_group_ids))


@given(old_rows=IMAGE_ROWS, new_rows=IMAGE_ROWS, seed=st.integers(0, 99))
def test_adding_images_preserves_existing_splits(old_rows, new_rows, seed):
    previous_splits = compute_splits(make_image_table(old_rows, seed))
    # A new class that only duplicates an old image would have to move that image to training.
    old_labels = {label for label, _ in old_rows}
    new_rows = [
        (label, duplicate_id if label in old_labels else duplicate_id + 100) for label, duplicate_id in new_rows
    ]
    splits = compute_splits(make_image_table(old_rows + new_rows, seed), previous_splits)
    assert (splits[: len(old_rows)] == previous_splits).all()


@given(rows=IMAGE_ROWS, seed=st.integers(0, 99))
def test_duplicates_have_one_split_and_every_class_is_in_train(rows, seed):
    images = make_image_table(rows, seed)
    images["split"] = compute_splits(images)
    assert images.groupby("picture")["split"].nunique().max() == 1
    assert REMOVED not in set(images["split"])
    assert set(images["label"][images["split"] == TRAIN]) == set(images["label"])


@pytest.mark.parametrize("group_size", [1, 5, 25])
def test_splits_are_stratified_in_one_run_and_incrementally(group_size):
    rows = [("b" if duplicate_id % 5 else "a", duplicate_id) for duplicate_id in range(300) for _ in range(group_size)]
    incremental_splits = ()
    for row_count in range(20 * group_size, len(rows) + 1, 20 * group_size):
        incremental_splits = compute_splits(make_image_table(rows[:row_count]), incremental_splits)
    images = make_image_table(rows)
    for splits in (incremental_splits, compute_splits(images)):
        fractions = pd.crosstab(images["label"], splits, normalize="index")
        assert np.allclose(fractions, [0.7, 0.1, 0.2], atol=0.01)


def test_probability_of_test_split_is_independent_of_group_size():
    grouped_rows = [("a", index // 10) for index in range(5000)]
    singleton_rows = [("a", -index) for index in range(1, 5001)]
    is_test = compute_splits(make_image_table(grouped_rows + singleton_rows)) == TEST
    assert is_test[:5000].mean() == pytest.approx(is_test[5000:].mean(), abs=0.06)


def test_few_splits_change_as_data_grows_without_ledger():
    images = make_image_table([("a", index) for index in range(5000)])
    assert (compute_splits(images[:1000]) == compute_splits(images)[:1000]).mean() > 0.95


def test_previously_trained_groups_are_last_choice_for_test():
    images = make_image_table([("a", index) for index in range(100)])
    assert (compute_splits(images, non_test_group_ids=images["group"][:80])[80:] == TEST).all()


def test_leaked_image_is_removed_from_train_and_validation():
    images = make_image_table([("a", 0), ("a", 0), ("a", 0), ("a", 1)])
    images["supplied_split"] = [TRAIN, VALIDATION, TEST, TRAIN]
    assert assign_splits(images, {}, {}, set()).tolist() == [REMOVED, REMOVED, TEST, TRAIN]


def test_image_merely_similar_to_test_image_is_not_removed():
    images = make_image_table([("a", 0), ("a", 1)]).assign(supplied_split=[TRAIN, TEST], group=7)
    assert assign_splits(images, {}, {}, set()).tolist() == [TRAIN, TEST]


def test_supplied_validation_split_replaces_missing_test_split():
    assert encode_supplied_splits(pd.Series(["train", "validation", ""])).tolist() == [TRAIN, TEST, TRAIN]
    assert encode_supplied_splits(pd.Series(["test", "validation"])).tolist() == [TEST, VALIDATION]
