"""Reads one table of image paths as image records."""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from components.data.config import ColumnsConfig
from components.data.names import infer_directory_splits
from components.data.sources.errors import SourceError
from components.data.sources.records import ImageRecord
from components.data.sources.tables.columns import ColumnMapping, infer_column_mapping, is_header, is_index_column
from components.data.sources.tables.path_resolver import ImagePathResolver
from components.data.sources.tables.readers import read_table
from components.data.sources.tables.rows import parse_rows
from components.data.sources.tables.table import NoLabelColumnError
from components.storage.buckets import is_bucket


@dataclass(frozen=True)
class Manifest:
    """A table's records, and the columns that they were read from."""

    file: Path
    records: list[ImageRecord]
    column_mapping: ColumnMapping
    file_split: str = ""  # The split in the table's name or directory.
    has_header: bool = True
    is_only_index: bool = False  # It has no labels, and its other columns cannot be labels.

    def has_images(self) -> bool:
        """Returns whether any record refers to an existing file or to a bucket URL."""
        return any(is_bucket(record.file) or os.path.lexists(record.file) for record in self.records)


def read_manifest(
    file: Path,
    columns_config: ColumnsConfig,
    resolver: ImagePathResolver,
    file_split: str = "",
    train_manifest: Manifest | None = None,
) -> Manifest:
    """Reads a table, infers its columns and resolves its image paths.

    Args:
        file: The table.
        columns_config: The value of `data.columns`.
        resolver: Finds the image files.
        file_split: The split in the table's name or directory. It selects among images with the same name.
        train_manifest: The training split's table. This table must use the same label column.

    Raises:
        SourceError: The table is invalid or ambiguous.
    """
    table = read_table(file, partial(is_header, columns_config=columns_config))
    base_directory = Path(resolver.root) if columns_config.folder else file.parent
    effective_config = columns_config
    if train_manifest and len(train_manifest.column_mapping.labels) == 1:
        effective_config = columns_config.model_copy(update={"label": train_manifest.column_mapping.labels[0]})
    column_mapping = infer_column_mapping(table, effective_config, partial(resolver.is_image_column, base_directory))
    has_labels = any(set(table.columns[name]) - {"", "[]"} for name in column_mapping.labels)
    if table.row_count and column_mapping.labels and not has_labels:
        raise NoLabelColumnError(file, "the label is empty, as it is in every row", location=table.format_location(0))
    rows = parse_rows(table, column_mapping, is_label_configured=columns_config.label is not None)
    paths = resolver.resolve_paths(
        base_directory,
        table.columns[str(column_mapping.path)],
        splits=[row.split or file_split for row in rows],
        labels=[row.label for row in rows],
    )
    records = [
        ImageRecord(path, row.label, row.split, path, slices=row.slices) for path, row in zip(paths, rows, strict=True)
    ]
    if table.has_row_per_annotation:
        records = _select_majority_labels(records)
    _reject_multi_label_rows(file, records)
    if not column_mapping.split and not columns_config.split:
        records = _assign_splits_from_directories(records)
    other_names = table.columns.keys() - {column_mapping.path, column_mapping.split}
    is_only_index = not (column_mapping.labels or table.has_row_per_annotation) and all(
        is_index_column(name, table.columns[name]) for name in other_names
    )
    return Manifest(file, records, column_mapping, file_split, table.has_header, is_only_index)


def _select_majority_labels(records: list[ImageRecord]) -> list[ImageRecord]:
    """Returns one record for each file, with the label that most of its annotations have. A tie has no label."""
    records_by_file = defaultdict(list)
    for record in records:
        records_by_file[record.file].append(record)
    selected_records = []
    for annotations in records_by_file.values():
        votes = Counter(record.label for record in annotations if record.label)
        winners = [label for label, count in votes.items() if count == max(votes.values())]
        selected_records.append(annotations[0]._replace(label=winners[0] if len(winners) == 1 else ""))
    return selected_records


def _reject_multi_label_rows(file: Path, records: list[ImageRecord]) -> None:
    """Rejects a table with one row per image and label. A few conflicting labels are left for the audit to report."""
    labels_by_file = defaultdict(set)
    for record in records:
        labels_by_file[record.file].add(record.label)
    multi_label_files = [path for path, labels in labels_by_file.items() if len(labels - {""}) > 1]
    if len(multi_label_files) > max(len(labels_by_file) / 5, 5):
        example_name = os.path.basename(multi_label_files[0])
        raise SourceError(
            file,
            f"it assigns several labels to {len(multi_label_files):,} images, such as {example_name}",
            "Multi-label data is not supported. Keep one row for each image.",
        )


def _assign_splits_from_directories(records: list[ImageRecord]) -> list[ImageRecord]:
    """Sets each record's split if all the images are in split directories, such as train and test."""
    prefix_length = len(os.path.dirname(os.path.commonprefix([record.file for record in records]))) + 1
    directory_names = []
    for record in records:
        name, separator, _ = record.file[prefix_length:].partition("/")
        directory_names.append(name if separator else "")
    distinct_names = list(set(directory_names))
    splits = infer_directory_splits(distinct_names)
    if len(splits) < len(distinct_names) or "train" not in splits.values():
        return records
    return [record._replace(split=splits[name]) for record, name in zip(records, directory_names, strict=True)]
