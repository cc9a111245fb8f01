"""The criteria that a candidate must meet: superiority, non-inferiority, or beating a constant baseline."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from components.gate.comparison import ModelComparison
from components.gate.config import GateConfig
from components.gate.hypothesis_tests import compute_design_effect, compute_detectable_effect
from components.gate.inputs import GateContext
from components.gate.metrics import MetricScorer
from components.gate.schemas import Status


class Criterion(Enum):
    """What a candidate must show against the champion. Each member is named for the case in which it applies."""

    RULE_BETTER = auto()
    RULE_BETTER_WITH_NEW_CLASSES = auto()
    RULE_NOT_WORSE = auto()
    NEW_CLASSES = auto()
    CHANGED_RECIPE = auto()
    CHANGED_RECIPE_ON_NEW_DATA = auto()
    SAME_WEIGHTS = auto()
    SAME_RECIPE = auto()
    CHAMPION_BELOW_THRESHOLD = auto()


# The values of `Verdict.standard`.
STORED_CRITERION_NAMES = {
    Criterion.RULE_BETTER: "better",
    Criterion.RULE_BETTER_WITH_NEW_CLASSES: "not-worse",
    Criterion.RULE_NOT_WORSE: "not-worse",
    Criterion.NEW_CLASSES: "new-classes",
    Criterion.CHANGED_RECIPE: "better",
    Criterion.CHANGED_RECIPE_ON_NEW_DATA: "no-worse",
    Criterion.SAME_WEIGHTS: "no-worse",
    Criterion.SAME_RECIPE: "no-worse",
    Criterion.CHAMPION_BELOW_THRESHOLD: "floor",
}


class Conclusion(Enum):
    """What a criterion's tests showed about the candidate."""

    BETTER_METRIC = auto()
    BETTER_BRIER_SCORE = auto()
    BETTER_WITH_NEW_CLASSES = auto()
    SUPERIORITY_NOT_SHOWN = auto()
    WORSE = auto()
    INFERIORITY_NOT_SHOWN = auto()
    NO_WORSE = auto()
    NON_INFERIORITY_NOT_SHOWN = auto()
    METRIC_NON_INFERIOR = auto()
    METRIC_NON_INFERIORITY_NOT_SHOWN = auto()
    BRIER_NON_INFERIOR = auto()
    BRIER_NON_INFERIORITY_NOT_SHOWN = auto()
    OLD_CLASSES_NON_INFERIOR = auto()
    MEETS_THRESHOLDS = auto()
    MEETS_THRESHOLDS_WITH_REGRESSION = auto()


@dataclass(frozen=True)
class AllClassScores:
    """Both models' values of the metric when the images of the new classes are included."""

    candidate_score: float
    champion_score: float
    tolerated_loss: float = 0  # The loss on the old classes, if gate.tolerance allows it.


@dataclass(frozen=True)
class CriterionResult:
    status: Status
    conclusion: Conclusion
    accepts_loss: bool = False  # Later candidates are compared with this one, even if an earlier release was better.
    all_class_scores: AllClassScores | None = None


@dataclass(frozen=True)
class ConstantBaselineResult:
    """A first model's comparison with the best constant prediction."""

    status: Status
    score: float
    interval: tuple[float, float]  # The confidence interval of `score`.
    baseline_score: float
    detectable_gain: float


def select_criterion(context: GateContext, has_new_classes: bool, config: GateConfig) -> Criterion:
    """Returns the criterion for `gate.rule` or, if that is `auto`, for what has changed since the champion."""
    if config.rule == "not-worse":
        return Criterion.RULE_NOT_WORSE
    if config.rule == "better":
        return Criterion.RULE_BETTER_WITH_NEW_CLASSES if has_new_classes else Criterion.RULE_BETTER
    if has_new_classes:
        return Criterion.NEW_CLASSES
    if context.config_changes:
        return Criterion.CHANGED_RECIPE_ON_NEW_DATA if context.has_new_training_data else Criterion.CHANGED_RECIPE
    return Criterion.SAME_WEIGHTS if context.has_champion_weights else Criterion.SAME_RECIPE


def apply_criterion(criterion: Criterion, comparison: ModelComparison, fixes_violation: bool) -> CriterionResult:
    """Runs the tests of a criterion that `select_criterion` returned.

    `fixes_violation` is whether the candidate meets an accuracy or recall threshold that the champion violates.
    """
    match criterion:
        case Criterion.RULE_BETTER | Criterion.CHANGED_RECIPE:
            return check_superiority(comparison)
        case Criterion.RULE_NOT_WORSE | Criterion.RULE_BETTER_WITH_NEW_CLASSES:
            return check_metric_non_inferiority(comparison)
        case Criterion.NEW_CLASSES:
            return check_added_classes(comparison)
        case Criterion.SAME_WEIGHTS:
            return check_decision_change(comparison, fixes_violation)
        case Criterion.SAME_RECIPE | Criterion.CHANGED_RECIPE_ON_NEW_DATA:
            return check_brier_non_inferiority(comparison, fixes_violation)
    raise ValueError(f"{criterion} is applied by check_threshold_fix.")


def check_superiority(comparison: ModelComparison) -> CriterionResult:
    """Passes a candidate whose metric or Brier score is significantly better."""
    if comparison.is_metric_better():
        return CriterionResult("passed", Conclusion.BETTER_METRIC)
    if _is_metric_preserved(comparison) and comparison.is_brier_better():
        return CriterionResult("passed", Conclusion.BETTER_BRIER_SCORE)
    if comparison.is_metric_worse() or (comparison.is_brier_worse() and comparison.metric_test.mean_gain <= 0):
        return CriterionResult("rejected", Conclusion.WORSE)
    return CriterionResult("inconclusive", Conclusion.SUPERIORITY_NOT_SHOWN)


def check_metric_non_inferiority(comparison: ModelComparison) -> CriterionResult:
    """Passes a candidate whose metric is shown to be within `gate.margin` of the champion's."""
    if comparison.metric_test.compute_p_value(-comparison.metric_margin) <= comparison.config.alpha:
        # The user has stated what loss is acceptable, so it does not accumulate.
        return CriterionResult("passed", Conclusion.METRIC_NON_INFERIOR, accepts_loss=True)
    if comparison.is_metric_worse(comparison.metric_margin):
        return CriterionResult("rejected", Conclusion.WORSE)
    return CriterionResult("inconclusive", Conclusion.METRIC_NON_INFERIORITY_NOT_SHOWN)


def check_brier_non_inferiority(comparison: ModelComparison, fixes_violation: bool) -> CriterionResult:
    """Passes a candidate that is better, or whose Brier score is non-inferior to that of the best release."""
    superiority = check_superiority(comparison)
    if superiority.status == "passed":
        return superiority
    if comparison.is_metric_worse() or comparison.is_brier_worse(comparison.brier_margin):
        return CriterionResult("rejected", Conclusion.WORSE)
    is_metric_acceptable = fixes_violation or _is_metric_preserved(comparison)
    if is_metric_acceptable and comparison.is_non_inferior():
        return CriterionResult("passed", Conclusion.BRIER_NON_INFERIOR)
    return CriterionResult("inconclusive", Conclusion.BRIER_NON_INFERIORITY_NOT_SHOWN)


def check_decision_change(comparison: ModelComparison, fixes_violation: bool) -> CriterionResult:
    """Tests only the predicted labels, because the candidate has the champion's probabilities."""
    if comparison.is_metric_better():
        return CriterionResult("passed", Conclusion.BETTER_METRIC)
    if comparison.is_metric_worse():
        return CriterionResult("rejected", Conclusion.WORSE)
    if not (fixes_violation or _is_metric_preserved(comparison)):
        return CriterionResult("inconclusive", Conclusion.NON_INFERIORITY_NOT_SHOWN)
    if comparison.metric_test.mean_gain >= 0:
        return CriterionResult("passed", Conclusion.NO_WORSE)
    return CriterionResult("passed", Conclusion.INFERIORITY_NOT_SHOWN)


def check_added_classes(comparison: ModelComparison) -> CriterionResult:
    """Tests a candidate that has classes that the champion lacks.

    The champion misclassifies every image of a new class. That counts for the candidate, but must not hide a
    regression on the old classes.
    """
    inputs = comparison.inputs
    usable_mask = inputs.usable_mask
    sample = inputs.sample.select_rows(usable_mask)
    scorer = MetricScorer(comparison.scorer.metric, inputs.labels[usable_mask], sample, comparison.config)
    candidate_labels = inputs.candidate.predicted_labels[usable_mask]
    champion_labels = comparison.champion.mapped_labels[usable_mask]
    all_class_test = scorer.build_paired_test(candidate_labels, champion_labels)
    old_class_loss = -comparison.metric_test.mean_gain
    tolerance = comparison.config.tolerance * comparison.scorer.scale

    def build_result(status: Status, conclusion: Conclusion, tolerated_loss: float = 0) -> CriterionResult:
        candidate_score = scorer.compute_score(candidate_labels)
        champion_score = scorer.compute_score(champion_labels)
        scores = AllClassScores(candidate_score, champion_score, tolerated_loss)
        return CriterionResult(status, conclusion, all_class_scores=scores)

    if comparison.is_brier_worse(comparison.brier_margin) or comparison.is_metric_worse(tolerance):
        return build_result("rejected", Conclusion.WORSE)
    is_within_brier_margin = comparison.mean_cumulative_regression <= comparison.brier_margin
    if not (all_class_test.mean_gain >= 0 and old_class_loss <= tolerance and is_within_brier_margin):
        return build_result("inconclusive", Conclusion.NON_INFERIORITY_NOT_SHOWN)
    tolerated_loss = max(old_class_loss, 0)
    if comparison.is_non_inferior():
        return build_result("passed", Conclusion.OLD_CLASSES_NON_INFERIOR, tolerated_loss)
    if all_class_test.compute_p_value() <= comparison.metric_alpha:
        return build_result("passed", Conclusion.BETTER_WITH_NEW_CLASSES, tolerated_loss)
    return build_result("inconclusive", Conclusion.NON_INFERIORITY_NOT_SHOWN, tolerated_loss)


def check_threshold_fix(comparison: ModelComparison, has_zero_accuracy_subgroup: bool) -> CriterionResult:
    """Tests a candidate that meets every threshold, when the champion is significantly below one."""
    if comparison.is_metric_worse() or has_zero_accuracy_subgroup:
        return CriterionResult("held", Conclusion.MEETS_THRESHOLDS_WITH_REGRESSION)
    if comparison.config.rule != "auto":
        return CriterionResult("held", Conclusion.MEETS_THRESHOLDS)
    return CriterionResult("passed", Conclusion.MEETS_THRESHOLDS, accepts_loss=True)


def _is_metric_preserved(comparison: ModelComparison) -> bool:
    """A good Brier score cannot compensate for a metric that is significantly worse, or beyond `gate.margin`."""
    return comparison.metric_test.mean_gain >= -comparison.metric_margin and not comparison.is_metric_worse()


def compare_with_constant_baseline(
    scorer: MetricScorer, predicted_labels: np.ndarray, alpha: float, spent_alpha: float
) -> ConstantBaselineResult:
    """Tests at `spent_alpha` whether a first model outperforms the best constant prediction.

    `scorer` must have two classes. The confidence interval has `alpha` in each tail.
    """
    sample = scorer.sample
    scores = scorer.score_examples(predicted_labels)
    baseline_scores = _score_constant_baseline(scorer)
    baseline_score = sample.compute_mean(baseline_scores)
    score = scorer.compute_score(predicted_labels)
    gain_test = scorer.build_gain_test(scores - baseline_scores)
    if scorer.metric == "accuracy":
        is_correct = predicted_labels == scorer.labels
        interval = sample.compute_accuracy_interval(is_correct, alpha)
        is_superior_to_baseline = sample.compute_accuracy_interval(is_correct, spent_alpha)[0] >= baseline_score
        design_effect = compute_design_effect(scores, sample.group_ids, sample.weights, alpha)
        standard_error = (baseline_score * (1 - baseline_score) * design_effect / sample.weights.sum()) ** 0.5
    else:
        # Subtracting the baseline removes the variance that the class weights add to balanced accuracy.
        interval_test = gain_test if scorer.metric == "balanced-accuracy" else scorer.build_gain_test(scores)
        half_width = interval_test.mean_gain - interval_test.compute_lower_bound(alpha)
        max_score = np.inf if scorer.metric == "cost" else 1
        interval = (max(score - half_width, 0), min(score + half_width, max_score))
        is_superior_to_baseline = gain_test.compute_p_value() <= spent_alpha
        standard_error = gain_test.standard_error

    status: Status = "inconclusive"
    if is_superior_to_baseline:
        status = "passed"
    elif gain_test.mean_gain <= 1e-9:
        status = "rejected"
    detectable_gain = compute_detectable_effect(standard_error, spent_alpha)
    return ConstantBaselineResult(status, score, interval, abs(baseline_score), detectable_gain)


def _score_constant_baseline(scorer: MetricScorer) -> np.ndarray:
    """Returns each image's score under the best constant prediction."""
    if scorer.metric == "balanced-accuracy":  # Every constant prediction has the same balanced accuracy.
        return scorer.image_weights / len(scorer.averaged_classes)
    class_sizes = scorer.class_sizes

    def compute_total_cost(constant_label: str) -> float:
        if scorer.metric == "accuracy":
            return -class_sizes[constant_label]
        return sum(size * scorer.decision.get_cost(label, constant_label) for label, size in class_sizes.items())

    best_label = min(sorted(class_sizes), key=compute_total_cost)
    return scorer.score_examples(np.full(len(scorer.labels), best_label, object))
