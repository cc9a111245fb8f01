"""Runs ImageAudit's steps in order: from ingested shards to deduplicated, shuffled splits and their findings.

The steps share one table, `images`, with a row for each readable, labeled file. To the shards' columns they add:

named_group, slices        from the manifest or the path (splitting/named_groups.py, splitting/slices.py)
origin, is_ambiguous       the image's identity across runs (splitting/identity.py)
picture, family, group     the duplicate id, leakage group id and split group id (splitting/grouping.py)
supplied_split, split      the split in the source and the final one, as codes (splitting/assignment.py)
"""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

from components.data.config import DataConfig
from components.data.duplicates.image_set import ImageSet
from components.data.duplicates.search import DuplicatePairs, find_duplicate_pairs
from components.data.examples_writer import write_examples
from components.data.images.codec import create_thumbnail
from components.data.images.perceptual_hash import HASH_BYTES
from components.data.ingest.decode_cache import compute_content_id
from components.data.ingest.shard_reader import ShardReader
from components.data.splitting.assignment import (
    REMOVED,
    TEST,
    TRAIN,
    VALIDATION,
    assign_splits,
    encode_supplied_splits,
    find_cross_split_groups,
    get_previous_splits,
)
from components.data.splitting.grouping import assign_group_ids, list_group_members
from components.data.splitting.identity import match_known_images
from components.data.splitting.ledger import IMAGE_ROW_DTYPE, Ledger
from components.data.splitting.named_groups import select_named_groups
from components.data.splitting.slices import parse_metadata_columns, select_slices
from components.data.validation.checks import (
    BLANK_CONTRAST_THRESHOLD,
    CHECKS,
    check_split_assignment,
    count_classes,
    format_unreadable_cause,
    report_skipped_files,
)
from components.data.validation.confounding import check_confounding
from components.examples import Examples
from components.findings import SPLITS, THUMBNAILS_PER_FINDING, DataRefusedError, DataSummary, Finding

# A smaller image has too little detail to tell a near-duplicate from a similar image, so only exact duplicates count.
MIN_SIDE_FOR_NEAR_DUPLICATES = 16


def audit_images(
    shard_directory: Path, examples: Examples, config: DataConfig, ledger: Ledger, is_all_test: bool = False
) -> DataSummary:
    """Checks and splits the ingested images, writes them and their summary to `examples`, and updates `ledger`.

    With `is_all_test`, every image goes to the test split. Raises DataRefusedError if no image is readable.
    """
    source_summary = DataSummary.load(shard_directory) if DataSummary.exists_in(shard_directory) else DataSummary()
    with ShardReader(shard_directory) as reader:
        findings = [*source_summary.findings, *report_skipped_files(reader.rows)]
        images, attempted_file_count = _select_usable_images(reader.rows)
        del reader.rows  # `images` is a copy, and the table is large.
        if images.empty:
            message = f"None of the files can be read as an image. {format_unreadable_cause(findings)}".strip()
            findings.append(Finding(kind="no_images", message=message, refuses=True))
            summary = DataSummary(reading=source_summary.reading, findings=findings, files_tried=attempted_file_count)
            raise DataRefusedError(message, summary)

        mapped_classes = _apply_class_map(images, config.class_map)
        group_columns, metadata_findings = _assign_named_groups_and_slices(images, config)
        findings += metadata_findings
        ledger_rows = ledger.load_images()
        images["origin"], images["is_ambiguous"] = match_known_images(_build_ledger_rows(images), ledger_rows)
        # Sorting by a hash is a shuffle that is the same on every machine, and `origin` survives re-encoding.
        images = images.sort_values(["origin", "label", "pixels_id", "path"], ignore_index=True)
        duplicates = _find_duplicate_rows(images, reader, ledger.match_cache_file)
        images = assign_group_ids(images, duplicates)
        group_members = list_group_members(images, ledger_rows)

        source_description = source_summary.reading
        if is_all_test:
            images["split"] = TEST
            images["supplied_split"] = TEST
        else:
            split_names = set(images["split"].unique())
            if "validation" in split_names and "test" not in split_names:
                source_description += "; with no test split, validation is used as one"
            findings += _assign_and_record_splits(images, group_members, config, ledger)
        ledger.add_images(_build_ledger_rows(images))

        findings += [finding for check in CHECKS for finding in check(images)]
        findings += check_confounding(images, config.class_map)
        class_counts = count_classes(images).set_axis(SPLITS, axis=1)
        classes = sorted(class_counts.index[class_counts["train"] > 0])
        # A class that the model does not have cannot inform model selection or calibration.
        images.loc[(images["split"] == VALIDATION) & ~images["label"].isin(classes), "split"] = REMOVED
        class_counts.loc[class_counts["train"] == 0, "validation"] = 0
        summary = DataSummary(
            **write_examples(images, group_members, reader, examples, source_summary.levels),
            reading=source_description,
            levels=source_summary.levels,
            sizes=_summarize_sizes(images),
            classes=classes,
            mapped=mapped_classes,
            group_columns=group_columns,
            counts=class_counts.sum().to_dict(),
            class_counts=class_counts.to_dict("index"),
            files_tried=attempted_file_count,
            pictures_searched=duplicates.query_count,
            findings=findings,
            thumbnails=_create_finding_thumbnails(images, findings, reader),
        )
    summary.save(examples.folder)
    return summary


def _select_usable_images(rows: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """Returns the readable, labeled rows, and the number of labeled files that are or should be images."""
    is_labeled = rows["label"] != ""
    is_readable = rows["error"] == ""
    attempted_file_count = int((is_labeled & (is_readable | rows["is_declared_image"])).sum())
    return rows[is_labeled & is_readable].reset_index(drop=True), attempted_file_count


def _apply_class_map(images: pd.DataFrame, class_map: dict[str, str]) -> list[str]:
    """Renames and merges classes in place, and returns the keys of `class_map` that occur in the data."""
    mapped_classes = [label for label in images["label"].unique() if label in class_map]
    if mapped_classes:
        images["label"] = images["label"].map(lambda label: class_map.get(label, label)).astype(images["label"].dtype)
    return sorted(mapped_classes)


def _summarize_sizes(images: pd.DataFrame) -> dict[str, tuple[int, int]]:
    """Returns the width and height of the smallest, median and largest image by area."""
    sizes = images[["width", "height"]].to_numpy()
    order = np.argsort(sizes.prod(1), kind="stable")
    indices = {"smallest": order[0], "median": order[len(order) // 2], "largest": order[-1]}
    return {name: tuple(sizes[index].tolist()) for name, index in indices.items()}


def _assign_named_groups_and_slices(images: pd.DataFrame, config: DataConfig) -> tuple[list[str], list[Finding]]:
    """Sets `named_group` and `slices` in place. Returns the manifest columns that name groups, and the findings."""
    metadata = parse_metadata_columns(images["slices"])
    named_groups = select_named_groups(images, metadata, config.group_by, config.path)
    codes, group_names = pd.factorize(named_groups.names)
    # An image with no group has the code -1, which selects the final 0.
    images["named_group"] = np.array([*(compute_content_id(name.encode()) for name in group_names), 0])[codes]
    images["slices"], slice_findings = select_slices(metadata.drop(columns=named_groups.columns))
    return named_groups.columns, named_groups.findings + slice_findings


def _build_ledger_rows(images: pd.DataFrame) -> np.ndarray:
    """Returns `images` as IMAGE_ROW_DTYPE. A field that `images` does not have yet is 0."""
    rows = np.zeros(len(images), IMAGE_ROW_DTYPE)
    rows["fingerprint"] = np.frombuffer(b"".join(images["fingerprint"]), np.uint8).reshape(-1, HASH_BYTES)
    for field in IMAGE_ROW_DTYPE.names or ():
        if field in images and field != "fingerprint":
            rows[field] = images[field]
    return rows


def _find_duplicate_rows(images: pd.DataFrame, reader: ShardReader, cache_path: Path) -> DuplicatePairs:
    """Runs the near-duplicate search on one row of each pixel hash. The result's pairs are rows of `images`."""
    short_sides = np.minimum(images["width"], images["height"]).to_numpy()
    has_contrast = (images["contrast"] >= BLANK_CONTRAST_THRESHOLD).to_numpy()
    is_comparable = (short_sides >= MIN_SIDE_FOR_NEAR_DUPLICATES) & has_contrast
    first_rows = np.unique(images["pixels_id"], return_index=True)[1]
    rows = first_rows[is_comparable[first_rows]]
    shard_indices = images["shard"].to_numpy()[rows]
    shard_rows = images["row"].to_numpy()[rows]
    image_set = ImageSet(
        ids=images["pixels_id"].to_numpy()[rows],
        labels=pd.factorize(images["label"], sort=True)[0][rows],
        read_thumbnails=lambda indices: reader.read_thumbnails(shard_indices[indices], shard_rows[indices]),
        read_resized_images=lambda indices: reader.read_resized_images(images.iloc[rows[indices]]),
        short_sides=short_sides[rows],
    )
    duplicates = find_duplicate_pairs(image_set, cache_path)
    return dataclasses.replace(duplicates, pairs=rows[duplicates.pairs])


def _assign_and_record_splits(
    images: pd.DataFrame, group_members: pd.DataFrame, config: DataConfig, ledger: Ledger
) -> list[Finding]:
    """Sets `supplied_split` and `split` in place, and records in `ledger` the splits that the source did not supply."""
    images["supplied_split"] = encode_supplied_splits(images["split"])
    configured_fractions = {TEST: config.test_share, VALIDATION: config.validation_share}
    split_fractions = {
        split: fraction
        for split, fraction in configured_fractions.items()
        if not (images["supplied_split"] == split).any()
    }
    recorded_splits = ledger.load_splits(split_fractions)
    previous_splits = get_previous_splits(group_members, recorded_splits)
    non_test_group_ids = set(group_members["group"][group_members["id"].isin(ledger.get_non_test_ids())].tolist())
    images["split"] = assign_splits(images, split_fractions, previous_splits, non_test_group_ids)

    assigned_images = images[(images["supplied_split"] == TRAIN) & (images["split"] != REMOVED)]
    # The move of a cross-split group to training is recomputed on every run and never recorded, so that one mistaken
    # data.group_by cannot deplete the test split.
    is_cross_split = assigned_images["group"].isin(find_cross_split_groups(group_members, recorded_splits))
    keeps_recorded_split = is_cross_split & assigned_images["id"].isin(recorded_splits.index)
    # Data with an empty split is refused, so no model is trained on it and its splits are not recorded.
    if split_fractions.keys() <= set(assigned_images["split"]):
        ledger.add_splits(split_fractions, assigned_images[~keeps_recorded_split].set_index("id")["split"])
    return list(check_split_assignment(assigned_images, recorded_splits, assigns_test=TEST in split_fractions))


def _create_finding_thumbnails(images: pd.DataFrame, findings: list[Finding], reader: ShardReader) -> dict[str, str]:
    """Returns a data URI, by path, for the first THUMBNAILS_PER_FINDING images of each finding."""
    paths = [path for finding in findings for path in finding.paths[:THUMBNAILS_PER_FINDING]]
    rows = images[images["path"].isin(paths)]
    return dict(zip(rows["path"], map(create_thumbnail, reader.read_resized_images(rows)), strict=True))
