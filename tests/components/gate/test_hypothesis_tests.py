import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from components.gate.hypothesis_tests import (
    PairedBinaryTest,
    PairedScoreTest,
    compute_fisher_p_value,
    compute_sign_flip_p_value,
)
from tests.components.gate.simulation import simulate_grouped_error_rates


@given(st.lists(st.integers(-4, 4), min_size=1, max_size=9))
def test_sign_flip_p_value_matches_enumeration(gains):
    totals = np.array([np.dot(signs, gains) for signs in itertools.product([-1, 1], repeat=len(gains))])
    assert compute_sign_flip_p_value(np.array(gains)) == pytest.approx(np.mean(totals >= sum(gains)))


@given(st.integers(0, 1000))
def test_saddlepoint_p_value_approximates_exact_p_value(seed):
    gains = (np.random.default_rng(seed).standard_t(3, 80) * 20 + 6).round().astype(int)
    p_value = PairedScoreTest.from_gains(gains, np.arange(80), np.ones(80), 0.1).compute_p_value()
    assert p_value == pytest.approx(compute_sign_flip_p_value(gains), rel=0.35, abs=1e-6)


@given(st.integers(0, 50), st.integers(0, 50), st.integers(1, 500))
def test_binary_test_matches_mcnemar_and_interval_contains_gain(win_count, loss_count, tie_count):
    paired_test = PairedBinaryTest(win_count + loss_count + tie_count, win_count, loss_count)
    upper_bound = -paired_test.swap_models().compute_lower_bound(0.05)
    assert -1 <= paired_test.compute_lower_bound(0.05) < paired_test.mean_gain < upper_bound <= 1
    if win_count + loss_count:
        expected = stats.binomtest(win_count, win_count + loss_count, 0.5, "greater").pvalue
        assert paired_test.compute_p_value() == pytest.approx(expected)


def test_non_inferiority_error_rate_stays_below_alpha():
    samples = np.random.default_rng(0).multinomial(200, [0.03, 0.05, 0.92], 2000)
    p_values = [
        PairedBinaryTest(200, win_count, loss_count).compute_p_value(-0.02) for win_count, loss_count, _ in samples
    ]
    assert np.mean(np.array(p_values) <= 0.05) <= 0.05


@pytest.mark.parametrize("correlated_fraction", [0, 0.3, 1])
def test_error_rates_stay_below_alpha_on_correlated_groups(correlated_fraction):
    error_rates = simulate_grouped_error_rates(60, 5, correlated_fraction, trial_count=200)
    max_error_rate = 0.05 + 2 * (0.05 * 0.95 / 200) ** 0.5
    assert error_rates["equal promoted"] <= max_error_rate
    assert error_rates["2 points worse called not worse"] <= max_error_rate


@pytest.mark.parametrize(("counts", "expected"), [((3, 3, 0, 3), 1 / 20), ((0, 3, 3, 3), 1), ((3, 3, 0, 0), 1)])
def test_fisher_p_value_is_one_sided_and_accepts_empty_reference(counts, expected):
    assert compute_fisher_p_value(*counts) == pytest.approx(expected)
