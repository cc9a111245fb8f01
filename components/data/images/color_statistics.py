"""Computes the per-image color statistics that drift detection compares."""

import numpy as np

from components.data.images.thumbnails import THUMBNAIL_SIDE, compute_luma

_GRID_SIDE = 4


def compute_color_statistics(images: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Returns one array of values for each statistic, and the luma of the images.

    `images` is uint8 RGB of shape [count, THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3].
    """
    image_count = len(images)
    block_side = THUMBNAIL_SIDE // _GRID_SIDE
    planes = np.ascontiguousarray(images.transpose(3, 0, 1, 2))
    luma = compute_luma(planes)
    row_sums = planes.reshape(3, image_count, _GRID_SIDE, block_side, THUMBNAIL_SIDE).sum(3, np.float32)
    block_means = row_sums.reshape(3, image_count, _GRID_SIDE, _GRID_SIDE, block_side).sum(4) / block_side**2
    red, green, blue = block_means.mean((2, 3))
    statistics = {
        "brightness": luma.mean((1, 2)),
        "contrast": luma.std((1, 2)),
        "red": red,
        "green": green,
        "blue": blue,
        "saturation": (planes.max(0) - planes.min(0)).mean((1, 2), np.float32),
    }
    return statistics, luma
