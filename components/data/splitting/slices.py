"""Selects slices: values of a manifest's metadata columns, which the gate checks for regressions as it does classes."""

import json

import numpy as np
import pandas as pd

from components.findings import Finding, format_count, format_truncated_list

# Every value of a column is a slice, up to this many. In a column with more, the two limits below apply.
MAX_LOW_CARDINALITY_VALUES = 50
MIN_IMAGES_PER_SLICE = 5
MAX_SLICES_PER_COLUMN = 1000
# How a missing value is written in a manifest, in lowercase.
MISSING_VALUES = {"na", "n/a", "#n/a", "nan", "null", "none", "unknown", "missing", "-", "--", "?", "-1"}


def parse_metadata_columns(json_rows: pd.Series) -> pd.DataFrame:
    """Expands each image's JSON object of metadata into columns. An absent key becomes a missing value."""
    codes, unique_rows = pd.factorize(json_rows)
    return pd.DataFrame(map(json.loads, unique_rows), range(len(unique_rows))).iloc[codes].set_axis(json_rows.index)


def select_slices(metadata: pd.DataFrame) -> tuple[np.ndarray, list[Finding]]:
    """Returns each image's slices as a JSON object, and findings on which columns and values are slices.

    In a high-cardinality column, such as an id or free text, only frequent values are slices.
    """
    slice_columns = {}
    findings = []
    for column, values in metadata.items():
        value_counts = values.value_counts().sort_index().sort_values(ascending=False, kind="stable")
        slice_counts = value_counts
        if len(value_counts) > MAX_LOW_CARDINALITY_VALUES:
            slice_counts = value_counts[value_counts >= MIN_IMAGES_PER_SLICE].head(MAX_SLICES_PER_COLUMN)
        if len(slice_counts):
            slice_columns[column] = values.where(values.isin(slice_counts.index), "")
        if len(slice_counts) < len(value_counts):
            findings.append(_report_ungated_values(column, len(value_counts), len(slice_counts)))
    if not slice_columns:
        return np.full(len(metadata), "{}", object), findings

    codes, unique_rows = pd.MultiIndex.from_frame(pd.DataFrame(slice_columns)).factorize()
    json_rows = [
        json.dumps({column: value for column, value in zip(slice_columns, row, strict=True) if value})
        for row in unique_rows
    ]
    column_list = format_truncated_list([repr(column) for column in slice_columns], 20)
    message = f"The gate also checks each value of these columns as a slice: {column_list}."
    return np.array(json_rows, object)[codes], [Finding(kind="slices", message=message), *findings]


def _report_ungated_values(column: str, value_count: int, slice_count: int) -> Finding:
    message = (
        f"The gate does not check {value_count - slice_count:,} of the {format_count(value_count, 'value')} in the "
        f"column {column!r}. In a column with more than {MAX_LOW_CARDINALITY_VALUES} values, a slice must have "
        f"{MIN_IMAGES_PER_SLICE} images and be among the {MAX_SLICES_PER_COLUMN:,} most frequent."
    )
    return Finding(kind="ungated_slice", message=message)
