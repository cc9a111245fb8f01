from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError
from scipy import special, stats

from components.findings import Finding
from components.gate.config import GateConfig
from components.gate.constraints import list_threshold_violations
from components.gate.history import ReleaseHistory
from components.gate.hypothesis_tests import PairedBinaryTest
from components.gate.inputs import GateContext, ModelOutputs
from components.gate.sample import Sample
from components.gate.schemas import ClassMetrics
from components.gate.verdict import compute_verdict
from tests.components.gate.simulation import (
    SimulatedTestSet,
    build_gate_inputs,
    simulate_first_false_promotions,
    simulate_promotion_rate,
)
from tests.helpers import make_metrics

CLASSES = list("abcdefghij")
LABELS = np.repeat(CLASSES, 200).astype(object)
INDEX_IN_CLASS = np.arange(2000) % 200
IMBALANCED_LABELS = np.array(["defect"] * 40 + ["ok"] * 400 + ["discolored"] * 4, object)
SAME_RECIPE = GateContext()
CHANGED_RECIPE = GateContext(config_changes=("train.epochs",))


def make_outputs(classes, labels, is_correct, **fields):
    """Returns outputs that all have the same confidence. An incorrect prediction is the next class."""
    columns = {name: index for index, name in enumerate(classes)}
    predicted_indices = (np.array([columns.get(label, 0) for label in labels]) + ~is_correct) % len(classes)
    probabilities = np.eye(len(classes))[predicted_indices] * 0.9 + 0.1 / len(classes)
    return ModelOutputs(list(classes), np.array(classes, object)[predicted_indices], probabilities, **fields)


def make_inputs(candidate_correct, champion_correct, labels=LABELS, champion_classes=None, **fields):
    """`champion_correct` is None for no champion. By default, every image is usable and independent."""
    classes = sorted(set(labels))
    champion = None
    if champion_correct is not None:
        champion = make_outputs(champion_classes or classes, labels, champion_correct)
    return build_gate_inputs(labels, make_outputs(classes, labels, candidate_correct), champion, **fields)


def make_imbalanced_inputs(candidate_counts, champion_counts):
    """Each model is given as its numbers of correct predictions on `defect` and on `ok`."""

    def build_correct_mask(defect_count, ok_count):
        return np.r_[np.arange(40) < defect_count, np.arange(400) < ok_count, np.zeros(4, bool)]

    champion_correct = build_correct_mask(*champion_counts) if champion_counts else None
    return make_inputs(build_correct_mask(*candidate_counts), champion_correct, IMBALANCED_LABELS)


def run_gate(inputs, context=CHANGED_RECIPE, violations=(), **config):
    return compute_verdict(inputs, context, violations, GateConfig(**config)).verdict


@pytest.mark.parametrize(("correct_count", "expected"), [(170, "passed"), (158, "rejected"), (160, "inconclusive")])
def test_changed_recipe_requires_superiority(correct_count, expected):
    assert run_gate(make_inputs(correct_count > INDEX_IN_CLASS, INDEX_IN_CLASS < 160)).status == expected


def test_inconclusive_verdict_reports_interval_and_detectable_gain():
    candidate_correct = (INDEX_IN_CLASS < 160) | (np.arange(2000) >= 1990)
    champion_correct = (INDEX_IN_CLASS >= 10) & (INDEX_IN_CLASS < 170)
    verdict = run_gate(make_inputs(candidate_correct, champion_correct))
    assert verdict.status == "inconclusive"
    assert verdict.overall.low < 0.005 < verdict.overall.high
    assert 0.016 < verdict.smallest_gain < 0.025  # (1.88 + 0.84) * sqrt(0.105 / 2000) = 0.020
    assert verdict.images_needed > 2000


def test_verdict_is_immutable():
    verdict = run_gate(make_inputs(INDEX_IN_CLASS < 160, None))
    with pytest.raises(ValidationError, match="frozen"):
        verdict.status = "promoted"


def test_not_worse_rule_passes_equal_model_only_with_enough_images():
    inputs = make_inputs(INDEX_IN_CLASS < 160, INDEX_IN_CLASS < 160)
    assert run_gate(inputs, rule="not-worse").status == "passed"
    assert run_gate(replace(inputs, usable_mask=INDEX_IN_CLASS < 2), rule="not-worse").status == "inconclusive"


@pytest.mark.parametrize(("correct_count", "expected"), [(170, "passed"), (160, "passed"), (150, "rejected")])
def test_champion_weights_require_only_no_worse_labels(correct_count, expected):
    inputs = make_inputs(correct_count > INDEX_IN_CLASS, INDEX_IN_CLASS < 160)
    verdict = run_gate(inputs, GateContext(has_champion_weights=True))
    assert (verdict.status, verdict.standard) == (expected, "no-worse")


@pytest.mark.parametrize("class_count", [10, 100])
def test_zero_recall_on_one_class_rejects_better_model(class_count):
    labels = np.repeat([f"kind{index}" for index in range(class_count)], 20).astype(object)
    verdict = run_gate(make_inputs(labels != "kind3", np.arange(len(labels)) % 2 == 0, labels))
    assert verdict.overall.p_better < 0.001
    assert verdict.status == "rejected"
    assert "class kind3" in verdict.reasons[0]


def test_slice_regression_rejects_better_model():
    inputs = make_inputs(INDEX_IN_CLASS >= 5, INDEX_IN_CLASS < 100, slice_masks={"light=night": INDEX_IN_CLASS < 5})
    verdict = run_gate(inputs)
    assert verdict.status == "rejected"
    assert "slice light=night" in verdict.reasons[0]


def test_new_class_requires_recall_and_no_regression_on_old_classes():
    old_class_mask = LABELS != "j"
    champion_correct = (INDEX_IN_CLASS < 160) & old_class_mask

    def run_with_new_class(candidate_correct, **fields):
        return run_gate(make_inputs(candidate_correct, champion_correct, champion_classes=CLASSES[:-1], **fields))

    assert run_with_new_class(INDEX_IN_CLASS < 160).status == "passed"
    assert run_with_new_class(INDEX_IN_CLASS < 140).status == "rejected"
    assert run_with_new_class(INDEX_IN_CLASS < 160, usable_mask=old_class_mask).status == "inconclusive"
    assert "new class j" in run_with_new_class(champion_correct).reasons[0]


def test_new_class_does_not_reset_cumulative_regression():
    inputs = make_inputs(INDEX_IN_CLASS < 160, INDEX_IN_CLASS < 160, champion_classes=CLASSES[:-1])
    assert run_gate(inputs, SAME_RECIPE).status == "passed"
    regressed_inputs = replace(
        inputs, history=replace(ReleaseHistory.create_empty(2000), brier_regression=np.full(2000, 0.1))
    )
    assert run_gate(regressed_inputs, SAME_RECIPE).status == "inconclusive"


def test_merged_classes_give_no_gain():
    merged_labels = np.where(LABELS == "b", "a", LABELS)
    champion = make_outputs(CLASSES, LABELS, INDEX_IN_CLASS < 160, class_renames={"b": "a"})
    inputs = make_inputs(champion.mapped_labels == merged_labels, None, merged_labels)
    verdict = run_gate(replace(inputs, champion=champion), SAME_RECIPE)
    assert verdict.overall.candidate == verdict.overall.champion == pytest.approx(0.82)
    assert verdict.renamed == {"b": "a"}


def test_leaked_images_are_excluded_and_reported():
    inputs = make_inputs(INDEX_IN_CLASS < 100, INDEX_IN_CLASS < 150, usable_mask=INDEX_IN_CLASS >= 100)
    verdict = run_gate(inputs)
    assert (verdict.overall.images, verdict.left_out, verdict.champion_accuracy) == (1000, 1000, 0.5)
    assert "leaves out 1,000 test images" in verdict.reasons[-1]


def test_reevaluated_champion_reports_its_accuracy_and_missing_calibration():
    verdict = run_gate(make_inputs(INDEX_IN_CLASS < 160, None), GateContext(is_champion=True, is_calibrated=False))
    assert verdict.champion_accuracy == 0.8
    assert "not calibrated" in verdict.reasons[-1]


@pytest.mark.parametrize("champion_correct", [None, INDEX_IN_CLASS < 100])
def test_no_usable_images_is_inconclusive(champion_correct):
    verdict = run_gate(make_inputs(INDEX_IN_CLASS < 160, champion_correct, usable_mask=np.zeros(2000, bool)))
    assert (verdict.status, verdict.score, verdict.champion_accuracy) == ("inconclusive", None, None)


@pytest.mark.parametrize(("correct_count", "expected"), [(170, "held"), (150, "rejected")])
def test_hold_reason_holds_candidate_unless_rejected(correct_count, expected):
    context = replace(
        CHANGED_RECIPE, blocking_findings=(Finding(kind="exchanged_class", message="Two classes are swapped."),)
    )
    verdict = run_gate(make_inputs(correct_count > INDEX_IN_CLASS, INDEX_IN_CLASS < 160), context)
    assert (verdict.status, verdict.reasons[0]) == (expected, "Two classes are swapped.")


@pytest.mark.parametrize(("correct_count", "expected"), [(90, "rejected"), (93, "inconclusive"), (97, "passed")])
def test_first_model_must_outperform_constant_baseline(correct_count, expected):
    labels = np.array(["a"] * 90 + ["b"] * 10, object)
    assert run_gate(make_inputs(np.arange(100) < correct_count, None, labels)).status == expected


def test_group_counts_as_one_sample():
    """Only the candidate is correct on 3 of 40 scenes, each of which has 50 frames."""
    scene_ids = np.arange(2000) % 40
    inputs = make_inputs(scene_ids < 33, scene_ids < 30)
    assert run_gate(inputs).status == "passed"
    verdict = run_gate(replace(inputs, sample=Sample.from_groups(scene_ids)))
    assert (verdict.status, verdict.group_count) == ("inconclusive", 40)
    assert verdict.overall.p_better == pytest.approx(1 / 8)
    assert verdict.overall.low == pytest.approx(PairedBinaryTest(40, 3, 0).compute_lower_bound(0.05))
    assert "2,000 images in 40 groups" in verdict.reasons[0]


def test_group_counts_as_one_sample_for_first_model():
    patient_ids = np.arange(60) // 5
    inputs = make_inputs(patient_ids < 8, None, np.repeat(list("ab"), 30).astype(object))
    assert run_gate(inputs, GateContext(is_calibrated=False)).status == "passed"
    verdict = run_gate(replace(inputs, sample=Sample.from_groups(patient_ids)))
    interval = stats.binomtest(8, 12).proportion_ci(0.9)
    assert verdict.status == "inconclusive"
    assert f"{interval.low:.1%} to {interval.high:.1%}) on 60 test images in 12 groups" in verdict.reasons[0]


@pytest.mark.parametrize(
    ("key", "threshold"),
    [
        ("min_accuracy", 0.95),
        ("min_class_recall", 0.5),
        ("max_calibration_error", 0.01),
        ("max_latency_ms", 10),
        ("max_size_mb", 4),
    ],
)
def test_threshold_violation_rejects_better_model(key, threshold):
    class_metrics = ClassMetrics(name="cat", images=5, precision=1, recall=0.4, f1=0.5)
    metrics = make_metrics(classes=[class_metrics], latency_ms=20, size_mb=5)
    assert list_threshold_violations(metrics, GateConfig(min_accuracy=0.9, max_size_mb=5)) == []
    violations = list_threshold_violations(metrics, GateConfig(**{key: threshold}))
    assert [violation.key for violation in violations] == [key]
    verdict = run_gate(make_inputs(INDEX_IN_CLASS < 190, INDEX_IN_CLASS < 100), violations=violations)
    assert verdict.status == "rejected"
    assert f"gate.{key}" in verdict.reasons[0]


def test_recall_threshold_without_test_images_is_inconclusive():
    verdict = run_gate(make_inputs(INDEX_IN_CLASS < 160, None, usable_mask=LABELS != "j"), min_class_recall=0.5)
    assert verdict.status == "inconclusive"
    assert "gate.min_class_recall cannot be checked" in verdict.reasons[0]


def test_champion_below_threshold_is_replaced_or_candidate_is_held():
    def run_with_threshold(candidate_counts, champion_counts, **config):
        inputs = make_imbalanced_inputs(candidate_counts, champion_counts)
        return run_gate(inputs, min_class_recall={"defect": 0.7}, **config)

    assert run_gate(make_imbalanced_inputs((31, 385), (16, 400))).status != "passed"
    assert run_with_threshold((31, 385), (16, 400)).status == "passed"
    verdict = run_with_threshold((31, 340), (16, 400))
    assert (verdict.status, verdict.standard) == ("held", "floor")
    assert "recall of defect (40.0%, where the candidate has 77.5%)" in " ".join(verdict.reasons)
    assert run_with_threshold((31, 385), (16, 400), rule="better").status == "held"
    assert run_with_threshold((31, 385), (27, 400)).status != "passed"


def test_balanced_accuracy_excludes_small_classes_and_rejects_constant_model():
    context = GateContext("balanced-accuracy")
    verdict = run_gate(make_imbalanced_inputs((30, 360), None), context)
    assert (verdict.status, verdict.score) == ("passed", pytest.approx((0.75 + 0.9) / 2))
    assert "discolored (0 correct of 4)" in " ".join(verdict.reasons)
    assert run_gate(make_imbalanced_inputs((0, 400), None), context).status == "rejected"


def test_cost_metric_weights_errors_by_configured_costs():
    """`make_outputs` predicts `discolored` for a missed defect."""
    costs = {"defect": {"discolored": 20}}
    context = replace(CHANGED_RECIPE, metric="cost")
    verdict = run_gate(make_imbalanced_inputs((38, 390), (20, 400)), context, costs=costs)
    assert (verdict.status, verdict.score) == ("passed", pytest.approx((2 * 20 + 10 + 4) / 444))
    assert run_gate(make_imbalanced_inputs((20, 400), (38, 390)), context, costs=costs).status == "rejected"
    first_verdict = run_gate(make_imbalanced_inputs((38, 390), None), context, costs=costs)
    assert first_verdict.score == verdict.score


@pytest.mark.parametrize("group_size", [1, 10])
def test_false_promotion_rate_stays_below_alpha_over_many_tries(group_size):
    try_numbers = simulate_first_false_promotions(400, group_size, max_comparisons=8, trial_count=60)
    assert np.isfinite(try_numbers).mean() <= 0.05 + 2 * (0.05 / 60) ** 0.5


def test_better_candidate_passes_on_thirtieth_try():
    assert simulate_promotion_rate(10_000, accuracy_gain=0.02, try_number=30, trial_count=10) >= 0.9


@pytest.mark.parametrize("inverse_temperature", [0.1, 0.5, 3])
def test_recalibration_gives_no_gain(inverse_temperature):
    test_set = SimulatedTestSet(np.random.default_rng(0), 20_000)
    model = test_set.sample_model()
    scores = model.probabilities**inverse_temperature * [1, 3]
    recalibrated_model = replace(model, probabilities=(scores / scores.sum(1, keepdims=True)).astype(np.float32))
    for candidate, champion in ((model, recalibrated_model), (recalibrated_model, model)):
        verdict = run_gate(test_set.build_inputs(candidate, champion), SAME_RECIPE, rule="better")
        assert verdict.status == "inconclusive"
        assert verdict.brier.candidate == pytest.approx(verdict.brier.champion, abs=1e-5)


def test_same_recipe_requires_only_non_inferiority():
    test_set = SimulatedTestSet(np.random.default_rng(0), 5000)
    champion = test_set.sample_model()
    equal_inputs = test_set.build_inputs(test_set.sample_model(), champion)
    worse_inputs = test_set.build_inputs(test_set.sample_model(0.82), champion)
    assert run_gate(equal_inputs, SAME_RECIPE).status == "passed"
    assert run_gate(worse_inputs, SAME_RECIPE).status == "rejected"
    verdict = run_gate(equal_inputs, CHANGED_RECIPE)
    assert verdict.status == "inconclusive"
    assert "The recipe has changed (train.epochs)" in " ".join(verdict.reasons)


def test_small_regressions_do_not_accumulate():
    """Each model's probabilities are slightly noisier than its predecessor's, so each step alone is non-inferior."""
    test_set = SimulatedTestSet(np.random.default_rng(0), 4000)
    first_model = test_set.sample_model()
    noise = test_set.rng.normal(size=4000)
    first_logits = special.logit(first_model.probabilities[:, 1])

    def make_noisy_model(step):
        logits = np.sign(first_logits) * np.abs(first_logits + 0.12 * step * noise)
        return replace(first_model, probabilities=special.expit(np.stack([-logits, logits], 1)))

    champion_step = 0
    history = None
    for step in range(1, 20):
        candidate = make_noisy_model(step)
        assert run_gate(test_set.build_inputs(candidate, make_noisy_model(step - 1)), SAME_RECIPE).status == "passed"
        inputs = test_set.build_inputs(candidate, make_noisy_model(champion_step))
        inputs = replace(inputs, history=history)
        result = compute_verdict(inputs, SAME_RECIPE, [], GateConfig())
        if result.verdict.status == "passed":
            champion_step = step
            history = result.history
    assert 2 <= champion_step <= 10
