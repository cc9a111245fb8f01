"""At batch size 1, an export must avoid oneDNN's fused convolution and fused matrix product, which are slow there."""

from functools import partial
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from tests.helpers import encode_test_image, make_image
from trainer_module.export import saved_model
from trainer_module.export.converters import CONVERTERS
from trainer_module.export.inference import Classifier
from trainer_module.export.saved_model import ExportSpec, export_saved_model
from trainer_module.input.config import PreprocessConfig
from trainer_module.models.layers import BatchNorm, apply_conv, apply_norm_relu, build_classifier
from trainer_module.postprocessing.calibration import Calibration
from trainer_module.postprocessing.ood import OodDetector

PIXEL_SHAPE = (8, 8, 3)
PIXELS = np.stack([make_image(seed, 8) for seed in range(2)])
ENCODED_IMAGES = [encode_test_image(make_image(seed, 8)) for seed in range(2)]


def scale_pixels(pixels):
    return tf.cast(pixels, tf.float32) / 255


def decode_images(images):
    return tf.map_fn(tf.io.decode_png, images, fn_output_signature=tf.TensorSpec(PIXEL_SHAPE, tf.uint8))


def build_model():
    """Has a nested model, as `model.beside` makes, and two layers that Conv cannot replace."""
    nested_model = keras.Sequential([keras.layers.Conv2D(4, 1, use_bias=False), BatchNorm(scale=False)])
    image = keras.Input(PIXEL_SHAPE)
    x = nested_model(apply_norm_relu(apply_conv(image, 4, stride=2)))
    x = keras.layers.Conv2D(4, 2, dilation_rate=2, use_bias=False)(x)
    x = keras.layers.Dense(4, use_bias=False)(x)  # Its input has rank 4.
    x = keras.layers.GlobalAveragePooling2D()(x)
    x = keras.layers.Dense(8, activation="relu")(x)
    x = keras.layers.Dense(4, use_bias=False)(x)
    model = build_classifier(image, x, 2)
    generator = np.random.default_rng(0)
    for variable in model.weights:
        lower_bound = 0.5 if variable.name == "moving_variance" else -1
        variable.assign(generator.uniform(lower_bound, 1, variable.shape))
    return model


def export_model(model, model_directory):
    preprocessor = SimpleNamespace(
        pixel_shape=PIXEL_SHAPE,
        decode=decode_images,
        center_crop=tf.function(scale_pixels, input_signature=[tf.TensorSpec([None, *PIXEL_SHAPE], tf.uint8)]),
        build_portable_center_crop=lambda: scale_pixels,
    )
    ood_detector = OodDetector(np.zeros(4, np.float32), np.eye(4, dtype=np.float32), 0.5)
    spec = ExportSpec(
        preprocessor,
        PreprocessConfig(size=PIXEL_SHAPE[:2], pad=0),
        ["cat", "dog"],
        Calibration(1.0, np.zeros(2), 0),
        ood_detector,
    )
    export_saved_model(model, spec, model_directory)


def list_executed_ops(function, log_directory):
    with tf.profiler.experimental.Profile(str(log_directory)):
        function()
    (profile_path,) = log_directory.rglob("*.xplane.pb")
    planes = xplane_pb2.XSpace.FromString(profile_path.read_bytes()).planes
    return {event.name.rpartition(":")[2] for plane in planes for event in plane.event_metadata.values()}


def contains_op(op_types, substring):
    return any(substring in op_type for op_type in op_types)


@pytest.fixture(scope="module")
def exported_model(tmp_path_factory):
    model = build_model()
    model_directory = tmp_path_factory.mktemp("model")
    export_model(model, model_directory)
    return SimpleNamespace(
        directory=model_directory,
        classifier=Classifier(model_directory),
        expected_probabilities=tf.nn.softmax(model(scale_pixels(PIXELS))).numpy(),
    )


def test_signature_uses_fused_ops_only_for_several_images(exported_model, tmp_path):
    loaded_model = tf.saved_model.load(str(exported_model.directory))
    signature = loaded_model.signatures["serving_default"]
    single_image_ops = list_executed_ops(partial(signature, tf.constant(ENCODED_IMAGES[:1])), tmp_path / "single")
    batch_ops = list_executed_ops(partial(signature, tf.constant(ENCODED_IMAGES)), tmp_path / "batch")
    assert "Conv" in single_image_ops
    for fused_op in ("FusedConv2D", "FusedMatMul"):
        assert not contains_op(single_image_ops, fused_op)
        assert contains_op(batch_ops, fused_op)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_both_branches_match_the_keras_model(exported_model, batch_size):
    probabilities = exported_model.classifier.compute_probabilities(ENCODED_IMAGES[:batch_size])
    np.testing.assert_allclose(probabilities, exported_model.expected_probabilities[:batch_size], atol=1e-5)


@pytest.mark.parametrize("file_format", CONVERTERS)
def test_converted_model_matches_the_keras_model(exported_model, file_format):
    _, predict_probabilities = CONVERTERS[file_format](exported_model.classifier.from_pixels)
    np.testing.assert_allclose(predict_probabilities(PIXELS[:1]), exported_model.expected_probabilities[:1], atol=1e-5)


def test_classifier_disables_fusion_for_one_image_in_an_export_without_the_branch(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_model, "dispatch_by_batch_size", lambda model, forward, traced, images: traced(images))
    export_model(build_model(), tmp_path / "model")
    classifier = Classifier(tmp_path / "model")
    for method in (classifier.compute_probabilities, classifier.compute_features):
        for batch_size in (2, 1):
            log_directory = tmp_path / f"{method.__name__}-{batch_size}"
            op_types = list_executed_ops(partial(method, ENCODED_IMAGES[:batch_size]), log_directory)
            assert contains_op(op_types, "FusedConv2D") == (batch_size > 1)
