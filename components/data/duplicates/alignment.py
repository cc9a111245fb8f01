"""Aligns the two images of a candidate pair with an affine warp, and measures the residual difference.

A warp is a 2x3 matrix that maps the pixels of the second image (the duplicate) to those of the first (the original).
A `luma_pair` is an array of shape (2, side, side) that holds the original and then the duplicate.
"""

import cv2
import numpy as np

from components.data.duplicates.descriptors import CENTER, IDENTITY_VIEW, VIEWS, normalize_rows
from components.data.duplicates.image_set import ImageSet, map_blocks
from components.data.images.codec import decode_image
from components.data.images.thumbnails import THUMBNAIL_SIDE, get_chroma, get_luma

MATCH_DTYPE = np.dtype(
    [
        ("pair", np.int32, 2),
        ("is_transformed", bool),  # The images match only after a mirror or a rotation by a multiple of 90 degrees.
        ("is_shifted", bool),
        ("distance", np.float32),  # One minus the correlation of fine detail, with every region weighted equally.
        ("max_luma_difference", np.float32),  # The largest local difference, as a fraction of the images' contrast.
        ("max_chroma_difference", np.float32),  # The largest local difference, in gray levels.
    ]
)
MAX_DUPLICATE_DISTANCE = 0.16
MAX_SIMILAR_DISTANCE = 0.24
MAX_CACHED_DISTANCE = 0.4  # A pair at this distance or more is not a match.
HIGH_RESOLUTION_SIDE = 2 * THUMBNAIL_SIDE

_NEGLIGIBLE_DISTANCE = 0.02  # A pair this close needs neither alignment nor a high-resolution comparison.
_ECC_TERMINATION_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 2e-3)
_EMPTY_MASK = np.zeros(0, np.uint8)
_MAX_SCALE_FACTOR = 1.7
_MIN_OVERLAP_FRACTION = 0.4
_MIN_SHIFT_PIXELS = 0.7
_NOISE_FLOOR = 0.5  # Contrast normalization does not amplify detail weaker than this many gray levels.
_MIN_DETAIL_RMS = 0.02  # An image with less detail than this, in gray levels, is flat and matches nothing.
_SENSOR_NOISE = 0.5  # In gray levels. At high resolution, it is most of the detail of a smooth region.
_BLOCK_SIZE = 256


def align_candidates(images: ImageSet, candidates: np.ndarray) -> np.ndarray:
    """Returns a MATCH_DTYPE row for each candidate whose aligned thumbnails are within MAX_CACHED_DISTANCE."""

    def align_block(block: np.ndarray) -> np.ndarray:
        thumbnails = images.read_thumbnails(block["pair"].ravel())
        matches = (
            _align_candidate(images, candidate, thumbnails[2 * i : 2 * i + 2]) for i, candidate in enumerate(block)
        )
        return np.array([match for match in matches if match], MATCH_DTYPE)

    return np.concatenate([np.zeros(0, MATCH_DTYPE), *map_blocks(align_block, candidates, _BLOCK_SIZE)])


def _align_candidate(images: ImageSet, candidate: np.void, thumbnails: np.ndarray) -> tuple | None:
    """Returns the fields of a MATCH_DTYPE row, or None if the two images are unrelated."""
    luma_pair = get_luma(thumbnails)
    view = VIEWS[candidate["view_index"]]
    pair = candidate["pair"]
    distance, warp = _fit_warp(luma_pair, view.warp, may_be_aligned=candidate["distance"] < _NEGLIGIBLE_DISTANCE / 4)
    is_transformed = view.orientation != 0
    if is_transformed and distance < MAX_CACHED_DISTANCE:
        # A symmetric image also matches in its original orientation, which takes precedence.
        upright_distance, upright_warp = _fit_warp(luma_pair, IDENTITY_VIEW.warp)
        if upright_distance < max(distance, min(MAX_DUPLICATE_DISTANCE, 3 * distance + _NEGLIGIBLE_DISTANCE)):
            distance = upright_distance
            warp = upright_warp
            is_transformed = False
    if distance >= MAX_CACHED_DISTANCE:
        return None
    is_borderline = _NEGLIGIBLE_DISTANCE < distance < MAX_SIMILAR_DISTANCE
    if is_borderline and images.short_sides[pair].min() >= HIGH_RESOLUTION_SIDE:
        distance = max(distance, _compute_high_resolution_distance(images.read_resized_images(pair), warp))
    is_shifted = np.abs(warp @ (CENTER, CENTER, 1) - CENTER).max() > _MIN_SHIFT_PIXELS
    luma_difference, chroma_difference = _compute_max_differences(luma_pair, get_chroma(thumbnails), warp)
    return pair, is_transformed, is_shifted, distance, luma_difference, chroma_difference


def _fit_warp(
    luma_pair: np.ndarray, initial_warp: np.ndarray, may_be_aligned: bool = False, noise_level: float = 0
) -> tuple[float, np.ndarray]:
    """Refines `initial_warp` by ECC maximization, and returns the distance and the warp.

    With `may_be_aligned`, `initial_warp` itself is measured first, and is returned unless the refined warp is better.
    """
    initial_distance = _compute_distance(luma_pair, initial_warp, noise_level) if may_be_aligned else 1.0
    if initial_distance < _NEGLIGIBLE_DISTANCE:
        return initial_distance, initial_warp
    border = _get_border_width(luma_pair.shape[1])
    original, duplicate = (crop - _blur_image(crop, 4) for crop in luma_pair[:, border:-border, border:-border])
    warp = initial_warp.copy()
    warp[:, 2] += (warp[:, :2].sum(1) - 1) * border
    try:
        _, warp = cv2.findTransformECC(
            duplicate, original, warp, cv2.MOTION_AFFINE, _ECC_TERMINATION_CRITERIA, _EMPTY_MASK, 3
        )
    except cv2.error:  # OpenCV raises this if ECC does not converge, as for unrelated images.
        return initial_distance, initial_warp
    warp[:, 2] -= (warp[:, :2].sum(1) - 1) * border
    scale_factors = np.hypot(*warp[:, :2])
    if not 1 / _MAX_SCALE_FACTOR < scale_factors.min() <= scale_factors.max() < _MAX_SCALE_FACTOR:
        return initial_distance, initial_warp
    distance = _compute_distance(luma_pair, warp, noise_level)
    if distance < initial_distance:
        return distance, warp
    return initial_distance, initial_warp


def _compute_high_resolution_distance(encoded_images: list[bytes], warp: np.ndarray) -> float:
    """Returns the distance at HIGH_RESOLUTION_SIDE, starting from the thumbnails' `warp`.

    Different objects of the same shape, such as two bottles, differ only in detail that a thumbnail lacks.
    """
    size = (HIGH_RESOLUTION_SIDE, HIGH_RESOLUTION_SIDE)
    decoded_images = (decode_image(data, min_side=HIGH_RESOLUTION_SIDE).rgb for data in encoded_images)
    luma_pair = np.array([image.convert("L").resize(size) for image in decoded_images], np.float32)
    scale = HIGH_RESOLUTION_SIDE / THUMBNAIL_SIDE
    scaled_warp = warp.copy()
    scaled_warp[:, 2] = scale * warp[:, 2] + (scale - 1) / 2 * (1 - warp[:, :2].sum(1))
    distance, _ = _fit_warp(luma_pair, scaled_warp, may_be_aligned=True, noise_level=_SENSOR_NOISE)
    return distance


def _compute_distance(luma_pair: np.ndarray, warp: np.ndarray, noise_level: float) -> float:
    """Returns the normalized squared difference of band-pass detail, ignoring up to `noise_level` gray levels."""
    overlap = _compute_overlap_mask(warp, len(luma_pair[0]))
    if cv2.countNonZero(overlap) < _MIN_OVERLAP_FRACTION * overlap.size:
        return 1.0
    # Normalized convolution: dividing by the blurred mask excludes the pixels outside the overlap.
    mask = overlap.astype(np.float32)
    channels = cv2.merge([_warp_image(luma_pair[0], warp) * mask, luma_pair[1] * mask, mask + 1e-9])
    fine_blur, coarse_blur = (
        np.ascontiguousarray(_blur_image(channels, sigma).transpose(2, 0, 1)) for sigma in (0.7, 1.5)
    )
    detail = fine_blur[:2] * (mask / fine_blur[2]) - coarse_blur[:2] * (mask / coarse_blur[2])
    detail_rms = np.sqrt(np.einsum("kij,kij->k", detail, detail) / mask.sum() + 1e-6)
    if detail_rms.min() <= _MIN_DETAIL_RMS:
        return 1.0
    original, duplicate = detail / detail_rms[:, None, None]
    # Dividing by the local energy keeps one strong edge, such as a horizon, from dominating the distance.
    energy = original * original + duplicate * duplicate
    local_energy = _blur_image(energy, 2) + float(0.1 + 2 * (_NOISE_FLOOR / detail_rms.min()) ** 2)
    squared_error = (original - duplicate) ** 2
    if noise_level:
        squared_error = (_blur_image(squared_error, 2) - noise_level**2 / detail_rms.prod()).clip(0) * mask
    return float((squared_error / local_energy).sum() / ((energy / local_energy).sum() + 1e-9))


def _compute_max_differences(luma_pair: np.ndarray, chroma_pair: np.ndarray, warp: np.ndarray) -> tuple[float, float]:
    """Returns MATCH_DTYPE's `max_luma_difference` and `max_chroma_difference`."""
    overlap = _compute_overlap_mask(warp, THUMBNAIL_SIDE) > 0
    original = _blur_image(_warp_image(luma_pair[0], warp), 1)[overlap]
    duplicate = _blur_image(luma_pair[1], 1)[overlap]
    luma_differences = np.abs(normalize_rows(original - original.mean()) - normalize_rows(duplicate - duplicate.mean()))
    original_chroma, duplicate_chroma = (cv2.resize(chroma, (THUMBNAIL_SIDE, THUMBNAIL_SIDE)) for chroma in chroma_pair)
    chroma_differences = np.abs(_warp_image(original_chroma, warp) - duplicate_chroma)
    return luma_differences.max() * len(original) ** 0.5, chroma_differences.max(where=overlap[..., None], initial=0)


def _compute_overlap_mask(warp: np.ndarray, side: int) -> np.ndarray:
    """Returns 1 for each pixel of the duplicate that is inside the borders of both images, and 0 elsewhere."""
    border = _get_border_width(side)
    interior = np.zeros((side, side), np.uint8)
    interior[border:-border, border:-border] = 1
    return interior * cv2.warpAffine(interior, warp, (side, side), flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP)


def _get_border_width(side: int) -> int:
    """Returns the width in pixels of the border that a shift or a rotation may have filled with padding."""
    return 2 if side == THUMBNAIL_SIDE else side // 10


def _warp_image(image: np.ndarray, warp: np.ndarray) -> np.ndarray:
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, warp, image.shape[:2], flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    kernel_size = 2 * round(2.5 * sigma) + 1
    return cv2.GaussianBlur(image, (kernel_size, kernel_size), sigma, borderType=cv2.BORDER_REPLICATE)
