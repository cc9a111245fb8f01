"""Exports a release as one ONNX or LiteRT file, with a JSON description of its preprocessing and labels."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from components.data.images.codec import encode_image
from components.registry.release import Release
from trainer_module.errors import ConfigError, VisiongateError
from trainer_module.export.inference import Classifier
from trainer_module.input.config import MAX_ASPECT_RATIO, PADDING_GRAY
from trainer_module.postprocessing.decision import Decision
from trainer_module.utils.files import open_atomic

_PARITY_IMAGE_COUNT = 6
_MAX_PROBABILITY_DIFFERENCE = 2e-3
# By the value of preprocess.fit.
_RESIZE_INSTRUCTIONS = {
    "crop": "Crop the largest centered box with the aspect ratio of {size}, and resize it to that size.",
    "squash": "Resize the whole image to {size}, ignoring its aspect ratio.",
    "pad": "Resize it to fit within {size}, keeping its aspect ratio, and center it on that size in gray {gray}.",
}


def export_release(release: Release, file_format: str, output_file: Path) -> float:
    """Writes `output_file` and `output_file`.json, and returns the maximum probability difference from the SavedModel.

    `file_format` is `onnx` or `litert`. Raises VisiongateError, and writes nothing, if the parity check fails.
    """
    model = release.load_model()
    if model.from_pixels is None:
        raise ConfigError(
            f"Version {release.version} is from an older visiongate, whose models take only encoded files.",
            remedy="It needs a retrain: run the pipeline, and export the release that it makes.",
        )
    from trainer_module.export.converters import CONVERTERS

    content, run_converted_model = CONVERTERS[file_format](model.from_pixels)
    difference = _measure_max_difference(model, run_converted_model)
    if not difference <= _MAX_PROBABILITY_DIFFERENCE:  # NaN fails too.
        raise VisiongateError(
            f"Nothing was written: the converted model's probabilities differ by {difference:.3g}, and the tolerance "
            f"is {_MAX_PROBABILITY_DIFFERENCE:g}."
        )
    description = json.dumps(
        _build_description(release, model.classes, *model.image_shape), indent=1, ensure_ascii=False
    )
    description_file = output_file.with_name(f"{output_file.name}.json")
    with open_atomic(description_file) as description_stream, open_atomic(output_file) as model_stream:
        description_stream.write(description.encode())
        model_stream.write(content)
    return difference


def _measure_max_difference(model: Classifier, run_converted_model: Callable[[np.ndarray], np.ndarray]) -> float:
    """Compares the two models on synthetic noise of increasing frequency, because a release contains no images."""
    rng = np.random.default_rng(0)
    images = []
    for octave in range(_PARITY_IMAGE_COUNT):
        noise = rng.integers(0, 256, (2**octave, 2**octave, 3), np.uint8)
        images.append(Image.fromarray(noise).resize(model.image_shape[::-1]))
    expected = model.compute_probabilities(encode_image(image, "PNG") for image in images)
    pixels = np.stack([np.asarray(image) for image in images])
    # Two batch sizes, to check that the batch dimension is dynamic.
    actual = np.concatenate([run_converted_model(pixels[:1]), run_converted_model(pixels[1:])])
    return float(np.abs(actual - expected).max())


def _build_description(release: Release, classes: list[str], height: int, width: int) -> dict[str, Any]:
    record = release.record
    fit_mode = record.settings.preprocess_fit
    intensity_ranges = release.get_intensity_ranges()
    steps = [
        "Decode the image, rotate it by its EXIF orientation, and convert it to 8-bit RGB, with transparency as white.",
        f"If its aspect ratio is over {MAX_ASPECT_RATIO}, center-crop it to that ratio.",
        _RESIZE_INSTRUCTIONS[fit_mode].format(size=f"{width}x{height}", gray=PADDING_GRAY)
        + " Resize in floats, as Pillow's BILINEAR does in mode F, then round.",
        "Do not scale or center the pixels: the model does that.",
    ]
    if intensity_ranges:
        steps.insert(0, "In an image of floats or over 8 bits, map its kind's `levels`, black and white, to 0 and 255.")
    return {
        "name": record.name,
        "version": release.version,
        "classes": classes,
        "input": {"shape": ["batch", height, width, 3], "type": "uint8", "channels": "RGB"},
        "resize": {
            "fit": fit_mode,
            "height": height,
            "width": width,
            "method": "bilinear, antialiased",
            "steps": steps,
        },
        "levels": intensity_ranges,
        "output": "One row of probabilities per image, in the order of classes.",
        "label": _describe_decision_rule(record.origin.decision if record.origin else Decision(), classes),
    }


def _describe_decision_rule(decision: Decision, classes: list[str]) -> dict[str, Any]:
    if decision == Decision():
        return {"rule": "argmax", "how": "The label is the class with the highest probability."}
    return {
        "rule": "least-cost",
        "how": "The label is classes[argmin(probabilities @ costs)]. A row of costs is a true class.",
        "costs": [[decision.get_cost(label, predicted_label) for predicted_label in classes] for label in classes],
    }
