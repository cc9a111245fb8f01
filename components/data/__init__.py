"""Turns a source of images into validated splits: listing, decoding, deduplication, splitting and checks."""
