"""Checks for leakage, duplicates, image quality and class sizes. Each takes a table of images and yields findings.

components/data/audit.py describes the table's columns.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from components.data.splitting.assignment import REMOVED, TEST, TRAIN, VALIDATION
from components.findings import Finding, format_count, format_truncated_list

BLANK_CONTRAST_THRESHOLD = 2  # In gray levels.
DARK_BRIGHTNESS_THRESHOLD = 15  # In gray levels.
SIZE_OUTLIER_RATIO = 4  # To the median width, height or aspect ratio.
MIN_TRAIN_IMAGES_PER_CLASS = 10
CLASS_IMBALANCE_RATIO = 10


def report_skipped_files(rows: pd.DataFrame) -> Iterator[Finding]:
    """Yields findings on the shard rows that the audit excludes, because they are unreadable or unlabeled."""
    is_labeled = rows["label"] != ""
    failed_rows = rows[is_labeled & (rows["error"] != "")]
    unreadable_rows = failed_rows[failed_rows["is_declared_image"]]
    if len(unreadable_rows):
        causes = dict(zip(unreadable_rows["path"], unreadable_rows["error"], strict=True))
        message = f"Skipped {format_count(len(unreadable_rows), 'unreadable file')}."
        yield Finding(kind="unreadable", message=message, paths=list(causes), causes=causes)

    non_image_rows = failed_rows[~failed_rows["is_declared_image"]]
    has_listing_error = non_image_rows["listing_error"] != ""
    inaccessible_rows = non_image_rows[has_listing_error]
    if len(inaccessible_rows):
        causes = dict(zip(inaccessible_rows["path"], inaccessible_rows["listing_error"], strict=True))
        message = f"Skipped {format_count(len(inaccessible_rows), 'path')} that cannot be followed or opened."
        yield Finding(kind="odd_entry", message=message, paths=list(causes), causes=causes)

    ignored_rows = non_image_rows[~has_listing_error]
    is_directory = ignored_rows["path"].str.endswith("/")
    yield from _report_files(ignored_rows[~is_directory], "not_an_image", "Skipped {}.", "non-image file")
    yield from _report_files(ignored_rows[is_directory], "empty_class", "Skipped {} with an empty directory.", "class")
    yield from _report_files(rows[~is_labeled], "unlabelled", "Skipped {} with no class.")


def format_unreadable_cause(findings: list[Finding]) -> str:
    """Returns a sentence with the most frequent cause among the unreadable files, or "" if there are none."""
    causes = Counter(cause for finding in findings if finding.kind == "unreadable" for cause in finding.causes.values())
    return f"The most frequent cause: {causes.most_common(1)[0][0].rstrip('.')}." if causes else ""


def _report_files(rows: pd.DataFrame, kind: str, template: str, noun: str = "image") -> Iterator[Finding]:
    """Yields one finding unless `rows` is empty. The `{}` in `template` becomes the row count and `noun`."""
    if len(rows):
        yield Finding(kind=kind, message=template.format(format_count(len(rows), noun)), paths=list(rows["path"]))


def _report_groups(
    rows: pd.DataFrame, id_column: str, kind: str, template: str, noun: str = "image"
) -> Iterator[Finding]:
    """Yields one finding, with its paths grouped by `id_column`, unless `rows` is empty.

    In `template`, `{groups}` becomes the group count and `noun`, and `{files}` becomes the file count.
    """
    paths_by_group = defaultdict(list)
    for group_id, path in zip(rows[id_column], rows["path"], strict=True):
        paths_by_group[group_id].append(path)
    if paths_by_group:
        groups = list(paths_by_group.values())
        paths = [path for group in groups for path in group]
        message = template.format(groups=format_count(len(groups), noun), files=format_count(len(paths), "file"))
        yield Finding(kind=kind, message=message, paths=paths, groups=groups)


def check_leakage(images: pd.DataFrame) -> Iterator[Finding]:
    """Reports the leakage groups that are in more than one supplied split."""
    is_removed = images["split"] == REMOVED
    leaked_images = images[images["family"].isin(images["family"][is_removed])]
    removed_files = format_count(is_removed.sum(), "file")
    template = f"{{groups}} in more than one split (data leakage). Removed {removed_files} from the training side."
    noun = "image"
    if (leaked_images["named_group"] != 0).any():
        template += " If a group's images are unrelated, set data.group_by to none."
        noun = "group"
    yield from _report_groups(leaked_images, "family", "leak", template, noun)


def check_duplicates(images: pd.DataFrame) -> Iterator[Finding]:
    """Reports duplicates with conflicting labels, and duplicates within one supplied split."""
    upright_duplicates = images[images.duplicated("upright_duplicate_id", keep=False)]
    label_counts = upright_duplicates.groupby("upright_duplicate_id")["label"].transform("nunique")
    template = "{groups} with more than one label ({files}). All are kept: check their labels."
    yield from _report_groups(upright_duplicates[label_counts > 1], "upright_duplicate_id", "label_conflict", template)

    duplicates = images[images.duplicated(["picture", "supplied_split"], keep=False)]
    template = "{groups} with exact or near-duplicates ({files}). Duplicates stay in one split."
    yield from _report_groups(duplicates, "picture", "duplicate", template)


def check_ambiguous_identity(images: pd.DataFrame) -> Iterator[Finding]:
    """Reports images that may be re-encodings of deleted images, but match no single one."""
    template = (
        "Treated {} as new, although each closely resembles several deleted images. If they are old images that were "
        "both renamed and re-encoded, restore their names: a model may have been trained on them."
    )
    yield from _report_files(images[images["is_ambiguous"]], "unrecognised", template)


def check_split_assignment(
    assigned_images: pd.DataFrame, recorded_splits: pd.Series, assigns_test: bool
) -> Iterator[Finding]:
    """Reports images whose split has changed, and similar images that were kept in one split.

    Args:
        assigned_images: The images whose splits the source did not supply.
        recorded_splits: The ledger's split of each file id, from before this run.
        assigns_test: Whether the test split is drawn from `assigned_images`.
    """
    previous_splits = assigned_images["id"].map(recorded_splits)
    has_moved = previous_splits.notna() & (previous_splits != assigned_images["split"])
    template = (
        "Moved {} to training, because their groups span more than one split. New groups will replace them. To "
        "reassign all splits now, change data.test_share slightly."
    )
    yield from _report_files(assigned_images[has_moved], "regrouped", template)
    if assigns_test:
        similar_images = assigned_images[assigned_images.groupby("group")["family"].transform("nunique") > 1]
        template = "{groups} of similar images ({files}), each kept in one split."
        yield from _report_groups(similar_images, "group", "look_alike", template, "set")


def check_image_quality(images: pd.DataFrame) -> Iterator[Finding]:
    """Reports blank, dark and translucent images, and outliers in size or aspect ratio."""
    is_blank = images["contrast"] < BLANK_CONTRAST_THRESHOLD
    is_dark = ~is_blank & (images["brightness"] < DARK_BRIGHTNESS_THRESHOLD)
    yield from _report_files(images[is_blank], "blank", "{} of almost uniform color.")
    yield from _report_files(images[is_dark], "dark", "{} almost black.")
    template = "{} faded by an alpha channel that is nowhere opaque. If that is a fourth band, save them as RGB."
    yield from _report_files(images[images["is_translucent"]], "translucent", template)
    log_sizes = np.log(images[["width", "height"]].astype(float))
    log_sizes["aspect_ratio"] = log_sizes["width"] - log_sizes["height"]
    is_outlier = ((log_sizes - log_sizes.median()).abs() >= np.log(SIZE_OUTLIER_RATIO) - 1e-9).any(axis=1)
    yield from _report_files(images[is_outlier], "odd_size", "{} far from the median size or aspect ratio.")


def count_classes(images: pd.DataFrame) -> pd.DataFrame:
    """Returns image counts, with a row for each class and the columns TRAIN, VALIDATION and TEST."""
    counts = images.groupby(["label", "split"]).size().unstack(fill_value=0)
    return counts.reindex(columns=[TRAIN, VALIDATION, TEST], fill_value=0)


def check_classes(images: pd.DataFrame) -> Iterator[Finding]:
    """Reports classes that are small or absent from a split, and class names that differ only in case or spacing."""
    counts = count_classes(images)
    train_counts = counts[TRAIN]
    is_in_train = train_counts > 0
    is_small = is_in_train & (train_counts < MIN_TRAIN_IMAGES_PER_CLASS)
    is_minority = is_in_train & (train_counts * CLASS_IMBALANCE_RATIO <= train_counts.max())
    for kind, is_affected, description in (
        ("missing_class", ~is_in_train, "No training image, so the model cannot predict"),
        ("tiny_class", is_small, f"Fewer than {MIN_TRAIN_IMAGES_PER_CLASS} training images"),
        ("unbalanced", is_minority, f"Class imbalance of {CLASS_IMBALANCE_RATIO}:1 or more against the largest class"),
        ("ungated_class", is_in_train & (counts[TEST] == 0), "No test image, so the gate cannot check"),
    ):
        affected_classes = list(counts.index[is_affected])
        if affected_classes:
            yield Finding(kind=kind, message=f"{description}: {format_truncated_list(affected_classes, 20)}.")
    yield from _check_class_names(list(counts.index))


def _check_class_names(classes: list[str]) -> Iterator[Finding]:
    spellings_by_key = defaultdict(list)
    for name in classes:
        # Single characters such as "a" and "A" are legitimately different classes.
        key = " ".join(name.casefold().split()) if len(name) > 1 else name
        spellings_by_key[key].append(name)
    for spellings in spellings_by_key.values():
        if len(spellings) > 1:
            message = f"The classes {' and '.join(map(repr, spellings))} differ only in case or spacing. Rename one."
            yield Finding(kind="ambiguous_class", message=message, refuses=True)


CHECKS: list[Callable[[pd.DataFrame], Iterator[Finding]]] = [
    check_leakage,
    check_duplicates,
    check_ambiguous_identity,
    check_image_quality,
    check_classes,
]
