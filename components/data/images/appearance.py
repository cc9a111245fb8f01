"""Computes interpretable appearance features of an image, such as brightness and sharpness, for drift monitoring."""

import numpy as np
from PIL import Image

from components.data.images.codec import shrink_image
from components.data.images.color_statistics import compute_color_statistics
from components.data.images.thumbnails import THUMBNAIL_SIDE
from trainer_module.input.config import WORKING_SIDE

# The words that describe a decrease and an increase of each feature.
APPEARANCE_FEATURES = {
    "brightness": ("darker", "brighter"),
    "contrast": ("lower in contrast", "higher in contrast"),
    "saturation": ("less colorful", "more colorful"),
    "warmth": ("bluer", "redder"),
    "greenness": ("less green", "greener"),
    "sharpness": ("blurrier", "sharper or noisier"),
}


def compute_appearance(image: Image.Image) -> list[float]:
    """Returns the APPEARANCE_FEATURES of an RGB image, in order.

    All but brightness are ratios, so a change of exposure does not affect them.
    """
    image = shrink_image(image, WORKING_SIDE)
    thumbnail = np.asarray(image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR))
    batch_statistics, _ = compute_color_statistics(thumbnail[None])
    statistics = {name: float(values[0]) for name, values in batch_statistics.items()}
    warmth = statistics["red"] - statistics["blue"]
    greenness = statistics["green"] - (statistics["red"] + statistics["blue"]) / 2
    exposure = statistics["brightness"] + 1
    luma = np.asarray(image.convert("L"), np.float32)
    # Blur reduces the differences between adjacent pixels more than those between distant pixels.
    sharpness = _compute_gradient_energy(luma, 1) / (_compute_gradient_energy(luma, 4) + 1)
    return [
        statistics["brightness"],
        statistics["contrast"] / exposure,
        statistics["saturation"] / exposure,
        warmth / exposure,
        greenness / exposure,
        float(sharpness),
    ]


def _compute_gradient_energy(luma: np.ndarray, stride: int) -> float:
    """Returns the sum of squared differences between pixels that are `stride` apart, along both axes."""
    return sum(np.square(plane[stride:] - plane[:-stride]).sum() for plane in (luma, luma.T))
