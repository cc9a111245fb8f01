"""Stable, stratified train, validation and test splits, with no leakage between them."""
