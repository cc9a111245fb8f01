"""Reads the groups that the user's data names, such as patients, from manifest columns or a pattern in the paths."""

import os
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from components.data.config import NO_GROUPS
from components.data.splitting.grouping import merge_linked_sets
from components.data.splitting.slices import MISSING_VALUES
from components.findings import Finding, format_count, format_truncated_list
from trainer_module.errors import ConfigError

MIN_GROUPS = 20
MIN_GROUPS_PER_CLASS = 3
# Another column is used only if merging by it retains this fraction of the groups.
_MIN_RETAINED_GROUP_FRACTION = 0.9
_ID_SUFFIX_PATTERN = r"s?[\W_]*(u?u?id|no|nr|num|number|name|key|code)?\W*"
# The names of group columns, in descending priority.
_GROUP_COLUMN_PATTERNS = [
    re.compile(f"(group|patient|subject|participant|person|individual|animal){_ID_SUFFIX_PATTERN}"),
    re.compile(
        "(object|specimen|lesion|slide|case|study|series|video|clip|recording|sequence|scene|burst|track|session|shoot)"
        + _ID_SUFFIX_PATTERN
    ),
    # Any other id, except those of annotators and labels, and words that merely end in "id".
    re.compile(
        r"(?!.*(annotat|label|rater|review|worker|class|categor))"
        r"(?!(.*[\W_])?(grid|(in|is)?valid|hybrid|centroid|liquid|solid|fluid|acid|humid|rigid|paid|void)$).*id\W*"
    ),
]
_GENERIC_ID_RANK = len(_GROUP_COLUMN_PATTERNS) - 1
# Unlike `subject`, `animal` or `scene` alone, these names cannot be a category of what the image shows.
_PERSON_COLUMN_PREFIXES = ("patient", "participant")
_ID_COLUMN_PATTERN = re.compile(r".*(id|no|nr|num|number)\W*")


@dataclass(frozen=True)
class NamedGroups:
    """The groups that were selected, and the findings that report the selection."""

    names: pd.Series  # Each image's group name, or a missing value.
    columns: list[str]  # The manifest columns that the names come from.
    findings: list[Finding]


def select_named_groups(
    images: pd.DataFrame, metadata: pd.DataFrame, group_by: str | None, data_path: str
) -> NamedGroups:
    """Returns each image's named group.

    Args:
        images: Has the columns `path` and `label`.
        metadata: The manifest's other columns, with the same index.
        group_by: data.group_by: a column, a regular expression, NO_GROUPS, or None to infer the columns.
        data_path: data.path. A regular expression is tried on the paths relative to it first.

    Raises:
        ConfigError: `group_by` is neither a column nor a pattern with a capture group that matches some path.
    """
    groups = _read_groups(images, metadata, group_by, data_path)
    unsplittable_classes = _list_unsplittable_classes(groups.names, images["label"])
    if unsplittable_classes:
        message = (
            f"These classes have fewer than {MIN_GROUPS_PER_CLASS} groups, so they cannot be in every split: "
            f"{format_truncated_list(unsplittable_classes, 20)}. Add images of them from other groups."
        )
        groups.findings.append(Finding(kind="unsplittable_class", message=message))
    return groups


def _read_groups(images: pd.DataFrame, metadata: pd.DataFrame, group_by: str | None, data_path: str) -> NamedGroups:
    if group_by is None:
        return _infer_groups(images["label"], metadata)
    if group_by.lower() == NO_GROUPS:
        return NamedGroups(pd.Series(None, images.index, object), [], [])
    column = group_by.strip().lower()
    if column in metadata:
        group_names = _normalize_group_names(metadata[column])
        return NamedGroups(group_names, [column], [_report_grouping(group_names, f"the column {column!r}")])
    pattern = _compile_group_pattern(group_by, list(metadata))
    group_names = _extract_group_names(images["path"], pattern, data_path)
    return NamedGroups(group_names, [], [_report_grouping(group_names, "the pattern in data.group_by")])


def _normalize_group_names(values: pd.Series) -> pd.Series:
    """Maps P7 and p7 to one name, and likewise 7, 007 and 7.0, as spreadsheets write them. NA becomes missing."""
    names = {value: re.sub(r"^0*(\d+)(\.0*)?$", r"\1", value.casefold()) for value in values.dropna().unique()}
    return values.map({value: name for value, name in names.items() if name not in MISSING_VALUES}).astype(object)


def _infer_groups(labels: pd.Series, metadata: pd.DataFrame) -> NamedGroups:
    """Groups by the usable column of the highest priority, and by any others that are consistent with it."""
    group_names = pd.Series(None, labels.index, object)
    group_columns: list[str] = []
    findings = []
    for column, values, is_generic_id in _list_candidate_columns(labels, metadata):
        merged_names = _merge_groups(group_names, f"{column} " + values) if group_columns else values
        has_plain_name = column.startswith(_PERSON_COLUMN_PREFIXES) or bool(_ID_COLUMN_PATTERN.fullmatch(column))
        is_plain = has_plain_name and not is_generic_id
        rejection_reason = _check_group_counts(values, labels, is_plain, is_generic_id)
        retained_group_count = merged_names[group_names.notna()].nunique()
        if not rejection_reason and retained_group_count < _MIN_RETAINED_GROUP_FRACTION * group_names.nunique():
            rejection_reason = f"its values cut across those of {group_columns[0]!r}"
        if rejection_reason:
            message = (
                f"The column {column!r} was not used to group images, because {rejection_reason}. If images that "
                f"share a value are related, set data.group_by to {column!r}, or data leakage will inflate the test "
                "accuracy."
            )
            findings.append(Finding(kind="ungrouped", message=message))
        else:
            group_names = merged_names
            group_columns.append(column)
    if group_columns:
        noun = "columns" if len(group_columns) > 1 else "column"
        source = f"the {noun} {' and '.join(map(repr, group_columns))}"
        advice = " Set data.group_by to choose another, or to none."
        findings.insert(0, _report_grouping(group_names, source, advice))
    return NamedGroups(group_names, group_columns, findings)


def _list_candidate_columns(labels: pd.Series, metadata: pd.DataFrame) -> list[tuple[str, pd.Series, bool]]:
    """Returns each column that may name groups, by descending priority: its name, values and whether it is generic."""
    ranks = {}
    values_by_column = {}
    for column in metadata:
        rank = next((i for i, pattern in enumerate(_GROUP_COLUMN_PATTERNS) if pattern.fullmatch(column)), None)
        if rank is None:
            continue
        values = _normalize_group_names(metadata[column])
        if _has_group_structure(values, labels, is_generic_id=rank == _GENERIC_ID_RANK):
            ranks[column] = rank
            values_by_column[column] = values

    def get_priority(column: str) -> tuple[bool, int, int]:
        """Of nested columns, such as video and clip, the one with fewer values keeps the groups of both intact."""
        value_count = values_by_column[column].nunique()
        is_last_resort = value_count < MIN_GROUPS and not column.startswith(_PERSON_COLUMN_PREFIXES)
        return is_last_resort, ranks[column], value_count

    columns = sorted(ranks, key=get_priority)
    return [(column, values_by_column[column], ranks[column] == _GENERIC_ID_RANK) for column in columns]


def _has_group_structure(values: pd.Series, labels: pd.Series, is_generic_id: bool) -> bool:
    """Returns whether values repeat. Those of a generic id must repeat often, and vary within some class."""
    repeat_count = values.dropna().duplicated().sum()
    if not is_generic_id:
        return repeat_count > 0
    return (
        values.nunique() >= MIN_GROUPS
        and repeat_count >= max(MIN_GROUPS, values.count() / 10)
        and values.groupby(labels).nunique().max() > 1
    )


def _check_group_counts(values: pd.Series, labels: pd.Series, is_plain: bool, is_generic_id: bool) -> str | None:
    """Returns the reason to doubt that the column names groups, or None. The clearer its name, the less is required."""
    min_group_count = MIN_GROUPS_PER_CLASS if is_plain else MIN_GROUPS
    if values.nunique() < min_group_count:
        return f"it has fewer than {min_group_count} values"
    if values.groupby(labels).nunique().max() == 1:
        return "each class has only one of its values"
    unsplittable_classes = _list_unsplittable_classes(values, labels) if is_generic_id else []
    if unsplittable_classes:
        classes = format_truncated_list(unsplittable_classes)
        return f"some classes span fewer than {MIN_GROUPS_PER_CLASS} of its values ({classes})"
    return None


def _list_unsplittable_classes(group_names: pd.Series, labels: pd.Series) -> list[str]:
    """Returns the classes that grouping leaves with too few groups for three splits."""
    if group_names.isna().all():
        return []
    counts = group_names.groupby(labels).agg(["nunique", "count", "size"])
    group_counts = counts["nunique"] + counts["size"] - counts["count"]
    return list(counts.index[(group_counts < MIN_GROUPS_PER_CLASS) & (counts["size"] > group_counts)])


def _merge_groups(primary_names: pd.Series, secondary_names: pd.Series) -> pd.Series:
    """Merges the primary groups that share a secondary name. An image with no primary name joins by its secondary."""
    all_names = pd.concat([primary_names.dropna().sort_values(), secondary_names.dropna().sort_values()]).unique()
    code_by_name = {name: code for code, name in enumerate(all_names)}
    codes = pd.DataFrame({"primary": primary_names.map(code_by_name), "secondary": secondary_names.map(code_by_name)})
    merged_codes = merge_linked_sets(np.arange(len(all_names)), codes.dropna().to_numpy(int))
    return codes["primary"].fillna(codes["secondary"]).map(dict(enumerate(all_names[merged_codes])))


def _compile_group_pattern(group_by: str, columns: list[str]) -> re.Pattern[str]:
    try:
        pattern = re.compile(group_by)
    except re.error as error:
        raise ConfigError(
            f"data.group_by: {group_by!r} is neither a column nor a regular expression: {error}."
        ) from None
    if not pattern.groups:
        column_list = format_truncated_list(columns, 20) or "none"
        raise ConfigError(
            f"data.group_by: there is no column {group_by!r}. The other columns are: {column_list}. "
            r"A pattern for the path needs a capture group around the group's name, as in (\w+)_\d+\.jpg."
        )
    return pattern


def _extract_group_names(paths: pd.Series, pattern: re.Pattern[str], data_path: str) -> pd.Series:
    """Returns the first capture group of `pattern` in each path, or None where it is empty or does not match."""
    # Full paths are the fallback, because the pattern may match a parent directory of the data by accident.
    root_directory = data_path if os.path.isdir(data_path) else os.path.dirname(data_path)
    relative_paths = [path.removeprefix(f"{data_path}/").removeprefix(f"{root_directory}/") for path in paths]
    for searched_paths in (relative_paths, paths):
        matches = map(pattern.search, searched_paths)
        group_names = pd.Series([match[1] if match and match[1] else None for match in matches], paths.index, object)
        if group_names.notna().any():
            return group_names
    raise ConfigError(
        f"data.group_by: the pattern {pattern.pattern} matches no path. An example path is {relative_paths[0]}."
    )


def _report_grouping(group_names: pd.Series, source: str, advice: str = "") -> Finding:
    message = (
        f"By {source}, the images form {format_count(group_names.nunique(), 'group')}, and each stays in one split."
    )
    ungrouped_count = group_names.isna().sum()
    if ungrouped_count:
        message += f" It gives no group to {format_count(ungrouped_count, 'image')}."
    return Finding(kind="grouped", message=message + advice)
