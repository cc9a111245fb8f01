"""Runs the default gate through the CLI on a photo data set that changes between nightly runs."""

import shutil
from pathlib import Path

import numpy as np

from benchmarks.measure import BenchmarkConfig, BenchmarkResults, measure_visiongate

INITIAL_IMAGE_COUNT = 900
NIGHTLY_IMAGE_COUNT = 60
ORDINARY_NIGHT_COUNT = 5
REPORTED_FIELDS = ("status", "test_accuracy", "serving_accuracy", "weakest_class", "reasons")


def _copy_images(files: list[Path], data_directory: Path, class_renames: dict[str, str] | None = None) -> None:
    for file in files:
        class_name = file.parent.name
        class_directory = data_directory / (class_renames or {}).get(class_name, class_name)
        class_directory.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, class_directory / f"{class_name}-{file.name}")


def _run_pipeline(name: str, project_directory: Path, *overrides: str) -> dict[str, object]:
    options = [f"--set={override}" for override in overrides]
    measurement = measure_visiongate("run", "--data=data", *options, cwd=project_directory)
    return measurement.build_result(name, **{field: measurement.json_output[field] for field in REPORTED_FIELDS})


def run_nightly_scenarios(config: BenchmarkConfig) -> BenchmarkResults:
    """Adds images, then a mislabeled batch, then renames, adds and merges a class. The pipeline assigns the splits."""
    sorted_files = sorted(config.photos_directory.glob("*/*/*"))
    all_files = [sorted_files[index] for index in np.random.default_rng(0).permutation(len(sorted_files))]
    new_class, source_class, target_class, *_ = sorted({file.parent.name for file in all_files})
    files = [file for file in all_files if file.parent.name != new_class]
    project_directory = config.scratch_directory
    data_directory = project_directory / "data"

    def get_nightly_files(night: int) -> list[Path]:
        start = INITIAL_IMAGE_COUNT + NIGHTLY_IMAGE_COUNT * night
        return files[start : start + NIGHTLY_IMAGE_COUNT]

    _copy_images(files[:INITIAL_IMAGE_COUNT], data_directory)
    yield _run_pipeline("first night", project_directory)
    for night in range(ORDINARY_NIGHT_COUNT):
        _copy_images(get_nightly_files(night), data_directory)
        yield _run_pipeline(f"ordinary night {night + 1}", project_directory)

    existing_files = set(data_directory.glob("*/*"))
    _copy_images(get_nightly_files(ORDINARY_NIGHT_COUNT), data_directory, {source_class: target_class})
    yield _run_pipeline(f"the new {source_class} is all labeled {target_class}", project_directory)
    for file in set(data_directory.glob("*/*")) - existing_files:
        file.unlink()

    (data_directory / source_class).rename(data_directory / "renamed")
    yield _run_pipeline("a rename", project_directory)
    _copy_images([file for file in all_files if file.parent.name == new_class][:200], data_directory)
    yield _run_pipeline("a new class", project_directory)
    yield _run_pipeline("a merge", project_directory, f"data.class_map={{renamed: {target_class}}}")


def run_rare_class_scenario(config: BenchmarkConfig) -> BenchmarkResults:
    """Runs on imbalanced CIFAR-10 images: 1,000 trucks are `ok`, and 130 automobiles are `defect`."""
    for label, cifar_class, image_count in (("ok", "truck", 1000), ("defect", "automobile", 130)):
        files = sorted(config.cifar_directory.glob(f"test/{cifar_class}/*"))[:image_count]
        _copy_images(files, config.scratch_directory / "data", {cifar_class: label})
    yield _run_pipeline("no setting", config.scratch_directory)
    yield _run_pipeline("a recall threshold of 0.7", config.scratch_directory, "gate.min_class_recall=0.7")
