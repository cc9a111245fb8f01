"""The smoke test that precedes every release: a new process with only TensorFlow must load and run the model."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from trainer_module.errors import VisiongateError, translate_read_errors
from trainer_module.export import inference

SMOKE_TEST_IMAGE_COUNT = 12
_PROBABILITY_TOLERANCE = 0.02  # The gate may have run on a GPU.
_IMAGE_FILE_PREFIX = "probe-"
_PROBABILITIES_FILE_NAME = "probes.json"
_MAX_ERROR_LINE_LENGTH = 300


class SmokeTestError(VisiongateError):
    """A model must not be published. `cause` is a clause whose subject, "it", is the model."""


def save_smoke_test_images(output_directory: Path, images: list[bytes], probabilities: np.ndarray) -> None:
    """Saves encoded test `images` with the `probabilities` that the gate used, one row for each image."""
    for index, image in enumerate(images):
        (output_directory / f"{_IMAGE_FILE_PREFIX}{index:03}").write_bytes(image)
    (output_directory / _PROBABILITIES_FILE_NAME).write_text(json.dumps({"probabilities": probabilities.tolist()}))


def run_smoke_test(model_directory: Path, classes: list[str], image_directory: Path | None) -> None:
    """Raises SmokeTestError unless the model has `classes` and reproduces the probabilities in `image_directory`.

    A release contains no images, so `image_directory` is None for a rollback. The model then only has to classify a
    synthetic image.
    """
    with start_smoke_test(model_directory, classes, image_directory) as wait_for_result:
        wait_for_result()


@contextmanager
def start_smoke_test(
    model_directory: Path, classes: list[str], image_directory: Path | None
) -> Iterator[Callable[[], None]]:
    """Starts `run_smoke_test` in the background, and yields a function that waits for it and raises its error.

    The subprocess is killed if the block exits without calling that function.
    """
    with tempfile.NamedTemporaryFile() as synthetic_image:
        Image.linear_gradient("L").save(synthetic_image.name, "PNG")
        image_files = [synthetic_image.name]
        if image_directory:
            image_files += map(str, sorted(image_directory.glob(f"{_IMAGE_FILE_PREFIX}*")))
        command = [sys.executable, "-P", "-m", inference.__name__, str(model_directory), *image_files]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
        ) as process:

            def wait_for_result() -> None:
                cause = _find_failure(process, classes, image_directory)
                if cause:
                    message = f"The model in {model_directory} failed the smoke test, because {cause}."
                    raise SmokeTestError(message, path=model_directory, cause=cause)

            try:
                yield wait_for_result
            finally:
                process.kill()


def _find_failure(process: subprocess.Popen[str], classes: list[str], image_directory: Path | None) -> str | None:
    """Waits for `process`, and returns why the model failed, or None if it passed."""
    stdout, stderr = process.communicate()
    if process.returncode:
        error_lines = [line for line in stderr.splitlines() if "Error" in line]
        detail = error_lines[-1] if error_lines else f"exit status {process.returncode}"
        return f"it does not load with TensorFlow alone ({detail[:_MAX_ERROR_LINE_LENGTH].rstrip('.')})"
    output = json.loads(stdout)
    probabilities = np.array(output["probabilities"])
    if output["classes"] != classes or not np.allclose(probabilities.sum(1), 1, atol=_PROBABILITY_TOLERANCE):
        return "it does not return probabilities for the classes in its record"
    if image_directory:
        expected_file = image_directory / _PROBABILITIES_FILE_NAME
        with translate_read_errors(expected_file, "Run the pipeline again."):
            expected = np.array(json.loads(expected_file.read_bytes())["probabilities"])
        actual = probabilities[1:]  # Row 0 is the synthetic image.
        if actual.shape != expected.shape or not np.allclose(actual, expected, atol=_PROBABILITY_TOLERANCE):
            return "its probabilities in a new process differ from those that the gate used"
    return None
