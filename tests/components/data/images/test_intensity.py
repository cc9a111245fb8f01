import numpy as np
import pytest

from components.data.images.intensity import compute_value_range, select_intensity_ranges


@pytest.mark.parametrize(("maximum", "expected_range"), [(3000, (0, 4095)), (9000, (0, 9000)), (1000, (0, 1023))])
def test_select_intensity_ranges_reuses_previous_range_only_if_data_fits(maximum, expected_range):
    assert select_intensity_ranges([("integer", 30, maximum)], {"integer": (0, 4095)}) == {"integer": expected_range}


def test_select_intensity_ranges_ignores_outlier_image():
    value_ranges = [("float", 0, 100)] * 50 + [("float", 0, 60_000)]
    assert select_intensity_ranges(value_ranges, {}) == {"float": (0, 100)}


def test_compute_value_range_ignores_isolated_outliers():
    values = np.linspace(0, 100, 1024, dtype=np.float32).reshape(32, 32)
    values[0, :3] = [np.nan, 1e9, -np.inf]
    assert compute_value_range(values)[1] == pytest.approx(100, abs=1)


def test_compute_value_range_ignores_no_data_and_includes_small_bright_spot():
    values = np.full((256, 256), 500.0)
    values[:40] = -9999
    values[100:104, 100:104] = 8000
    assert compute_value_range(values) == (500, 8000)
