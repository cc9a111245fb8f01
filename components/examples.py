"""Reads and writes the Examples artifact: one Parquet file for each split, in TFX's directory layout.

The stored columns `picture`, `family` and `group` are the duplicate id, the leakage group id and the split group id.
components/data/splitting/grouping.py defines them.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from components.findings import DataSummary

# The color statistics that are stored for each image.
MEASURES = ("brightness", "contrast", "red", "green", "blue", "saturation")
_COLUMN_TYPES = {
    "image": pa.large_binary(),
    # The original file of a high-bit-depth test image, for a model with other intensity ranges. Otherwise empty.
    "deep_file": pa.large_binary(),
    "label": pa.large_string(),
    "path": pa.large_string(),
    "slices": pa.large_string(),  # A JSON object.
    "id": pa.int64(),  # A hash of the original file.
    "picture": pa.int64(),
    "family": pa.int64(),
    "group": pa.int64(),
    "width": pa.int64(),
    "height": pa.int64(),
    **dict.fromkeys(MEASURES, pa.float32()),
}
# Every value is a list of length 1, as TFXIO requires.
SCHEMA = pa.schema((column, pa.large_list(value_type)) for column, value_type in _COLUMN_TYPES.items())
_GROUP_MEMBERS_FILE_NAME = "kin.parquet"


class Examples:
    """The directory of an Examples artifact. A split is "train", "validation" or "test".

    A split is stored in blocks (Parquet row groups), each of which is a few megabytes of images.

    This class is public API, so its method and parameter names are fixed.
    """

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)

    def summary(self) -> DataSummary:
        """Returns the audit's summary of the data."""
        return DataSummary.load(self.folder)

    def write(self, split: str, blocks: Iterable[pd.DataFrame]) -> None:
        """Writes a split from tables that have every column of SCHEMA, with scalar values."""
        path = self._get_split_path(split)
        path.parent.mkdir(parents=True, exist_ok=True)
        with pq.ParquetWriter(path, SCHEMA, compression="none", use_dictionary=False, write_statistics=False) as writer:
            for block in blocks:
                writer.write_table(pa.table([_wrap_column(block[field.name], field) for field in SCHEMA], SCHEMA))

    def write_kin(self, kin: pd.DataFrame) -> None:
        """Writes the `id` and `family` of every current or deleted file in the test images' leakage groups."""
        table = pa.Table.from_pandas(kin, preserve_index=False)
        pq.write_table(table, self.folder / _GROUP_MEMBERS_FILE_NAME)

    def families_of(self, ids: np.ndarray) -> np.ndarray:
        """Returns the ids of the test images' leakage groups that contain, or once contained, any of these files."""
        group_members = pq.ParquetFile(self.folder / _GROUP_MEMBERS_FILE_NAME).read().to_pandas()
        return group_members["family"][group_members["id"].isin(ids)].unique()

    def ids(self, *splits: str) -> np.ndarray:
        """Returns the file id of every image in these splits."""
        return np.concatenate([self.columns(split, "id")["id"].to_numpy() for split in splits])

    def columns(self, split: str, *names: str) -> pd.DataFrame:
        """Returns the named columns, with a row for each image of the split."""
        return _unwrap_table(pq.read_table(self._get_split_path(split), columns=list(names), partitioning=None))

    def compute_mean_size(self, split: str) -> tuple[int, int]:
        """Returns the geometric mean of the original widths and heights, in which portraits offset landscapes."""
        width, height = np.exp(np.log(self.columns(split, "width", "height")).mean(axis=0))
        return round(width), round(height)

    def block_count(self, split: str) -> int:
        """Returns the number of blocks in the split."""
        return pq.read_metadata(self._get_split_path(split)).num_row_groups

    def block(self, split: str, number: int, *names: str) -> pd.DataFrame:
        """Returns the named columns, with a row for each image of one block."""
        with pq.ParquetFile(self._get_split_path(split)) as file:
            return _unwrap_table(file.read_row_group(number, list(names)))

    def batches(self, split: str) -> Iterator[tuple[list[bytes], list[str]]]:
        """Yields the encoded images and the labels of each block."""
        with pq.ParquetFile(self._get_split_path(split)) as file:
            for block_index in range(file.num_row_groups):
                table = file.read_row_group(block_index, ["image", "label"])
                yield _unwrap_column(table, "image").to_pylist(), _unwrap_column(table, "label").to_pylist()

    def images(self, split: str) -> Iterator[bytes]:
        """Yields each encoded image of the split."""
        return (image for images, _ in self.batches(split) for image in images)

    def pick(self, split: str, rows: Iterable[int]) -> dict[int, bytes]:
        """Returns the encoded image at each of these row indices. Only the blocks that contain one are read."""
        requested_rows = set(rows)
        images_by_row: dict[int, bytes] = {}
        start = 0
        with pq.ParquetFile(self._get_split_path(split)) as file:
            for block_index in range(file.num_row_groups):
                end = start + file.metadata.row_group(block_index).num_rows
                block_rows = sorted(row for row in requested_rows if start <= row < end)
                if block_rows:
                    images = _unwrap_column(file.read_row_group(block_index, ["image"]), "image")
                    images_by_row |= {row: images[row - start].as_py() for row in block_rows}
                start = end
        return images_by_row

    def _get_split_path(self, split: str) -> Path:
        return self.folder / f"Split-{split}" / "data.parquet"


def _wrap_column(values: pd.Series, field: pa.Field) -> pa.Array:
    """Returns each value as a list of length 1."""
    array = pa.array(values, field.type.value_type)
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    return pa.LargeListArray.from_arrays(range(len(values) + 1), array)


def _unwrap_column(table: pa.Table, name: str) -> pa.Array:
    return table[name].combine_chunks().flatten()


def _unwrap_table(table: pa.Table) -> pd.DataFrame:
    return pd.DataFrame({name: _unwrap_column(table, name).to_pandas() for name in table.column_names})
