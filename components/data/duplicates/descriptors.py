"""DCT descriptors of thumbnails, and a distance between them that tolerates small affine warps.

A view is a square window on a thumbnail, which may be mirrored, rotated, zoomed or shifted. Its descriptor is its
lowest DCT coefficients. The center of a cropped, shifted or rotated duplicate has nearly the same descriptor as some
view of its original.
"""

import functools
from typing import NamedTuple

import numpy as np

from components.data.images.thumbnails import THUMBNAIL_SIDE

CENTER = (THUMBNAIL_SIDE - 1) / 2
# The side of the identity view, in thumbnail pixels. It excludes the border, which is often padding.
_WINDOW_SIDE = 28
_FREQUENCIES_PER_AXIS = 10
_RADIAL_FREQUENCIES = np.hypot(*np.mgrid[:_FREQUENCIES_PER_AXIS, :_FREQUENCIES_PER_AXIS]).ravel()
# The 80 lowest frequencies in ascending order, without the DC coefficient.
_COEFFICIENT_INDICES = np.argsort(_RADIAL_FREQUENCIES, kind="stable")[1:81]
DESCRIPTOR_LENGTH = len(_COEFFICIENT_INDICES)
# High frequencies have little energy, so each coefficient is scaled by its frequency to this power.
_WHITENING_EXPONENT = 0.6
_TAPER_FRACTION = 0.4  # The window fades out over this fraction of half its side.
_WARP_REGULARIZATION = 0.02  # The ridge penalty that restricts the tangent distance to small warps.
_AFFINE_PARAMETER_COUNT = 6
_FLIP_HORIZONTAL = 1
_FLIP_VERTICAL = 2
_TRANSPOSE = 4
_ORIENTATION_COUNT = 8


class View(NamedTuple):
    """A square window on a thumbnail. `x` and `y` are its offset from the center, in thumbnail pixels."""

    orientation: int = 0  # A bit mask of _FLIP_HORIZONTAL, _FLIP_VERTICAL and _TRANSPOSE.
    zoom: float = 1
    x: float = 0
    y: float = 0

    @property
    def warp(self) -> np.ndarray:
        """The 2x3 affine map from a duplicate's pixels to its original's, if this view is the duplicate's center."""
        x_sign = -1.0 if self.orientation & _FLIP_HORIZONTAL else 1.0
        y_sign = -1.0 if self.orientation & _FLIP_VERTICAL else 1.0
        linear_part = np.diag([x_sign, y_sign]) * self.zoom
        if self.orientation & _TRANSPOSE:
            linear_part = linear_part[:, ::-1]
        center = np.full(2, CENTER)
        translation = center + (self.x, self.y) - linear_part @ center
        return np.column_stack([linear_part, translation]).astype(np.float32)


def _list_views_by_priority() -> list[View]:
    """Lists the eight orientations, then crops and shifts from the smallest, then those in the other orientations."""
    center = [(0, 0)]
    corners = [(-1, -1), (1, -1), (-1, 1), (1, 1)]
    forward = [(1, 0), (0, 1)]
    backward = [(-1, 0), (0, -1)]
    # If both images of a pair are queried, one finds the other by zooming in or shifting forward, so those come first.
    # Each entry is a zoom, a step in pixels, and the directions of the step.
    offset_groups = [
        (0.88, 1.5, corners),
        (1, 2.3, forward),
        (0.82, 0, center),
        (1, 2.3, backward),
        (1.18, 0, center),
        (1, 2.5, corners),
        (0.8, 3, corners),
        (1.22, 3, corners),
        (1, 5, forward + backward),
    ]
    crops = [(zoom, step * x, step * y) for zoom, step, directions in offset_groups for x, y in directions]
    orientations = range(_ORIENTATION_COUNT)
    uncropped_views = [View(orientation) for orientation in orientations]
    return uncropped_views + [View(orientation, *crop) for orientation in orientations for crop in crops]


IDENTITY_VIEW = View()
MIRRORED_VIEW = View(orientation=_FLIP_HORIZONTAL)
VIEWS = _list_views_by_priority()


def compute_dct_descriptors(luma: np.ndarray, view: View = IDENTITY_VIEW) -> np.ndarray:
    """Returns the descriptor of `view` for each thumbnail in `luma`.

    Descriptors have unit length and no DC coefficient, so they are invariant to brightness and contrast.
    """
    return normalize_rows(luma.reshape(len(luma), -1) @ _build_projection(view))


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Scales each vector along the last axis to unit L2 norm. A zero vector stays zero."""
    return rows / np.sqrt(np.einsum("...i,...i->...", rows, rows) + np.float32(1e-6))[..., None]


def compute_tangent_distances(queries: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Returns the cosine distance of each query to its neighbors, less the part that a small affine warp explains.

    `queries` has shape (n, DESCRIPTOR_LENGTH), `neighbors` (n, k, DESCRIPTOR_LENGTH), and the result (n, k).
    """
    tangents = (queries @ _build_tangent_maps()).reshape(-1, _AFFINE_PARAMETER_COUNT, DESCRIPTOR_LENGTH)
    tangents -= (tangents @ queries[:, :, None]) * queries[:, None]
    ridge = np.float32(_WARP_REGULARIZATION) * np.eye(_AFFINE_PARAMETER_COUNT, dtype=np.float32)
    gram_matrices = tangents @ tangents.transpose(0, 2, 1) + ridge
    projections = tangents @ neighbors.transpose(0, 2, 1)
    explained_energy = np.einsum("ijk,ijk->ik", projections, np.linalg.inv(gram_matrices) @ projections)
    correlations = np.maximum((neighbors @ queries[:, :, None])[..., 0], 0)
    return 1 - np.sqrt(correlations**2 + explained_energy)


@functools.cache
def _build_projection(view: View, perturbation: tuple[float, ...] = (0,) * _AFFINE_PARAMETER_COUNT) -> np.ndarray:
    """Returns the matrix from a thumbnail's pixels to the descriptor of `view`, under a 2x3 affine `perturbation`."""
    y, x = np.mgrid[:THUMBNAIL_SIDE, :THUMBNAIL_SIDE].reshape(2, -1) - CENTER
    inverse_warp = np.linalg.inv(view.warp[:, :2])
    coordinates = inverse_warp @ np.stack([x - view.x, y - view.y]) / (_WINDOW_SIDE / 2)
    coordinates = coordinates + np.reshape(perturbation, (2, 3)) @ np.vstack([coordinates, np.ones(THUMBNAIL_SIDE**2)])
    window = np.prod(np.clip((1.1 - np.abs(coordinates)) / _TAPER_FRACTION, 0, 1), axis=0)
    x_basis, y_basis = np.cos(np.pi * (coordinates[:, :, None] + 1) / 2 * np.arange(_FREQUENCIES_PER_AXIS))
    basis = (y_basis[:, :, None] * x_basis[:, None, :]).reshape(THUMBNAIL_SIDE**2, -1)
    basis = (basis - window @ basis / window.sum()) * window[:, None]
    return (basis * _RADIAL_FREQUENCIES**_WHITENING_EXPONENT)[:, _COEFFICIENT_INDICES].astype(np.float32)


@functools.cache
def _build_tangent_maps() -> np.ndarray:
    """Returns the matrix from a descriptor to its derivatives in the six affine parameters.

    It is the least-squares estimate for smooth images, whose pixel covariance decays exponentially with distance.
    """
    coordinates = np.mgrid[:THUMBNAIL_SIDE, :THUMBNAIL_SIDE].reshape(2, -1).astype(np.float32)
    covariance = np.exp(-np.hypot(*(coordinates[:, :, None] - coordinates[:, None, :])) / 8)
    projection = _build_projection(IDENTITY_VIEW).astype(float)
    weighted_projection = covariance @ projection
    differences = [
        _build_projection(IDENTITY_VIEW, tuple(step)) - _build_projection(IDENTITY_VIEW, tuple(-step))
        for step in np.eye(_AFFINE_PARAMETER_COUNT) * 0.05
    ]
    tangent_maps = np.linalg.solve(weighted_projection.T @ projection, weighted_projection.T @ np.hstack(differences))
    return tangent_maps.astype(np.float32)
