"""Classifies matches as duplicates, similar images or unrelated images."""

import numpy as np

from components.data.duplicates.alignment import HIGH_RESOLUTION_SIDE, MAX_DUPLICATE_DISTANCE, MAX_SIMILAR_DISTANCE
from components.data.duplicates.image_set import ImageSet
from components.data.duplicates.pairs import get_component_sizes, get_first_indices, label_connected_components
from components.data.duplicates.scenes import compute_scene_distances, find_scenes

# A larger component of images that are merely similar is a visual category, and is not linked.
_MAX_SIMILAR_COMPONENT_SIZE = 6
# Within a scene, duplicates are at least this many times closer to each other than distinct images are.
_MIN_SCENE_DISTANCE_RATIO = 8
# Caps the scene distance, because the closest two of thousands of distinct images are far closer than typical ones.
_MAX_SCENE_DISTANCE = 0.1
_QUANTIZATION_DISTANCE = 0.0005  # The distance that rounding to integer gray levels can add or remove.
_MAX_DUPLICATES_IN_SCENE = 12
_MAX_LUMA_DIFFERENCE = 0.6
_MAX_CHROMA_DIFFERENCE = 16


def classify_matches(images: ImageSet, matches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns two masks over `matches`: `is_linked` and `is_confirmed`.

    A linked pair is a duplicate or a similar pair, and must stay in one split. A confirmed pair is a duplicate.
    """
    image_count = len(images.ids)
    pairs = matches["pair"]
    distances = matches["distance"]

    scene_distances = np.fmin(*compute_scene_distances(find_scenes(images, matches), matches)[pairs.T])
    is_in_scene = ~np.isnan(scene_distances)
    scaled_distances = _MIN_SCENE_DISTANCE_RATIO * (distances + _QUANTIZATION_DISTANCE)
    passes_ratio_test = scaled_distances < scene_distances.clip(max=_MAX_SCENE_DISTANCE)
    component_sizes = get_component_sizes(label_connected_components(pairs[passes_ratio_test], image_count))
    is_scene_duplicate = passes_ratio_test & (component_sizes[pairs[:, 0]] <= _MAX_DUPLICATES_IN_SCENE)
    is_duplicate = (distances < MAX_DUPLICATE_DISTANCE) & (is_scene_duplicate | ~is_in_scene)

    # Larger images were also compared at high resolution, which is conclusive, so they need no wider threshold.
    is_low_resolution = images.short_sides[pairs].min(1) < HIGH_RESOLUTION_SIDE
    is_similar = is_duplicate | ((distances < MAX_SIMILAR_DISTANCE) & ~is_in_scene & is_low_resolution)
    representatives = get_first_indices(label_connected_components(pairs[is_duplicate], image_count))
    component_ids = label_connected_components(pairs[is_similar], image_count)
    distinct_image_counts = np.bincount(component_ids[representatives])[component_ids[pairs[:, 0]]]
    is_linked = is_duplicate | (is_similar & (distinct_image_counts <= _MAX_SIMILAR_COMPONENT_SIZE))

    # If the labels differ, a small mark or a color may be exactly what distinguishes the classes.
    has_same_label = np.equal(*images.labels[pairs.T])
    has_same_luma = matches["max_luma_difference"] < _MAX_LUMA_DIFFERENCE
    has_same_chroma = matches["max_chroma_difference"] < _MAX_CHROMA_DIFFERENCE
    is_confirmed = is_duplicate & (has_same_label | (has_same_luma & has_same_chroma))
    return is_linked, is_confirmed
