"""Detects classes that are not invariant to horizontal flips, such as a left arrow, whose mirror is a right arrow."""

import numpy as np
from scipy import special

from components.data.names import split_words

SYMMETRY_IMAGE_SIZE = 32
_ORIENTATION_BIN_COUNT = 12
_GRADIENT_GRID_SIZE = 4
_COLOR_GRID_SIZE = 8
_MIN_AGREEMENT_FRACTION = 0.75
_FAMILYWISE_ERROR_RATE = 1e-3
_MIRRORED_WORD_PAIRS = (
    {"left", "right"},
    {"east", "west"},
    {"clockwise", "anticlockwise"},
    {"clockwise", "counterclockwise"},
)


def find_asymmetric_class(images: np.ndarray, labels: np.ndarray) -> str | None:
    """Returns a class whose images are distinguishable from their horizontal flips, or None.

    Class names with a pair of mirrored words, such as left and right, decide without the pixels. Otherwise each class
    gets a one-sided binomial test, with a Bonferroni correction.

    Args:
        images: RGB pixels, with shape (image count, SYMMETRY_IMAGE_SIZE, SYMMETRY_IMAGE_SIZE, 3).
        labels: The class name of each image.
    """
    class_names = np.unique(labels).tolist()
    class_by_word = {word: class_name for class_name in class_names for word in split_words(class_name)}
    for word_pair in _MIRRORED_WORD_PAIRS:
        if word_pair <= class_by_word.keys():
            return class_by_word[min(word_pair)]

    flip_differences = _compute_features(images) - _compute_features(images[:, :, ::-1])
    for class_name in class_names:
        class_differences = flip_differences[labels == class_name]
        image_count = len(class_differences)
        agreement_count = _count_positively_correlated_images(class_differences)
        p_value = special.bdtrc(agreement_count - 1, image_count, 0.5)
        is_significant = p_value <= _FAMILYWISE_ERROR_RATE / len(class_names)
        if is_significant and agreement_count >= _MIN_AGREEMENT_FRACTION * image_count:
            return class_name
    return None


def _count_positively_correlated_images(flip_differences: np.ndarray) -> int:
    """Returns how many rows of `flip_differences` correlate positively with the sum of the other rows."""
    scaled_differences = flip_differences / (np.sqrt((flip_differences**2).mean(0)) + 1e-6)
    leave_one_out_sums = scaled_differences.sum(0) - scaled_differences
    # Soft thresholding keeps the noise of many uninformative features from masking the few informative ones.
    magnitudes = np.maximum(np.abs(leave_one_out_sums) - len(scaled_differences) ** 0.5, 0)
    agreement_scores = (scaled_differences * np.sign(leave_one_out_sums) * magnitudes).sum(1)
    return int((agreement_scores > 1e-3).sum())


def _compute_features(images: np.ndarray) -> np.ndarray:
    """Returns one row per image: the mean color of each grid cell, and per-cell and global gradient histograms."""
    pixels = images.astype(np.float32)
    image_count = len(images)
    cell_size = SYMMETRY_IMAGE_SIZE // _COLOR_GRID_SIZE
    color_cells = pixels.reshape(image_count, _COLOR_GRID_SIZE, cell_size, _COLOR_GRID_SIZE, cell_size, 3)
    feature_blocks = [color_cells.mean((2, 4))]
    for plane in (pixels.mean(3), pixels[..., 0] - pixels[..., 1], pixels[..., 2] - pixels[..., 1]):
        histograms = _compute_gradient_histograms(plane)
        feature_blocks += [np.sqrt(histograms), np.sqrt(histograms.sum(1))]
    return np.concatenate([block.reshape(image_count, -1) for block in feature_blocks], 1)


def _compute_gradient_histograms(planes: np.ndarray) -> np.ndarray:
    """Returns the summed squared gradient magnitudes, with shape (image, grid cell, orientation bin)."""
    image_count = len(planes)
    cell_count = _GRADIENT_GRID_SIZE**2
    gradient_y, gradient_x = np.gradient(planes, axis=(1, 2))
    # The bins are centered on the axes, so that rounding treats an edge and its mirror image alike.
    orientations = np.arctan2(gradient_y, gradient_x) * (_ORIENTATION_BIN_COUNT / 2 / np.pi)
    orientation_bins = np.round(orientations).astype(int) % _ORIENTATION_BIN_COUNT
    grid_coordinates = np.arange(SYMMETRY_IMAGE_SIZE) // (SYMMETRY_IMAGE_SIZE // _GRADIENT_GRID_SIZE)
    cell_indices = grid_coordinates[:, None] * _GRADIENT_GRID_SIZE + grid_coordinates
    image_indices = np.arange(image_count)[:, None, None]
    bin_indices = (image_indices * cell_count + cell_indices) * _ORIENTATION_BIN_COUNT + orientation_bins
    histograms = np.bincount(
        bin_indices.ravel(),
        weights=(gradient_y**2 + gradient_x**2).ravel(),
        minlength=image_count * cell_count * _ORIENTATION_BIN_COUNT,
    )
    return histograms.reshape(image_count, cell_count, _ORIENTATION_BIN_COUNT)
