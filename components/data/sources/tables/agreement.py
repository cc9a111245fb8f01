"""Compares a table's labels with those of other tables and of the class directories."""

import dataclasses
from collections import Counter, defaultdict

from components.data.sources.label_values import normalize_labels
from components.data.sources.tables.manifest import Manifest

_MIN_LABEL_AGREEMENT = 0.75
_MAX_EXTRA_CLASS_FRACTION = 0.02


def pair_labels(manifests: list[Manifest], labels_by_file: dict[str, str]) -> list[tuple[str, str]]:
    """Returns the label in `labels_by_file` and the table's label, for each row that has both."""
    records = normalize_labels([record for manifest in manifests for record in manifest.records], ())
    return [
        (labels_by_file[record.file], record.label)
        for record in records
        if record.label and record.file in labels_by_file
    ]


def agrees_with(manifest: Manifest, labels_by_file: dict[str, str]) -> bool:
    label_pairs = pair_labels([manifest], labels_by_file)
    return bool(label_pairs) and are_labels_consistent(label_pairs)


def drop_redundant_tables(manifests: list[Manifest]) -> list[Manifest]:
    """Drops a table that repeats an earlier one in another format, and `trainval` beside `train` and `val`."""
    kept_manifests: list[Manifest] = []
    for manifest in sorted(manifests, key=lambda manifest: "trainval" in manifest.file.stem.replace("_", "").lower()):
        earlier_records = {
            record.file: record
            for other in kept_manifests
            if other.file_split == manifest.file_split
            or (manifest.file_split, other.file_split) == ("train", "validation")
            for record in other.records
        }
        is_redundant = all(
            record.file in earlier_records and record.split in ("", earlier_records[record.file].split)
            for record in manifest.records
        ) and _is_one_to_one({(earlier_records[record.file].label, record.label) for record in manifest.records})
        if not is_redundant:
            kept_manifests.append(manifest)
    return kept_manifests


def name_class_indices(manifest: Manifest, label_pairs: list[tuple[str, str]]) -> Manifest:
    """Replaces a list's class indices with the names of their directories, given as (directory, table label) pairs."""
    names_by_index = {index: name for (name, index), _ in reversed(Counter(label_pairs).most_common())}
    if manifest.has_header or not all(map(str.isdecimal, names_by_index)):
        return manifest
    records = [record._replace(label=names_by_index.get(record.label, record.label)) for record in manifest.records]
    return dataclasses.replace(manifest, records=records)


def are_labels_consistent(label_pairs: list[tuple[str, str]]) -> bool:
    """Returns whether the (directory label, table label) pairs mostly follow a one-to-one mapping."""
    counts_by_directory: dict[str, Counter[str]] = defaultdict(Counter)
    for directory_label, table_label in label_pairs:
        counts_by_directory[directory_label][table_label] += 1
    majority_counts = dict(counts.most_common(1)[0] for counts in counts_by_directory.values())
    is_one_to_one = len(majority_counts) == len(counts_by_directory)
    majority_count = sum(table_label in majority_counts for _, table_label in label_pairs)
    has_extra_class = majority_count < (1 - _MAX_EXTRA_CLASS_FRACTION) * len(label_pairs)
    return (
        is_one_to_one
        and not has_extra_class
        and sum(majority_counts.values()) >= _MIN_LABEL_AGREEMENT * len(label_pairs)
    )


def _is_one_to_one(pairs: set[tuple[str, str]]) -> bool:
    return len({first for first, _ in pairs}) == len(pairs) == len({second for _, second in pairs})
