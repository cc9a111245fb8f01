import keras
import numpy as np
import pytest
import tensorflow as tf

from trainer_module.errors import ConfigError
from trainer_module.models.base import ModelInputSpec
from trainer_module.models.layers import BatchNorm
from trainer_module.models.registry import parse_model_config


def build_model(input_shape=(32, 32, 3), class_count=10, **model_keys):
    sample_images = np.random.default_rng(0).normal(size=(4, *input_shape)).astype(np.float32)
    return parse_model_config(model_keys).build_model(ModelInputSpec(input_shape, class_count, lambda: sample_images))


def build_softmax_model(input_shape, class_count):
    layers = [keras.Input(input_shape), keras.layers.Flatten(), keras.layers.Dense(class_count, "softmax")]
    return keras.Sequential(layers)


@pytest.mark.parametrize(("depth", "expected_millions"), [(20, 0.27), (32, 0.46), (44, 0.66), (56, 0.85), (110, 1.73)])
def test_resnet_parameter_count_matches_paper(depth, expected_millions):
    parameter_count = sum(np.prod(weight.shape) for weight in build_model(depth=depth).trainable_weights)
    assert round(parameter_count / 1e6, 2) == expected_millions


@pytest.mark.parametrize("input_shape", [(8, 8, 1), (28, 28, 1), (75, 75, 3)])
@pytest.mark.parametrize(
    "model_keys",
    [{"depth": 8}, {"kind": "fastnet"}, {"kind": "dense"}, {"kind": "preact-resnet", "stages": [1, 2, 1]}],
    ids=str,
)
def test_build_model_supports_any_input_shape_and_class_count(model_keys, input_shape):
    assert build_model(input_shape, 7, **model_keys).output_shape == (None, 7)


def test_custom_model_with_softmax_output_is_rejected():
    with pytest.raises(ConfigError, match="Remove its last softmax"):
        build_model(kind="custom", builder=f"{__name__}:build_softmax_model")


def test_batch_norm_outputs_and_gradients_match_keras():
    x = tf.random.stateless_normal([16, 8, 8, 4], [0, 0]) * 3 + 1
    results = []
    for layer in (BatchNorm(), keras.layers.BatchNormalization(momentum=0.9)):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
            loss = tf.reduce_sum(y**3)
        results.append([y, tape.gradient(loss, x), layer(x, training=False)])
    assert np.allclose(*results, rtol=2e-3, atol=2e-3)
