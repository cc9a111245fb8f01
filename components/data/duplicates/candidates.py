"""Proposes candidate pairs for alignment, by approximate nearest-neighbor search on DCT descriptors."""

from typing import NamedTuple

import faiss
import numpy as np

from components.data.duplicates.descriptors import (
    DESCRIPTOR_LENGTH,
    IDENTITY_VIEW,
    MIRRORED_VIEW,
    VIEWS,
    compute_dct_descriptors,
    compute_tangent_distances,
    normalize_rows,
)
from components.data.duplicates.image_set import ImageSet, map_blocks
from components.data.duplicates.pairs import encode_pair_keys, rank_within_groups
from components.data.images.thumbnails import get_luma

# A candidate is a pair in which a view of the first image resembles the center of the second.
CANDIDATE_DTYPE = np.dtype(
    [
        ("pair", np.int32, 2),
        ("view_index", np.int16),  # An index into VIEWS.
        ("distance", np.float32),  # The tangent distance.
        ("relative_distance", np.float32),  # It is low if the query's other neighbors are much farther away.
    ]
)


class _SearchSettings(NamedTuple):
    neighbor_count: int
    probe_count: int  # The number of inverted lists to search.
    min_correlation: float  # A query is dropped unless some neighbor's correlation exceeds this.


_SEARCH_SETTINGS_BY_VIEW = {
    IDENTITY_VIEW: _SearchSettings(neighbor_count=16, probe_count=20, min_correlation=0.0),
    MIRRORED_VIEW: _SearchSettings(neighbor_count=8, probe_count=6, min_correlation=0.75),
}
_DEFAULT_SEARCH_SETTINGS = _SearchSettings(neighbor_count=6, probe_count=3, min_correlation=0.84)
_INDEX_DIMENSION = 24  # The index holds only this many of a descriptor's lowest frequencies.
_QUERY_BUDGET = 940_000  # Images times views. With fewer query images, more views of each are searched.
_MIN_VIEWS = 8
_MAX_CANDIDATE_DISTANCE = 0.3
# An image with many duplicates has no low relative distance, so pairs this close are exempt from the alignment budget.
_ALWAYS_ALIGN_DISTANCE = 0.025
# The alignment budget is _ALIGNMENT_BUDGET_BASE + _ALIGNMENT_BUDGET_SCALE * sqrt(query count) pairs.
_ALIGNMENT_BUDGET_BASE = 3000
_ALIGNMENT_BUDGET_SCALE = 28
_TRANSFORMED_VIEW_PENALTY = 1.2  # Each additional view is another chance of a false positive.
_BLOCK_SIZE = 1024


def compute_all_descriptors(images: ImageSet) -> np.ndarray:
    """Returns the descriptor of each image's identity view."""
    descriptors = np.empty((len(images.ids), DESCRIPTOR_LENGTH), np.float32)

    def fill_block(indices: np.ndarray) -> None:
        descriptors[indices] = compute_dct_descriptors(get_luma(images.read_thumbnails(indices)))

    map_blocks(fill_block, np.arange(len(descriptors)), _BLOCK_SIZE)
    return descriptors


def propose_candidates(
    images: ImageSet,
    descriptors: np.ndarray,
    query_indices: np.ndarray,
    database_indices: np.ndarray,
    candidates_per_query: int,
) -> np.ndarray:
    """Searches the images at `database_indices` for neighbors of those at `query_indices`.

    Returns CANDIDATE_DTYPE rows: at most `candidates_per_query` for each query, and no pair twice.
    """
    index = _build_index(descriptors, database_indices)
    view_budget = _QUERY_BUDGET // max(len(query_indices), len(database_indices) // 4)
    view_indices = range(np.clip(view_budget, _MIN_VIEWS, len(VIEWS)))

    def search_block(block: np.ndarray) -> np.ndarray:
        luma = get_luma(images.read_thumbnails(block))
        neighbors = np.concatenate(
            [_search_view(index, descriptors, block, luma, view_index) for view_index in view_indices]
        )
        ordered_pair_keys = neighbors["pair"].astype(np.int64) @ [1 << 32, 1]
        neighbors = _select_best_per_pair(neighbors, ordered_pair_keys)
        return neighbors[rank_within_groups(neighbors["pair"][:, 0], neighbors["distance"]) < candidates_per_query]

    candidates = np.concatenate(map_blocks(search_block, query_indices, _BLOCK_SIZE // 2))
    candidates = _select_best_per_pair(candidates, encode_pair_keys(candidates["pair"]))
    is_exempt = candidates["distance"] < _ALWAYS_ALIGN_DISTANCE
    alignment_budget = _ALIGNMENT_BUDGET_BASE + _ALIGNMENT_BUDGET_SCALE * len(query_indices) ** 0.5
    is_within_budget = rank_within_groups(is_exempt, candidates["relative_distance"]) < alignment_budget
    return candidates[is_exempt | is_within_budget]


def _select_best_per_pair(candidates: np.ndarray, pair_keys: np.ndarray) -> np.ndarray:
    return candidates[rank_within_groups(pair_keys, candidates["distance"]) == 0]


def _build_index(descriptors: np.ndarray, database_indices: np.ndarray) -> faiss.Index:
    list_count = max(1, min(int(3 * len(database_indices) ** 0.5), len(database_indices) // 100))
    quantizer = faiss.IndexFlatIP(_INDEX_DIMENSION)
    index = faiss.IndexIVFFlat(quantizer, _INDEX_DIMENSION, list_count, faiss.METRIC_INNER_PRODUCT)
    index.cp.niter = 5
    index.cp.min_points_per_centroid = 1
    index.cp.max_points_per_centroid = 40
    vectors = normalize_rows(descriptors[database_indices, :_INDEX_DIMENSION])
    index.train(vectors)
    index.add_with_ids(vectors, database_indices.astype(np.int64))
    return index


def _search_view(
    index: faiss.Index, descriptors: np.ndarray, query_indices: np.ndarray, luma: np.ndarray, view_index: int
) -> np.ndarray:
    """Returns the candidates for one view of the query images, whose thumbnails are `luma`."""
    view = VIEWS[view_index]
    settings = _SEARCH_SETTINGS_BY_VIEW.get(view, _DEFAULT_SEARCH_SETTINGS)
    queries = compute_dct_descriptors(luma, view)
    parameters = faiss.SearchParametersIVF()
    parameters.nprobe = settings.probe_count
    correlations, neighbor_indices = index.search(
        normalize_rows(queries[:, :_INDEX_DIMENSION]), settings.neighbor_count, params=parameters
    )
    # Faiss pads its results with -1, and an image is its own nearest neighbor.
    is_invalid = (neighbor_indices < 0) | (neighbor_indices == query_indices[:, None])
    has_neighbor = ((correlations > settings.min_correlation) & ~is_invalid).any(1)
    query_indices = query_indices[has_neighbor]
    neighbor_indices = neighbor_indices[has_neighbor]
    distances = compute_tangent_distances(queries[has_neighbor], descriptors[neighbor_indices]).clip(0)
    distances = np.where(is_invalid[has_neighbor], 1, distances)
    median_distances = np.sort(distances, 1)[:, settings.neighbor_count // 2]

    rows, columns = np.nonzero(distances < _MAX_CANDIDATE_DISTANCE)
    candidates = np.empty(len(rows), CANDIDATE_DTYPE)
    candidates["pair"] = np.column_stack([query_indices[rows], neighbor_indices[rows, columns]])
    candidates["view_index"] = view_index
    candidates["distance"] = distances[rows, columns]
    penalty = 1 if view == IDENTITY_VIEW else _TRANSFORMED_VIEW_PENALTY
    candidates["relative_distance"] = candidates["distance"] / (median_distances[rows] + 0.01) ** 0.7 * penalty
    return candidates
