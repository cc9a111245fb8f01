import keras
import numpy as np
import pytest
import tensorflow as tf

from trainer_module.config import TrainConfig
from trainer_module.models.layers import BatchNorm
from trainer_module.training.optimizers import build_optimizer, compile_model


def test_adamw_decays_only_kernels():
    model = keras.Sequential(
        [
            keras.Input((4, 4, 3)),
            keras.layers.Conv2D(2, 3, bias_initializer="ones"),
            BatchNorm(),
            keras.layers.Dense(2, bias_initializer="ones"),
        ]
    )
    compile_model(model, TrainConfig(optimizer={"kind": "adamw"}, weight_decay=0.5), 0.1)
    initial_values = [variable.numpy() for variable in model.trainable_weights]
    model.optimizer.apply([tf.zeros_like(value) for value in initial_values])
    for variable, initial_value in zip(model.trainable_weights, initial_values, strict=True):
        expected_factor = 0.95 if variable.name == "kernel" else 1
        assert np.allclose(variable.numpy(), initial_value * expected_factor), variable.path


def orthogonalize_with_svd(kernel):
    """Newton-Schulz steps preserve the singular vectors, and apply a polynomial to the singular values."""
    matrix = kernel.reshape(-1, kernel.shape[-1])
    left_vectors, singular_values, right_vectors = np.linalg.svd(matrix, full_matrices=False)
    singular_values /= np.linalg.norm(singular_values)
    for _ in range(3):
        singular_values = 3.4445 * singular_values - 4.775 * singular_values**3 + 2.0315 * singular_values**5
    assert ((singular_values > 0.6) & (singular_values < 1.25)).all()
    return ((left_vectors * singular_values) @ right_vectors).reshape(kernel.shape)


@pytest.mark.parametrize("momentum", [0, 0.6])
@pytest.mark.parametrize("shape", [(3, 3, 4, 8), (1, 1, 3, 16)], ids=str)
def test_muon_rescales_the_kernel_and_steps_along_the_orthogonalized_momentum(shape, momentum):
    expected_kernel, *gradients = np.random.default_rng(0).normal(size=(4, *shape))
    kernel = keras.Variable(expected_kernel, dtype="float32")
    optimizer = build_optimizer(TrainConfig(optimizer={"kind": "muon", "momentum": momentum}), 0.1)
    velocity = 0
    for gradient in gradients:
        optimizer.apply([tf.constant(gradient, tf.float32)], [kernel])
        velocity = momentum * velocity + gradient
        expected_kernel *= np.sqrt(shape[-1]) / np.linalg.norm(expected_kernel)
        expected_kernel -= 0.1 * orthogonalize_with_svd(gradient + momentum * velocity)
        assert np.allclose(kernel.numpy(), expected_kernel, atol=1e-5)


def test_fused_adamw_matches_keras():
    initial_value, *gradients = np.random.default_rng(0).normal(size=(4, 3, 5)).astype(np.float32)
    config = TrainConfig(optimizer={"kind": "adamw"}, weight_decay=0.05)
    kernels = [keras.Variable(initial_value), keras.Variable(initial_value)]
    for optimizer, kernel in zip(
        (build_optimizer(config, 0.1), keras.optimizers.AdamW(0.1, 0.05)), kernels, strict=True
    ):
        for gradient in gradients:
            optimizer.apply([tf.constant(gradient)], [kernel])
    np.testing.assert_allclose(kernels[0].numpy(), kernels[1].numpy(), atol=1e-5)
