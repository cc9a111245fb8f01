"""The photo recipes and their caches, on a small DINOv2 transformer with random weights."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from components.candidate.training import build_training_job
from components.data.images.codec import to_downscaled_bmp
from components.examples import Examples
from components.storage.workspace import Workspace
from pipeline import Models, load_config, run
from pipeline.config.overrides import load_overrides
from pipeline.runners.kubeflow.compiler import compile_spec
from pipeline.runners.local import create_run, execute_nodes
from pipeline.runners.tuning import run_sweep
from tests.helpers import make_image, run_cli, save_image
from tests.random_weights import write_dinov2_weights
from trainer_module.export.inference import Classifier
from trainer_module.fit import fit_model
from trainer_module.input.dataset import DecodedSplit
from trainer_module.models.backbones import TORCHVISION
from trainer_module.training.context import TrainingContext
from trainer_module.training.label_scoring import LabelScoreCollector
from trainer_module.training.loop import train_phases

SPLIT_CYCLE = ["train", "train", "train", "val", "test"]
SAVED_MODEL_PATTERN = "artifacts/Trainer/model/*/*/saved_model.pb"


def write_photos(data_directory, indices):
    """Each photo's class is visible only outside its center square."""
    for index in indices:
        class_name = ["red", "blue"][index % 2]
        photo = Image.new("RGB", (384, 128), class_name)
        photo.paste(make_image(index, 128), (128, 0))
        save_image(photo, data_directory / SPLIT_CYCLE[index % 5] / class_name / f"{index}.png")


def build_config(root, overrides=None, recipe="photos", workspace_name="workspace"):
    defaults = {"model.weights": str(root / "model.safetensors"), "preprocess.size": 42, "train.batch_size": 8}
    defaults |= {"gate.min_accuracy": 0, "prune": False}
    overrides = defaults | (overrides or {})
    return load_config(None, overrides, recipe=recipe, data=root / "data", workspace=root / workspace_name)


def build_job(first_release, settings, output_directory):
    """Returns a job on the first release's data and Transform graph, with its caches in `output_directory`."""
    return build_training_job(
        settings,
        first_release.examples,
        first_release.transform_directory,
        output_directory / "checkpoints",
        output_directory / "caches",
    )


def load_weights(model_directory):
    return [variable.numpy() for variable in tf.saved_model.load(str(model_directory)).weights]


def compare_weights(first_weights, second_weights):
    """Returns whether each pair of arrays is bit-identical."""
    return [np.array_equal(*pair) for pair in zip(first_weights, second_weights, strict=True)]


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    write_dinov2_weights(root / "model.safetensors")
    (root / "preprocessor_config.json").write_text('{"image_mean": 0.5, "image_std": 0.25}')
    write_photos(root / "data", range(100))
    config = build_config(root)
    result = run(config)
    (graph_path,) = config.workspace.glob(SAVED_MODEL_PATTERN)
    (examples_directory,) = config.workspace.glob("artifacts/ImageAudit/examples/[!.]*")
    (transform_directory,) = config.workspace.glob("artifacts/Transform/transform_graph/[!.]*")
    return SimpleNamespace(
        root=root,
        workspace=config.workspace,
        result=result,
        model_directory=graph_path.parent,
        examples=Examples(examples_directory),
        transform_directory=transform_directory,
    )


def test_photos_recipe_uses_the_entire_image(first_release):
    assert first_release.result.status == "promoted"
    assert first_release.result.test_accuracy == 1
    classifier = Classifier(first_release.model_directory)
    paths = [first_release.root / "data/train" / name for name in ("red/0.png", "blue/1.png")]
    probabilities = classifier.compute_probabilities([to_downscaled_bmp(path.read_bytes(), 42) for path in paths])
    assert [classifier.classes[index] for index in probabilities.argmax(1)] == ["red", "blue"]


def test_export_uses_the_normalization_of_the_weights_config_file(first_release):
    serialized_graph = (first_release.model_directory / "saved_model.pb").read_bytes()
    assert np.full(3, 127.5, np.float32).tobytes() in serialized_graph
    assert np.array(TORCHVISION.mean, np.float32).tobytes() not in serialized_graph


@pytest.mark.parametrize("file_format", ["onnx", "litert"])
def test_converted_transformer_matches_the_saved_model(first_release, tmp_path, file_format):
    assert Models(first_release.workspace, name="classifier").export(file_format, tmp_path / "model") < 1e-4


def test_feature_cache_is_not_shared_between_weights_or_preprocessing(first_release, tmp_path):
    root = first_release.root
    other_weights = write_dinov2_weights(root / "other.safetensors", seed=1)
    images = [next(first_release.examples.images("train"))]
    cache_counts = []
    for overrides in ({}, {}, {"model.weights": other_weights}, {"preprocess.fit": "pad"}):
        TrainingContext(build_job(first_release, build_config(root, overrides), tmp_path)).cache_features(images)
        cache_counts.append(len(list(tmp_path.glob("caches/features-*"))))
    assert cache_counts == [1, 1, 2, 3]


def test_fine_tuning_changes_only_the_top_layers(first_release, tmp_path):
    settings = build_config(first_release.root, {"train.epochs": 1, "preprocess.pad": 2}, "photos-accurate")
    context = TrainingContext(build_job(first_release, settings, tmp_path))
    initial_weights = context.model.get_weights()
    train_phases(context, LabelScoreCollector(context), tmp_path)
    is_unchanged = compare_weights(initial_weights, context.model.get_weights())
    assert all(is_unchanged[:21])  # The embedding has 3 weights, and a block has 18.
    assert not any(is_unchanged[21:25])


def test_head_is_trained_under_the_shortest_time_limit(first_release, tmp_path):
    settings = build_config(first_release.root, {"train.time_limit": 0.01})
    result = fit_model(build_job(first_release, settings, tmp_path), tmp_path / "model", tmp_path)
    assert result.summary.validation_accuracy == 1
    assert len(result.label_scores) == 0


def test_incremental_run_decodes_only_new_images_and_matches_a_fresh_workspace(first_release, monkeypatch):
    root = first_release.root
    write_photos(root / "data", range(100, 120))
    decoded_images = []
    decode_images = DecodedSplit.decode_images

    def record_and_decode(split, images):
        decoded_images.extend(images)
        return decode_images(split, images)

    monkeypatch.setattr(DecodedSplit, "decode_images", record_and_decode)
    counts = run(build_config(root)).counts
    new_image_count = sum(counts[split] - first_release.result.counts[split] for split in ("train", "validation"))
    assert len(decoded_images) == new_image_count + 6  # The report shows the augmentation of the first six.

    model_directories = {path.parent for path in first_release.workspace.glob(SAVED_MODEL_PATTERN)}
    (incremental_model,) = model_directories - {first_release.model_directory}
    fresh_config = build_config(root, workspace_name="fresh")
    fresh_config.workspace.mkdir()
    execute_nodes(create_run(fresh_config), "Trainer")
    (fresh_graph_path,) = fresh_config.workspace.glob(SAVED_MODEL_PATTERN)
    assert all(compare_weights(load_weights(incremental_model), load_weights(fresh_graph_path.parent)))


def test_clean_removes_only_expired_decode_cache_files(first_release):
    cache_paths = sorted(Workspace(first_release.workspace).caches.glob("decoded-*/*/*"))
    os.utime(cache_paths[0], (0, 0))
    run_cli("clean", "--workspace", first_release.workspace)
    assert [path.exists() for path in cache_paths] == [False] + [True] * (len(cache_paths) - 1)


@pytest.mark.parametrize("weights_name", ["team/model", "/mnt/visiongate/model.safetensors"])
def test_compile_spec_does_not_need_the_weights(weights_name, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("Unexpected download"))
    model = {"kind": "dinov2-small", "weights": weights_name, "beside": "resnet18"}
    compile_spec(load_overrides(None, [("recipe", "photos"), ("model", model)]), "image", tmp_path / "pipeline.yaml")
    assert weights_name in (tmp_path / "pipeline.yaml").read_text()


def test_sweep_of_heads_is_ranked_on_cluster_folds(first_release):
    configs = {str(rate): build_config(first_release.root, {"train.learning_rate": rate}) for rate in (1e-9, 1e-2)}
    sweep_result = run_sweep(configs)
    cluster_losses = {variant.name: variant.cluster_loss for variant in sweep_result.variants}
    assert cluster_losses["0.01"] < cluster_losses["1e-09"]
    assert sweep_result.winner == "0.01"
