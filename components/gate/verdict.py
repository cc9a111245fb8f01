"""Combines the criterion's result, the constraints and the holds into one verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from components.findings import Finding
from components.gate import messages
from components.gate.calibration import find_miscalibration
from components.gate.comparison import ModelComparison, compute_alpha_spending
from components.gate.config import GateConfig
from components.gate.constraints import (
    ThresholdViolation,
    compute_new_class_recalls,
    find_champion_violations,
    find_unproven_thresholds,
    list_unchecked_classes,
    list_unrecognized_classes,
)
from components.gate.criteria import (
    STORED_CRITERION_NAMES,
    Criterion,
    apply_criterion,
    check_threshold_fix,
    compare_with_constant_baseline,
    select_criterion,
)
from components.gate.history import ReleaseHistory
from components.gate.holds import find_holds
from components.gate.inputs import GateContext, GateInputs
from components.gate.metrics import MetricScorer
from components.gate.schemas import Comparison, Status, Verdict
from components.gate.subgroups import compare_subgroups


class VerdictResult(NamedTuple):
    verdict: Verdict
    # The history to store with the candidate. If None, its release starts a new one.
    history: ReleaseHistory | None
    findings: list[Finding]  # Suspect batches of labels, and drift.


@dataclass(frozen=True)
class _Assessment:
    """A provisional status, which a constraint may override, with the statistics behind it."""

    status: Status
    reasons: list[str]  # The first is the conclusion.
    detectable_gain: float | None = None
    required_image_count: int | None = None
    # The remaining fields are set only by a comparison with a champion.
    criterion: Criterion | None = None
    metric_summary: Comparison | None = None
    brier_summary: Comparison | None = None
    recent_summary: Comparison | None = None
    subgroup_summaries: list[Comparison] = field(default_factory=list)
    mean_cumulative_regression: float | None = None  # None if the candidate becomes the best release.
    history: ReleaseHistory | None = None
    rejection_reasons: list[str] = field(default_factory=list)

    def override_status(self, status: Status, reasons: Sequence[str]) -> Self:
        """Returns a copy with `status`, in which `reasons` precede the existing ones."""
        return replace(self, status=status, reasons=[*reasons, *self.reasons])

    def add_details(self, details: Sequence[str]) -> Self:
        """Returns a copy in which `details` follow the conclusion."""
        return replace(self, reasons=[self.reasons[0], *details, *self.reasons[1:]])


def compute_verdict(
    inputs: GateInputs, context: GateContext, violations: Sequence[ThresholdViolation], config: GateConfig
) -> VerdictResult:
    """Decides whether the candidate passes. `violations` are the candidate's, from `list_threshold_violations`."""
    usable_mask = inputs.usable_mask
    scorer = MetricScorer(context.metric, inputs.labels[usable_mask], inputs.sample.select_rows(usable_mask), config)
    predicted_labels = inputs.candidate.predicted_labels[usable_mask]
    champion_labels = inputs.champion.mapped_labels[usable_mask] if inputs.champion else None
    if inputs.champion:
        comparison = ModelComparison(inputs, inputs.champion, context, config)
        assessment = _assess_against_champion(comparison, meets_thresholds=not violations)
        compared_classes = comparison.shared_classes
    else:
        assessment = _assess_first_model(scorer, predicted_labels, inputs.candidate.classes, context, config)
        compared_classes = inputs.candidate.classes

    holds = find_holds(inputs, context, config)
    assessment = assessment.add_details(
        [
            *messages.describe_recent_images(assessment.recent_summary, config.alpha),
            *filter(None, [holds.drift_reason]),
            *messages.describe_weakest_class(scorer, predicted_labels, champion_labels),
            *messages.describe_unproven_thresholds(find_unproven_thresholds(inputs, config)),
        ]
    )
    if assessment.rejection_reasons:
        assessment = assessment.override_status("rejected", assessment.rejection_reasons)
    if assessment.status == "passed":
        assessment = _check_passed_candidate(assessment, inputs, compared_classes, context, config)
    if violations:
        assessment = assessment.override_status("rejected", messages.describe_threshold_violations(violations))
    if holds.reasons:
        status: Status = "rejected" if assessment.status == "rejected" else "held"
        assessment = assessment.override_status(status, holds.reasons)

    # A person who releases a candidate that did not pass accepts its losses, so that release starts a new history.
    has_passed = assessment.status == "passed"
    champion_accuracy = _compute_accuracy(scorer, predicted_labels if context.is_champion else champion_labels)
    verdict = Verdict(
        status=assessment.status,
        reasons=[*assessment.reasons, *messages.describe_warnings(inputs, context)],
        overall=assessment.metric_summary,
        groups=assessment.subgroup_summaries,
        recent=assessment.recent_summary,
        left_out=int((~usable_mask).sum()),
        group_count=scorer.sample.group_count,
        champion_accuracy=champion_accuracy,
        images_needed=assessment.required_image_count if assessment.status == "inconclusive" else None,
        smallest_gain=assessment.detectable_gain,
        metric=context.metric,
        score=scorer.compute_score(predicted_labels) if usable_mask.any() else None,
        standard=STORED_CRITERION_NAMES[assessment.criterion] if assessment.criterion else None,
        brier=assessment.brier_summary,
        try_number=context.try_number if assessment.criterion else None,
        shortfall=assessment.mean_cumulative_regression if has_passed else None,
        renamed=inputs.champion.class_renames if inputs.champion else {},
        holds=holds.kinds,
        confounders=[*context.accepted_confounders, *holds.shortcuts],
    )
    return VerdictResult(verdict, assessment.history if has_passed else None, holds.findings)


def _assess_first_model(
    scorer: MetricScorer, predicted_labels: np.ndarray, classes: list[str], context: GateContext, config: GateConfig
) -> _Assessment:
    if not scorer.class_sizes:
        return _Assessment("inconclusive", [messages.NO_USABLE_IMAGES])
    if len(scorer.class_sizes) == 1:
        return _Assessment("inconclusive", [messages.SINGLE_CLASS_TEST_SET])
    spent_alpha = compute_alpha_spending(config.alpha, context.try_number)
    result = compare_with_constant_baseline(scorer, predicted_labels, config.alpha, spent_alpha)
    unrecognized_classes = list_unrecognized_classes(scorer, predicted_labels, classes)
    is_incomplete = result.status == "passed" and unrecognized_classes
    return _Assessment(
        result.status,
        messages.describe_first_model(result, scorer, predicted_labels, config.alpha),
        detectable_gain=result.detectable_gain,
        required_image_count=scorer.estimate_required_images(result.detectable_gain),
        rejection_reasons=[messages.describe_unrecognized_classes(unrecognized_classes)] if is_incomplete else [],
    )


def _assess_against_champion(comparison: ModelComparison, meets_thresholds: bool) -> _Assessment:
    if not comparison.row_mask.any():
        return _Assessment("inconclusive", [messages.NO_SHARED_IMAGES])
    inputs = comparison.inputs
    config = comparison.config
    new_classes = sorted(set(inputs.candidate.classes) - set(comparison.shared_classes))
    new_class_recalls = compute_new_class_recalls(inputs, new_classes)
    subgroups = compare_subgroups(comparison)
    champion_violations = find_champion_violations(inputs, comparison.champion, config) if meets_thresholds else []
    significant_violations = [violation for violation in champion_violations if violation.is_significant]

    criterion = select_criterion(comparison.context, bool(new_classes), config)
    result = apply_criterion(criterion, comparison, fixes_violation=bool(champion_violations))
    regression_reasons = messages.describe_regressions(subgroups.regressions, config)
    history_reset_mask = subgroups.history_reset_mask
    if significant_violations and (result.status != "passed" or subgroups.regressions):
        # The champion needs replacing, so subgroup regressions are reported but do not reject the candidate.
        criterion = Criterion.CHAMPION_BELOW_THRESHOLD
        result = check_threshold_fix(comparison, subgroups.has_zero_accuracy_regression)
        fix_reason = messages.describe_threshold_fix(result, significant_violations, config)
        criterion_reasons = [*regression_reasons, fix_reason]
        rejection_reasons = []
        history_reset_mask = np.ones_like(history_reset_mask)
    else:
        criterion_reasons = [messages.describe_criterion(criterion, comparison.context)]
        rejection_reasons = regression_reasons
    low_recalls = [entry for entry in new_class_recalls if entry.recall < config.min_new_class_recall]
    rejection_reasons += messages.describe_low_new_class_recalls(low_recalls, config.min_new_class_recall)

    becomes_best = result.accepts_loss or comparison.mean_cumulative_regression <= 0
    history = comparison.history.add_release(
        np.zeros(comparison.sample.image_count) if becomes_best else comparison.cumulative_brier_regression,
        comparison.candidate_correct,
        comparison.label_indices,
        comparison.sample.weights,
        history_reset_mask,
    )
    metric_summary = comparison.summarize_metric_test()
    brier_summary = comparison.summarize_brier_test()
    return _Assessment(
        status=result.status,
        reasons=[
            messages.describe_conclusion(result, comparison, metric_summary),
            *messages.describe_new_class_recalls(new_class_recalls),
            *criterion_reasons,
            *messages.describe_statistics(result, comparison, brier_summary),
        ],
        detectable_gain=comparison.detectable_gain,
        required_image_count=_estimate_required_images(comparison),
        criterion=criterion,
        metric_summary=metric_summary,
        brier_summary=brier_summary,
        recent_summary=subgroups.recent,
        subgroup_summaries=subgroups.comparisons,
        mean_cumulative_regression=None if becomes_best else comparison.mean_cumulative_regression,
        history=history.expand_rows(comparison.row_mask),
        rejection_reasons=rejection_reasons,
    )


def _check_passed_candidate(
    assessment: _Assessment, inputs: GateInputs, compared_classes: list[str], context: GateContext, config: GateConfig
) -> _Assessment:
    """Overrides a pass if the probabilities are miscalibrated, or if a class that must be checked has no test image."""
    if context.is_calibrated and config.max_calibration_error is None:
        miscalibration = find_miscalibration(inputs, compared_classes, config)
        if miscalibration:
            return assessment.override_status("rejected", [messages.describe_miscalibration(miscalibration)])
    new_classes = set(inputs.candidate.classes) - set(compared_classes)
    untested_classes = sorted(name for name in new_classes if name not in inputs.labels[inputs.usable_mask])
    if untested_classes:
        return assessment.override_status("inconclusive", [messages.describe_untested_new_classes(untested_classes)])
    unchecked_classes = list_unchecked_classes(inputs, config)
    if unchecked_classes:
        return assessment.override_status("inconclusive", [messages.describe_unchecked_classes(unchecked_classes)])
    return assessment


def _estimate_required_images(comparison: ModelComparison) -> int | None:
    if comparison.detectable_gain > comparison.max_possible_gain:
        return None
    return comparison.scorer.estimate_required_images(comparison.detectable_gain)


def _compute_accuracy(scorer: MetricScorer, predicted_labels: np.ndarray | None) -> float | None:
    if predicted_labels is None or not len(predicted_labels):
        return None
    return scorer.sample.compute_mean(predicted_labels == scorer.labels)
