"""Finds confounders: slices and source directories that nearly determine the label, so that a model may learn them.

A column that only restates the label, such as a species' genus or breed, is harmless. It is told from a confounder by
its other values: if many images, and some of the same class, have values that several classes share, it is no taxonomy.
"""

import os
import re
from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd
from scipy import stats

from components.data.names import normalize_class_name, parse_split_name
from components.data.splitting.slices import MISSING_VALUES, parse_metadata_columns
from components.findings import Finding, format_count, format_truncated_list

_DIRECTORY_COLUMN = "directory"
_MIN_GROUPS = 20
_MAX_P_VALUE = 1e-6
# The maximum perplexity of the label given the value, with the classes equally likely.
_MAX_EFFECTIVE_CLASSES = 2.5
# A class occurs with a value if it has this many groups with it, and this fraction of all its groups.
_MIN_OCCURRENCE_GROUPS = 3
_MIN_OCCURRENCE_FRACTION = 0.02
_MIN_SHARED_FRACTION = 0.25  # Of the images with other values.
_MAX_DESCRIBED_VALUES = 3
_UNSPECIFIED_VALUE = "unspecified"
# These describe how an image was taken, so they are never a taxonomy, even if every class has its own value.
_ACQUISITION_COLUMN_PATTERN = re.compile(
    r"camera|device|scanner|sensor|microscope|instrument|hospital|photographer|(?<![a-z])(clinic|rig|station)(?![a-z])"
)


def check_confounding(images: pd.DataFrame, mapped_classes: Collection[str]) -> Iterator[Finding]:
    """Yields a `confounded` finding for each column with a confounder. Its `causes` name each image's confounder.

    `images` has `path`, `label`, `slices` and `group`. `mapped_classes` are the keys of data.class_map.
    """
    columns = list(parse_metadata_columns(images["slices"]).items())
    columns.append((_DIRECTORY_COLUMN, _get_source_directories(images, mapped_classes)))
    for column, values in columns:
        values = values.mask(values.isin([value for value in values.dropna().unique() if _is_missing(value)]))
        is_acquisition_column = bool(_ACQUISITION_COLUMN_PATTERN.search(column))
        if is_acquisition_column:  # Such a column is often added only when a second source appears.
            values = values.fillna(_UNSPECIFIED_VALUE)
        if values.nunique() < 2 or (not is_acquisition_column and _has_class_names(values, images["label"])):
            continue
        observations = images[["label", "group"]].assign(value=values).dropna().drop_duplicates()
        counts = observations.groupby(["value", "label"]).size().unstack(fill_value=0)
        confounders = _find_confounders(counts, is_acquisition_column)
        if confounders:
            yield _report_confounders(images, column, values, confounders, counts)


def _is_missing(value: str) -> bool:
    return value.casefold() in MISSING_VALUES


def _has_class_names(values: pd.Series, labels: pd.Series) -> bool:
    """Returns whether the column is another opinion on the label, such as a model's prediction."""
    return (values == labels).sum() > values.count() / 2


def _get_source_directories(images: pd.DataFrame, mapped_classes: Collection[str]) -> pd.Series:
    """Returns each image's directory below their common one, without the names of classes and splits."""
    codes, directories = pd.factorize(np.array([path.rpartition("/")[0] for path in images["path"]], object))
    part_lists = [directory.split("/") for directory in directories]
    common_length = len(os.path.commonprefix(part_lists))
    class_parts = {part for name in (*images["label"].unique(), *mapped_classes) for part in name.split("/")}

    def is_source_name(part: str) -> bool:
        return normalize_class_name(part) not in class_parts and not parse_split_name(part)

    sources = ["/".join(filter(is_source_name, parts[common_length:])) or "." for parts in part_lists]
    return pd.Series(np.array(sources, object)[codes], images.index)


def _find_confounders(counts: pd.DataFrame, is_acquisition_column: bool) -> list[str]:
    """Returns the confounding values, most frequent first. `counts` has the number of groups by value and class."""
    class_sizes = counts.sum()
    value_sizes = counts.sum(axis=1)
    class_fractions = counts / class_sizes
    effective_class_counts = np.exp(stats.entropy(class_fractions, axis=1))
    is_concentrated = effective_class_counts <= min(_MAX_EFFECTIVE_CLASSES, len(class_sizes) ** 0.5)
    occurs = (counts >= _MIN_OCCURRENCE_GROUPS) & (class_fractions >= _MIN_OCCURRENCE_FRACTION)
    shared_occurrences = occurs[occurs.sum(axis=1) > 1]

    confounders = []
    for value in value_sizes[is_concentrated & (value_sizes >= _MIN_GROUPS)].sort_values(ascending=False).index:
        is_main_class = _select_main_classes(class_fractions.loc[value])
        main_count = counts.loc[value, is_main_class].sum()
        expected_fraction = class_sizes[is_main_class].sum() / class_sizes.sum()
        is_significant = stats.binom.sf(main_count - 1, value_sizes[value], expected_fraction) <= _MAX_P_VALUE
        other_occurrences = shared_occurrences.drop(value, errors="ignore")
        shared_values = other_occurrences.index[other_occurrences.loc[:, is_main_class].any(axis=1)]
        shared_fraction = value_sizes[shared_values].sum() / value_sizes.drop(value).sum()
        if is_significant and (shared_fraction >= _MIN_SHARED_FRACTION or is_acquisition_column):
            confounders.append(value)
    return confounders


def _select_main_classes(class_fractions: pd.Series) -> pd.Series:
    return class_fractions >= class_fractions.max() / 4


def _report_confounders(
    images: pd.DataFrame, column: str, values: pd.Series, confounders: list[str], counts: pd.DataFrame
) -> Finding:
    descriptions = []
    for value in confounders[:_MAX_DESCRIBED_VALUES]:
        is_main_class = _select_main_classes(counts.loc[value] / counts.sum())
        main_classes = list(counts.columns[is_main_class])
        labels = images["label"][values == value]
        descriptions.append(
            f"{column}={value} nearly determines the label: {labels.isin(main_classes).sum():,} of its "
            f"{format_count(len(labels), 'image')} are {' or '.join(main_classes)}, and it has few or none of "
            f"{format_truncated_list(list(counts.columns[~is_main_class]), 10)}."
        )
    if len(confounders) > _MAX_DESCRIBED_VALUES:
        descriptions.append(f"So do these values: {format_truncated_list(confounders[_MAX_DESCRIBED_VALUES:])}.")
    advice = f"A model may learn the {column} in place of the class. Add images of the missing combinations."
    is_confounded = values.isin(confounders)
    causes = dict(zip(images["path"][is_confounded], f"{column}=" + values[is_confounded], strict=True))
    return Finding(kind="confounded", message=" ".join([*descriptions, advice]), paths=list(causes), causes=causes)
