"""Reads manifests: tables with the path, the label and optionally the split of each image."""
