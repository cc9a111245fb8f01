"""Checks on the data: leakage, image quality, class changes and drift, and the rules that refuse it."""
