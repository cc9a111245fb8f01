"""Validates splits against a TFDV schema and reference statistics, and attaches example images to findings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from components.data.images.codec import create_thumbnail
from components.data.validation.drift import (
    detect_anomalies,
    get_drifted_features,
    report_anomalies,
    select_drifted_rows,
)
from components.examples import Examples
from components.findings import SPLITS, THUMBNAILS_PER_FINDING, DataSummary, Finding


@dataclass(frozen=True)
class ValidationReference:
    """The TFDV statistics and schema that a split is compared with."""

    statistics: Any
    schema: Any
    description: str  # Names the two data sets. It completes "Between ..." in a finding.


def validate_splits(
    examples: Examples,
    statistics: dict[str, Any],
    references: dict[str, ValidationReference],
    block_on_drift: bool | Sequence[str],
    output_directory: Path,
) -> DataSummary:
    """Validates each split that has a reference, and returns a summary of the findings and their thumbnails.

    `statistics` and `references` are keyed by split, and `block_on_drift` is data.block_on_drift. Each split's
    anomalies are written to `output_directory`, in the layout of TFX's ExampleAnomalies.
    """
    summary = DataSummary()
    for split, reference in references.items():
        anomalies = detect_anomalies(statistics[split], reference.statistics, reference.schema)
        split_directory = output_directory / f"Split-{split}"
        split_directory.mkdir()
        (split_directory / "SchemaDiff.pb").write_bytes(anomalies.SerializeToString())
        findings = list(report_anomalies(anomalies, reference.description, block_on_drift))
        drifted_features = list(get_drifted_features(anomalies))
        if drifted_features:
            thumbnails = _create_drift_thumbnails(examples, split, drifted_features[0], reference.statistics)
            findings[0].illustrations = list(thumbnails)  # The drift finding is the first.
            summary.thumbnails |= thumbnails
        summary.findings += findings
    return summary


def _create_drift_thumbnails(examples: Examples, split: str, feature: str, reference_statistics: Any) -> dict[str, str]:
    table = examples.columns(split, "path", feature)
    images_by_row = examples.pick(split, select_drifted_rows(table, feature, reference_statistics))
    return {table["path"][row]: create_thumbnail(image) for row, image in images_by_row.items()}


def attach_thumbnails(findings: list[Finding], examples: Examples) -> DataSummary:
    """Returns a summary of `findings`, with thumbnails of the first THUMBNAILS_PER_FINDING images of each."""
    summary = DataSummary(findings=findings)
    requested_paths = [path for finding in findings for path in finding.paths[:THUMBNAILS_PER_FINDING]]
    for split in SPLITS:
        paths = examples.columns(split, "path")["path"]
        images_by_row = examples.pick(split, paths.index[paths.isin(requested_paths)])
        summary.thumbnails |= {paths[row]: create_thumbnail(image) for row, image in images_by_row.items()}
    return summary
