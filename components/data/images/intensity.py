"""Selects and applies the intensity range of high-bit-depth images: those of floats, or of more than 8 bits.

An intensity range is the pair of values that map to black and white. The config and stored files call it `levels`.
"""

import functools
import math
from collections.abc import Iterable

import numpy as np

# The black and white values, by value kind: "integer" or "float".
IntensityRanges = dict[str, tuple[float, float]]
_FULL_SCALE_VALUES = (1, 255, 1023, 4095, 16383, 65535)
_OUTLIER_FRACTION = 0.001
_NO_DATA_VALUES = (-9999, -32768, -99999)  # Maps and satellite images mark missing pixels with these.


def get_value_kind(values: np.ndarray) -> str:
    """Returns the key of IntensityRanges that applies to `values`."""
    return "float" if values.dtype.kind == "f" else "integer"


def compute_value_range(values: np.ndarray) -> tuple[float, float]:
    """Returns an image's minimum and maximum, ignoring missing data and isolated outliers. A 2x2 spot is retained."""
    values = values.astype(np.float32)
    values[~(np.abs(values) < 1e30) | np.isin(values, _NO_DATA_VALUES)] = np.nan
    stride = max(math.isqrt(values.shape[0] * values.shape[1] >> 18), 1)
    sample = values[::stride, ::stride]
    sample = np.sort(sample[~np.isnan(sample)])
    if not len(sample):
        return 0, 0
    outlier_count = math.ceil(_OUTLIER_FRACTION * len(sample)) if len(sample) > 256 else 0
    # A 2x2 dilation and erosion remove single dark and bright pixels.
    shifted_views = [values[1:, 1:], values[1:, :-1], values[:-1, 1:], values[:-1, :-1]]
    minimum = np.fmin.reduce(functools.reduce(np.maximum, shifted_views), None, initial=sample[outlier_count])
    maximum = np.fmax.reduce(functools.reduce(np.minimum, shifted_views), None, initial=sample[-1 - outlier_count])
    return float(minimum), float(maximum)


def select_intensity_ranges(
    value_ranges: Iterable[tuple[str, float, float]], previous_ranges: IntensityRanges
) -> IntensityRanges:
    """Returns one intensity range for each value kind in a data set.

    Args:
        value_ranges: The value kind, minimum and maximum of each high-bit-depth image.
        previous_ranges: Ranges to reuse if the data still fits them, so that preprocessing stays stable across runs.
    """
    ranges_by_kind: dict[str, list[tuple[float, float]]] = {}
    for kind, minimum, maximum in value_ranges:
        ranges_by_kind.setdefault(kind, []).append((minimum, maximum))
    return {
        kind: _select_range(np.array(ranges), previous_ranges.get(kind))
        for kind, ranges in sorted(ranges_by_kind.items())
    }


def _select_range(value_ranges: np.ndarray, previous_range: tuple[float, float] | None) -> tuple[float, float]:
    minima, maxima = value_ranges.T
    # An outlier image must not widen the range, which would darken all the others.
    lower_quantile = np.quantile(minima, 0.05, method="lower")
    upper_quantile = np.quantile(maxima, 0.95, method="higher")
    margin = (upper_quantile - lower_quantile) / 4 or np.inf
    minimum = float(minima[minima >= lower_quantile - margin].min())
    maximum = float(maxima[maxima <= upper_quantile + margin].max())
    if previous_range and _fits_range(minimum, maximum, previous_range):
        return previous_range
    starts_at_zero = 0 <= minimum <= 0.1 * maximum or minimum == maximum > 0
    black = 0.0 if starts_at_zero else minimum
    white = maximum
    if black == 0:
        white = next((float(scale) for scale in _FULL_SCALE_VALUES if 0.9 * scale <= maximum <= scale), maximum)
    return (black, white) if white > black else (black, black + 1)


def _fits_range(minimum: float, maximum: float, intensity_range: tuple[float, float]) -> bool:
    """Returns whether the values exceed `intensity_range` by at most 2%, and cover at least half of it."""
    black, white = intensity_range
    span = white - black
    return minimum >= black - 0.02 * span and maximum <= white + 0.02 * span and maximum - minimum >= span / 2


def rescale_to_uint8(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Maps `black` to 0 and `white` to 255 linearly, with clipping. NaN becomes 0."""
    scaled_values = (values.astype(np.float32) - np.float32(black)) * np.float32(255 / (white - black))
    return np.nan_to_num(scaled_values, copy=False).clip(0, 255).round().astype(np.uint8)
