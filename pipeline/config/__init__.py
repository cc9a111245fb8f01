"""Builds a validated Config from a recipe, a YAML file and command-line flags, without importing TensorFlow."""
