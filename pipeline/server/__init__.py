"""The REST prediction server of `visiongate serve`, compatible with TensorFlow Serving."""
