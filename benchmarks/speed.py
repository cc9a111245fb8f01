"""Training speed, pipeline overhead and scaling, compared with stock Keras and TFX."""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.datasets import write_mosaic_dataset, write_phone_photos
from benchmarks.measure import BenchmarkConfig, BenchmarkResults, measure_command, measure_visiongate

SHORT_TRAINING_OPTIONS = (
    "--recipe=dense",
    "--set=preprocess.size=32",
    "--set=train.epochs=1",
    "--set=train.batch_size=512",
)


def measure_training_run(name: str, dataset: Path, directory: Path, *arguments: str) -> dict[str, Any]:
    """Runs the pipeline on `dataset` in `directory`, and returns its time, memory and accuracy as the result `name`."""
    measurement = measure_visiongate("run", "--data", dataset, *arguments, cwd=directory)
    run_fields = {key: measurement.json_output[key] for key in ("status", "test_accuracy", "counts", "seconds")}
    attempt = json.loads(Path(measurement.json_output["report"]).with_name("attempt.json").read_bytes())
    training_fields = {key: attempt["record"]["training"][key] for key in ("images_per_second", "validation_accuracy")}
    return measurement.build_result(name, **run_fields, **training_fields, peak_mb_by_step=measurement.peak_mb_by_node)


@contextmanager
def hide_files(files: list[Path]) -> Iterator[None]:
    """Prefixes each file's name with a dot for the block, so that visiongate skips it."""
    hidden_files = [file.rename(file.with_name(f".{file.name}")) for file in files]
    try:
        yield
    finally:
        for hidden_file, file in zip(hidden_files, files, strict=True):
            hidden_file.rename(file)


def measure_keras_baseline(config: BenchmarkConfig) -> BenchmarkResults:
    script = config.baselines_directory / "keras_resnet20.py"
    measurement = measure_command(
        sys.executable, script, "--data-dir", config.cifar_directory, "--epochs", 10, cwd=config.scratch_directory
    )
    yield measurement.build_result("stock Keras", **measurement.json_output)


def measure_fast_recipe(config: BenchmarkConfig) -> BenchmarkResults:
    for seed in range(3):
        yield measure_training_run(
            f"seed {seed}",
            config.cifar_directory,
            config.scratch_directory / str(seed),
            "--recipe=fast",
            f"--set=seed={seed}",
        )


def measure_accurate_recipe(config: BenchmarkConfig) -> BenchmarkResults:
    yield measure_training_run("accurate", config.cifar_directory, config.scratch_directory, "--recipe=accurate")


def measure_finetune_recipe(config: BenchmarkConfig) -> BenchmarkResults:
    yield measure_training_run(
        "resnet18-finetune", config.cifar_directory, config.scratch_directory, "--recipe=resnet18-finetune"
    )


def measure_pipeline_overhead(config: BenchmarkConfig) -> BenchmarkResults:
    """Measures each node of a stock TFX pipeline and of visiongate, on a first run and on cached runs."""
    script = config.baselines_directory / "stock_pipeline.py"
    stock_command = [sys.executable, script, "--data-dir", config.cifar_directory, "--work-dir", "stock"]
    for name in ("stock, first run", "stock, second run", "stock, fully cached"):
        measurement = measure_command(*stock_command, cwd=config.scratch_directory)
        timings = json.loads(measurement.stdout.splitlines()[-1])["components"]  # Keras prints its epochs first.
        yield measurement.build_result(
            name, seconds={node_id: timing["seconds"] for node_id, timing in timings.items()}
        )
    for name in ("resnet20, 5 epochs", "unchanged"):
        yield measure_training_run(
            name, config.cifar_directory, config.scratch_directory, "--recipe=resnet20", "--set=train.epochs=5"
        )


def measure_run_scaling(config: BenchmarkConfig) -> BenchmarkResults:
    """Measures complete runs at two data set sizes, with a network that takes little of the time."""
    large_dataset = write_mosaic_dataset(config.cifar_directory, config.scratch_directory / "large")
    for size, dataset in (("60,000", config.cifar_directory), ("600,000", large_dataset)):
        yield measure_training_run(f"{size} images", dataset, config.scratch_directory / size, *SHORT_TRAINING_OPTIONS)


def measure_check_scaling(config: BenchmarkConfig) -> BenchmarkResults:
    """Measures a first `check` at two data set sizes, and a second in the same workspace after 1% more images."""
    data_directory = shutil.copytree(config.cifar_directory, config.scratch_directory / "data")
    large_dataset = write_mosaic_dataset(config.cifar_directory, config.scratch_directory / "large")
    for size, dataset in (("60,000", data_directory), ("600,000", large_dataset)):
        yield measure_visiongate("check", dataset, cwd=config.scratch_directory / size).build_result(
            f"first check, {size} images"
        )
    new_files = sorted(data_directory.glob("train/*/*"))[::83]
    arguments = ("check", data_directory, "--workspace=workspace")
    with hide_files(new_files):
        measure_visiongate(*arguments, cwd=config.scratch_directory)
    yield measure_visiongate(*arguments, cwd=config.scratch_directory).build_result(
        f"check, {len(new_files)} new images"
    )


def measure_phone_photo_run(config: BenchmarkConfig) -> BenchmarkResults:
    dataset = write_phone_photos(config.photos_directory, config.scratch_directory / "data", 2000)
    arguments = ("--recipe=fast", "--set=preprocess.size=64", "--set=train.batch_size=64")
    yield measure_training_run("2,000 photos", dataset, config.scratch_directory, *arguments)
