"""Heatmaps of networks that are built to detect a red spot, in the coordinates of the original image."""

import keras
import numpy as np
import pytest
from PIL import Image

from components.scoring.heatmaps import HEATMAP_SIDE, compute_heatmaps
from tests.helpers import encode_test_image
from trainer_module.export.inference import Classifier
from trainer_module.export.saved_model import ExportSpec, export_saved_model
from trainer_module.input.config import Normalization, PreprocessConfig
from trainer_module.input.preprocessing import Preprocessor
from trainer_module.postprocessing.calibration import Calibration
from trainer_module.postprocessing.ood import OodDetector


def build_spot_detector(input_shape, padding):
    """Three strided convolutions of red minus green, whose mean is the logit of class 1."""
    x = image = keras.Input(input_shape)
    if padding == "cropped":
        x = keras.layers.Cropping2D(((0, 0), (16, 0)))(x)
        padding = "same"
    x = keras.layers.Conv2D(
        1, 1, activation="relu", kernel_initializer=lambda shape, dtype: np.reshape([1.0, -1, 0], shape).astype("f")
    )(x)
    for _ in range(3):
        if padding == "valid":  # As in PyTorch.
            x = keras.layers.ZeroPadding2D(1)(x)
        kernel = np.outer([1, 2, 1], [1, 2, 1]).astype("f")
        x = keras.layers.Conv2D(1, 3, 2, padding, kernel_initializer=lambda shape, dtype, k=kernel: k.reshape(shape))(x)
    logits = keras.layers.Dense(2, kernel_initializer=lambda shape, dtype: np.float32([[0, 1e-3]]))
    return keras.Model(image, logits(keras.layers.GlobalAveragePooling2D()(x)))


@pytest.mark.parametrize(
    ("padding", "keys"),
    [
        ("valid", {"fit": "squash", "size": [64, 96]}),
        ("cropped", {"fit": "squash", "size": 64}),
        ("same", {"fit": "crop", "size": 64, "resize": 80}),
        ("valid", {"fit": "pad", "size": [96, 128]}),
    ],
)
def test_heatmap_is_centered_on_the_evidence(tmp_path, padding, keys):
    config = PreprocessConfig(**keys)
    preprocessor = Preprocessor.from_normalization(config, Normalization(mean=(0, 0, 0)))
    ood_detector = OodDetector(np.zeros(1, np.float32), np.eye(1, dtype=np.float32), 0.5)
    spec = ExportSpec(preprocessor, config, ["clean", "spot"], Calibration(1.0, np.zeros(2), 0), ood_detector)
    export_saved_model(build_spot_detector(config.input_shape, padding), spec, tmp_path)
    classifier = Classifier(tmp_path)

    for size, center in [((300, 200), (0.4, 0.65)), ((200, 320), (0.65, 0.45))]:
        image = Image.new("RGB", size, "gray")
        x, y = np.multiply(center, size).round().astype(int)
        image.paste("red", (x - 6, y - 6, x + 6, y + 6))
        (heatmap,) = compute_heatmaps(classifier, [encode_test_image(image)], [1], [size])
        cell_centers = (np.arange(HEATMAP_SIDE) + 0.5) / HEATMAP_SIDE
        centroid = [np.average(cell_centers, weights=heatmap.sum(axis)) for axis in (0, 1)]
        assert centroid == pytest.approx(center, abs=0.01)
        assert (heatmap.min(), heatmap.max()) == (0, 1)
