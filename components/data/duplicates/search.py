"""Finds near-duplicates: images that were cropped, shifted, rescaled, recolored, re-encoded, mirrored or rotated.

1. candidates.py proposes candidate pairs from a nearest-neighbor index.
2. alignment.py aligns each candidate and measures its distance, which makes it a match. Matches are cached.
3. classification.py classifies all matches on every call, because the result depends on the labels.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from components.data.duplicates.alignment import MAX_DUPLICATE_DISTANCE, align_candidates
from components.data.duplicates.candidates import compute_all_descriptors, propose_candidates
from components.data.duplicates.classification import classify_matches
from components.data.duplicates.image_set import ImageSet
from components.data.duplicates.match_cache import load_match_cache, save_match_cache
from components.data.duplicates.pairs import (
    encode_pair_keys,
    get_component_sizes,
    get_first_indices,
    label_connected_components,
)

_MAX_SMALL_SEARCH_QUERIES = 10_000
_SMALL_SEARCH_CANDIDATES_PER_QUERY = 6
_LARGE_SEARCH_CANDIDATES_PER_QUERY = 3
_MAX_ROUNDS = 4


@dataclass(frozen=True)
class DuplicatePairs:
    """Pairs of duplicate or similar images, as parallel arrays."""

    pairs: np.ndarray  # Image indices, with shape (n, 2).
    is_confirmed: np.ndarray  # The images are duplicates. Otherwise they are only similar.
    is_transformed: np.ndarray  # They match only after a mirror or a rotation by a multiple of 90 degrees.
    query_count: int  # The number of images that were queried, and not served from the cache.


def find_duplicate_pairs(images: ImageSet, cache_path: Path) -> DuplicatePairs:
    """Returns the duplicate and similar pairs among `images`, each with its lower index first.

    Only images that the match cache at `cache_path` does not cover are queried. The cache is then rewritten.
    """
    matches, query_indices = load_match_cache(cache_path, images.ids)
    with threadpool_limits(1):  # map_blocks has its own thread pool.
        if len(query_indices) and len(images.ids) > 1:
            matches = _extend_matches(images, query_indices, matches)
        is_linked, is_confirmed = classify_matches(images, matches) if len(matches) else np.zeros((2, 0), bool)
    save_match_cache(cache_path, images.ids, matches)
    linked_matches = matches[is_linked]
    return DuplicatePairs(
        pairs=np.sort(linked_matches["pair"], 1).astype(np.int64),
        is_confirmed=is_confirmed[is_linked],
        is_transformed=linked_matches["is_transformed"],
        query_count=len(query_indices),
    )


def _extend_matches(images: ImageSet, query_indices: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """Returns `matches` and the new matches of the query images.

    An image with many duplicates has no other nearest neighbors. So each later round searches among one
    representative of each component of duplicates, and queries those whose components have grown.
    """
    image_count = len(images.ids)
    descriptors = compute_all_descriptors(images)
    is_small_search = len(query_indices) <= _MAX_SMALL_SEARCH_QUERIES
    candidates_per_query = _SMALL_SEARCH_CANDIDATES_PER_QUERY if is_small_search else _LARGE_SEARCH_CANDIDATES_PER_QUERY
    database_indices = np.arange(image_count)
    aligned_pair_keys = encode_pair_keys(matches["pair"])
    previous_sizes = np.zeros(image_count, int)
    for _ in range(_MAX_ROUNDS):
        candidates = propose_candidates(images, descriptors, query_indices, database_indices, candidates_per_query)
        candidates = candidates[~np.isin(encode_pair_keys(candidates["pair"]), aligned_pair_keys)]
        aligned_pair_keys = np.concatenate([aligned_pair_keys, encode_pair_keys(candidates["pair"])])
        matches = np.concatenate([matches, align_candidates(images, candidates)])

        duplicate_pairs = matches["pair"][matches["distance"] < MAX_DUPLICATE_DISTANCE]
        component_ids = label_connected_components(duplicate_pairs, image_count)
        component_sizes = get_component_sizes(component_ids)
        has_new_members = (component_sizes > previous_sizes) & (component_sizes > candidates_per_query)
        extended_component_ids = component_ids[query_indices[has_new_members[query_indices]]]
        database_indices = get_first_indices(component_ids)
        query_indices = database_indices[np.isin(component_ids[database_indices], extended_component_ids)]
        previous_sizes = component_sizes
        if not len(query_indices) or len(database_indices) < 2:
            break
    return matches
