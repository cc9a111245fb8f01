"""Decodes images and computes their descriptors. Imports no TensorFlow, Beam or pandas."""
