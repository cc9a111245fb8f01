"""The Keras training loop, with its phases, optimizers and checkpoints."""
