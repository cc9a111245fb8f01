"""Infers which columns of a table contain each image's path, label and split."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from components.data.config import NO_COLUMN, ColumnsConfig
from components.data.names import parse_split_name
from components.data.sources.errors import SourceError, Suggestion
from components.data.sources.tables.table import NoImageColumnError, NoLabelColumnError, Table
from components.findings import format_truncated_list

# The normalized headers of each role, in order of precedence. The first that a table has is selected.
_STANDARD_HEADERS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "class", "classname", "category"),
    "split": ("split", "subset", "set"),
}
_CLASS_INDEX_HEADERS = {"classid", "labelid", "categoryid", "classindex", "labelindex"}
# Further label headers, in tiers of precedence. Two headers from one tier are ambiguous.
_FALLBACK_LABEL_HEADERS = (
    {"labels", "classes", "classnames", "categories", "categoryname", "labelname", "finelabel", "choice", "choices"},
    {"target", "targets", "diagnosis", "dx", "species", "breed", "tag", "tags", "groundtruth"},
    _CLASS_INDEX_HEADERS,
)
# The splits that False and True denote in a Boolean column, such as fastai's `is_valid`.
_BOOLEAN_SPLIT_HEADERS = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation", "validation"), ("train", "validation")),
    **dict.fromkeys(("istest", "istesting", "test"), ("train", "test")),
    **dict.fromkeys(("istrain", "training", "istraining", "istrainingimg", "istrainingimage"), ("test", "train")),
}
_MEASUREMENT_HEADERS = {"width", "height", "size", "filesize", "channels"}
_GROUP_HEADER_PATTERN = re.compile(
    "patient|participant|(patient|participant|subject|lesion|study|case|series|video|session|group)(u?id|no|num|number)"
)
_ATTRIBUTE_HEADER_PATTERN = re.compile("^age|sex|gender|date|time|site|camera|source|author|licen[cs]e|url|annotator")
_MAX_DISTINCT_SPLIT_VALUES = 12
_MAX_DISPLAYED_COLUMNS = 12
BOOLEAN_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


@dataclass(frozen=True)
class ColumnMapping:
    """The name of the column for each role."""

    path: str | None  # None if the table embeds the images.
    labels: list[str]  # One column of labels, one one-hot column per class, or none if labels are disabled.
    split: str | None

    def format_description(self) -> str:
        parts = [f"images in the column {self.path!r}"] if self.path else []
        if len(self.labels) == 1:
            parts.append(f"labels in the column {self.labels[0]!r}")
        else:
            parts.append("labels in one-hot columns")
        if self.split:
            parts.append(f"splits in the column {self.split!r}")
        return ", ".join(parts)


def normalize_header(name: str) -> str:
    """Returns `name` in lowercase, without punctuation, spaces or underscores."""
    return re.sub(r"[\W_]", "", name.lower())


def is_header(cells: list[str], columns_config: ColumnsConfig) -> bool:
    """Returns whether `cells` include the configured or a standard name for both the path and the label."""
    names = set(map(normalize_header, cells)) | {NO_COLUMN}
    return all(
        names.intersection(_list_expected_headers(role, configured_name))
        for role, configured_name in (("path", columns_config.path), ("label", columns_config.label))
    )


def is_label_header(name: str) -> bool:
    """Returns whether `name` is a standard or fallback name for a label column."""
    return any(normalize_header(name) in names for names in (_STANDARD_HEADERS["label"], *_FALLBACK_LABEL_HEADERS))


def is_index_column(name: str, cells: list[str]) -> bool:
    """Returns whether a column only numbers or measures the images, and so cannot be a label or a split."""
    is_serial_number = len(set(cells)) == len(cells) and all(map(str.isalnum, cells))
    return is_serial_number or normalize_header(name) in _MEASUREMENT_HEADERS


def is_class_index_header(name: str) -> bool:
    """Returns whether a column only numbers the classes, which makes it useless as a slice."""
    return normalize_header(name) in _CLASS_INDEX_HEADERS


def get_boolean_splits(column_name: str) -> tuple[str, str] | None:
    """Returns the splits that False and True denote in a column such as `is_valid`, or None for any other column."""
    return _BOOLEAN_SPLIT_HEADERS.get(normalize_header(column_name))


def infer_column_mapping(
    table: Table, columns_config: ColumnsConfig, is_image_column: Callable[[list[str]], bool] | None
) -> ColumnMapping:
    """Selects each column by its configured name, by a standard name, or by its values.

    Args:
        table: The table.
        columns_config: The value of `data.columns`.
        is_image_column: Tests whether a column's values refer to image files. None if the table embeds the images.

    Raises:
        NoImageColumnError, NoLabelColumnError: The column is missing.
        SourceError: Several columns fit one role.
    """
    are_labels_disabled = columns_config.label == NO_COLUMN
    configured_label = None if are_labels_disabled else columns_config.label
    path_column = None
    if is_image_column:
        path_column = _infer_path_column(table, columns_config.path, configured_label, is_image_column)
    label_column = None if are_labels_disabled else _find_column_by_name(table, "label", configured_label)
    split_column = None
    if columns_config.split != NO_COLUMN:
        split_column = _find_column_by_name(table, "split", columns_config.split)
        split_column = split_column or _infer_split_column(table, {path_column, label_column})
    if label_column or are_labels_disabled:
        return ColumnMapping(path_column, [label_column] if label_column else [], split_column)
    candidates = [
        name for name, cells in table.columns.items() if name not in (path_column, split_column) and any(cells)
    ]
    return ColumnMapping(path_column, _infer_label_columns(table, candidates), split_column)


def _list_expected_headers(role: str, configured_name: str | None) -> tuple[str, ...]:
    return (normalize_header(configured_name),) if configured_name else _STANDARD_HEADERS[role]


def _find_column_by_name(table: Table, role: str, configured_name: str | None) -> str | None:
    for expected_header in _list_expected_headers(role, configured_name):
        matches = [
            name
            for name, header in table.headers.items()
            if normalize_header(header) == expected_header and name in table.columns
        ]
        if len(matches) > 1:
            raise SourceError(table.file, f"it has two columns named {expected_header}", "Remove or rename one.")
        if matches:
            return matches[0]
    if configured_name:
        error_type = {"path": NoImageColumnError, "label": NoLabelColumnError}.get(role, SourceError)
        column_names = _format_column_names(list(table.columns))
        raise error_type(table.file, f"it has no {role} column {configured_name!r}, only {column_names}")
    return None


def _infer_path_column(
    table: Table,
    configured_path: str | None,
    configured_label: str | None,
    is_image_column: Callable[[list[str]], bool],
) -> str:
    named_column = _find_column_by_name(table, "path", configured_path)
    if named_column and (
        configured_path
        or _find_column_by_name(table, "label", configured_label)
        or is_image_column(table.columns[named_column])
    ):
        return named_column
    candidates = [name for name, cells in table.columns.items() if is_image_column(cells)]
    # A row number can match a file name by chance, and a name with an extension cannot.
    candidates = [name for name in candidates if not all(map(str.isdecimal, table.columns[name]))] or candidates
    candidates = [
        name for name in candidates if re.search("id|name|im|file", name) and "unnamed" not in name
    ] or candidates
    # Several columns are not ambiguous if they refer to the same files.
    distinct_stems = {tuple(map(_get_file_stem, table.columns[name][:50])) for name in candidates}
    if len(distinct_stems) > 1:
        raise _create_ambiguity_error(table, "path", candidates)
    if candidates:
        return candidates[0]
    if named_column:
        return named_column
    raise NoImageColumnError(
        table.file,
        f"none of its columns ({_format_column_names(list(table.columns))}) refers to images in its directory",
        "Name the column of image paths `path`. For images elsewhere, data.columns.folder is their directory.",
    )


def _get_file_stem(path: str) -> str:
    return re.split(r"[/\\]", path)[-1].partition(".")[0]


def _is_boolean_column(cells: list[str] | set[str]) -> bool:
    return {cell.lower() for cell in set(cells)} <= BOOLEAN_VALUES.keys()


def _infer_split_column(table: Table, assigned_columns: set[str | None]) -> str | None:
    candidates = []
    for name, cells in table.columns.items():
        values = set(cells) - {""}
        if name in assigned_columns or len(values) > _MAX_DISTINCT_SPLIT_VALUES:
            continue
        splits = set(map(parse_split_name, values)) - {""}
        has_split_names = "train" in splits and len(splits) > 1
        if has_split_names or (get_boolean_splits(name) and _is_boolean_column(values)):
            candidates.append(name)
    if len(candidates) > 1:
        raise _create_ambiguity_error(table, "split", candidates)
    return candidates[0] if candidates else None


def _infer_label_columns(table: Table, candidates: list[str]) -> list[str]:
    boolean_columns = [name for name in candidates if _is_boolean_column(table.columns[name])]
    if len(boolean_columns) > 1 and boolean_columns == candidates:
        return boolean_columns
    for headers in _FALLBACK_LABEL_HEADERS:
        matches = [name for name in candidates if normalize_header(name) in headers]
        if len(matches) > 1:
            raise _create_ambiguity_error(table, "label", matches)
        if matches:
            return matches
    if len(boolean_columns) > 1 and _is_one_hot(table, boolean_columns):
        return boolean_columns
    # A column whose values never repeat is an id or a measurement.
    categorical_columns = [
        name
        for name in candidates
        if len(set(table.columns[name])) < max(table.row_count, 3)
        and normalize_header(name) not in _MEASUREMENT_HEADERS
        and not _GROUP_HEADER_PATTERN.fullmatch(normalize_header(name))
    ]
    if len(categorical_columns) > 1:
        categorical_columns.sort(key=lambda name: _rank_as_label(name, table.columns[name]))
        raise _create_ambiguity_error(table, "label", categorical_columns)
    if not categorical_columns:
        raise NoLabelColumnError(
            table.file, f"it has no label column, only {_format_column_names(list(table.columns))}"
        )
    return categorical_columns


def _rank_as_label(name: str, cells: list[str]) -> tuple[bool, bool, bool]:
    """Returns a sort key that puts ids, then attributes of the subject, then numbers last."""
    header = normalize_header(name)
    is_numeric = all(re.fullmatch(r"[-\d.]*", cell) for cell in set(cells))
    return header.endswith("id"), bool(_ATTRIBUTE_HEADER_PATTERN.search(header)), is_numeric


def _is_one_hot(table: Table, column_names: list[str]) -> bool:
    rows = zip(*(table.columns[name] for name in column_names), strict=True)
    return {sum(BOOLEAN_VALUES[cell.lower()] for cell in cells) for cells in rows} == {1}


def _create_ambiguity_error(table: Table, role: str, column_names: list[str]) -> SourceError:
    suggestions = [Suggestion(f"columns.{role}", name) for name in column_names]
    cause = f"several columns could be the {role}: {_format_column_names(column_names)}"
    return SourceError(table.file, cause, f"data.columns.{role} selects one.", suggestions=suggestions)


def _format_column_names(names: list[str]) -> str:
    return format_truncated_list([repr(name) for name in names], _MAX_DISPLAYED_COLUMNS)
