"""Caches the matches of previous searches. It holds distances and no classifications, so labels may change."""

import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from components.data.duplicates.alignment import MATCH_DTYPE, MAX_SIMILAR_DISTANCE
from components.storage.code_digest import compute_code_digest
from trainer_module.utils.files import open_atomic

_CACHE_READ_ERRORS = (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile)


def load_match_cache(path: Path, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cached matches among the images with these sorted `ids`, and the indices of the images to query.

    A cache that is missing, corrupt or written by other code is treated as empty.
    """
    cached_ids, matches = _read_cache_file(path)
    is_retained = np.isin(cached_ids, ids)[matches["pair"]].all(1)
    # Duplicates that were connected only through a deleted image must be queried again.
    orphaned_ids = cached_ids[matches["pair"][~is_retained & (matches["distance"] < MAX_SIMILAR_DISTANCE)]]
    matches = matches[is_retained]
    matches["pair"] = np.searchsorted(ids, cached_ids[matches["pair"]])
    return matches, np.flatnonzero(~np.isin(ids, cached_ids) | np.isin(ids, orphaned_ids))


def save_match_cache(path: Path, ids: np.ndarray, matches: np.ndarray) -> None:
    """Replaces the cache atomically. The pairs in `matches` are indices into `ids`."""
    with open_atomic(path) as stream:
        np.savez(stream, code=_compute_search_digest(), ids=ids, matches=matches)


def _read_cache_file(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with suppress(*_CACHE_READ_ERRORS), path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as arrays:
        if arrays["code"] == _compute_search_digest():
            return arrays["ids"], arrays["matches"]
    return np.zeros(0, np.int64), np.zeros(0, MATCH_DTYPE)


def _compute_search_digest() -> str:
    return compute_code_digest(f"{__package__}.search")
