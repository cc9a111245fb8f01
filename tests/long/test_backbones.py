"""Each backbone's real weights, compared with its PyTorch reference implementation. Run with `make long-test`."""

import io
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from components.storage.checksums import compute_checksum
from pipeline import Models, load_config, run
from tests.helpers import write_class_directories
from trainer_module.errors import VisiongateError
from trainer_module.export.converters import CONVERTERS
from trainer_module.models.backbones import BACKBONES, find_family_kind
from trainer_module.models.base import ModelInputSpec
from trainer_module.models.hub import download_optional_file
from trainer_module.models.registry import parse_model_config
from trainer_module.models.weights_config import read_image_size, read_normalization

REFERENCE_SCRIPT = """
import sys, numpy, torch
repository, commit, array_path = sys.argv[1:]
pixels = torch.from_numpy(numpy.load(array_path)).permute(0, 3, 1, 2)
with torch.no_grad():
    if not repository.startswith("timm/"):
        import transformers
        model = transformers.AutoModel.from_pretrained(repository, revision=commit)
        options = {"interpolate_pos_encoding": True} if "vit" in repository else {}
        hidden_states = model(pixels, output_hidden_states=True, **options).hidden_states
        block_outputs = [model.layernorm(tokens) for tokens in hidden_states[-4:]]
        patch_tokens = block_outputs[-1][:, 1 + getattr(model.config, "num_register_tokens", 0):]
        features = torch.cat([*(tokens[:, 0] for tokens in block_outputs), patch_tokens.mean(1)], 1)
    elif "vit" in repository:
        import timm
        model = timm.create_model(f"hf-hub:{repository}@{commit}", pretrained=True).eval()
        outputs = model.get_intermediate_layers(pixels, 4, return_prefix_tokens=True, norm=True)
        features = torch.cat([*(prefix[:, 0] for _, prefix in outputs), outputs[-1][0].mean(1)], 1)
    else:
        import timm
        model = timm.create_model(f"hf-hub:{repository}@{commit}", pretrained=True).eval()
        features = model.forward_head(model.forward_features(pixels), pre_logits=True)
numpy.save(array_path, features.numpy())
"""


@pytest.fixture(scope="module")
def pytorch_interpreter(request):
    """The Python of a separate virtual environment, because PyTorch's dependencies could conflict with TFX's."""
    venv_directory = request.config.cache.mkdir("pytorch")
    uv_path = Path(sys.executable).with_name("uv")
    subprocess.run([uv_path, "venv", "-q", "--allow-existing", "--python", sys.executable, venv_directory], check=True)
    subprocess.run([uv_path, "pip", "install", "-q", "-p", venv_directory, "timm", "transformers"], check=True)
    return venv_directory / "bin/python"


@pytest.fixture(scope="module")
def photos(shared_data):
    with tarfile.open(shared_data / "ants-bees.tar.gz") as tar:
        encoded_images = [tar.extractfile(member).read() for member in tar if member.name.endswith(".jpg")]
    return [Image.open(io.BytesIO(encoded_image)).convert("RGB") for encoded_image in encoded_images[::50]]


@pytest.mark.parametrize(
    ("weights", "shape"),
    [
        *((backbone.repository, (backbone.size,) * 2) for backbone in BACKBONES.values()),
        ("google/vit-base-patch16-224", (224, 224)),
        ("facebook/dinov2-with-registers-small", (112, 252)),
        ("timm/convnext_atto.d2_in1k", (160, 320)),
    ],
)
def test_features_match_pytorch_reference(weights, shape, photos, pytorch_interpreter, tmp_path):
    import keras

    model_config = parse_model_config({"kind": find_family_kind(weights), "weights": weights}).pin_weights()
    pixels = np.stack([photo.resize(shape[::-1]) for photo in photos])
    pixels = ((pixels - model_config.normalization.mean) / model_config.normalization.deviation).astype(np.float32)
    array_path = tmp_path / "pixels.npy"
    np.save(array_path, pixels)
    subprocess.run(
        [pytorch_interpreter, "-c", REFERENCE_SCRIPT, *model_config.weights.split("@"), array_path], check=True
    )

    model = model_config.build_model(ModelInputSpec(pixels.shape[1:], 2, lambda: pixels))
    features = np.asarray(keras.Model(model.inputs[0], model.layers[-1].input)(pixels))
    reference_features = np.load(array_path)
    norm_products = np.linalg.norm(features, axis=1) * np.linalg.norm(reference_features, axis=1)
    similarities = (features * reference_features).sum(1) / norm_products
    print(f"{weights}: the minimum cosine similarity over {len(photos)} photos is {similarities.min():.7f}")
    assert similarities.min() >= 0.999


@pytest.mark.parametrize("kind", BACKBONES)
def test_default_normalization_matches_repository_config(kind):
    model_config = parse_model_config({"kind": kind}).pin_weights()
    assert read_normalization(partial(download_optional_file, model_config.weights)) == model_config.normalization


@pytest.mark.parametrize("kind", [kind for kind, backbone in BACKBONES.items() if backbone.has_variable_size])
def test_default_size_matches_repository_config(kind):
    model_config = parse_model_config({"kind": kind}).pin_weights()
    assert read_image_size(partial(download_optional_file, model_config.weights)) == BACKBONES[kind].size


@pytest.mark.parametrize("kind", ["convnext", "efficientnet", "vit", "dinov2-base", "dinov2-with-registers"])
def test_backbone_is_fine_tuned_resumed_and_exported(kind, tmp_path, monkeypatch):
    write_class_directories(tmp_path / "data", count=12)
    overrides = {"model.kind": kind, "preprocess.size": 56 if "dinov2" in kind else 64, "gate.min_accuracy": 0}
    overrides |= {"train.epochs": 2, "train.pre_phases": [], "preprocess.augment.rotation_degrees": 20}
    weights_digests = []
    for name in ("uninterrupted", "resumed"):
        config = load_config(
            None, overrides, recipe="photos-accurate", data=tmp_path / "data", workspace=tmp_path / name
        )
        if name == "resumed":
            with monkeypatch.context() as patch, pytest.raises(VisiongateError, match="interrupted"):
                patch.setattr("trainer_module.training.loop._write_epoch_scalars", interrupt_training)
                run(config)
            assert list(config.workspace.glob("checkpoints/*/phase-0.npz"))
        run(config)
        (graph_file,) = config.workspace.glob("artifacts/Trainer/model/*/*/saved_model.pb")
        weights_digests.append(compute_checksum(graph_file.with_name("variables") / "variables.index"))
    assert weights_digests[0] == weights_digests[1]

    models = Models(config.workspace)
    if not list(config.registry.glob("[0-9]*")):  # The labels are random, so the gate rejects most models.
        models.promote("For the export")
    (prediction,) = models.predict(tmp_path / "data/cat/0.png", heatmaps=True)
    assert np.ptp(prediction.heatmap) > 0.5
    for file_format in CONVERTERS:
        assert models.export(file_format, tmp_path / file_format) < 1e-3


def interrupt_training(*_):
    raise VisiongateError("Training was interrupted.")


@pytest.mark.parametrize("kind", ["dinov2-small", "mobilenetv3", "resnet18", "vgg16", "preact-resnet", "dense"])
def test_converted_model_matches_keras(kind):
    import tensorflow as tf

    image_size = BACKBONES[kind].size if kind in BACKBONES else 32
    pixels = np.random.default_rng(0).normal(size=(2, image_size, image_size, 3)).astype(np.float32)
    model = parse_model_config({"kind": kind}).build_model(ModelInputSpec(pixels.shape[1:], 3, lambda: pixels))
    feature_model = type(model)(model.inputs[0], model.layers[-1].input)
    concrete_function = tf.function(lambda x: feature_model(x)).get_concrete_function(
        tf.TensorSpec([None, image_size, image_size, 3])
    )
    for convert_model in CONVERTERS.values():
        _, run_converted_model = convert_model(SimpleNamespace(concrete_functions=[concrete_function]))
        np.testing.assert_allclose(run_converted_model(pixels), feature_model(pixels), rtol=1e-2, atol=1e-2)
