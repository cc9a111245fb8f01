"""Builders of test data, and the entry point for running commands."""

import functools
import io
import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from components.gate.schemas import Evaluation, Metrics, Verdict
from components.registry.record import ReleaseRecord
from components.registry.release_files import LEARNED_IDS_FILE_NAME, SCHEMA_FILE_NAME, STATISTICS_FILE_NAME
from tests.forked_cli import run_forked_command
from trainer_module.training.summary import EpochSummary, TrainingSummary

ROOT = Path(__file__).parents[1]
VISIONGATE_EXECUTABLE = str(Path(sys.executable).with_name("visiongate"))
DASK_EXECUTABLE = str(Path(sys.executable).with_name("dask"))


def run_cli(*arguments, code=0, cwd=None):
    """Runs `visiongate ARGUMENTS`, asserts that it exits with `code`, and returns the CompletedProcess."""
    process = run_forked_command(list(map(str, arguments)), cwd)
    assert process.returncode == code, process.stdout + process.stderr
    assert "Traceback" not in process.stderr
    return process


def run_cli_json(*arguments, **options):
    return json.loads(run_cli(*arguments, "--json", **options).stdout)


def encode_test_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def make_image(seed, side=32):
    """Returns a smooth color image that is distinct for each `seed`."""
    rng = np.random.default_rng(seed)
    layers = [Image.fromarray(rng.integers(30, 220, (n, n, 3), np.uint8)).resize((side, side)) for n in (4, 10)]
    return Image.blend(*layers, 0.35)


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write_class_directories(root, classes=("cat", "dog"), count=20, seed=0):
    for class_index, name in enumerate(classes):
        for index in range(count):
            save_image(make_image([seed, class_index, index]), root / name / f"{index}.png")
    return root


@functools.cache
def _load_digits():
    from sklearn.datasets import load_digits

    return load_digits()


def write_digit_directories(root, names, start=0, stop=None):
    """Writes scikit-learn's handwritten digits, with digit i in the directory `names[i]`."""
    for index, (pixels, digit) in list(enumerate(zip(_load_digits().images, _load_digits().target, strict=True)))[
        start:stop
    ]:
        if digit < len(names):
            save_image(Image.fromarray((pixels * 15).astype(np.uint8)), root / names[digit] / f"{index}.png")
    return root


def make_epoch_summary(validation_loss=1.0, **changes):
    values = {"phase": 0, "learning_rate": 0.1, "loss": 1, "accuracy": 0.5, "validation_accuracy": 0.5, "seconds": 1}
    return EpochSummary(validation_loss=validation_loss, **values | changes)


def make_metrics(**changes):
    values = {"images": 10, "accuracy": 0.9, "classes": [], "slices": [], "calibration": [], "confusion": []}
    return Metrics(**values | {"calibration_error": 0.02} | changes)


def make_release_record(version, run_id="run", status="promoted", **changes):
    training = TrainingSummary(
        classes=["cat", "dog"],
        history=[make_epoch_summary()],
        validation_accuracy=0.9,
        validation_loss=0.3,
        temperature=1,
        parameters=10,
        precision="float32",
        images_per_second=1,
    )
    verdict = Verdict(status=status, reasons=["because"])
    evaluation = Evaluation(
        metrics=make_metrics(), verdict=verdict, champion_version=version - 1 or None, challengers=1
    )
    keys = {"data_digest": "data", "training_key": run_id, "model_id": run_id}
    values = {"name": "model", "version": version, "why": "because", "run_id": run_id, "config": {}}
    return ReleaseRecord(training=training, evaluation=evaluation, **values | keys | changes)


def write_model_files(directory, content=b"weights"):
    """Writes a fake model and its release assets, for tests that disable the smoke test."""
    (directory / "model" / "variables").mkdir(parents=True, exist_ok=True)
    (directory / "model" / "saved_model.pb").write_bytes(content)
    (directory / "model" / "variables" / "data").write_bytes(content)
    (directory / SCHEMA_FILE_NAME).write_text('feature {name: "label"}')
    (directory / STATISTICS_FILE_NAME).write_bytes(b"\n\x02\x10\x01")
    np.save(directory / LEARNED_IDS_FILE_NAME, [1, 2])
    return directory / "model", directory
