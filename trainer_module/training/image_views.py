"""Shifted and mirrored views of an image, for test-time augmentation of label scores."""

from typing import NamedTuple

import numpy as np

# The (row, column) direction of each view's shift. With flips, the views at odd indices are mirrored.
_SHIFT_DIRECTIONS = ((0, 0), (1, 1), (-1, -1), (0, 0), (1, 0), (0, 1), (0, -1), (-1, 0))


class ImageView(NamedTuple):
    """A shift down and to the right, in pixels, followed by an optional horizontal flip."""

    row_shift: int
    column_shift: int
    is_mirrored: bool

    def apply_to(self, pixels: np.ndarray) -> np.ndarray:
        """Transforms a batch of images. The edge pixels are repeated to fill the gap that the shift leaves."""
        _, height, width, _ = pixels.shape
        rows = np.clip(np.arange(height) - self.row_shift, 0, height - 1)
        columns = np.clip(np.arange(width) - self.column_shift, 0, width - 1)
        return pixels.take(rows, 1).take(columns[::-1] if self.is_mirrored else columns, 2)


def list_augmented_views(use_flips: bool, shift_pixels: int) -> list[ImageView]:
    """Returns distinct views, starting with the identity. The arguments should not exceed training's augmentation."""
    views = (
        ImageView(y * shift_pixels, x * shift_pixels, use_flips and index % 2 == 1)
        for index, (y, x) in enumerate(_SHIFT_DIRECTIONS)
    )
    return list(dict.fromkeys(views))
