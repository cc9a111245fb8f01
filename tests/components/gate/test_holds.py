"""Suspect batches, drift and shortcuts, through the whole gate."""

from dataclasses import replace

import numpy as np
import pytest

from components.gate.config import GateConfig
from components.gate.drift_evidence import explain_by_drift
from components.gate.inputs import ErrorCounts, GateContext, HeldOutImages
from components.gate.label_batches import find_suspect_batches
from components.gate.verdict import compute_verdict
from tests.components.gate.nightly_gate import ImageStream, NightlyGate, SyntheticTask
from tests.components.gate.simulation import build_gate_inputs


def make_held_out_images(error_count, new_group_ids, old_count=70):
    """Returns images of dogs. The champion predicts `cat` for 5 old ones, and for the first `error_count` new ones."""
    is_error = np.r_[np.arange(old_count) < 5, np.arange(len(new_group_ids)) < error_count]
    is_new = np.arange(len(is_error)) >= old_count
    labels = np.full(len(is_error), "dog", object)
    return HeldOutImages(
        paths=np.arange(len(is_error)).astype(str),
        labels=labels,
        group_ids=np.r_[100 + np.arange(old_count), new_group_ids],
        is_new=is_new,
        arrivals=is_new.astype(int),
        is_test=np.ones(len(is_error), bool),
        champion_labels=np.where(is_error, "cat", labels),
        label_probabilities=np.where(is_error, 0.1, 0.9),
        candidate_labels=labels,
    )


@pytest.mark.parametrize(("error_count", "group_count", "is_suspect"), [(12, 20, True), (3, 20, False), (12, 2, False)])
def test_batch_is_suspect_only_with_enough_independent_errors(error_count, group_count, is_suspect):
    images = make_held_out_images(error_count, np.arange(20) * group_count // 20)
    batches = find_suspect_batches(images, 0.05, 0.05)
    assert [(batch.class_name, batch.mask.sum()) for batch in batches] == ([("dog", 20)] if is_suspect else [])


@pytest.mark.parametrize(("error_count", "is_suspect"), [(9, False), (14, True)])
def test_only_a_marginal_alarm_ends_as_clean_batches_arrive(error_count, is_suspect):
    images = make_held_out_images(error_count, np.arange(20))
    assert find_suspect_batches(images, 0.05, 0.05)
    images = make_held_out_images(error_count, np.arange(1000, 1220))
    is_error = (images.champion_labels == "cat") | (np.arange(290) >= 90) & (np.arange(290) % 8 == 0)
    images = replace(
        images,
        arrivals=np.r_[np.zeros(70, int), np.arange(220) // 20 + 1],
        champion_labels=np.where(is_error, "cat", images.labels),
        label_probabilities=np.where(is_error, 0.1, 0.9),
    )
    assert bool(find_suspect_batches(images, 0.05, 0.05)) == is_suspect


def test_release_errors_replace_deleted_old_images():
    images = make_held_out_images(12, np.arange(20), old_count=0)
    assert not find_suspect_batches(images, 0.05, 0.05)
    assert len(find_suspect_batches(replace(images, release_errors={"dog": ErrorCounts(5, 70)}), 0.05, 0.05)) == 1


def create_task(seed, night_count):
    """Returns five classes with 500 test images, and 100 more each night."""
    return SyntheticTask(np.random.default_rng(seed), 500 + 100 * np.arange(night_count + 1), class_count=5)


def mislabel_batch(task, night):
    """Returns the stream in which that night's class0 is labeled class1, and the mask of those images."""
    mask = (task.stream.arrival_nights == night) & (task.label_indices == 0)
    return ImageStream(np.where(mask, "class1", task.stream.labels), task.stream.arrival_nights), mask


@pytest.mark.parametrize("seed", range(3))
def test_mislabeled_batch_is_held_until_corrected(seed):
    task = create_task(seed, 12)
    stream, mislabeled_mask = mislabel_batch(task, 1)
    gate = NightlyGate(stream, task.sample_model(0.85))
    for night in range(1, 12):
        result = gate.submit(task.sample_model(0.85 + 0.005 * night), night)
        assert result.verdict.holds == ["suspect_batch"]
    (finding,) = result.findings
    assert "newly labeled class1, most often predicting class0" in finding.message
    assert mislabeled_mask[np.array(finding.paths, int)].mean() > 0.75
    gate.stream = task.stream
    assert gate.submit(task.sample_model(0.9), 12).verdict.status == "passed"


@pytest.mark.parametrize("seed", range(5))
def test_better_candidate_on_clean_batches_does_not_excuse_a_small_mislabeled_one(seed):
    task = create_task(seed, 8)
    stream, _ = mislabel_batch(task, 1)
    is_mislabeled = task.rng.random(len(stream.labels)) < 0.7
    stream = replace(stream, labels=np.where(is_mislabeled, stream.labels, task.stream.labels))
    gate = NightlyGate(stream, task.sample_model(0.9))
    assert all(gate.submit(task.sample_model(0.97), night).verdict.holds for night in range(1, 9))


def test_label_noise_in_every_class_is_held():
    task = create_task(0, 1)
    is_noisy = (task.stream.arrival_nights == 1) & (task.rng.random(len(task.label_indices)) < 0.2)
    stream = replace(
        task.stream, labels=np.where(is_noisy, task.rng.permutation(task.stream.labels), task.stream.labels)
    )
    verdict = NightlyGate(stream, task.sample_model(0.85)).submit(task.sample_model(0.87), 1).verdict
    assert (verdict.status, verdict.holds) == ("held", ["suspect_batch"])


@pytest.mark.parametrize("seed", range(3))
def test_drift_that_the_candidate_corrects_is_not_held(seed):
    task = create_task(seed, 1)
    champion = task.sample_model(np.where(task.stream.arrival_nights, 0.4, 0.85))
    result = NightlyGate(task.stream, champion).submit(task.sample_model(0.85), 1)
    assert result.verdict.status == "passed"
    assert [finding.kind for finding in result.findings] == ["drift"]
    assert (result.verdict.recent.images, result.verdict.recent.champion) == (100, pytest.approx(0.4, abs=0.12))
    assert result.verdict.reasons[1].startswith("On the most recent test images: accuracy")


def test_drift_that_the_candidate_does_not_correct_is_held():
    task = create_task(0, 1)
    accuracies = np.where(task.stream.arrival_nights, 0.4, 0.85)
    verdict = NightlyGate(task.stream, task.sample_model(accuracies)).submit(task.sample_model(accuracies), 1).verdict
    assert verdict.holds == ["suspect_batch"]


@pytest.mark.parametrize("mislabeled_fraction", [0.6, 1])
def test_mislabeled_batch_is_held_although_the_candidate_recognizes_the_batch(mislabeled_fraction):
    task = create_task(0, 1)
    stream, is_new_class0 = mislabel_batch(task, 1)
    is_mislabeled = task.rng.random(len(is_new_class0)) < mislabeled_fraction
    stream = replace(stream, labels=np.where(is_mislabeled, stream.labels, task.stream.labels))
    accurate_model = task.sample_model(0.95)

    def predict(rows):
        outputs = accurate_model(rows)
        return replace(outputs, predicted_labels=np.where(is_new_class0[rows], "class1", outputs.predicted_labels))

    assert NightlyGate(stream, task.sample_model(0.95)).submit(predict, 1).verdict.holds == ["suspect_batch"]


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize(("other_accuracy", "expected_holds"), [(0.9, ["suspect_batch"]), (0.999, [])])
def test_errors_in_one_class_are_drift_only_if_the_others_changed(class_count, other_accuracy, expected_holds):
    """Foreign images under one label look like the first case. A champion that predicts one class is the second."""
    task = SyntheticTask(np.random.default_rng(0), [500, 700], class_count)
    new_accuracies = np.where(task.label_indices, other_accuracy, 0.2)
    champion = task.sample_model(np.where(task.stream.arrival_nights, new_accuracies, 0.9))
    assert NightlyGate(task.stream, champion).submit(task.sample_model(0.9), 1).verdict.holds == expected_holds


@pytest.mark.parametrize(("champion_accuracy", "is_drift"), [(0.5, True), (0.1, False)], ids=["drift", "swap"])
def test_drift_is_told_from_a_swap_when_the_old_images_are_deleted(champion_accuracy, is_drift):
    task = SyntheticTask(np.random.default_rng(0), [200])
    rows = np.arange(1000)
    champion = task.sample_model(champion_accuracy)(rows)
    images = HeldOutImages(
        paths=rows.astype(str),
        labels=task.stream.labels,
        group_ids=rows,
        is_new=rows >= 0,
        arrivals=np.ones(1000, int),
        is_test=task.stream.is_test,
        champion_labels=champion.predicted_labels,
        label_probabilities=champion.get_label_probabilities(task.stream.labels),
        candidate_labels=task.sample_model(0.92)(rows).predicted_labels,
        release_errors=dict.fromkeys(task.classes, ErrorCounts(10, 100)),
    )
    evidence, batches = explain_by_drift(images, find_suspect_batches(images, 0.05, 0.05), 0.05)
    assert (evidence is not None, not batches) == (is_drift, is_drift)


def test_drift_does_not_excuse_a_mislabeled_batch():
    task = create_task(0, 3)
    stream, _ = mislabel_batch(task, 1)
    champion = task.sample_model(np.where(task.stream.arrival_nights > 1, 0.4, 0.85))
    result = NightlyGate(stream, champion).submit(task.sample_model(0.85), 3)
    assert result.verdict.status == "held"
    assert [finding.kind for finding in result.findings] == ["suspect_batch", "drift"]


@pytest.mark.parametrize(
    ("confounded_accuracy", "confounded_fraction", "is_held"),
    [(0.999, 0.5, True), (0.85, 0.5, False), (0.85, 1, True), (0.85, 0, True)],
)
def test_confounder_holds_unless_shown_harmless(confounded_accuracy, confounded_fraction, is_held):
    task = create_task(0, 0)
    rows = np.arange(600)
    is_confounded = (task.label_indices == 0) & (task.rng.random(len(task.label_indices)) < confounded_fraction)
    candidate = task.sample_model(np.where(is_confounded, confounded_accuracy, 0.88))
    inputs = build_gate_inputs(
        task.stream.labels[rows],
        candidate(rows),
        task.sample_model(0.83)(rows),
        confounder_masks={"camera=B": is_confounded[rows]},
    )
    verdict = compute_verdict(inputs, GateContext(accepted_confounders=("site=C",)), [], GateConfig()).verdict
    assert verdict.status == ("held" if is_held else "passed")
    assert verdict.confounders == (["site=C", "camera=B"] if is_held else ["site=C"])
    assert ("camera=B" in verdict.reasons[0]) == is_held
