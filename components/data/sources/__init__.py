"""Detects the format of the data at a path, and lists its images with their labels and splits."""
