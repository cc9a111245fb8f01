"""A model's heatmaps in the coordinates of the original image, and their overlays."""

from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image, ImageOps

from trainer_module.errors import ConfigError
from trainer_module.export.inference import Classifier

HEATMAP_SIDE = 64
_DECIMALS = 3
_MAX_OPACITY = 0.55
_COLORS = {"black": "#2040ff", "mid": "#ff2000", "white": "#ffff00"}


def compute_heatmaps(
    classifier: Classifier,
    images: Iterable[bytes],
    class_indices: Iterable[int],
    image_sizes: Iterable[tuple[int, int]],
) -> Iterator[np.ndarray]:
    """Yields a square grid of HEATMAP_SIDE cells that spans each image, with its evidence for a class from 0 to 1.

    `image_sizes` has the upright width and height of each original. Raises ConfigError if the model has no heatmaps.
    """
    geometry = classifier.geometry
    if geometry is None:
        raise ConfigError(
            "This model has no heatmaps: an earlier version of visiongate exported it, or it is not differentiable.",
            remedy="For the former, run the pipeline. If the gate keeps this model, use `visiongate models promote`.",
        )
    for evidence, (width, height) in zip(classifier.compute_heatmaps(images, class_indices), image_sizes, strict=True):
        # The strongest evidence is shown even if the whole image counts against the class.
        evidence = np.maximum(evidence - min(np.median(evidence), 0), 0)
        row_weights, column_weights = map(_build_resampler, evidence.shape, geometry.locate_crop((height, width)))
        heatmap = row_weights @ evidence @ column_weights.T
        yield (heatmap / (heatmap.max() or 1)).round(_DECIMALS)


def _build_resampler(cell_count: int, covered_fraction: float) -> np.ndarray:
    """Returns the overlap of each output cell with each input cell. Those span `covered_fraction` of the image."""
    input_edges = 0.5 + covered_fraction * np.linspace(-0.5, 0.5, cell_count + 1)
    output_edges = np.linspace(0, 1, HEATMAP_SIDE + 1)[:, None]
    return np.maximum(
        np.minimum(output_edges[1:], input_edges[1:]) - np.maximum(output_edges[:-1], input_edges[:-1]), 0
    )


def draw_overlay(image: Image.Image, heatmap: np.ndarray) -> Image.Image:
    """Returns the RGB `image`, tinted from transparent blue through red to yellow where `heatmap` is high."""
    levels = Image.fromarray((heatmap * 255).astype(np.uint8)).resize(image.size, Image.Resampling.BILINEAR)
    opacity = levels.point(lambda level: round(_MAX_OPACITY * min(1.5 * level, 255)))
    return Image.composite(ImageOps.colorize(levels, **_COLORS), image, opacity)  # type: ignore[arg-type]
