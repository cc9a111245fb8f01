"""The model architectures, one per module so that each has a separate training key."""
