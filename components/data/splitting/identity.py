"""Matches current images with those in the ledger, even if their files were renamed, resized or re-encoded.

An image's `origin` is the pixel hash that it had when it was first recorded, and re-encoding does not change it. An
origin of 0 means no match. `fingerprint` is a 256-bit perceptual hash, and `picture` is the duplicate id.
"""

from typing import Any, NamedTuple

import faiss
import numpy as np
import pandas as pd

from components.data.images.perceptual_hash import HASH_BYTES, compute_hamming_distances, get_dihedral_hashes

_HASH_BITS = 8 * HASH_BYTES
# Hamming distances between perceptual hashes.
MAX_CERTAIN_MATCH_DISTANCE = 12
MAX_MATCH_DISTANCE = 36
MAX_SAME_NAME_MATCH_DISTANCE = 56
# A nearest-neighbor ratio test. Without it, new frames from a fixed camera would match deleted ones.
MAX_NEIGHBOR_DISTANCE_RATIO = 0.6
_NEIGHBOR_COUNT = 32
_HASHES_PER_INVERTED_LIST = 2000


class IdentityMatches(NamedTuple):
    """The result for each current image."""

    origins: np.ndarray
    is_ambiguous: np.ndarray  # The image is as close to a deleted image as a re-encoding is, but fails the ratio test.


def match_known_images(current_rows: np.ndarray, ledger_rows: np.ndarray) -> IdentityMatches:
    """Finds each current image's origin: by file hash, then by pixel hash, then by perceptual hash.

    Both arguments have the ledger's IMAGE_ROW_DTYPE. The origin of an unmatched image is its own pixel hash.
    """
    origins = _look_up_origins(current_rows, ledger_rows, "id")
    origins = np.where(origins, origins, _look_up_origins(current_rows, ledger_rows, "pixels_id"))
    is_ambiguous = np.zeros(len(current_rows), bool)
    # A re-encoded file replaces its original. If both are present, the near-duplicate search links them instead.
    is_deleted = ~np.isin(ledger_rows["origin"], origins)
    is_unmatched = origins == 0
    if is_deleted.any() and is_unmatched.any():
        hash_matches = _match_by_perceptual_hash(current_rows[is_unmatched], ledger_rows, is_deleted)
        origins[is_unmatched] = hash_matches.origins
        is_ambiguous[is_unmatched] = hash_matches.is_ambiguous
    # Files with equal pixels get one origin, whichever of them was matched.
    origins = pd.Series(origins).groupby(current_rows["pixels_id"]).transform("max").to_numpy()
    return IdentityMatches(np.where(origins, origins, current_rows["pixels_id"]), is_ambiguous & (origins == 0))


def _look_up_origins(current_rows: np.ndarray, ledger_rows: np.ndarray, field: str) -> np.ndarray:
    """Returns, for each current row, the origin of a ledger row with the same `field`, or 0."""
    indices = _find_indices(current_rows[field], ledger_rows[field])
    return np.append(ledger_rows["origin"], 0)[indices]


def _find_indices(keys: np.ndarray, column: np.ndarray) -> np.ndarray:
    """Returns the first index of each key in `column`, or -1."""
    values, first_indices = np.unique(column, return_index=True)
    return np.append(first_indices, -1)[pd.Index(values).get_indexer(keys)]


def _match_by_perceptual_hash(
    current_rows: np.ndarray, ledger_rows: np.ndarray, is_deleted: np.ndarray
) -> IdentityMatches:
    """Returns the origin of the deleted image that each current image replaces, or 0.

    All eight orientations are tried, because stripping a photo's metadata also strips its EXIF orientation.
    """
    dihedral_hashes = get_dihedral_hashes(current_rows["fingerprint"])
    deleted_rows = ledger_rows[is_deleted]
    same_name_indices = _find_indices(current_rows["name_id"], deleted_rows["name_id"])
    same_name_hashes = deleted_rows["fingerprint"][same_name_indices]
    match_distances = np.min(
        [compute_hamming_distances(hashes, same_name_hashes) for hashes in dihedral_hashes], axis=0
    )
    match_distances[same_name_indices < 0] = _HASH_BITS
    origins = np.where(match_distances <= MAX_SAME_NAME_MATCH_DISTANCE, deleted_rows["origin"][same_name_indices], 0)

    is_ambiguous = np.zeros(len(current_rows), bool)
    query_indices = np.flatnonzero(match_distances > MAX_CERTAIN_MATCH_DISTANCE)
    if len(query_indices):
        index = _build_hash_index(ledger_rows["fingerprint"])
        for hashes in dihedral_hashes:
            nearest_rows, distances, is_distinctive = _search_nearest(index, hashes[query_indices], ledger_rows)
            is_resolved = is_distinctive & (distances < match_distances[query_indices])
            is_close_to_deleted = (distances <= MAX_CERTAIN_MATCH_DISTANCE) & is_deleted[nearest_rows]
            is_ambiguous[query_indices] |= is_close_to_deleted & ~is_resolved
            is_match = is_resolved & (nearest_rows >= 0) & is_deleted[nearest_rows]
            origins[query_indices[is_match]] = ledger_rows["origin"][nearest_rows[is_match]]
            match_distances[query_indices[is_match]] = distances[is_match]
            query_indices = query_indices[~is_resolved]
            if not len(query_indices):
                break

    # Only the closest image inherits an origin. The near-duplicate search decides whether the others duplicate it.
    order = np.lexsort([current_rows["pixels_id"], match_distances])
    origins[order[pd.Series(origins[order]).duplicated()]] = 0
    return IdentityMatches(origins, is_ambiguous)


def _search_nearest(
    index: faiss.IndexBinary, hashes: np.ndarray, ledger_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each hash's nearest ledger row, its distance, and whether it passes the distance and ratio tests."""
    distances, neighbor_rows = index.search(hashes, _NEIGHBOR_COUNT)
    nearest_rows = neighbor_rows[:, 0]
    nearest_distances = distances[:, 0]
    duplicate_ids = ledger_rows["picture"]
    is_other_image = (neighbor_rows >= 0) & (duplicate_ids[neighbor_rows] != duplicate_ids[nearest_rows, None])
    second_distances = np.where(is_other_image, distances, _HASH_BITS).min(1)
    # Adding 1 makes a tie at distance 0 fail the ratio test.
    passes_ratio_test = nearest_distances + 1 <= MAX_NEIGHBOR_DISTANCE_RATIO * second_distances
    return nearest_rows, nearest_distances, (nearest_distances <= MAX_MATCH_DISTANCE) & passes_ratio_test


def _build_hash_index(hashes: np.ndarray) -> faiss.IndexBinary:
    """Returns an exact index, or an inverted-file index if there are many hashes."""
    hashes = np.ascontiguousarray(hashes)
    index: Any = faiss.IndexBinaryFlat(_HASH_BITS)
    list_count = len(hashes) // _HASHES_PER_INVERTED_LIST
    if list_count > 8:
        index = faiss.IndexBinaryIVF(index, _HASH_BITS, list_count)
        index.nprobe = 6
        index.train(hashes)
    index.add(hashes)
    return index
