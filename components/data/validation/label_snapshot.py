"""Records each image's label at a release, so that a later run can detect new, relabeled and missing images.

A snapshot is stored as labels.parquet, with these columns:

id         the hash of the file
picture    the duplicate id
label      the class name
arrival    the batch in which the image arrived (arrivals.py)

The gate adds the columns of its history (gate/history.py). Older releases have no `arrival`.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from components.examples import Examples
from components.findings import SPLITS, Finding, format_truncated_list

_KEY_COLUMNS = ["id", "picture", "label"]
# Routine cleaning of a data set removes a smaller fraction of its distinct images than this.
_MIN_MISSING_FRACTION = 0.1


@dataclass(frozen=True)
class LabelSnapshot:
    """The labels of a data set, with a row for each file."""

    rows: pd.DataFrame

    @classmethod
    def from_table(cls, images: pd.DataFrame) -> "LabelSnapshot":
        """Takes `id`, `picture` and `label` from `images`, and `arrival` if it has that."""
        return cls(images.filter([*_KEY_COLUMNS, "arrival"]))

    @classmethod
    def from_examples(cls, examples: Examples) -> "LabelSnapshot":
        """Takes the labels of all three splits."""
        tables = (examples.columns(split, *_KEY_COLUMNS) for split in SPLITS)
        return cls.from_table(pd.concat(tables, ignore_index=True))

    @classmethod
    def load(cls, path: Path) -> "LabelSnapshot":
        """Reads the Parquet file that `save` wrote."""
        with path.open("rb") as stream:
            return cls(pd.read_parquet(stream))

    def save(self, path: Path) -> None:
        """Writes the rows as a Parquet file."""
        with path.open("wb") as stream:
            self.rows.to_parquet(stream, index=False)

    def add_columns(self, values_by_id: pd.DataFrame) -> "LabelSnapshot":
        """Returns a copy with the columns of `values_by_id`, which is indexed by file id."""
        return LabelSnapshot(self.rows.join(values_by_id.groupby(level=0).first(), on="id"))

    def get_last_arrival(self) -> int:
        return int(self.rows["arrival"].max()) if "arrival" in self.rows else 0

    def match_images(self, images: pd.DataFrame) -> pd.DataFrame:
        """Joins `images` with the snapshot by file id, or by duplicate id for a file that the snapshot lacks.

        Returns a row for each match: the `row` index in `images` and its `label`, and the `previous_row` index in the
        snapshot and its `previous_label`.
        """
        current_rows = images.reset_index(drop=True).reset_index(names="row")
        previous_rows = self.rows.reset_index(drop=True).reset_index(names="previous_row")
        previous_rows = previous_rows.rename(columns={"label": "previous_label"})
        file_matches = current_rows[["row", "id", "label"]].merge(previous_rows, on="id")
        unmatched_rows = current_rows[~current_rows["id"].isin(previous_rows["id"])]
        distinct_previous_rows = previous_rows.drop_duplicates(["picture", "previous_label"])
        duplicate_matches = unmatched_rows[["row", "picture", "label"]].merge(distinct_previous_rows, on="picture")
        columns = ["row", "label", "previous_row", "previous_label"]
        return pd.concat([file_matches[columns], duplicate_matches[columns]])

    def look_up_images(self, images: pd.DataFrame, renames: dict[str, str]) -> pd.DataFrame:
        """Returns `is_new`, which is whether an image is absent from the snapshot or was relabeled, for each image.

        The other columns are `arrival` and the gate's history, with NaN for a new image. `renames` maps the snapshot's
        class names to the current ones.
        """
        matches = self.match_images(images)
        has_same_label = matches["previous_label"].map(lambda label: renames.get(label, label)) == matches["label"]
        previous_rows = matches[has_same_label].groupby("row")["previous_row"].first()
        previous_rows = previous_rows.reindex(np.arange(len(images)), fill_value=-1)
        stored_values = self.rows.reset_index(drop=True).drop(columns=_KEY_COLUMNS)
        stored_values = stored_values.reindex(previous_rows, columns=stored_values.columns.union(["arrival"]))
        return stored_values.assign(is_new=previous_rows.to_numpy() < 0).set_axis(images.index)


def check_missing_images(champion_snapshot: LabelSnapshot, current_snapshot: LabelSnapshot) -> list[Finding]:
    """Returns a `missing_images` finding if at least _MIN_MISSING_FRACTION of the champion's images are missing.

    An image is present if any duplicate of it is, under any path, encoding, label or split.
    """
    champion_rows = champion_snapshot.rows
    current_rows = current_snapshot.rows
    # A duplicate id can change when a duplicate is added or removed, so an unchanged file also identifies the image.
    is_present = champion_rows["picture"].isin(current_rows["picture"]) | champion_rows["id"].isin(current_rows["id"])
    is_missing = ~champion_rows["picture"].isin(champion_rows["picture"][is_present])
    distinct_images = champion_rows.assign(is_missing=is_missing).drop_duplicates("picture")
    missing_count = int(distinct_images["is_missing"].sum())
    missing_fraction = missing_count / len(distinct_images)
    if missing_fraction < _MIN_MISSING_FRACTION:
        return []
    counts = distinct_images.groupby("label")["is_missing"].agg(["sum", "size"]).sort_values("sum", ascending=False)
    class_list = format_truncated_list(
        [f"{label} ({count:,} of {class_size:,})" for label, count, class_size in counts.itertuples() if count]
    )
    message = (
        f"{missing_count:,} of the {len(distinct_images):,} distinct images in the champion's data "
        f"({missing_fraction:.0%}) are missing or unreadable: {class_list}. If they were not removed on purpose, "
        "check that the data is fully copied and mounted."
    )
    return [Finding(kind="missing_images", message=message)]
