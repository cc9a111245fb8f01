"""Predicts any number of images on Beam, and streams the results to a CSV or Parquet file.

It is separate from `predict.py` so that predicting a few images does not import Beam.
"""

import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from components.data.images.intensity import IntensityRanges
from components.data.sources.records import ImageRecord
from components.inference.inputs import read_input_images
from components.registry.release import Release
from components.scoring.batch_scoring import ImageBlock, cache_loaded_models, score_blocks
from components.scoring.csv_writer import write_csv
from components.scoring.prediction_table import PredictionTable
from trainer_module.utils.files import open_atomic

_LOCAL_BLOCK_SIZE = 1024
_DISTRIBUTED_BLOCK_SIZE = 256


def write_predictions(
    release: Release,
    records: Iterable[ImageRecord],
    output_file: Path,
    temp_directory: Path,
    beam_args: list[str],
    failures: dict[str, str],
) -> int:
    """Writes a row for each readable image, and returns the row count. Writes no file if that is 0.

    Args:
        release: The model to run.
        records: The images.
        output_file: It is CSV if its suffix is `.csv`, and otherwise Parquet.
        temp_directory: An empty directory that Beam's workers can access.
        beam_args: Beam pipeline options. If empty, the model runs in this process.
        failures: Receives the error message of each unreadable image, by path.
    """
    block_size = _LOCAL_BLOCK_SIZE
    if beam_args:  # Workers have another working directory, and cannot read this machine's cache of a bucket.
        block_size = _DISTRIBUTED_BLOCK_SIZE
        records = (record._replace(file=os.path.abspath(record.file)) for record in records)
        release = Release(shutil.copytree(release.saved_model, temp_directory / "model"), release.version)
    block_count = _write_blocks(records, block_size, temp_directory)
    predictions = PredictionTable(temp_directory / "predictions")
    with cache_loaded_models():
        read_block = partial(_read_block, directory=temp_directory, intensity_ranges=release.get_intensity_ranges())
        classes = score_blocks(release, read_block, block_count, predictions, None, beam_args).classes
    for failures_file in sorted(temp_directory.glob("failures-*.json")):
        failures.update(json.loads(failures_file.read_bytes()))
    row_count = predictions.count_rows()
    if row_count:
        _write_tables((_build_output_table(part, classes) for part in predictions.iterate_parts()), output_file)
    return row_count


def _write_blocks(records: Iterable[ImageRecord], block_size: int, directory: Path) -> int:
    """Writes `records` to numbered JSON files for the workers, and returns the number of files."""
    remaining_records = iter(records)
    block_count = 0
    while block := list(itertools.islice(remaining_records, block_size)):
        (directory / f"block-{block_count}.json").write_text(json.dumps(block))
        block_count += 1
    return block_count


def _read_block(block_index: int, directory: Path, intensity_ranges: IntensityRanges) -> ImageBlock:
    """Returns a lazy block, so that its images are never all in memory. Its paths are known once they are read."""
    records = map(ImageRecord._make, json.loads((directory / f"block-{block_index}.json").read_bytes()))
    paths: list[str] = []

    def read_images() -> Iterator[bytes]:
        failures: dict[str, str] = {}
        for path, content in read_input_images(records, intensity_ranges, failures):
            paths.append(path)
            yield content
        if failures:
            (directory / f"failures-{block_index:09}.json").write_text(json.dumps(failures))

    return lambda: pd.DataFrame({"path": paths}), read_images()


def _build_output_table(part: pa.Table, classes: list[str]) -> pa.Table:
    """Converts a part of a `PredictionTable` to the output format, which has a probability column for each class."""
    probabilities = part["probabilities"].combine_chunks().flatten().to_numpy().reshape(len(part), -1)
    columns = {
        "path": part["path"],
        "label": part["predicted"],
        "confidence": part["confidence"],
        "unfamiliar": part["unfamiliar"],
    }
    columns |= {f"probability_{name}": probabilities[:, index] for index, name in enumerate(classes)}
    return pa.table(columns)


def _write_tables(tables: Iterator[pa.Table], output_file: Path) -> None:
    with open_atomic(output_file, unique_temp_name=True) as stream:
        if output_file.suffix.lower() == ".csv":
            write_csv((table.to_pandas() for table in tables), stream)
            return
        first_table = next(tables)
        with pq.ParquetWriter(stream, first_table.schema) as writer:
            for table in itertools.chain([first_table], tables):
                writer.write_table(table)
