"""Writes, runs and converts the SavedModel."""
