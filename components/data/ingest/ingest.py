"""Divides a data set into shards, and writes them in this process, in a process pool or on Beam."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import loky
import numpy as np
import pyarrow as pa
from pyarrow import compute as pc
from pyarrow import feather
from threadpoolctl import threadpool_limits

from components.beam_map import map_with_beam
from components.data.images.intensity import IntensityRanges, select_intensity_ranges
from components.data.ingest.shard_writer import TABLE_SUFFIX, Shard, write_shard
from components.data.ingest.workload import can_decode_in_process
from components.data.sources.records import ImageRecord
from trainer_module.utils.progress import Progress

TARGET_SHARD_COUNT = 128
MIN_SHARD_SIZE = 32
MAX_SHARD_SIZE = 4096
_WORKER_IDLE_TIMEOUT_SECONDS = 10


def ingest_images(
    records: list[ImageRecord],
    output_directory: Path,
    short_side: int,
    beam_args: list[str],
    cache_directory: Path | None = None,
    champion_ranges: IntensityRanges | None = None,
    configured_range: tuple[float, float] | None = None,
) -> IntensityRanges:
    """Decodes `records` into shards, and returns the intensity ranges that were applied to high-bit-depth images.

    Args:
        records: The images. An unreadable one gets a row with an error.
        output_directory: Where the shards are written.
        short_side: The target length of each image's shorter side, in pixels.
        beam_args: Beam pipeline options. If it is empty, the images are decoded on this machine without Beam.
        cache_directory: The decode cache, or None to disable it.
        champion_ranges: Intensity ranges that are reused if the data still fits them.
        configured_range: The value of `data.levels`, which overrides any other range.
    """
    shard_size = int(np.clip(math.ceil(len(records) / TARGET_SHARD_COUNT), MIN_SHARD_SIZE, MAX_SHARD_SIZE))
    shards = list(enumerate(records[start : start + shard_size] for start in range(0, len(records), shard_size)))
    initial_ranges = champion_ranges or {}
    if configured_range:
        initial_ranges = dict.fromkeys(("float", "integer"), configured_range)
    writer = partial(
        write_shard, output_directory=output_directory, short_side=short_side, cache_directory=cache_directory
    )
    _write_shards(partial(writer, intensity_ranges=initial_ranges), shards, short_side, beam_args)

    # The ranges depend on every image, so shards with high-bit-depth images may need a second pass.
    table = _read_columns(output_directory, ["shard", "depth", "lowest", "highest", "label"])
    high_bit_depth_rows = table.filter((pc.field("depth") != "") & (pc.field("label") != "")).to_pylist()
    value_ranges = [(row["depth"], row["lowest"], row["highest"]) for row in high_bit_depth_rows]
    selected_ranges = select_intensity_ranges(value_ranges, initial_ranges)
    if configured_range:
        return dict.fromkeys(selected_ranges, configured_range)
    changed_kinds = {kind for kind in selected_ranges if selected_ranges[kind] != initial_ranges.get(kind)}
    if changed_kinds:
        stale_indices = sorted({row["shard"] for row in high_bit_depth_rows if row["depth"] in changed_kinds})
        stale_shards = [shards[index] for index in stale_indices]
        _write_shards(partial(writer, intensity_ranges=selected_ranges), stale_shards, short_side, beam_args)
    return selected_ranges


def list_retryable_records(records: list[ImageRecord], shard_directory: Path) -> list[ImageRecord]:
    """Returns the `records` that `ingest_images` failed to read because of a system error, and not their content."""
    is_retryable = _read_columns(shard_directory, ["is_retryable"])["is_retryable"].to_numpy()
    return list(itertools.compress(records, is_retryable))


def _read_columns(shard_directory: Path, columns: list[str]) -> pa.Table:
    table_files = sorted(shard_directory.glob(f"*{TABLE_SUFFIX}"))
    return pa.concat_tables(feather.read_table(file, columns) for file in table_files)


def _write_shards(writer: Callable[[Shard], None], shards: list[Shard], short_side: int, beam_args: list[str]) -> None:
    if beam_args:
        map_with_beam(writer, shards, beam_args)
    elif can_decode_in_process([record for _, records in shards for record in records], short_side):
        # Workers use one BLAS thread too, so float rounding and the hashes are the same on both paths.
        with threadpool_limits(1, "blas"):
            for shard in shards:
                writer(shard)
    else:
        _write_in_process_pool(writer, shards)


def _write_in_process_pool(writer: Callable[[Shard], None], shards: list[Shard]) -> None:
    """Uses loky, because Beam's local worker processes take seconds to start and its threads share one core."""
    pool = loky.ProcessPoolExecutor(
        min(loky.cpu_count(), len(shards)),
        timeout=_WORKER_IDLE_TIMEOUT_SECONDS,
        env={"OPENBLAS_NUM_THREADS": "1"},  # Each worker's idle BLAS threads would spin on the other workers' cores.
    )
    with pool, Progress("Reading the images", len(shards)) as progress:
        for _ in pool.map(writer, shards):
            progress.advance()
