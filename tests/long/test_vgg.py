"""The real VGG-16 weights from Hugging Face. Run with `make long-test`."""

import tarfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.legacy.saving.legacy_h5_format import save_weights_to_hdf5_group
from PIL import Image

from components.candidate.trained_model import TrainedModel
from components.data.images.model_input import to_model_input
from pipeline import load_config
from pipeline.runners.local import create_run, execute_nodes
from tests.helpers import encode_test_image
from trainer_module.input.config import PreprocessConfig
from trainer_module.input.preprocessing import preprocessing_fn
from trainer_module.models.registry import parse_model_config
from trainer_module.models.vgg import load_imagenet_network

IMAGENET_INDEX_BY_CLASS = {"ants": 310, "bees": 309}
DEFAULT_CONFIG = parse_model_config({"kind": "vgg16"})


@pytest.fixture(scope="module")
def vgg():
    return load_imagenet_network(DEFAULT_CONFIG.get_weights_file())


@pytest.fixture(scope="module")
def photos(shared_data):
    """(class name, encoded image) pairs."""
    with tarfile.open(shared_data / "ants-bees.tar.gz") as archive:
        return [
            (member.name.split("/")[-2], to_model_input(archive.extractfile(member).read()))
            for member in archive
            if member.isfile()
        ]


def preprocess_image(encoded_image, model_config):
    custom_config = {
        "preprocess": PreprocessConfig(resize=256, size=224).model_dump(),
        "normalisation": model_config.normalization.model_dump(),
    }
    inputs = {
        "image": np.array([encoded_image], object),
        "pixels": np.zeros((1, 256, 256, 3), np.float32),
        "seed": np.zeros(1, int),
    }
    inputs["pixels"] = preprocessing_fn(inputs, custom_config)["decoded"]
    return preprocessing_fn(inputs, custom_config)["centred"]


def test_imagenet_network_classifies_ants_and_bees(vgg, photos):
    inputs = np.concatenate([preprocess_image(encoded_image, DEFAULT_CONFIG) for _, encoded_image in photos])
    expected_indices = [IMAGENET_INDEX_BY_CLASS[class_name] for class_name, _ in photos]
    accuracy = (vgg.predict(inputs, batch_size=8, verbose=0).argmax(1) == expected_indices).mean()
    print(f"ImageNet top-1 accuracy is {accuracy:.1%} on {len(photos)} photos")
    assert accuracy >= 0.8


def test_head_training_leaves_backbone_bit_identical(vgg, photos, tmp_path):
    data_directory = tmp_path / "data"
    for index, (class_name, encoded_image) in enumerate(photos[::10]):
        (data_directory / class_name).mkdir(parents=True, exist_ok=True)
        (data_directory / class_name / f"{index}.jpg").write_bytes(encoded_image)
    head_phase = load_config(recipe="vgg16-finetune").train.pre_phases[0].model_dump()
    config = load_config(
        recipe="vgg16-finetune",
        train=head_phase | {"pre_phases": []},
        data=data_directory,
        workspace=tmp_path / "workspace",
    )
    config.workspace.mkdir()
    model_path = TrainedModel(execute_nodes(create_run(config), "Trainer").get_output("Trainer", "model")).saved_model
    *backbone_weights, classifier_kernel, _ = tf.saved_model.load(str(model_path)).weights
    for weight, pretrained_weight in zip(backbone_weights, vgg.weights[:-2], strict=True):
        assert np.array_equal(weight.numpy(), pretrained_weight.numpy())
    assert classifier_kernel.numpy().any()  # It is initialized to zeros.


def test_h5_weights_use_keras_preprocessing(vgg, tmp_path):
    weights_path = tmp_path / "vgg.h5"
    with h5py.File(weights_path, "w") as file:
        save_weights_to_hdf5_group(file, vgg)
    model_config = parse_model_config({"kind": "vgg16", "weights": str(weights_path)})
    loaded_network = load_imagenet_network(model_config.get_weights_file())
    assert np.array_equal(loaded_network.get_layer("fc2").kernel.numpy(), vgg.get_layer("fc2").kernel.numpy())

    color = (200, 100, 50)
    expected_pixels = keras.applications.vgg16.preprocess_input(np.full((1, 224, 224, 3), color, np.float32))
    encoded_image = encode_test_image(Image.new("RGB", (256, 256), color))
    assert np.allclose(preprocess_image(encoded_image, model_config), expected_pixels, atol=1e-3)
