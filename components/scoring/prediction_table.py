"""Reads and writes the Predictions artifact: a Parquet table with a row for each image that a model has scored."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from components.scoring.prediction_batch import PredictionBatch
from trainer_module.utils.files import open_atomic, save_json


class ModelMetadata(BaseModel):
    """Properties of the model that made the predictions."""

    classes: list[str]  # In the order of the probabilities.
    latency_ms: float = 0
    size_mb: float = 0


@dataclass(frozen=True)
class PredictionTable:
    """A directory of Parquet part files, whose rows are in the order of the images. The stored columns are:

    path, label, slices    as in Examples
    id                     the hash of the file
    picture                the duplicate id
    group                  the split group id, which duplicates, similar images and a named group share
    learned                whether the model was trained on the image or on another of its leakage group
    predicted, confidence  the predicted label, and its probability
    unfamiliar             whether the image is out-of-distribution
    probabilities          one for each class
    """

    directory: Path

    @property
    def exists(self) -> bool:
        """Whether the table is complete. Its metadata is written last."""
        return self._metadata_path.exists()

    @property
    def _metadata_path(self) -> Path:
        return self.directory / "_model.json"  # Parquet readers skip names that start with an underscore.

    def read_metadata(self) -> ModelMetadata:
        """Returns the model's classes, latency and size."""
        return ModelMetadata.model_validate_json(self._metadata_path.read_bytes())

    def read_rows(self) -> pd.DataFrame:
        """Returns every column except `probabilities`, which is large if there are many classes."""
        part_paths = self._list_part_paths()
        columns = [column for column in pq.read_schema(part_paths[0]).names if column != "probabilities"]
        return pa.concat_tables(pq.ParquetFile(path).read(columns) for path in part_paths).to_pandas()

    def read_probabilities(self, max_rows: int | None = None) -> np.ndarray:
        """Returns the probabilities of all images, or of the first `max_rows`, with a column for each class."""
        blocks = []
        row_count = 0
        for path in self._list_part_paths():
            column = pq.ParquetFile(path).read(["probabilities"])[0].combine_chunks()
            blocks.append(column.flatten().to_numpy().reshape(len(column), -1))
            row_count += len(column)
            if max_rows is not None and row_count >= max_rows:
                break
        return np.concatenate(blocks)[:max_rows]

    def iterate_parts(self) -> Iterator[pa.Table]:
        """Yields the table of each part file, in order."""
        return (pq.ParquetFile(path).read() for path in self._list_part_paths())

    def count_rows(self) -> int:
        """Returns the number of scored images, without reading the columns."""
        return sum(pq.read_metadata(path).num_rows for path in self._list_part_paths())

    def write_part(self, part_index: int, images: pd.DataFrame, batch: PredictionBatch) -> None:
        """Writes the rows `images` with their predictions. It is atomic and idempotent, so a worker may retry it."""
        rows = images.assign(predicted=batch.labels, confidence=batch.confidences)
        probabilities = pa.FixedSizeListArray.from_arrays(batch.probabilities.ravel(), len(batch.classes))
        table = (
            pa.Table.from_pandas(rows, preserve_index=False)
            .append_column("unfamiliar", pa.array(batch.unfamiliar, pa.bool_()))
            .append_column("probabilities", probabilities)
        )
        with open_atomic(self.directory / f"part-{part_index:09}.parquet", unique_temp_name=True) as file:
            pq.write_table(table, file)

    def write_metadata(self, metadata: ModelMetadata) -> None:
        """Writes the metadata, which marks the table as complete."""
        save_json(self._metadata_path, metadata)

    def _list_part_paths(self) -> list[Path]:
        return sorted(self.directory.glob("part-*.parquet"))
