"""The default gate on the ways in which a data set changes between runs."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from pipeline import Models, check, load_config, run
from tests.helpers import save_image, write_digit_directories
from trainer_module.errors import ConfigError

CLASSES = ["zero", "one", "two", "three", "four"]
SETTINGS = {"preprocess.size": 8, "train.epochs": 8, "train.learning_rate": 0.003, "data.test_share": 0.4}


def build_config(root, overrides=None):
    directories = {"data": root / "data", "workspace": root / "workspace", "serving_dir": root / "prod"}
    return load_config(None, SETTINGS | (overrides or {}), recipe="dense", **directories)


def run_pipeline(root, overrides=None):
    return run(build_config(root, overrides))


def get_finding(result, kind):
    (finding,) = (finding for finding in result.findings if finding.kind == kind)
    return finding


def call_serving_signature(root, image_files):
    """Returns the labels and probabilities from the latest release's SavedModel, as TensorFlow Serving would."""
    latest_release = max((root / "prod/classifier").glob("[0-9]*"))
    signature = tf.saved_model.load(str(latest_release)).signatures["serving_default"]
    outputs = signature(tf.constant([file.read_bytes() for file in image_files]))
    return [label.decode() for label in outputs["label"].numpy()], outputs["probabilities"].numpy()


def load_models(root):
    return Models(root / "workspace", serving_dir=root / "prod")


def assert_network_was_reused(root):
    first_record, second_record = load_models(root).records().values()
    assert second_record.network_id == first_record.network_id
    assert second_record.training.history == first_record.training.history  # It includes each epoch's duration.


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    root = tmp_path_factory.mktemp("gate")
    write_digit_directories(root / "data", CLASSES, stop=1200)
    result = run_pipeline(root)
    assert (result.status, result.version, result.challengers) == ("promoted", 1, 0)
    return root


@pytest.fixture
def root(first_release, tmp_path):
    """A copy without the workspace, because all the state that the gate needs must be in the serving directory."""
    return shutil.copytree(first_release, tmp_path / "project", ignore=shutil.ignore_patterns("workspace"))


def test_renamed_class_is_released_without_training(root):
    (root / "data/two").rename(root / "data/a pair")
    result = run_pipeline(root, {"data.block_on_drift": ["label"]})
    assert result.status == "promoted"
    assert_network_was_reused(root)
    assert "two to a pair" in get_finding(result, "renamed_class").message
    labels, _ = call_serving_signature(root, sorted(root.glob("data/a pair/*")))
    assert labels.count("a pair") > 100


def test_merged_classes_are_refused_until_mapped_and_give_no_gain(root):
    for file in root.glob("data/two/*"):
        file.rename(root / "data/one" / file.name)
    refused_result = run_pipeline(root)
    assert refused_result.status == "data_refused"
    assert '{"two": "one"}' in " ".join(refused_result.reasons)

    result = run_pipeline(root, {"data.class_map": {"two": "one"}})
    assert result.status != "data_refused"
    assert "better than" not in result.reasons[0]
    assert result.test_accuracy == pytest.approx(result.serving_accuracy, abs=0.03)


def test_swapped_classes_are_held(root):
    for old_name, new_name in (("one", "temporary"), ("two", "one"), ("temporary", "two")):
        (root / "data" / old_name).rename(root / "data" / new_name)
    assert run_pipeline(root).status == "held"


def test_swapped_classes_are_held_when_every_image_is_new(root):
    shutil.rmtree(root / "data")
    write_digit_directories(root / "data", ["zero", "two", "one", "three", "four"], 1200)
    assert run_pipeline(root).status == "held"


def test_scattered_label_corrections_pass_data_check(root):
    for file in sorted(root.glob("data/two/*"))[::25]:
        file.rename(root / "data/one" / file.name)
    assert not any(finding.refuses or "class" in finding.kind for finding in check(build_config(root)).findings)


def test_mislabeled_batch_is_not_released_and_new_class_passes_later(root):
    write_digit_directories(root / "data", ["zero", "one", "three", "three", "four"], 1200, 1400)
    result = run_pipeline(root)
    assert result.status in ("held", "rejected")
    suspect_paths = get_finding(result, "suspect_batch").paths
    assert len(suspect_paths) >= 15
    assert all("three/1" in path for path in suspect_paths)
    assert f'alt="{suspect_paths[0]}"' in Path(result.report).read_text()
    assert "This is comparison 1 " in " ".join(result.reasons)

    # The batch and the comparison count must survive the loss of the workspace, and clean images must not dilute it.
    shutil.rmtree(root / "workspace")
    write_digit_directories(root / "data", CLASSES, 1400)
    findings = [finding for finding in run_pipeline(root).findings if finding.kind == "suspect_batch"]
    assert set(suspect_paths) <= {path for finding in findings for path in finding.paths}

    shutil.rmtree(root / "data")
    write_digit_directories(root / "data", [*CLASSES, "five"], stop=1200)
    result = run_pipeline(root, {"train.learning_rate": 0.0031})
    assert result.status == "promoted"
    assert load_models(root).records()[2].evaluation.verdict.try_number == 3
    assert "Recall of each new class: five" in " ".join(result.reasons)
    assert "The recipe has changed too (train.learning_rate)" in " ".join(result.reasons)


def test_stamped_class_is_held_until_accepted(root):
    for index, file in enumerate(sorted(write_digit_directories(root / "new", CLASSES, 1200).glob("three/*"))):
        pixels = np.array(Image.open(file))
        pixels[:, [0, 7]] = 255 - index
        save_image(Image.fromarray(pixels), root / "data/three/second camera" / file.name)
    result = run_pipeline(root)
    assert result.status == "held"
    assert "shortcut: directory=second camera" in " ".join(result.reasons)
    assert "few or none of four, one, two, zero" in get_finding(result, "confounded").message
    assert load_models(root).promote("that camera sees only threes").evaluation.verdict.confounders == [
        "directory=second camera"
    ]


def test_costs_change_served_labels_but_not_probabilities(root):
    image_files = sorted(root.glob("data/*/*"))
    old_labels, old_probabilities = call_serving_signature(root, image_files)
    result = run_pipeline(root, {"gate.costs": {"one": dict.fromkeys(set(CLASSES) - {"one"}, 30)}})
    assert result.metric == "cost"
    if result.status != "promoted":
        load_models(root).promote("the costs are intended")
    assert_network_was_reused(root)

    labels, probabilities = call_serving_signature(root, image_files)
    assert (probabilities == old_probabilities).all()
    class_scores = probabilities * [30 if name == "one" else 1 for name in sorted(CLASSES)]
    assert labels == [sorted(CLASSES)[index] for index in class_scores.argmax(1)]
    assert labels != old_labels
    predictions = load_models(root).predict(image_files)
    assert [prediction.label for prediction in predictions] == labels
    assert min(prediction.confidence for prediction in predictions) < 0.5
    with pytest.raises(ConfigError, match="gate.costs: there is no class 'won'"):
        run_pipeline(root, {"gate.costs": {"won": {"two": 3}}})


def test_imbalanced_data_selects_balanced_accuracy_for_gate_and_labels(tmp_path):
    write_digit_directories(tmp_path / "data", ["ok"] * 8 + ["defect", "ok"])
    result = run_pipeline(tmp_path, {"train.epochs": 1, "train.learning_rate": 0.001})
    assert (result.status, result.metric) == ("promoted", "balanced-accuracy")
    assert result.weakest_class.recall > 0.7
    labels, probabilities = call_serving_signature(tmp_path, sorted(tmp_path.glob("data/*/*")))
    defect_probabilities = probabilities[:, 0]
    assert defect_probabilities.mean() == pytest.approx(0.1, abs=0.04)
    assert np.mean(np.array(labels) == "defect") > (defect_probabilities > 0.5).mean()
