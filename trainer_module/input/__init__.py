"""The input pipeline: decoding, preprocessing and batching of encoded images."""
