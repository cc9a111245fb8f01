"""The label audit, out-of-distribution and drift detection, export parity, and batch inference."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance, ImageFilter

from benchmarks.datasets import write_hard_linked_dataset, write_subsampled_dataset
from benchmarks.measure import BenchmarkConfig, BenchmarkResults, measure_visiongate
from pipeline import Models
from tests.e2e import edge_client
from tests.long.servers import create_interpreter

LABEL_NOISE_FRACTION = 0.05
SAMPLE_SIZE = 200
CORRUPTIONS = {
    "darkened by a quarter": lambda image: ImageEnhance.Brightness(image).enhance(0.75),
    "blurred by 1.5 px": lambda image: image.filter(ImageFilter.GaussianBlur(1.5)),
}


def score_label_audit(run_result: dict[str, Any], is_mislabeled: dict[str, bool]) -> dict[str, Any]:
    """Returns the precision and recall of a run's suspect labels. `is_mislabeled` is the ground truth, by path."""
    flagged_paths = next(finding["paths"] for finding in run_result["findings"] if finding["kind"] == "suspect_label")
    true_positives = np.array([is_mislabeled[path] for path in flagged_paths])
    mislabeled_count = sum(is_mislabeled.values())
    return {
        "flagged": len(flagged_paths),
        "first 1,000": true_positives[:1000].mean(),
        "precision": true_positives.mean(),
        "recall": true_positives.sum() / mislabeled_count,
        "F1": 2 * true_positives.sum() / (len(flagged_paths) + mislabeled_count),
        "seconds": run_result["seconds"],
    }


def measure_crowd_label_audit(config: BenchmarkConfig) -> BenchmarkResults:
    """Audits `--noisy`, a manifest of CIFAR-10 in which an image's directory is its true class."""
    if not config.noisy_manifest:
        return
    is_mislabeled = {
        str(config.noisy_manifest.parent / row.path): Path(row.path).parent.name != row.label
        for row in pd.read_csv(config.noisy_manifest).itertuples()
    }
    measurement = measure_visiongate(
        "run", "--data", config.noisy_manifest, "--recipe=fast", cwd=config.scratch_directory
    )
    yield measurement.build_result("crowd labels", **score_label_audit(measurement.json_output, is_mislabeled))


def measure_synthetic_label_audit(config: BenchmarkConfig) -> BenchmarkResults:
    """Audits a copy of the photos in which LABEL_NOISE_FRACTION of the labels are replaced at random."""
    files = sorted(config.photos_directory.glob("*/*/*"))
    classes = sorted({file.parent.name for file in files})
    generator = np.random.default_rng(7)
    is_mislabeled = {}
    for file in files:
        split, true_label, file_name = file.parts[-3:]
        label = true_label
        if generator.random() < LABEL_NOISE_FRACTION:
            label = generator.choice([name for name in classes if name != true_label])
        destination = config.scratch_directory / "data" / split / label / f"{true_label}-{file_name}"
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, destination)
        is_mislabeled[str(destination)] = label != true_label
    measurement = measure_visiongate("run", "--data=data", cwd=config.scratch_directory)
    yield measurement.build_result("planted labels", **score_label_audit(measurement.json_output, is_mislabeled))


def measure_drift_detection(config: BenchmarkConfig) -> BenchmarkResults:
    """Monitors samples of the test split: unchanged, corrupted, and mixed with the photos of `--foreign`."""
    directory = config.scratch_directory
    generator = np.random.default_rng(0)
    measure_visiongate("run", "--data", config.photos_directory, cwd=directory)
    models = Models(directory / "workspace")
    test_files = sorted(config.photos_directory.glob("test/*/*"))
    ood_files = sorted(config.ood_directory.glob("*/*/*.jpg")) if config.ood_directory else []
    for name, files in (("test photos", test_files), ("foreign photos", ood_files)):
        if files:
            yield {"name": name, "unfamiliar": np.mean([prediction.unfamiliar for prediction in models.predict(files)])}
    for name, corrupt_image in CORRUPTIONS.items():
        corrupted_directory = directory / name
        corrupted_directory.mkdir()
        for file in generator.choice(test_files, SAMPLE_SIZE, replace=False):
            corrupt_image(Image.open(file)).save(corrupted_directory / file.name)
        measurement = measure_visiongate("monitor", corrupted_directory, cwd=directory)
        yield measurement.build_result(
            name, findings=[finding["message"] for finding in measurement.json_output["findings"]]
        )
    if ood_files:
        mixed_files = [
            *generator.choice(test_files, SAMPLE_SIZE * 2 // 3, replace=False),
            *generator.choice(ood_files, SAMPLE_SIZE // 3, replace=False),
        ]
        findings = models.monitor(mixed_files).findings
        yield {"name": "a third foreign", "findings": [finding.message for finding in findings]}
    false_alarms = [models.monitor(generator.choice(test_files, SAMPLE_SIZE, replace=False)).drifted for _ in range(20)]
    yield {"name": "20 fresh samples", "flagged": sum(false_alarms)}
    yield measure_visiongate("evaluate", config.photos_directory, cwd=directory).build_result("evaluate, all photos")
    yield from measure_export_parity("photos", directory, test_files)


def measure_edge_exports(config: BenchmarkConfig) -> BenchmarkResults:
    """Measures the export parity of two networks that are trained from scratch."""
    test_files = sorted(config.cifar_directory.glob("test/*/*"))[::5]
    data_directory = write_subsampled_dataset(config.cifar_directory, config.scratch_directory / "data", 10)
    for recipe in ("fast", "resnet20"):
        directory = config.scratch_directory / recipe
        measure_visiongate("run", "--data", data_directory, f"--recipe={recipe}", "--set=train.epochs=4", cwd=directory)
        yield from measure_export_parity(recipe, directory, test_files)


def measure_export_parity(name: str, directory: Path, files: list[Path]) -> BenchmarkResults:
    """Measures how often each export predicts the SavedModel's label, in an environment without TensorFlow."""
    interpreter = create_interpreter(directory / "venv", "onnxruntime", "ai-edge-litert", "pillow")
    expected_labels = [prediction.label for prediction in Models(directory / "workspace").predict(files)]
    for file_format in ("onnx", "litert"):
        model_file = directory / f"model.{file_format}"
        measurement = measure_visiongate("export", "--format", file_format, "--output", model_file, cwd=directory)
        command = [interpreter, edge_client.__file__, model_file, *files]
        labels = json.loads(subprocess.check_output(command))
        yield measurement.build_result(
            f"{name} as {file_format}", agreement=np.mean(np.array(labels) == expected_labels)
        )


def measure_inference_scaling(config: BenchmarkConfig) -> BenchmarkResults:
    """Measures `predict`, `monitor` and `evaluate` on 3,000 to 600,000 images."""
    directory = config.scratch_directory
    small_dataset = write_subsampled_dataset(config.cifar_directory, directory / "small", 20)
    measure_visiongate("run", "--data", small_dataset, "--recipe=fast", cwd=directory)
    large_dataset = write_hard_linked_dataset(config.cifar_directory, directory / "large")
    for size, dataset in (("60,000", config.cifar_directory), ("600,000", large_dataset)):
        yield measure_visiongate("predict", dataset, "--output=out.csv", cwd=directory).build_result(
            f"predict, {size} images"
        )
    yield measure_visiongate("monitor", config.cifar_directory, cwd=directory).build_result("monitor, 60,000 images")
    yield measure_visiongate("evaluate", config.cifar_directory, cwd=directory).build_result("evaluate, 60,000 images")
    yield measure_visiongate("evaluate", small_dataset, cwd=directory).build_result("evaluate, 3,000 images")
