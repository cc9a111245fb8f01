"""Measures how often the gate promotes synthetic models whose true accuracy is known."""

from benchmarks.measure import BenchmarkConfig, BenchmarkResults
from tests.components.gate.simulation import (
    simulate_first_false_promotions,
    simulate_grouped_error_rates,
    simulate_promotion_rate,
)

# The image count, group size and trial count of each simulation of repeated comparisons.
REPEATED_COMPARISON_CASES = [(200, 1, 200), (500, 1, 100), (2000, 1, 100), (1000, 5, 200), (1000, 25, 200)]


def measure_gate_error_rates(config: BenchmarkConfig) -> BenchmarkResults:
    """Yields the gate's power, its false promotion rate over repeated comparisons, and its error rates on groups."""
    for image_count in (200, 1000, 10_000):
        yield {
            "images": image_count,
            "first try": {f"{gain:+}": simulate_promotion_rate(image_count, gain, 1, 300) for gain in (-0.01, 0, 0.02)},
            "2 points better, 30th try": simulate_promotion_rate(image_count, 0.02, 30, 300),
        }
    for image_count, group_size, trial_count in REPEATED_COMPARISON_CASES:
        try_numbers = simulate_first_false_promotions(image_count, group_size, 365, trial_count)
        rates = {
            f"any of {max_comparisons} promoted": float((try_numbers <= max_comparisons).mean())
            for max_comparisons in (30, 365)
        }
        yield {"images": image_count, "group size": group_size, "trials": trial_count} | rates
    for group_count, group_size in ((40, 25), (200, 5)):
        for correlated_fraction in (0, 0.3, 1):
            rates = simulate_grouped_error_rates(group_count, group_size, correlated_fraction, 1000)
            yield {"groups": group_count, "size": group_size, "correlated fraction": correlated_fraction} | rates
