import keras
import numpy as np
import pytest
import tensorflow as tf

from trainer_module.training.winograd import convolve_with_winograd, is_winograd_faster, patch_convolutions


def convolve_directly(images, kernel):
    return tf.nn.conv2d(images, kernel, 1, "SAME")


def compute_output_and_gradients(convolve, images, kernel, output_gradient):
    with tf.GradientTape() as tape:
        tape.watch([images, kernel])
        output = convolve(images, kernel)
    return [output, *tape.gradient(output, [images, kernel], output_gradient)]


def build_convolution(filters=64, kernel_size=3, padding="same", **options):
    return keras.layers.Conv2D(filters, kernel_size, padding=padding, **options)


def trace_model(model, images):
    """Returns the model's output, and the number of Conv2D ops in its graph."""
    input_spec = tf.TensorSpec([None, *images.shape[1:]])
    function = tf.function(lambda x: model(x), autograph=False).get_concrete_function(input_spec)
    return function(images), sum(op.type == "Conv2D" for op in function.graph.get_operations())


@pytest.mark.parametrize("seed", range(8))
def test_convolve_with_winograd_matches_direct_values_and_gradients(seed):
    generator = np.random.default_rng(seed)
    batch_size, height, width, input_channels, output_channels = generator.integers(1, 14, 5)
    shapes = [
        (batch_size, height, width, input_channels),
        (3, 3, input_channels, output_channels),
        (batch_size, height, width, output_channels),
    ]
    tensors = [tf.constant(generator.normal(size=shape), tf.float32) for shape in shapes]
    actual_tensors = compute_output_and_gradients(convolve_with_winograd, *tensors)
    expected_tensors = compute_output_and_gradients(convolve_directly, *tensors)
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert actual.shape == expected.shape
        assert tf.norm(actual - expected) < 2e-5 * tf.norm(expected)


def test_patch_convolutions_replaces_only_wide_3x3_layers_within_the_block():
    eligible_layers = [build_convolution(activation="relu", bias_initializer="ones"), build_convolution(use_bias=False)]
    ineligible_layers = [
        build_convolution(dilation_rate=2),
        build_convolution(padding="valid"),
        build_convolution(kernel_size=5),
        build_convolution(strides=2),
        build_convolution(filters=4),
    ]
    model = keras.Sequential([keras.Input((12, 16, 3)), build_convolution(), *eligible_layers, *ineligible_layers])
    images = tf.random.stateless_normal([3, 12, 16, 3], [0, 0])
    with patch_convolutions(model, batch_size=3):
        patched_output, patched_op_count = trace_model(model, images)
    restored_output, restored_op_count = trace_model(model, images)
    assert patched_op_count == len(model.layers) - len(eligible_layers)
    assert restored_op_count == len(model.layers)
    assert np.allclose(patched_output, restored_output, atol=1e-4)


def test_is_winograd_faster_rejects_a_batch_over_the_memory_limit():
    assert is_winograd_faster(tf.TensorShape([None, 28, 28, 512]), 512, batch_size=8)
    assert not is_winograd_faster(tf.TensorShape([None, 28, 28, 512]), 512, batch_size=64)
