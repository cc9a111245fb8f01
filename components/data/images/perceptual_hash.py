"""A 256-bit perceptual hash that is robust to re-encoding and resizing, and does not store the image.

Each bit is the sign of a fixed random projection of the lowest DCT frequencies, so the fraction of bits in which two
hashes differ estimates the angle between the images. Releases store these hashes, so the projections must never change.
"""

import functools
import hashlib

import numpy as np

HASH_BYTES = 32
_FREQUENCY_COUNT = 8
_PATTERN_COUNT = 32
_TRANSFORM_COUNT = 8


def _list_dihedral_transforms(images: np.ndarray) -> list[np.ndarray]:
    """Returns the eight rotations and reflections of a batch of square images, starting with the identity."""
    return [
        np.rot90(reflection, rotation, (-2, -1)) for reflection in (images, images[..., ::-1]) for rotation in range(4)
    ]


@functools.cache
def _build_projection_matrix(side: int) -> np.ndarray:
    """Returns each pattern in all eight orientations, so that rotating or flipping an image only permutes its bits."""
    random_bytes = hashlib.shake_256(b"visiongate fingerprint 1").digest(_PATTERN_COUNT * _FREQUENCY_COUNT**2)
    weights = (np.frombuffer(random_bytes, np.uint8) - 127.5).reshape(-1, _FREQUENCY_COUNT, _FREQUENCY_COUNT)
    # The lowest frequencies have the most energy in most images, and would otherwise determine every bit.
    weights *= np.hypot(*np.mgrid[:_FREQUENCY_COUNT, :_FREQUENCY_COUNT])
    dct_basis = np.cos(np.pi * np.outer(np.arange(_FREQUENCY_COUNT), np.arange(side) + 0.5) / side)
    patterns = np.concatenate(_list_dihedral_transforms(dct_basis.T @ weights @ dct_basis))
    return patterns.reshape(8 * HASH_BYTES, -1).astype(np.float32)


def compute_perceptual_hashes(luma: np.ndarray) -> np.ndarray:
    """Returns [count, HASH_BYTES] bytes for grayscale images of shape [count, side, side]."""
    vectors = luma.reshape(len(luma), -1).astype(np.float32)
    projections = (vectors - vectors.mean(1, keepdims=True)) @ _build_projection_matrix(luma.shape[-1]).T
    return np.packbits(projections > 0, axis=1)


def get_dihedral_hashes(hashes: np.ndarray) -> list[np.ndarray]:
    """Returns the hashes of the images after each of the eight rotations and reflections, starting with `hashes`."""
    # A 2x2 array of distinct values identifies each transform, which gives their composition table.
    orientations = _list_dihedral_transforms(np.arange(4).reshape(2, 2))
    orientation_keys = [orientation.tolist() for orientation in orientations]
    hash_blocks = hashes.reshape(-1, _TRANSFORM_COUNT, HASH_BYTES // _TRANSFORM_COUNT)
    transformed_hashes = []
    for transform_index in range(_TRANSFORM_COUNT):
        permutation = [
            orientation_keys.index(_list_dihedral_transforms(orientation)[transform_index].tolist())
            for orientation in orientations
        ]
        transformed_hashes.append(np.ascontiguousarray(hash_blocks[:, permutation].reshape(-1, HASH_BYTES)))
    return transformed_hashes


def compute_hamming_distances(first_hashes: np.ndarray, second_hashes: np.ndarray) -> np.ndarray:
    """Returns the number of bits in which each row of `first_hashes` differs from the same row of `second_hashes`."""
    return np.unpackbits(first_hashes ^ second_hashes, axis=1).sum(1)
