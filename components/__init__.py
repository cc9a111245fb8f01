"""The pipeline's TFX components, and the plain functions on arrays, paths and dataclasses that they call."""
