"""Numbers the batches in which images arrive, so that the gate can test each batch, and the newest, on its own.

A batch is the images that one run's gate sees for the first time. A release's label snapshot has the numbers of its own
images. Those of later images are in `PendingArrivals`, which the serving directory stores until the next release.
"""

import io
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from components.data.validation.label_snapshot import LabelSnapshot
from components.examples import Examples

ARRIVALS_FILE_NAME = "arrivals.parquet"
_COLUMNS = ["id", "picture", "arrival"]
_MAX_SAMPLE_SIZE = 64  # For each class of each batch.


@dataclass(frozen=True)
class PendingArrivals:
    """The file id, duplicate id and batch number of each image that has arrived since the champion's release."""

    rows: pd.DataFrame

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Parses the result of `to_bytes`. Empty `content` gives no rows."""
        rows = pd.read_parquet(io.BytesIO(content))[_COLUMNS] if content else pd.DataFrame(columns=_COLUMNS)
        return cls(rows.astype(np.int64))

    def to_bytes(self) -> bytes:
        return self.rows.to_parquet(index=False)

    def look_up_batches(self, images: pd.DataFrame, min_new_batch: int = 1) -> pd.Series:
        """Returns each image's batch by `id`, or else by `picture`. Unknown images form a batch after all others."""
        by_file, by_duplicate = (images[key].map(self.rows.groupby(key)["arrival"].min()) for key in ("id", "picture"))
        new_batch = max(self.rows["arrival"].to_numpy().max(initial=0) + 1, min_new_batch)
        return by_file.fillna(by_duplicate).fillna(new_batch).astype(np.int64)


def assign_arrivals(
    images: pd.DataFrame, champion_snapshot: LabelSnapshot | None, pending: PendingArrivals
) -> tuple[pd.Series, PendingArrivals]:
    """Returns the batch number of each image, and the pending arrivals with the newest batch added.

    `images` has `id` and `picture`, and the columns that `champion_snapshot.look_up_images` returns.
    """
    last_released_batch = champion_snapshot.get_last_arrival() if champion_snapshot else 0
    pending = PendingArrivals(pending.rows[pending.rows["arrival"] > last_released_batch])
    new_images = images[images["is_new"]]
    new_images = new_images.assign(arrival=pending.look_up_batches(new_images, last_released_batch + 1))
    arrivals = new_images["arrival"].reindex(images.index).fillna(images["arrival"]).fillna(0).astype(np.int64)
    # An image that is absent today keeps its row, so that a batch is recognized if it is restored.
    rows = pd.concat([pending.rows, new_images[_COLUMNS]], ignore_index=True).drop_duplicates("id")
    return arrivals, PendingArrivals(rows)


def sample_new_examples(examples: Examples, previous_ids: np.ndarray, pending: PendingArrivals) -> pd.DataFrame:
    """Samples the training and validation images whose leakage groups have no file or duplicate id in `previous_ids`.

    The sample has at most _MAX_SAMPLE_SIZE distinct images of each class in each batch. Each row has its `split`, its
    `row` index in that split, and the identifying columns of Examples.
    """
    columns = ("path", "label", "slices", "id", "picture", "family", "group")
    tables = (
        examples.columns(split, *columns).reset_index(names="row").assign(split=split)
        for split in ("train", "validation")
    )
    images = pd.concat(tables, ignore_index=True)
    is_previous = images["id"].isin(previous_ids) | images["picture"].isin(previous_ids)
    new_images = images[~images["family"].isin(images["family"][is_previous])]
    distinct_images = new_images.sort_values("picture").drop_duplicates("picture")
    batches = pending.look_up_batches(distinct_images)
    return distinct_images.groupby([batches, "label"]).head(_MAX_SAMPLE_SIZE).sort_index()
