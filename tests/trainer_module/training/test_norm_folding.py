import numpy as np
import tensorflow as tf

from tests.random_weights import write_mobilenet_weights
from trainer_module.models.inverted_residual import build_mobilenet
from trainer_module.training.norm_folding import fold_frozen_norms


def test_folding_keeps_the_outputs_and_the_gradients(tmp_path):
    model = build_mobilenet(write_mobilenet_weights(tmp_path / "model.safetensors"), (40, 24), dropout=0)
    generator = np.random.default_rng(0)
    for variable in model.non_trainable_weights:
        variable.assign(generator.uniform(0.5, 1, variable.shape))
    images = tf.constant(generator.normal(size=(2, 40, 24, 3)), tf.float32)

    def compute_output_and_gradients():
        with tf.GradientTape() as tape:
            output = model(images, training=True)
        return [output, *tape.gradient(output, model.trainable_weights)]

    expected_tensors = compute_output_and_gradients()
    with fold_frozen_norms(model):
        assert "call" in vars(model.get_layer("conv_stem"))
        for actual, expected in zip(compute_output_and_gradients(), expected_tensors, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
