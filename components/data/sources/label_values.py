"""Interprets label values in the same way for every format: missing values, and numbers with two spellings."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from components.data.names import is_unlabeled_name
from components.data.sources.records import ImageRecord

_NUMBER_PATTERN = re.compile(r"-?\d+(\.\d+)?")
_WHOLE_FLOAT_PATTERN = re.compile(r"(-?\d+)\.0+")
# These mean a missing value only among numbers.
_AMBIGUOUS_MISSING_VALUES = {"na", "none", "-"}


def depends_on_declaration(label: str) -> bool:
    """Returns whether naming `label` in `data.class_map` can change how it is read."""
    return (
        is_unlabeled_name(label)
        or label.lower() in {*_AMBIGUOUS_MISSING_VALUES, "-1"}
        or bool(_WHOLE_FLOAT_PATTERN.fullmatch(label))
    )


def build_label_map(labels: Collection[str], declared_classes: Collection[str]) -> dict[str, str]:
    """Returns the replacement of each label that needs one: "" for a missing value, and `1` for `1.0` beside integers.

    The `declared_classes` are never replaced.
    """
    label_map = {label: "" for label in labels if is_unlabeled_name(label)}
    other_labels = set(labels) - label_map.keys() - {""}
    ambiguous_labels = {label for label in other_labels if label.lower() in _AMBIGUOUS_MISSING_VALUES}
    other_labels -= ambiguous_labels
    if len(other_labels) > 1 and all(map(_NUMBER_PATTERN.fullmatch, other_labels)):
        label_map |= dict.fromkeys(ambiguous_labels, "")
    if {"-1", "0", "1", "2"} <= other_labels and "-2" not in other_labels:  # With fewer classes, -1 is often one.
        label_map["-1"] = ""
    whole_floats = {match[0]: match[1] for match in map(_WHOLE_FLOAT_PATTERN.fullmatch, other_labels) if match}
    if len(other_labels & {*whole_floats.values()}) or len({*whole_floats.values()}) < len(whole_floats):
        label_map |= whole_floats
    return {label: replacement for label, replacement in label_map.items() if label not in declared_classes}


def normalize_labels(records: Sequence[ImageRecord], declared_classes: Collection[str]) -> Sequence[ImageRecord]:
    """Applies `build_label_map` to `records`."""
    label_map = build_label_map({record.label for record in records}, declared_classes)
    if not label_map:
        return records
    return [record._replace(label=label_map.get(record.label, record.label)) for record in records]


def clear_labels_in_unlabeled_directories(
    records: Sequence[ImageRecord], root: Path, declared_classes: Collection[str]
) -> Sequence[ImageRecord]:
    """Removes the label of each image below a directory such as `cat/unsorted`."""
    directories = {record.file.rpartition("/")[0] for record in records}
    unlabeled_directories = {
        directory
        for directory in directories
        for name in os.path.relpath(directory, root).split("/")
        if is_unlabeled_name(name) and name not in declared_classes
    }
    if not unlabeled_directories:
        return records
    return [
        record._replace(label="") if record.file.rpartition("/")[0] in unlabeled_directories else record
        for record in records
        if record.is_declared_image or record.file.rpartition("/")[0] not in unlabeled_directories
    ]
