"""Parses the label, split and slices of each row of a table."""

import ast
import json
import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from components.data.config import NO_COLUMN
from components.data.names import normalize_class_name, parse_split_name
from components.data.sources.errors import SourceError, Suggestion
from components.data.sources.tables.columns import (
    BOOLEAN_VALUES,
    ColumnMapping,
    get_boolean_splits,
    is_class_index_header,
    normalize_header,
)
from components.data.sources.tables.table import Table

_MULTI_LABEL_REMEDY = "Multi-label data is not supported. Keep one label, or make each combination a separate class."
_LIST_DELIMITER = r"\s*[|;]\s*"
_COMMA_DELIMITER = r"\s*,\s*"
_SPACE_DELIMITER = r"\s+"
_LABEL_LIST_PATTERN = re.compile(r"""\[(["'].*["']|[\d, ]*)\]|\{"choices":.*\}""")
_UNLABELED_HEADER = "unlabeled"  # Roboflow adds this one-hot column for images without a label.


class Row(NamedTuple):
    label: str  # Empty for an unlabeled image.
    split: str
    slices: str  # A JSON object of the remaining columns.


def parse_rows(table: Table, column_mapping: ColumnMapping, is_label_configured: bool) -> list[Row]:
    """Returns one Row for each row of `table`.

    If `is_label_configured`, the user set data.columns.label, and a cell such as "a|b" is a single label.

    Raises:
        SourceError: A row has no path, a multi-line cell, several labels, or an unknown split.
    """
    _validate_cells(table, column_mapping)
    splits = _parse_split_column(table, column_mapping.split) if column_mapping.split else [""] * table.row_count
    if not column_mapping.labels:
        return [Row("", split, "{}") for split in splits]
    if len(column_mapping.labels) > 1:
        labels = _parse_one_hot_labels(table, column_mapping.labels)
    else:
        labels = _parse_label_column(table, column_mapping.labels[0], is_label_configured)
    return list(map(Row, labels, splits, _format_slices(table, column_mapping)))


def _validate_cells(table: Table, column_mapping: ColumnMapping) -> None:
    for column_name in filter(None, (column_mapping.path, *column_mapping.labels[:1], column_mapping.split)):
        for row_index, cell in enumerate(table.columns[column_name]):
            if "\n" in cell:
                raise table.create_row_error(row_index, "a cell spans several lines", "Close its quote.")
            if not cell and column_name == column_mapping.path:
                raise table.create_row_error(row_index, "the path is empty", "Fill it in, or remove the row.")


def _format_slices(table: Table, column_mapping: ColumnMapping) -> list[str]:
    assigned_columns = {column_mapping.path, column_mapping.split, *column_mapping.labels}
    slice_columns = {
        name: table.columns[name]
        for name in sorted(table.columns)
        if name not in assigned_columns and not is_class_index_header(name)
    }
    if not slice_columns:
        return ["{}"] * table.row_count
    return [
        json.dumps({name: normalize_class_name(cells[index]) for name, cells in slice_columns.items() if cells[index]})
        for index in range(table.row_count)
    ]


def _create_multi_label_error(table: Table, row_index: int, labels: list[str]) -> SourceError:
    return table.create_row_error(row_index, f"the row has several labels ({', '.join(labels)})", _MULTI_LABEL_REMEDY)


def _parse_one_hot_labels(table: Table, column_names: list[str]) -> list[str]:
    labels = []
    for row_index in range(table.row_count):
        class_names = [
            table.headers[name] for name in column_names if BOOLEAN_VALUES[table.columns[name][row_index].lower()]
        ]
        if len(class_names) > 1:
            raise _create_multi_label_error(table, row_index, class_names)
        is_labeled = class_names and normalize_header(class_names[0]) != _UNLABELED_HEADER
        labels.append(normalize_class_name(class_names[0]) if is_labeled else "")
    unlabeled_count = labels.count("")
    if _UNLABELED_HEADER not in map(normalize_header, column_names) and unlabeled_count > len(labels) / 4:
        raise SourceError(
            table.file,
            f"{unlabeled_count:,} rows have 0 for every class",
            "If they are a separate class, add a column for it. If they have no label, remove them.",
        )
    return labels


def _parse_label_column(table: Table, column_name: str, is_label_configured: bool) -> list[str]:
    cells = table.columns[column_name]
    labels_by_cell = {}
    for cell in dict.fromkeys(cells):
        labels = _parse_label_list(cell)
        if len(labels) > 1:
            raise _create_multi_label_error(table, cells.index(cell), labels)
        labels_by_cell[cell] = normalize_class_name(labels[0]) if labels else ""
    if not is_label_configured:
        header = normalize_header(column_name) if table.has_header else "labels"
        multi_label_cell = _find_delimited_labels(list(labels_by_cell), header)
        if multi_label_cell:
            raise table.create_row_error(
                cells.index(multi_label_cell),
                f"the row has several labels ({multi_label_cell})",
                _MULTI_LABEL_REMEDY,
                Suggestion("columns.label", column_name),
            )
    return [labels_by_cell[cell] for cell in cells]


def _find_delimited_labels(distinct_cells: list[str], header: str) -> str | None:
    """Returns a cell that joins several labels with a delimiter, or None.

    A single label may contain a comma or a space, so the parts must also occur in other cells.
    """
    cell_set = set(distinct_cells)
    is_plural_header = header.endswith(("labels", "tags", "classes", "categories"))
    plain_cells = [cell for cell in distinct_cells if _parse_label_list(cell) == [cell]]
    for delimiter in (_LIST_DELIMITER, _COMMA_DELIMITER, _SPACE_DELIMITER):
        parts_by_cell = {cell: re.split(delimiter, cell) for cell in plain_cells}
        part_counts = Counter(part for parts in parts_by_cell.values() for part in set(parts))
        has_variable_length = len({len(parts) for parts in parts_by_cell.values()}) > 1
        is_list_column = header == "tags" or (delimiter == _LIST_DELIMITER and has_variable_length)
        for cell, parts in parts_by_cell.items():
            if len(parts) < 2:
                continue
            are_parts_labels = set(parts) <= cell_set and (is_plural_header or delimiter != _SPACE_DELIMITER)
            is_list = is_list_column or all(map(str.isdecimal, parts))
            if are_parts_labels or (is_list and any(part_counts[part] > 1 for part in parts)):
                return cell
    return None


def _parse_label_list(cell: str) -> list[str]:
    """Returns the labels in a JSON or Python list or in a Label Studio `choices` object, and otherwise `[cell]`."""
    if _LABEL_LIST_PATTERN.fullmatch(cell):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(cell)
            return [str(label) for label in (value["choices"] if isinstance(value, dict) else value)]
    return [cell]


def _parse_split_column(table: Table, column_name: str) -> list[str]:
    cells = table.columns[column_name]
    boolean_splits = get_boolean_splits(column_name)
    splits_by_cell = {"": ""}
    for cell in dict.fromkeys(filter(None, cells)):
        if boolean_splits and cell.lower() in BOOLEAN_VALUES:
            split = boolean_splits[BOOLEAN_VALUES[cell.lower()]]
        else:
            split = parse_split_name(cell)
        if not split:
            raise table.create_row_error(
                cells.index(cell),
                f"the split {cell!r} is not train, validation or test",
                f"If the column {column_name!r} does have the splits, correct the cell.",
                Suggestion("columns.split", NO_COLUMN),
            )
        splits_by_cell[cell] = split
    return [splits_by_cell[cell] for cell in cells]
