"""The report of `visiongate check`: how the data was read, sample images of each class, and the findings."""

from pathlib import Path

import pandas as pd

from components.data.images.codec import create_thumbnail
from components.examples import Examples
from components.findings import SPLITS, DataSummary
from components.report.rendering import render_page

_SAMPLES_PER_CLASS = 10
_MAX_SAMPLED_CLASSES = 100


def write_check_report(report_file: Path, source: str, data_summary: DataSummary, examples: Examples | None) -> None:
    """Writes the HTML report on the data at `source`. `examples` is None if the data was refused before splitting."""
    class_samples = _sample_class_images(examples) if examples else {}
    render_page("check.html", report_file, source=source, data_summary=data_summary, class_samples=class_samples)


def _sample_class_images(examples: Examples) -> dict[str, list[tuple[str, str]]]:
    """Returns the path and thumbnail of the first images of each class. The splits are already shuffled."""
    split_tables = [
        examples.columns(split, "path", "label").reset_index(names="row_index").assign(split=split) for split in SPLITS
    ]
    sampled_rows = pd.concat(split_tables).groupby("label").head(_SAMPLES_PER_CLASS)
    classes = sorted(set(sampled_rows["label"]))[:_MAX_SAMPLED_CLASSES]
    class_samples: dict[str, list[tuple[str, str]]] = {name: [] for name in classes}
    for split, rows in sampled_rows[sampled_rows["label"].isin(classes)].groupby("split"):
        encoded_images = examples.pick(str(split), rows["row_index"])
        for row in rows.itertuples():
            class_samples[row.label].append((row.path, create_thumbnail(encoded_images[row.row_index])))
    return class_samples
