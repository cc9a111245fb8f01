"""What the gate releases over many nights."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from components.gate.config import GateConfig
from components.gate.inputs import GateContext
from components.gate.sample import Sample
from components.gate.schemas import Evaluation
from components.gate.staleness import describe_stale_champion
from components.gate.subgroups import select_recent_images
from components.gate.verdict import compute_verdict
from tests.components.gate.nightly_gate import NightlyGate, SyntheticTask
from tests.components.gate.simulation import SimulatedTestSet
from tests.helpers import make_metrics

NOW = datetime(2027, 1, 31, tzinfo=UTC)


def run_gate(inputs, config=None, **context_fields):
    return compute_verdict(inputs, GateContext(**context_fields), [], GateConfig(**config or {})).verdict


def make_inputs(image_count, candidate_accuracy=0.85, champion_accuracy=0.85):
    test_set = SimulatedTestSet(np.random.default_rng(0), image_count)
    champion = test_set.sample_model(champion_accuracy) if champion_accuracy else None
    return test_set.build_inputs(test_set.sample_model(candidate_accuracy), champion)


def change_temperature(model, inverse_temperature):
    scores = model.probabilities**inverse_temperature
    return replace(model, probabilities=scores / scores.sum(1, keepdims=True))


@pytest.mark.parametrize("rule", ["auto", "not-worse"])
def test_non_inferiority_does_not_get_harder_with_each_comparison(rule):
    assert run_gate(make_inputs(3000), {"rule": rule}, try_number=300).status == "passed"


@pytest.mark.parametrize(
    ("has_new_data", "expected"), [(False, ("inconclusive", "better")), (True, ("passed", "no-worse"))]
)
def test_changed_recipe_must_be_better_only_on_unchanged_data(has_new_data, expected):
    verdict = run_gate(make_inputs(3000), config_changes=("train.epochs",), has_new_training_data=has_new_data)
    assert (verdict.status, verdict.standard) == expected


def test_small_losses_on_one_class_do_not_accumulate():
    task = SyntheticTask(np.random.default_rng(0), [2000], class_count=5)
    recalls = np.linspace(0.83, 0.53, 16)
    models = [task.sample_model(np.where(task.label_indices, 0.83 + (0.83 - recall) / 3, recall)) for recall in recalls]
    gate = NightlyGate(task.stream, models[0])
    verdicts = [gate.submit(model, 0).verdict for model in models[1:]]
    assert 0.72 <= recalls[models.index(gate.champion)] < 0.83
    assert any("class class0 than the best earlier releases" in verdict.reasons[0] for verdict in verdicts)


def test_equal_models_are_seldom_rejected_for_a_lucky_earlier_release():
    task = SyntheticTask(np.random.default_rng(0), [1500], class_count=10)
    gate = NightlyGate(task.stream, task.sample_model(0.85))
    reasons = [gate.submit(task.sample_model(0.85), 0).verdict.reasons[0] for _ in range(40)]
    assert sum("points worse on" in reason for reason in reasons) <= 4


def test_loss_on_the_newest_images_rejects_the_candidate():
    rejection_count = 0
    for seed in range(10):
        task = SyntheticTask(np.random.default_rng(seed), [1960, 2000])
        gate = NightlyGate(task.stream, task.sample_model(0.85))
        verdict = gate.submit(task.sample_model(0.85 - 0.3 * task.stream.arrival_nights), 1).verdict
        rejection_count += verdict.status == "rejected" and "recent images" in verdict.reasons[0]
    assert rejection_count >= 9


@pytest.mark.parametrize(
    ("batch_sizes", "expected_count"),
    [([500], 500), ([30, 5], 5), ([500, 100, 5], 5), ([500, *[15] * 9], 45), ([500, 20, 300], 300)],
)
def test_recent_images_are_whole_batches(batch_sizes, expected_count):
    arrivals = np.repeat(np.arange(len(batch_sizes)), batch_sizes)
    recent_mask = select_recent_images(arrivals, np.arange(len(arrivals)))
    assert np.flatnonzero(recent_mask).tolist() == list(range(len(arrivals)))[-expected_count:]


def test_first_model_spends_alpha_over_its_tries():
    inputs = make_inputs(200, candidate_accuracy=0.58, champion_accuracy=None)
    assert run_gate(inputs, is_calibrated=False).status == "passed"
    assert run_gate(inputs, is_calibrated=False, try_number=30).status == "inconclusive"


def test_first_model_must_recognize_every_class():
    task = SyntheticTask(np.random.default_rng(0), [500], class_count=5)
    model = task.sample_model(np.where(task.label_indices == 3, 1e-9, 0.9))
    verdict = NightlyGate(task.stream, None).submit(model, 0).verdict
    assert verdict.status == "rejected"
    assert verdict.reasons[0].endswith("these classes: class3.")
    assert "The weakest class is class3, with a recall of 0.0%" in " ".join(verdict.reasons)


@pytest.mark.parametrize(("image_count", "is_reported"), [(20, True), (4000, False)])
def test_threshold_met_on_few_images_is_reported(image_count, is_reported):
    verdict = run_gate(make_inputs(image_count, 0.97, None), {"min_class_recall": 0.9})
    assert verdict.status == "passed"
    assert ("on 10 images, so it may be as low as" in " ".join(verdict.reasons)) == is_reported


@pytest.mark.parametrize("champion_accuracy", [None, 0.85])
@pytest.mark.parametrize(("inverse_temperature", "expected"), [(0.2, "rejected"), (1.5, "passed"), (20, "rejected")])
def test_badly_calibrated_candidate_is_rejected(champion_accuracy, inverse_temperature, expected):
    inputs = make_inputs(3000, 0.85, champion_accuracy)
    inputs = replace(inputs, candidate=change_temperature(inputs.candidate, inverse_temperature))
    assert run_gate(inputs).status == expected
    assert run_gate(inputs, {"max_calibration_error": 0.9}).status == "passed"


def test_miscalibration_that_the_champion_shares_is_no_regression():
    inputs = make_inputs(3000)
    candidate, champion = (change_temperature(model, 0.2) for model in (inputs.candidate, inputs.champion))
    assert run_gate(replace(inputs, candidate=candidate, champion=champion)).status == "passed"


def test_duplicates_are_all_scored_but_count_as_one_image():
    inputs = make_inputs(300, 0.87)
    is_wrong = inputs.candidate.predicted_labels != inputs.labels
    rows = np.repeat(np.arange(300), np.where(is_wrong, 6, 1))

    def repeat_rows(model):
        return replace(model, predicted_labels=model.predicted_labels[rows], probabilities=model.probabilities[rows])

    repeated_inputs = replace(
        inputs,
        labels=inputs.labels[rows],
        candidate=repeat_rows(inputs.candidate),
        champion=repeat_rows(inputs.champion),
        usable_mask=inputs.usable_mask[rows],
        sample=Sample(rows, 1 / np.bincount(rows)[rows]),
        arrivals=inputs.arrivals[rows],
    )
    expected, actual = run_gate(inputs), run_gate(repeated_inputs)
    assert (actual.overall.images, actual.overall.group_count) == (len(rows), 300)
    assert (actual.status, actual.score) == (expected.status, pytest.approx(expected.score))
    assert actual.overall.low == pytest.approx(expected.overall.low, abs=0.01)
    assert actual.brier.candidate == pytest.approx(expected.brier.candidate, abs=0.002)


@pytest.mark.parametrize(
    ("day_count", "try_number", "candidate_accuracy", "expected_text"),
    [(30, 1, 0.9, "for 30 days"), (0, 14, 0.9, "in 14 comparisons"), (13, 13, 0.9, None), (30, 30, 0.84, None)],
)
def test_stale_champion_is_reported_only_if_old_and_behind(day_count, try_number, candidate_accuracy, expected_text):
    evaluation = Evaluation(
        metrics=make_metrics(),
        verdict=run_gate(make_inputs(1000, candidate_accuracy), try_number=try_number),
        champion_version=1,
        champion_released=NOW - timedelta(days=day_count),
        challengers=1,
    )
    warning = describe_stale_champion(evaluation, 0.05, NOW)
    assert warning.startswith(f"Nothing has been released {expected_text}") if expected_text else warning is None


def test_stale_warning_does_not_cite_scores_on_suspect_labels():
    verdict = run_gate(make_inputs(1000, 0.9), try_number=20).model_copy(update={"holds": ["suspect_batch"]})
    evaluation = Evaluation(
        metrics=make_metrics(), verdict=verdict, champion_version=1, champion_released=NOW, challengers=1
    )
    assert describe_stale_champion(evaluation, 0.05, NOW).endswith("until the data is corrected or accepted.")


def test_verdict_on_one_group_asks_for_more_groups():
    inputs = replace(make_inputs(100, champion_accuracy=None), sample=Sample.from_groups(np.zeros(100, int)))
    assert "too few independent groups (1)" in run_gate(inputs).reasons[-1]
