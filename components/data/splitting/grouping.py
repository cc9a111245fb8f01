"""Groups related images at three nested levels. Each group's id is the lowest `origin` (see identity.py) in it.

The ids are stored in Examples, Predictions and the ledger under these column names:

picture  The duplicate id, which confirmed duplicates share. In test metrics, they share one weight.
family   The leakage group id: duplicates, merged by the named groups in the user's data. A leakage group in two
         supplied splits is data leakage, and a model that was trained on one member counts as trained on all.
group    The split group id: leakage groups, merged by similar images. A split group is assigned to a single split,
         and is one independent observation in the gate's hypothesis tests.
"""

import numpy as np
import pandas as pd

from components.data.duplicates.pairs import label_connected_components
from components.data.duplicates.search import DuplicatePairs

# An image that appears in this many named groups is a placeholder or a title card, and does not merge them.
MIN_GROUPS_FOR_PLACEHOLDER = 4
_MEMBER_COLUMNS = ["id", "family", "group"]


def assign_group_ids(images: pd.DataFrame, duplicates: DuplicatePairs) -> pd.DataFrame:
    """Returns `images` with the columns `picture`, `family`, `group` and `upright_duplicate_id` added.

    `images` has `label`, `origin` and `named_group`, and `duplicates.pairs` indexes its rows. `upright_duplicate_id`
    is like `picture`, but does not join mirrored or rotated duplicates. A placeholder's `named_group` is reset to 0.
    """
    origins = images["origin"].to_numpy()
    labels = images["label"].to_numpy()
    pairs = duplicates.pairs
    # A mirror image with another label, as with left and right, is not a duplicate.
    has_different_labels = labels[pairs[:, 0]] != labels[pairs[:, 1]]
    is_duplicate = duplicates.is_confirmed & ~(duplicates.is_transformed & has_different_labels)
    duplicate_ids = merge_linked_sets(origins, pairs[is_duplicate])

    named_group_ids = images["named_group"].to_numpy()
    group_counts = pd.Series(named_group_ids).where(named_group_ids != 0).groupby(duplicate_ids).transform("nunique")
    named_group_ids = np.where(group_counts >= MIN_GROUPS_FOR_PLACEHOLDER, 0, named_group_ids)
    member_rows = np.flatnonzero(named_group_ids)
    first_member_rows = pd.Series(member_rows).groupby(named_group_ids[member_rows]).transform("min")
    leakage_group_ids = merge_linked_sets(duplicate_ids, np.column_stack([member_rows, first_member_rows]))

    # A few chance similarities could merge all large named groups, and the names are the better evidence.
    is_between_named_groups = (named_group_ids[pairs] != 0).all(1)
    split_group_ids = merge_linked_sets(leakage_group_ids, pairs[duplicates.is_confirmed | ~is_between_named_groups])
    return images.assign(
        picture=duplicate_ids,
        upright_duplicate_id=merge_linked_sets(origins, pairs[duplicates.is_confirmed & ~duplicates.is_transformed]),
        named_group=named_group_ids,
        family=leakage_group_ids,
        group=split_group_ids,
    )


def merge_linked_sets(set_ids: np.ndarray, row_pairs: np.ndarray) -> np.ndarray:
    """Merges the sets of the two rows in each of `row_pairs`, and returns the lowest id in each row's merged set."""
    unique_ids, node_indices = np.unique(set_ids, return_inverse=True)
    component_ids = label_connected_components(node_indices[row_pairs], len(unique_ids))
    lowest_ids = unique_ids[np.unique(component_ids, return_index=True)[1]]
    return lowest_ids[component_ids][node_indices]


def list_group_members(images: pd.DataFrame, ledger_rows: np.ndarray) -> pd.DataFrame:
    """Returns the `id`, `family` and `group` of every current file, and of every deleted file that is related to one.

    A deleted file belongs to the groups of its re-encoded versions, its duplicates and its named group.
    """
    recorded_files = pd.DataFrame({name: ledger_rows[name] for name in ("id", "origin", "picture", "named_group")})
    current_files = images[["id", "origin", "named_group", "family", "group"]]
    deleted_files = recorded_files[~recorded_files["id"].isin(current_files["id"])]
    member_tables = [current_files]
    if len(deleted_files):
        current_files_by_key = {
            "origin": current_files,
            "named_group": current_files[current_files["named_group"] != 0],
            "picture": recorded_files[["origin", "picture"]].drop_duplicates().merge(current_files, on="origin"),
        }
        for key, files in current_files_by_key.items():
            member_tables.append(deleted_files.merge(files[[key, "family", "group"]].drop_duplicates(), on=key))
    return pd.concat([table[_MEMBER_COLUMNS] for table in member_tables]).drop_duplicates(ignore_index=True)
