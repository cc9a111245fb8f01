"""NumPy computations on logits and features. Imports no TensorFlow."""
