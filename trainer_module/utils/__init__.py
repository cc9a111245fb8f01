"""Utilities for all three packages. They affect no result, so no cache key includes them."""
