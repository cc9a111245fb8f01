"""Applies tables that assign images to splits without labeling them, such as train.txt and test.txt."""

import os
from pathlib import Path

from components.data.sources.errors import SourceError, Suggestion
from components.data.sources.records import Source
from components.data.sources.tables.manifest import Manifest
from components.findings import SPLITS, format_truncated_list


def select_split_lists(manifests: list[Manifest], source: Source) -> list[Manifest]:
    """Returns those of the unlabeled `manifests` that divide the images of `source`, unless it has splits already.

    Raises:
        SourceError: There are several alternative divisions.
    """
    if not manifests or any(record.split for record in source.records):
        return []
    labeled_files = {record.file for record in source.records if record.label}
    split_lists = [
        manifest
        for manifest in manifests
        if any((record.split or manifest.file_split) and record.file in labeled_files for record in manifest.records)
    ]
    if not any(
        record.split or manifest.file_split != "train" for manifest in split_lists for record in manifest.records
    ):
        return []
    # Several lists of training images are harmless, because any image that is not held out is used for training.
    lists_by_split: dict[str, Manifest] = {}
    alternatives = []
    for manifest in split_lists:
        first_list = lists_by_split.setdefault(manifest.file_split, manifest)
        if manifest.file_split != "train" and _map_splits(manifest) != _map_splits(first_list):
            alternatives.append(manifest.file)
    if alternatives:
        names = format_truncated_list([manifest.file.name for manifest in split_lists])
        root = Path(os.path.commonpath([manifest.file for manifest in split_lists]))
        suggestion = Suggestion("exclude", list(map(str, alternatives)))
        raise SourceError(root, f"it has several divisions into splits: {names}", suggestions=[suggestion])
    return split_lists


def apply_split_lists(split_lists: list[Manifest], source: Source) -> Source:
    """An image in several lists goes to the last of train, validation and test. One in no list is training data."""
    pairs = [pair for manifest in split_lists for pair in _map_splits(manifest).items() if pair[1]]
    splits_by_file = dict(sorted(pairs, key=lambda pair: SPLITS.index(pair[1])))
    records = [record._replace(split=splits_by_file.get(record.file, "train")) for record in source.records]
    names = format_truncated_list([manifest.file.name for manifest in split_lists])
    return source._replace(records=records, format_description=f"{source.format_description}, split by {names}")


def _map_splits(manifest: Manifest) -> dict[str, str]:
    return {record.file: record.split or manifest.file_split for record in manifest.records}
