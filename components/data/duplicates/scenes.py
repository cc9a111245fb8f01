"""Detects scenes: large sets of distinct images that are inherently similar, such as digits or fixed-camera frames.

Many duplicates of one image also form a large set of similar images. A scene differs in that it has several labels,
and so does not leak the label, or in that it is nearly an entire class.
"""

import numpy as np
import pandas as pd

from components.data.duplicates.alignment import MAX_DUPLICATE_DISTANCE, MAX_SIMILAR_DISTANCE
from components.data.duplicates.image_set import ImageSet, map_blocks
from components.data.duplicates.pairs import (
    get_component_sizes,
    get_first_indices,
    label_connected_components,
    rank_within_groups,
)
from components.data.images.thumbnails import CHROMA_SIDE, THUMBNAIL_SIDE, get_chroma, get_luma

NO_SCENE = -1
_MIN_SCENE_SIZE = 12
# A second label makes a component a scene if it reaches either threshold. Below both, it may be mislabeled duplicates.
_MIN_SECOND_LABEL_COUNT = 3
_MIN_SECOND_LABEL_CLASS_FRACTION = 0.1
_MIN_SINGLE_LABEL_CLASS_FRACTION = 0.9
_MIN_CLUSTER_DISTINCT_IMAGES = 3
_MIN_CLUSTER_CLASS_FRACTION = 0.4

_PROBE_COUNT = 48
_SAMPLE_SIZE = 1500
_MIN_BACKGROUND_FRACTION = 0.85
_MAX_LIGHTING_GAIN = 1.35
_BACKGROUND_TOLERANCE = 2.5  # In gray levels.
_BLOCK_SIZE = 2048

_SCENE_DISTANCE_NEIGHBOR_COUNT = 5
_SCENE_DISTANCE_QUANTILE = 0.1


def find_scenes(images: ImageSet, matches: np.ndarray) -> np.ndarray:
    """Returns each image's scene id, or NO_SCENE."""
    image_count = len(images.ids)
    labels = np.unique(images.labels, return_inverse=True)[1]
    # A mirror image with another label may be a different class, as with left and right.
    upright_matches = matches[~matches["is_transformed"]]
    similar_pairs = upright_matches["pair"][upright_matches["distance"] < MAX_SIMILAR_DISTANCE]
    background_pairs = _find_background_pairs(images, labels, np.unique(similar_pairs))
    component_ids = label_connected_components(np.concatenate([similar_pairs, background_pairs]), image_count)
    is_in_large_component = get_component_sizes(component_ids) >= _MIN_SCENE_SIZE
    scene_ids = _select_scene_components(component_ids, labels, is_in_large_component)
    is_in_scene = np.isin(component_ids, scene_ids)

    # If most of a class or of the data set is inherently similar, so is the remainder: an unusual style of digit, or
    # a camera that recorded no defect.
    is_inherently_similar = is_in_scene | _is_in_class_cluster(labels, upright_matches)
    class_fractions = np.bincount(labels, is_inherently_similar) / np.bincount(labels)
    is_in_similar_class = np.maximum(class_fractions, is_inherently_similar.mean())[labels] > 0.5
    class_scene_ids = np.where(is_in_similar_class, image_count + labels, NO_SCENE)
    return np.where(is_in_scene | (is_in_similar_class & is_in_large_component), component_ids, class_scene_ids)


def _select_scene_components(component_ids: np.ndarray, labels: np.ndarray, is_eligible: np.ndarray) -> np.ndarray:
    """Returns the ids of the eligible components that have several labels or hold nearly an entire class."""
    (unique_component_ids, unique_labels), image_counts = np.unique(
        [component_ids[is_eligible], labels[is_eligible]], axis=1, return_counts=True
    )
    class_fractions = image_counts / np.bincount(labels)[unique_labels]
    is_minority_label = rank_within_groups(unique_component_ids, -image_counts) > 0
    is_frequent = (image_counts >= _MIN_SECOND_LABEL_COUNT) | (class_fractions >= _MIN_SECOND_LABEL_CLASS_FRACTION)
    is_entire_class = class_fractions >= _MIN_SINGLE_LABEL_CLASS_FRACTION
    return unique_component_ids[(is_minority_label & is_frequent) | is_entire_class]


def _is_in_class_cluster(labels: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """Returns whether each image's component of matches holds much of its class, and several distinct images."""
    image_count = len(labels)
    component_ids = label_connected_components(matches["pair"], image_count)
    duplicate_pairs = matches["pair"][matches["distance"] < MAX_DUPLICATE_DISTANCE]
    representatives = get_first_indices(label_connected_components(duplicate_pairs, image_count))
    distinct_image_counts = np.bincount(component_ids[representatives])[component_ids]
    component_label_ids = np.unique(component_ids * np.int64(image_count) + labels, return_inverse=True)[1]
    covers_class = get_component_sizes(component_label_ids) >= _MIN_CLUSTER_CLASS_FRACTION * get_component_sizes(labels)
    return (distinct_image_counts >= _MIN_CLUSTER_DISTINCT_IMAGES) & covers_class


def compute_scene_distances(scene_ids: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """Returns, for each image, a low quantile of the distances between distinct images of its scene, or NaN."""
    upright_matches = matches[~matches["is_transformed"]]
    image_indices = upright_matches["pair"].ravel()
    distances = upright_matches["distance"].repeat(2)
    # An image's first few neighbors may be its duplicates, so the farthest of them is used.
    neighbor_ranks = rank_within_groups(image_indices, distances)
    is_neighbor = (scene_ids[image_indices] != NO_SCENE) & (neighbor_ranks < _SCENE_DISTANCE_NEIGHBOR_COUNT)
    neighbor_distances = pd.Series(distances[is_neighbor]).groupby(image_indices[is_neighbor]).max()
    # On a uniform background, an object in another position matches as a shifted duplicate. Where such matches are
    # common they are no evidence of duplication, so they count as distances between distinct images.
    is_shifted = is_neighbor & upright_matches["is_shifted"].repeat(2)
    shifted_distances = pd.Series(distances[is_shifted], image_indices[is_shifted])
    image_distances = pd.concat([neighbor_distances, shifted_distances]).groupby(level=0).min()
    scene_distances = image_distances.groupby(scene_ids[image_distances.index]).quantile(_SCENE_DISTANCE_QUANTILE)
    return np.where(scene_ids == NO_SCENE, np.nan, scene_distances.reindex(scene_ids, fill_value=0).to_numpy())


def _find_background_pairs(images: ImageSet, labels: np.ndarray, matched_indices: np.ndarray) -> np.ndarray:
    """Pairs a few probe images with the images that have the same background.

    On a uniform background an object is the only detail, so frames with it do not match frames without it.
    """
    # The sample takes the classes round-robin, so that it includes rare ones.
    sample_indices = np.argsort(rank_within_groups(labels, images.ids), kind="stable")[:_SAMPLE_SIZE]
    sample_grids = _read_color_grids(images, sample_indices)
    probe_rows = [
        row
        for row, grid in enumerate(sample_grids[:_PROBE_COUNT])
        if _has_same_background(grid, sample_grids).sum() >= _MIN_SCENE_SIZE
    ]
    if not probe_rows:
        return np.zeros((0, 2), int)
    probe_indices = sample_indices[probe_rows]

    def match_block(block: np.ndarray) -> np.ndarray:
        grids = _read_color_grids(images, block)
        rows, columns = np.nonzero([_has_same_background(sample_grids[row], grids) for row in probe_rows])
        return np.column_stack([probe_indices[rows], block[columns]])

    return np.concatenate(map_blocks(match_block, np.union1d(sample_indices, matched_indices), _BLOCK_SIZE))


def _read_color_grids(images: ImageSet, indices: np.ndarray) -> np.ndarray:
    """Returns the luma and both chroma channels of each image on a coarse grid, with shape (n, 3, cell count)."""
    thumbnails = images.read_thumbnails(indices)
    cell_side = THUMBNAIL_SIDE // CHROMA_SIDE
    luma = get_luma(thumbnails).reshape(-1, CHROMA_SIDE, cell_side, CHROMA_SIDE, cell_side).mean((2, 4))
    grids = np.concatenate([luma[..., None], get_chroma(thumbnails)], 3)
    return grids.reshape(-1, CHROMA_SIDE**2, 3).transpose(0, 2, 1)


def _has_same_background(probe_grid: np.ndarray, grids: np.ndarray) -> np.ndarray:
    """Returns whether each of `grids` equals `probe_grid` in most cells, up to a lighting gain and offset."""
    median_index = CHROMA_SIDE**2 // 2
    gains = np.sort((grids[:, 0] + 10) / (probe_grid[0] + 10), 1)[:, median_index, None]
    residuals = grids[:, 0] - gains * probe_grid[0]
    residuals -= np.sort(residuals, 1)[:, median_index, None]
    is_same_cell = np.abs(residuals) < _BACKGROUND_TOLERANCE + 0.03 * probe_grid[0].std()
    is_same_cell &= np.abs(grids[:, 1:] - gains[..., None] * probe_grid[1:]).max(1) < 3 * _BACKGROUND_TOLERANCE
    has_similar_lighting = np.abs(np.log(gains[:, 0])) < np.log(_MAX_LIGHTING_GAIN)
    return (is_same_cell.mean(1) >= _MIN_BACKGROUND_FRACTION) & has_similar_lighting
