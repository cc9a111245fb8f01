"""Random access to the shards that Ingest wrote."""

import os
import resource
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import feather

from components.data.images.intensity import IntensityRanges
from components.data.images.model_input import to_model_input
from components.data.images.thumbnails import THUMBNAIL_BYTES
from components.data.ingest.decode_cache import compute_content_id
from components.data.ingest.shard_writer import IMAGES_SUFFIX, TABLE_SUFFIX, THUMBNAILS_SUFFIX
from components.data.sources.records import describe_os_error, read_file_range
from trainer_module.errors import VisiongateError

_RESERVED_FILE_DESCRIPTORS = 512


class ShardReader(ExitStack):
    """Loads the tables of all shards, and reads images and thumbnails on demand inside a `with` block.

    Attributes:
        rows: One row for each record, including those that could not be read.
    """

    def __init__(self, shard_directory: Path) -> None:
        super().__init__()
        self._table_files = sorted(shard_directory.glob(f"*{TABLE_SUFFIX}"))
        table = pa.concat_tables(feather.read_table(file) for file in self._table_files)
        arrow_dtypes = {arrow_type: pd.ArrowDtype(arrow_type) for arrow_type in (pa.string(), pa.binary())}
        self.rows = table.to_pandas(types_mapper=arrow_dtypes.get)

    def __enter__(self) -> Self:
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        required_limit = 2 * len(self._table_files) + _RESERVED_FILE_DESCRIPTORS
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft_limit, required_limit), hard_limit), hard_limit))
        self._image_descriptors = self._open_shard_files(IMAGES_SUFFIX)
        self._thumbnail_descriptors = self._open_shard_files(THUMBNAILS_SUFFIX)
        return self

    def _open_shard_files(self, suffix: str) -> list[int]:
        return [self.enter_context(file.with_suffix(suffix).open("rb")).fileno() for file in self._table_files]

    def read_thumbnails(self, shard_indices: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        """Returns [count, THUMBNAIL_BYTES] bytes. Each of `row_indices` is relative to its shard."""
        data = b"".join(
            os.pread(self._thumbnail_descriptors[shard_index], THUMBNAIL_BYTES, row_index * THUMBNAIL_BYTES)
            for shard_index, row_index in zip(shard_indices.tolist(), row_indices.tolist(), strict=True)
        )
        return np.frombuffer(data, np.uint8).reshape(-1, THUMBNAIL_BYTES)

    def read_resized_images(self, rows: pd.DataFrame) -> list[bytes]:
        """Returns the encoded training image of each of `rows`."""
        return [
            os.pread(self._image_descriptors[shard_index], size, offset)
            for shard_index, size, offset in zip(rows["shard"], rows["size"], rows["start"], strict=True)
        ]

    def attach_original_images(self, rows: pd.DataFrame, intensity_ranges: IntensityRanges) -> pd.DataFrame:
        """Returns `rows` with two more columns, read from the source files where the shard has a resized image.

        `image` has the bytes that a served model would receive. `deep_file` has the original file of a high-bit-depth
        image, and is otherwise empty.

        Raises:
            VisiongateError: A source file was deleted or modified after Ingest read it.
        """
        images = self.read_resized_images(rows)
        high_bit_depth_files = [b""] * len(rows)
        for index in np.flatnonzero(~rows["is_original"]):
            row = rows.iloc[index]
            data = _read_source_file(row)
            images[index] = to_model_input(data, intensity_ranges or None)
            if row["depth"]:
                high_bit_depth_files[index] = data
        return rows.assign(image=images, deep_file=high_bit_depth_files)


def _read_source_file(row: pd.Series) -> bytes:
    path = row["path"]
    try:
        data = read_file_range(row["file"], row["offset"], row["length"])
    except OSError as error:
        cause = describe_os_error(error)
        message = f"{path} became unreadable during the run: {cause}."
        raise VisiongateError(message, path=Path(path), cause=cause) from error
    if compute_content_id(data) != row["id"]:
        raise VisiongateError(f"{path} changed while the run was reading it.", path=Path(path), remedy="Run again.")
    return data
