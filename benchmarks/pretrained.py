"""The photo recipes compared with fastai, and the cost of an incremental run. The photos need all three splits."""

import shutil
from pathlib import Path

from benchmarks.datasets import write_mosaic_dataset
from benchmarks.measure import BenchmarkConfig, BenchmarkResults, measure_command
from benchmarks.speed import hide_files, measure_training_run
from tests.long.servers import create_interpreter

NEW_PHOTO_COUNT = 60


def measure_fastai_baseline(config: BenchmarkConfig) -> BenchmarkResults:
    interpreter = create_interpreter(config.scratch_directory / "venv", "fastai", "timm")
    script = config.baselines_directory / "fastai_finetune.py"
    measurement = measure_command(
        interpreter, script, "--data-dir", config.photos_directory, cwd=config.scratch_directory
    )
    yield measurement.build_result("fastai", **measurement.json_output)


def measure_incremental_run(config: BenchmarkConfig) -> BenchmarkResults:
    """Measures a run with the default config, and a second after NEW_PHOTO_COUNT training photos are added."""
    return _measure_two_runs(shutil.copytree(config.photos_directory, config.scratch_directory / "data"), config)


def measure_tenfold_incremental_run(config: BenchmarkConfig) -> BenchmarkResults:
    """Like `measure_incremental_run`, on ten times as many photos."""
    return _measure_two_runs(write_mosaic_dataset(config.photos_directory, config.scratch_directory / "data"), config)


def _measure_two_runs(data_directory: Path, config: BenchmarkConfig) -> BenchmarkResults:
    training_files = sorted(data_directory.glob("train/*/*"))
    new_files = training_files[:: len(training_files) // NEW_PHOTO_COUNT][:NEW_PHOTO_COUNT]
    with hide_files(new_files):
        yield measure_training_run("first night", data_directory, config.scratch_directory, "--recipe=photos")
    yield measure_training_run(
        f"{NEW_PHOTO_COUNT} new photos", data_directory, config.scratch_directory, "--recipe=photos"
    )


def measure_photo_recipes(config: BenchmarkConfig) -> BenchmarkResults:
    for recipe in ("photos", "photos-accurate"):
        yield measure_training_run(
            recipe, config.photos_directory, config.scratch_directory / recipe, f"--recipe={recipe}"
        )
