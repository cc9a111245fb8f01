"""The time and memory of each command, on small and large inputs."""

import statistics
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests

from benchmarks.datasets import write_phone_photos, write_subsampled_dataset, write_thousand_class_manifest
from benchmarks.measure import (
    VISIONGATE_EXECUTABLE,
    BenchmarkConfig,
    BenchmarkResults,
    measure_command,
    measure_visiongate,
)
from benchmarks.speed import SHORT_TRAINING_OPTIONS, measure_training_run
from tests.pipeline.server.helpers import build_request_body, start_server

LATENCY_REQUEST_COUNT = 40
THROUGHPUT_REQUEST_COUNT = 100
CLIENT_COUNT = 4


def measure_commands(config: BenchmarkConfig) -> BenchmarkResults:
    """Measures `--help`, the demo, `check`, `sweep`, `report`, `predict` and `serve`."""
    directory = config.scratch_directory
    phone_dataset = write_phone_photos(config.photos_directory, directory / "phone", 100)
    yield measure_command(VISIONGATE_EXECUTABLE, "--help", cwd=directory).build_result("--help")
    measurement = measure_visiongate("run", cwd=directory)
    yield measurement.build_result(
        "demo", **{key: measurement.json_output[key] for key in ("test_accuracy", "seconds")}
    )
    for name, dataset in (
        ("photos", config.photos_directory),
        ("100 phone photos", phone_dataset),
        ("CIFAR-10", config.cifar_directory),
    ):
        yield measure_visiongate("check", dataset, cwd=directory).build_result(f"check, {name}")
    sweep_arguments = {
        "digits": ["--set=train.epochs=5"],
        "CIFAR-10": ["--data", config.cifar_directory, *SHORT_TRAINING_OPTIONS, "--set=train.epochs=3"],
    }
    for name, arguments in sweep_arguments.items():
        measurement = measure_visiongate("sweep", *arguments, cwd=directory / name)
        yield measurement.build_result(f"sweep, {name}", epoch_seconds=measurement.epoch_seconds)
    manifest = write_thousand_class_manifest(config.cifar_directory, directory / "thousand.csv")
    yield measure_training_run("1,000 classes", manifest, directory / "thousand", *SHORT_TRAINING_OPTIONS)
    yield measure_command(VISIONGATE_EXECUTABLE, "report", cwd=directory / "thousand").build_result("report")
    yield from measure_prediction_commands(config, phone_dataset)


def measure_prediction_commands(config: BenchmarkConfig, phone_dataset: Path) -> BenchmarkResults:
    directory = config.scratch_directory / "fast"
    test_files = sorted(config.cifar_directory.glob("test/*/*"))
    yield measure_training_run(
        "fast, 1 epoch", config.cifar_directory, directory, "--recipe=fast", "--set=train.epochs=1"
    )
    input_paths = {
        "1 image": test_files[0],
        "10,000": config.cifar_directory / "test",
        "100 phone photos": phone_dataset,
    }
    for name, path in input_paths.items():
        yield measure_visiongate("predict", path, cwd=directory).build_result(f"predict, {name}")
    batches = {
        "1 small image": test_files[:1],
        "64 small images": test_files[:64],
        "1 photo": [min(config.photos_directory.glob("*/*/*.jpg"))],
        "1 phone photo": [min(phone_dataset.glob("*/*"))],
    }
    with start_server(directory) as (url, _):
        for name, files in batches.items():
            yield {"name": f"serve, {name}"} | measure_requests(url, files)


def measure_requests(url: str, files: list[Path]) -> dict[str, float]:
    """Returns the median latency of one client and the throughput of CLIENT_COUNT, with `files` in each request."""
    body = build_request_body(*(file.read_bytes() for file in files))

    def post_request(*_: object) -> None:
        requests.post(url, body, timeout=30).raise_for_status()

    median_seconds = statistics.median(timeit.repeat(post_request, number=1, repeat=LATENCY_REQUEST_COUNT))
    start_time = time.perf_counter()
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        list(pool.map(post_request, range(THROUGHPUT_REQUEST_COUNT)))
    images_per_second = THROUGHPUT_REQUEST_COUNT * len(files) / (time.perf_counter() - start_time)
    return {"median_ms": round(1000 * median_seconds, 1), "images_per_second": round(images_per_second)}


def measure_vgg_recipe(config: BenchmarkConfig) -> BenchmarkResults:
    """The second run has the first run's model as its champion, so it loads two networks."""
    subset = write_subsampled_dataset(config.photos_directory, config.scratch_directory / "subset", 7)
    for name, dataset in (("all photos", config.photos_directory), ("a seventh of them", subset)):
        yield measure_training_run(
            f"vgg16-finetune, {name}", dataset, config.scratch_directory, "--recipe=vgg16-finetune"
        )
