"""Measures the time and memory to list each source format, at two data set sizes."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.datasets import write_hard_linked_dataset
from benchmarks.measure import BenchmarkConfig, BenchmarkResults, measure_command

LISTING_SCRIPT = """import pathlib, sys
from components.data.sources.listing import SourceListing
print(len(SourceListing(*map(pathlib.Path, sys.argv[1:])).list_records()))"""


def measure_source_listing(config: BenchmarkConfig) -> BenchmarkResults:
    """Lists CIFAR-10, and ten copies of it, as class directories, two manifests, Parquet and NumPy arrays."""
    cifar_paths = sorted(config.cifar_directory.glob("*/*/*"))
    table = pa.table(
        {
            "image": [{"bytes": path.read_bytes()} for path in cifar_paths],
            "label": [path.parent.name for path in cifar_paths],
        }
    )
    pixels = np.stack([np.asarray(Image.open(path)) for path in cifar_paths])
    for copy_count in (1, 10):
        directory = config.scratch_directory / str(copy_count)
        directory.mkdir()
        image_paths = sorted(
            write_hard_linked_dataset(config.cifar_directory, directory / "images", copy_count).glob("*/*/*")
        )
        path_rows = [f"{path.relative_to(directory)},{path.parent.name}" for path in image_paths]
        (directory / "paths.csv").write_text("\n".join(["path,label", *path_rows]))
        id_rows = [f"{path.stem},{path.parent.name}" for path in image_paths]
        (directory / "ids.csv").write_text("\n".join(["id,label", *id_rows]))
        pq.write_table(pa.concat_tables([table] * copy_count), directory / "all.parquet")
        np.savez(directory / "all.npz", x=np.tile(pixels, (copy_count, 1, 1, 1)), y=np.arange(len(image_paths)) % 10)
        for source_name in ("images", "paths.csv", "ids.csv", "all.parquet", "all.npz"):
            command = (sys.executable, "-c", LISTING_SCRIPT, directory / source_name, directory / "unpacked")
            measurement = measure_command(*command, cwd=config.scratch_directory)
            yield measurement.build_result(source_name, images=measurement.json_output)
