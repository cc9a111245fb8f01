"""The input of the near-duplicate search, and the thread pool that processes it in blocks."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import faiss
import loky
import numpy as np

_Result = TypeVar("_Result")
_MAX_THREADS = 8  # Additional threads would only wait for the GIL.


@dataclass(frozen=True)
class ImageSet:
    """Images with distinct pixels, as parallel arrays.

    The two readers take an array of indices into these arrays, and must be thread-safe.
    """

    ids: np.ndarray  # Pixel hashes, in ascending order.
    labels: np.ndarray  # Integer class ids.
    read_thumbnails: Callable[[np.ndarray], np.ndarray]
    read_resized_images: Callable[[np.ndarray], list[bytes]]
    short_sides: np.ndarray  # In pixels of the original image.


def map_blocks(function: Callable[[np.ndarray], _Result], rows: np.ndarray, block_size: int) -> list[_Result]:
    """Applies `function` to consecutive blocks of `rows` in a thread pool, and returns the results in order.

    The blocks, and therefore the results, do not depend on the number of threads.
    """
    blocks = [rows[start : start + block_size] for start in range(0, len(rows), block_size)]
    thread_count = min(loky.cpu_count(), _MAX_THREADS)
    with ThreadPoolExecutor(thread_count, initializer=faiss.omp_set_num_threads, initargs=(1,)) as pool:
        return list(pool.map(function, blocks))
