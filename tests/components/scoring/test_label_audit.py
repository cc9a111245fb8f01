"""Which splits the label audit ranks, on simulated models."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from components.scoring.label_audit import SUSPECT_LABELS_FILE_NAME, audit_labels, estimate_precision
from trainer_module.postprocessing.label_scores import LABEL_SCORE_DTYPE, compute_label_scores


def simulate_split(name, row_count, class_count, accuracy, noise_rate=0.0, class_frequencies=None):
    """Returns a table of images and a model's probabilities. Its errors are independent of the wrong labels."""
    rng = np.random.default_rng(list(name.encode()))
    true_labels = rng.choice(class_count, row_count, p=class_frequencies)

    def corrupt_labels(rate):
        wrong_labels = (true_labels + rng.integers(1, class_count, row_count)) % class_count
        return np.where(rng.random(row_count) < rate, wrong_labels, true_labels)

    labels = corrupt_labels(noise_rate)
    predicted_labels = corrupt_labels(1 - accuracy)
    logits = np.zeros((row_count, class_count))
    logits[np.arange(row_count), predicted_labels] = rng.uniform(0, np.where(predicted_labels == true_labels, 10, 5))
    paths = [f"{name}/{index}.png" for index in range(row_count)]
    table = pd.DataFrame({"path": paths, "label": labels.astype(str), "true_label": true_labels.astype(str)})
    return table, softmax(logits, axis=1)


def run_label_audit(output_directory, **splits):
    """Returns the findings by kind, and the rows of the CSV file with their true classes."""
    test_table, test_probabilities = splits["test"]
    classes = [str(index) for index in range(test_probabilities.shape[1])]
    examples = SimpleNamespace(columns=lambda split, *names: splits[split][0][list(names)])
    predictions = SimpleNamespace(
        read_metadata=lambda: SimpleNamespace(classes=classes),
        read_rows=lambda: test_table,
        read_probabilities=lambda: test_probabilities,
    )
    training_label_scores = [
        compute_label_scores(probabilities, table["label"].to_numpy(int))
        for name, (table, probabilities) in splits.items()
        if name != "test"
    ]
    training_label_scores = np.concatenate([np.zeros(0, LABEL_SCORE_DTYPE), *training_label_scores])
    findings = audit_labels(examples, training_label_scores, predictions, output_directory)
    suspects = pd.read_csv(output_directory / SUSPECT_LABELS_FILE_NAME, dtype=str)
    ground_truth = pd.concat(table[["path", "true_label"]] for table, _ in splits.values())
    return {finding.kind: finding for finding in findings}, suspects.merge(ground_truth, on="path")


def test_split_with_inaccurate_model_is_excluded_and_reported(tmp_path):
    """The model scores 97.6% on validation and 33% on test, as on 31 cartons with other backgrounds in test."""
    findings, suspects = run_label_audit(
        tmp_path,
        train=simulate_split("train", 780, 31, accuracy=0.976, noise_rate=0.02),
        validation=simulate_split("validation", 85, 31, accuracy=0.976),
        test=simulate_split("test", 780, 31, accuracy=0.33),
    )
    assert "train" in set(suspects["split"])
    assert "test" not in set(suspects["split"])
    assert list(suspects["path"]) == findings["suspect_label"].paths
    assert "of the train and validation images" in findings["suspect_label"].message
    assert "labels in: test (it agrees with 3" in findings["unranked_labels"].message


@pytest.mark.parametrize("class_count", [2, 3, 10, 100])
def test_random_model_yields_no_suspects(tmp_path, class_count):
    split = simulate_split("test", 300, class_count, accuracy=1 / class_count, noise_rate=0.02)
    findings, suspects = run_label_audit(tmp_path, test=split)
    assert suspects.empty
    assert list(findings) == ["unranked_labels"]


def test_majority_class_model_yields_no_suspects(tmp_path):
    table, _ = simulate_split("test", 1000, 2, accuracy=1, class_frequencies=[0.97, 0.03])
    findings, suspects = run_label_audit(tmp_path, test=(table, np.tile([0.97, 0.03], (1000, 1))))
    assert suspects.empty
    assert list(findings) == ["unranked_labels"]


@pytest.mark.parametrize("class_count", [2, 10, 100])
def test_noisy_labels_are_ranked_by_moderately_accurate_model(tmp_path, class_count):
    """The model is 82% accurate and 17% of the labels are wrong, as in CIFAR-10N."""
    row_counts = {"train": 5000, "validation": 500, "test": 1000}
    splits = {name: simulate_split(name, count, class_count, 0.82, 0.17) for name, count in row_counts.items()}
    findings, suspects = run_label_audit(tmp_path, **splits)
    assert list(findings) == ["suspect_label"]
    assert set(suspects["split"]) == set(row_counts)
    assert (suspects["suggested"] == suspects["true_label"]).mean() > 0.4


def test_class_unknown_to_model_does_not_lower_its_precision(tmp_path):
    table, probabilities = simulate_split("test", 1000, 10, accuracy=0.98, noise_rate=0.05)
    table.loc[:600, "label"] = "new"
    findings, _ = run_label_audit(tmp_path, test=(table, probabilities))
    assert list(findings) == ["suspect_label"]


@pytest.mark.parametrize("class_count", [2, 10, 100])
@pytest.mark.parametrize("accuracy", [0.6, 0.75, 0.9])
def test_estimated_precision_matches_simulation(class_count, accuracy):
    table, probabilities = simulate_split("test", 20_000, class_count, accuracy, noise_rate=0.25)
    predicted_labels = probabilities.argmax(1).astype(str)
    expected = (predicted_labels == table["true_label"])[predicted_labels != table["label"]].mean()
    estimate = estimate_precision(table["label"].to_numpy(), predicted_labels, class_count)
    assert estimate == pytest.approx(expected, abs=0.03)
