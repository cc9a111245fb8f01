"""Training on a real Transform graph."""

import itertools
import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from components.candidate.trained_model import TrainedModel
from components.candidate.training import build_training_job
from components.examples import Examples
from pipeline import load_config
from pipeline.runners.local import create_run, execute_nodes
from tests.helpers import (
    ROOT,
    VISIONGATE_EXECUTABLE,
    run_cli,
    run_cli_json,
    write_class_directories,
    write_digit_directories,
)
from trainer_module.config import TrainingSettings
from trainer_module.errors import ConfigError, TrainingDivergedError
from trainer_module.export.inference import Classifier
from trainer_module.export.saved_model import load_warm_start_weights
from trainer_module.fit import fit_model
from trainer_module.input.dataset import generate_augmentation_seeds
from trainer_module.input.preprocessing import Preprocessor
from trainer_module.training import label_scoring, phase_progress, time_budget
from trainer_module.training.checkpoint import Checkpoint
from trainer_module.training.context import TrainingContext
from trainer_module.training.label_scoring import LabelScoreCollector
from trainer_module.training.loop import train_phases

DENSE_MODEL = {"kind": "dense", "units": [16]}
RESNET_MODEL = {"depth": 8}
# Sets the precision, because the default depends on the CPU.
TRAIN_SETTINGS = {"epochs": 1, "learning_rate": 0.002, "batch_size": 32, "precision": "float32"}
PRECISIONS = ["float32", "bfloat16"]
# TensorFlow asks the CPU whether oneDNN supports bfloat16, and aborts if this variable has disabled it.
if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in ("SSE41", "AVX", "AVX2", "AVX2_VNNI"):
    PRECISIONS.remove("bfloat16")


def build_custom_model(input_shape, class_count):
    layers = [keras.layers.Conv2D(4, 3), keras.layers.Flatten(), keras.layers.Dense(class_count)]
    return keras.Sequential([keras.Input(input_shape), *layers])


def run_until_transform(config):
    config.workspace.mkdir()
    run = execute_nodes(create_run(config), "Transform")
    return SimpleNamespace(
        config=config,
        examples=Examples(run.get_output("ImageAudit", "examples")),
        transform_directory=str(run.get_output("Transform", "transform_graph")),
    )


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("dataset")
    data_directory = write_class_directories(root / "data", count=60)
    # TensorFlow treats the brackets in the workspace's name as a glob pattern.
    return run_until_transform(load_config(recipe="resnet20", data=data_directory, workspace=root / "[w]"))


@pytest.fixture(scope="module")
def digit_dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("digits")
    overrides = {"preprocess.size": 8, "preprocess.flip": False, "train.batch_size": 32, "train.epochs": 3}
    data_directory = write_digit_directories(root / "data", list("abcd"), stop=1000)
    return run_until_transform(load_config(None, overrides, recipe="fast", data=data_directory, workspace=root / "w"))


@pytest.fixture(scope="module")
def preprocessor(dataset):
    return Preprocessor.load(dataset.transform_directory)


def build_job(dataset, directory, model=DENSE_MODEL, **train_overrides):
    directory.mkdir(exist_ok=True)
    settings = TrainingSettings(model=model, train=TRAIN_SETTINGS | train_overrides)
    return build_training_job(settings, dataset.examples, dataset.transform_directory, directory / "checkpoints")


def run_training_loop(dataset, directory, model=DENSE_MODEL, **train_overrides):
    """Trains without the calibration and the export of `fit_model`. TensorBoard's logs go to `directory`."""
    context = TrainingContext(build_job(dataset, directory, model, **train_overrides))
    initial_weights = context.model.get_weights()
    collector = LabelScoreCollector(context)
    history, validation_logits, _ = train_phases(context, collector, directory)
    return SimpleNamespace(
        context=context,
        collector=collector,
        history=history,
        validation_logits=validation_logits,
        initial_weights=initial_weights,
        final_weights=context.model.get_weights(),
    )


def load_weights(model_directory):
    return [variable.numpy() for variable in tf.saved_model.load(str(model_directory)).weights]


def compare_weights(first_weights, second_weights):
    """Returns whether each pair of arrays is bit-identical."""
    return [np.array_equal(*pair) for pair in zip(first_weights, second_weights, strict=True)]


def test_augment_varies_by_image_and_epoch_and_is_reproducible(dataset, preprocessor):
    pixels = preprocessor.decode([next(dataset.examples.images("train"))] * 64)
    first_epoch, repeated_epoch, second_epoch = (
        preprocessor.augment(pixels, generate_augmentation_seeds(64, 0, epoch)).numpy() for epoch in (0, 0, 1)
    )
    assert len(np.unique(first_epoch, axis=0)) > 45  # Of 162 possible views.
    np.testing.assert_array_equal(first_epoch, repeated_epoch)
    assert (first_epoch != second_epoch).any(axis=(1, 2, 3)).all()

    center_crop = preprocessor.center_crop(pixels).numpy()[0]
    center_seed = 2 * (4 + 9 * 4)  # Offset 4 of 9 on both axes, without a flip.
    views = preprocessor.augment(pixels[:2], [center_seed, center_seed + 1])
    np.testing.assert_array_equal(views, [center_crop, center_crop[:, ::-1]])


def test_cutout_zeroes_one_square_only_in_training(tmp_path):
    data_directory = write_class_directories(tmp_path / "data", count=20)
    overrides = {"preprocess.cutout": 8}
    config = load_config(None, overrides, recipe="resnet20", data=data_directory, workspace=tmp_path / "workspace")
    dataset = run_until_transform(config)
    preprocessor = Preprocessor.load(dataset.transform_directory)
    pixels = preprocessor.decode([next(dataset.examples.images("train"))] * 64)
    masks = (preprocessor.augment(pixels, generate_augmentation_seeds(64, 0, 0)).numpy() == 0).all(-1)
    assert set(masks.sum((1, 2))) == {64}
    assert set(masks.any(1).sum(1)) == {8}
    assert len(np.unique(masks, axis=0)) > 55
    assert preprocessor.center_crop(pixels).numpy().all()


def test_center_crop_subtracts_the_mean_of_the_training_split(dataset, preprocessor):
    images = preprocessor.center_crop(preprocessor.decode(list(dataset.examples.images("train")))).numpy()
    assert np.abs(images.mean((0, 1, 2), np.float64)).max() < 1e-4


def test_history_and_logs_record_the_learning_rate_of_each_phase(dataset, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    head_phase = {"epochs": 1, "learning_rate": 0.01, "trainable": "head"}
    history = run_training_loop(dataset, tmp_path, pre_phases=[head_phase], epochs=4).history
    expected_rates = pytest.approx([0.01, 0.002, 0.0015, 0.001, 0.0005])
    assert [epoch.learning_rate for epoch in history] == expected_rates
    events = EventAccumulator(str(tmp_path)).Reload().Tensors("learning_rate")
    assert [float(tf.make_ndarray(event.tensor_proto)) for event in events] == expected_rates


@pytest.mark.parametrize("cache_frozen", [True, False])
def test_head_phase_leaves_the_backbone_bit_identical(dataset, tmp_path, cache_frozen):
    result = run_training_loop(dataset, tmp_path, RESNET_MODEL, trainable="head", cache_frozen=cache_frozen)
    is_unchanged = compare_weights(result.initial_weights, result.final_weights)
    assert all(is_unchanged[:-2])
    assert not any(is_unchanged[-2:])


def test_early_stopping_restores_the_best_weights(dataset, tmp_path):
    result = run_training_loop(dataset, tmp_path, epochs=40, early_stopping=2, learning_rate=0.01, label_smoothing=0.1)
    losses = [epoch.validation_loss for epoch in result.history]
    final_loss, _ = result.context.evaluate_validation_logits(result.validation_logits)
    assert len(losses) == np.argmin(losses) + 3
    assert final_loss == pytest.approx(min(losses))


def test_class_weights_bias_the_predictions_of_a_custom_model(dataset, tmp_path):
    model = {"kind": "custom", "builder": f"{__name__}:build_custom_model"}
    job = build_job(dataset, tmp_path, model, epochs=6, learning_rate=0.02, class_weights={"dog": 1e-4})
    fit_model(job, tmp_path / "model", tmp_path)
    probabilities = Classifier(tmp_path / "model").compute_probabilities(dataset.examples.images("train"))
    assert (probabilities.argmax(1) == 0).mean() > 0.8


def test_fit_model_raises_and_exports_nothing_when_the_loss_diverges(dataset, tmp_path):
    with pytest.raises(TrainingDivergedError, match="Lower train.learning_rate"):
        fit_model(build_job(dataset, tmp_path, learning_rate=1e12, epochs=3), tmp_path / "model", tmp_path)
    assert not (tmp_path / "model").exists()


@pytest.fixture(scope="module")
def two_device_models(dataset, tmp_path_factory):
    """A directory with a SavedModel for each of PRECISIONS and for `resnet`, each trained on two logical CPUs."""
    output_directory = tmp_path_factory.mktemp("two-devices")
    train_settings = TRAIN_SETTINGS | {"devices": ["CPU:0", "CPU:1"]}
    settings_by_name = {
        precision: {"model": DENSE_MODEL | {"dropout": 0}, "train": train_settings | {"precision": precision}}
        for precision in PRECISIONS
    }
    settings_by_name["resnet"] = {"model": RESNET_MODEL, "train": train_settings | {"optimizer": {"kind": "adamw"}}}
    arguments = [dataset.examples.folder, dataset.transform_directory, output_directory]
    command = [sys.executable, "-c", TWO_DEVICE_SCRIPT, *arguments, json.dumps(settings_by_name)]
    subprocess.run(command, cwd=ROOT, check=True)
    return output_directory


# Logical devices must be configured before TensorFlow initializes, so this needs a new interpreter.
TWO_DEVICE_SCRIPT = """
import gc, json, pathlib, sys
gc.disable()
from components.candidate.training import build_training_job
from components.examples import Examples
from trainer_module.config import TrainingSettings
from trainer_module.fit import fit_model
import tensorflow as tf

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
examples_directory, transform_directory, output_directory = map(pathlib.Path, sys.argv[1:4])
for name, settings in json.loads(sys.argv[4]).items():
    model_directory = output_directory / name
    examples = Examples(examples_directory)
    job = build_training_job(TrainingSettings(**settings), examples, transform_directory, model_directory)
    fit_model(job, model_directory, output_directory)
"""


# bfloat16 has 8 significant bits, and each device rounds its half of a batch separately.
@pytest.mark.parametrize("precision", PRECISIONS)
def test_two_devices_learn_the_same_weights_as_one(dataset, two_device_models, tmp_path, precision):
    relative_tolerance = {"float32": 1e-4, "bfloat16": 0.05}[precision]
    result = run_training_loop(dataset, tmp_path, DENSE_MODEL | {"dropout": 0}, precision=precision)
    two_device_weights = load_weights(two_device_models / precision)
    for initial, expected, actual in zip(result.initial_weights, result.final_weights, two_device_weights, strict=True):
        assert np.linalg.norm(actual - expected) < relative_tolerance * np.linalg.norm(expected - initial)


def test_resnet_trained_on_two_devices_can_be_loaded(two_device_models):
    assert Classifier(two_device_models / "resnet").classes == ["cat", "dog"]


def test_warm_start_copies_the_weights_and_exports_float32(dataset, two_device_models, tmp_path):
    source_directory = two_device_models / "float32"
    job = build_job(dataset, tmp_path, learning_rate=1e-12, precision=PRECISIONS[-1])
    assert fit_model(job, tmp_path / "model", tmp_path, source_directory).summary.precision == PRECISIONS[-1]
    for expected, actual in zip(load_weights(source_directory), load_weights(tmp_path / "model"), strict=True):
        assert actual.dtype == np.float32
        assert np.allclose(actual, expected)


def test_warm_start_rejects_a_different_architecture(two_device_models):
    with pytest.raises(ConfigError, match="different network"):
        load_warm_start_weights(build_custom_model((32, 32, 3), 2), ["cat", "dog"], two_device_models / "float32")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_fast_recipe_learns_digits(digit_dataset, tmp_path, precision):
    config = digit_dataset.config
    examples = digit_dataset.examples
    settings = config.model_copy(update={"train": config.train.model_copy(update={"precision": precision})})
    job = build_training_job(settings, examples, digit_dataset.transform_directory, tmp_path)
    assert fit_model(job, tmp_path / "model", tmp_path).summary.precision == precision
    classifier = Classifier(tmp_path / "model")
    predictions = np.array(classifier.classes)[classifier.compute_probabilities(examples.images("test")).argmax(1)]
    assert (predictions == examples.columns("test", "label")["label"]).mean() > 0.8  # Chance is 0.25.


def test_run_resumes_after_sigkill_and_ends_with_the_same_weights(project):
    settings = ["train.epochs=4", "train.batch_size=4", "train.schedule.kind=cosine", "train.precision=float32"]
    arguments = ["run", "config.yaml", "--set=gate.min_accuracy=1", *(f"--set={setting}" for setting in settings)]
    trainer_directory = project / "workspace/artifacts/Trainer/model"
    previous_outputs = set(trainer_directory.glob("*"))
    with subprocess.Popen(
        [VISIONGATE_EXECUTABLE, *arguments], cwd=project, stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if "Epoch 2/4" in line)
        process.send_signal(signal.SIGKILL)

    resumed_log = run_cli(*arguments, cwd=project).stderr
    assert "Resuming after epoch 2" in resumed_log
    assert "Epoch 2/4" not in resumed_log
    (output_directory,) = set(trainer_directory.glob("*")) - previous_outputs
    model_directory = TrainedModel(output_directory).saved_model
    resumed_weights = load_weights(model_directory)

    (output_directory / ".finished").unlink()
    assert "Epoch 1/4" in run_cli(*arguments, cwd=project).stderr
    assert all(compare_weights(resumed_weights, load_weights(model_directory)))


@pytest.mark.parametrize("max_small_dataset_images", [0, 10_000], ids=["logit snapshots", "feature snapshot"])
def test_label_scores_are_identical_after_a_resume(dataset, tmp_path, monkeypatch, max_small_dataset_images):
    monkeypatch.setattr(label_scoring, "_MAX_SMALL_DATASET_IMAGES", max_small_dataset_images)
    monkeypatch.setattr(label_scoring, "_MIN_EPOCHS_FOR_SNAPSHOTS", 6)
    save_checkpoint = Checkpoint.save

    def save_until_epoch_2(checkpoint, history, best_weights):
        if len(history) <= 2:
            save_checkpoint(checkpoint, history, best_weights)

    def train_and_score_labels():
        result = run_training_loop(dataset, tmp_path, epochs=6)
        return result.history, result.collector.compute_label_scores(result.validation_logits)

    monkeypatch.setattr(Checkpoint, "save", save_until_epoch_2)
    uninterrupted_history, uninterrupted_scores = train_and_score_labels()
    resumed_history, resumed_scores = train_and_score_labels()
    assert resumed_history[:2] == uninterrupted_history[:2]  # Includes the durations, so these were restored.
    np.testing.assert_array_equal(resumed_scores, uninterrupted_scores)


def test_schedule_follows_elapsed_time_under_a_time_limit(dataset, tmp_path, monkeypatch):
    clock = itertools.count(step=0.25)  # Advances only when it is read.
    for module in (time_budget, phase_progress):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=clock.__next__))
    history = run_training_loop(dataset, tmp_path, time_limit=20, epochs=1).history
    learning_rates = [epoch.learning_rate for epoch in history]
    assert len(learning_rates) > 5
    assert learning_rates == sorted(learning_rates, reverse=True)
    assert learning_rates[0] > 0.0019
    assert learning_rates[-1] < 0.0004
    assert 17 < next(clock) < 21


def test_sweep_gates_only_the_winner_and_find_lr_suggests_a_rate(project):
    result = run_cli_json("sweep", "config.yaml", "--vary", "train.learning_rate=1e-6,0.005", cwd=project)
    assert (result["winner"], result["status"], result["version"], result["challengers"]) == ("0.005", "promoted", 2, 1)
    assert len(list(project.glob("workspace/runs/*/sweep.png"))) == 1
    assert 3e-4 < run_cli_json("find-lr", "config.yaml", "--steps", "60", cwd=project)["learning_rate"] < 3e-2


def test_schedules_command_prints_and_plots_the_rates(tmp_path):
    result = run_cli_json("schedules", "--recipe", "decay-study", cwd=tmp_path)
    assert result["rates"]["step"][13:15] == pytest.approx([0.1, 0.025])
    assert (tmp_path / result["plot"]).read_bytes().startswith(b"\x89PNG")
