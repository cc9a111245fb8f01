"""Renders the gate's results as the sentences in `Verdict.reasons` and in findings. It decides nothing."""

from collections.abc import Sequence

import numpy as np

from components.findings import format_count, format_truncated_list
from components.gate.calibration import Miscalibration
from components.gate.comparison import MAX_ESTIMATE_MARGIN_FRACTION, ModelComparison
from components.gate.config import MIN_IMAGES_TO_AVERAGE, GateConfig, Metric
from components.gate.constraints import ChampionViolation, NewClassRecall, ThresholdViolation, UnprovenThreshold
from components.gate.criteria import Conclusion, ConstantBaselineResult, Criterion, CriterionResult
from components.gate.inputs import GateContext, GateInputs
from components.gate.metrics import MetricScorer, select_weakest_class
from components.gate.schemas import Comparison
from components.gate.subgroups import Regression
from trainer_module.config import MIN_CALIBRATION_IMAGES

NO_USABLE_IMAGES = "The model was trained on every test image."
SINGLE_CLASS_TEST_SET = "The test images have only one class, so they cannot show that the model is informative."
NO_SHARED_IMAGES = "No test image is both held out from the two models and in a class that they share."

_MAX_LISTED_NAMES = 20
_MAX_DETAILED_REGRESSIONS = 2
_METRIC_NAMES = {"accuracy": "accuracy", "balanced-accuracy": "balanced accuracy", "cost": "cost per image"}
_UPPER_THRESHOLD_NAMES = {
    "max_calibration_error": "Calibration error",
    "max_latency_ms": "Latency in ms",
    "max_size_mb": "Size in MB",
}
# Each completes "The candidate is ... the champion".
_CONCLUSION_PHRASES = {
    Conclusion.BETTER_METRIC: "better than",
    Conclusion.BETTER_BRIER_SCORE: "better than",
    Conclusion.BETTER_WITH_NEW_CLASSES: "better, with the new classes counted, than",
    Conclusion.SUPERIORITY_NOT_SHOWN: "not shown to be better than",
    Conclusion.WORSE: "worse than",
    Conclusion.INFERIORITY_NOT_SHOWN: "not shown to be worse than",
    Conclusion.NO_WORSE: "no worse than",
    Conclusion.NON_INFERIORITY_NOT_SHOWN: "not shown to be no worse than",
    Conclusion.METRIC_NON_INFERIOR: "within {margin} of, or better than,",
    Conclusion.METRIC_NON_INFERIORITY_NOT_SHOWN: "not shown to be within {margin} of, or better than,",
    Conclusion.BRIER_NON_INFERIOR: "no worse than",
    Conclusion.BRIER_NON_INFERIORITY_NOT_SHOWN: "not shown to be no worse than",
    Conclusion.OLD_CLASSES_NON_INFERIOR: "no worse, at telling the old classes apart, than",
    Conclusion.MEETS_THRESHOLDS: "above the thresholds, and not shown to be worse overall than",
    Conclusion.MEETS_THRESHOLDS_WITH_REGRESSION: "above the thresholds, but worse in other ways than",
}
_CRITERION_DESCRIPTIONS = {
    Criterion.RULE_BETTER: "gate.rule is better, so it had to be shown better (superiority).",
    Criterion.RULE_BETTER_WITH_NEW_CLASSES: (
        "There are new classes, so it had to be shown within gate.margin (non-inferiority)."
    ),
    Criterion.RULE_NOT_WORSE: "gate.rule is not-worse, so it had to be shown within gate.margin (non-inferiority).",
    Criterion.NEW_CLASSES: (
        "There are new classes, so it had to learn them without regressing on the old ones, which those figures cover."
    ),
    Criterion.CHANGED_RECIPE: (
        "The recipe has changed ({changes}) and the training data has not, so it had to be shown better (superiority)."
    ),
    Criterion.CHANGED_RECIPE_ON_NEW_DATA: (
        "The recipe has changed ({changes}), but the data is newer, so it only had to be shown no worse "
        "(non-inferiority)."
    ),
    Criterion.SAME_WEIGHTS: (
        "It has the champion's weights with other class names or another decision rule, so it only had to be no worse."
    ),
    Criterion.SAME_RECIPE: "The recipe is the champion's, so it only had to be shown no worse (non-inferiority).",
}


def describe_first_model(
    result: ConstantBaselineResult, scorer: MetricScorer, predicted_labels: np.ndarray, alpha: float
) -> list[str]:
    """Returns the reasons for the verdict on a model that has no champion."""
    if result.status == "passed":
        conclusion = "There is no champion, and the model outperforms a constant baseline"
    else:
        conclusion = "The model is not significantly better than a constant baseline"
    metric = scorer.metric
    interval = " to ".join(_format_score(bound, metric) for bound in result.interval)
    sample_size = _format_sample_size(len(scorer.labels), scorer.sample.group_count, "test image")
    return [
        f"{conclusion}: {_METRIC_NAMES[metric]} {_format_score(result.score, metric)} "
        f"({_format_interval_name(alpha)} {interval}) on {sample_size}, where the best constant prediction scores "
        f"{_format_score(result.baseline_score, metric)}.",
        *_describe_small_classes(scorer, predicted_labels),
        describe_detectable_effect(scorer, result.detectable_gain),
    ]


def describe_conclusion(result: CriterionResult, comparison: ModelComparison, metric_summary: Comparison) -> str:
    margin = _format_gain(comparison.metric_margin, comparison.scorer.metric)
    phrase = _CONCLUSION_PHRASES[result.conclusion].format(margin=margin)
    return f"The candidate is {phrase} the champion: {_format_comparison(metric_summary, comparison.config.alpha)}."


def describe_criterion(criterion: Criterion, context: GateContext) -> str:
    """Returns why a criterion that `select_criterion` returned applies."""
    changes = format_truncated_list(list(context.config_changes))
    description = _CRITERION_DESCRIPTIONS[criterion].format(changes=changes)
    if criterion is Criterion.NEW_CLASSES and context.config_changes:
        return f"{description} The recipe has changed too ({changes})."
    return description


def describe_threshold_fix(result: CriterionResult, violations: list[ChampionViolation], config: GateConfig) -> str:
    """Describes the thresholds that the champion violates, and the outcome for a candidate that meets them."""
    descriptions = []
    for violation in violations:
        name = "accuracy" if violation.class_name is None else f"recall of {violation.class_name}"
        descriptions.append(
            f"{name} ({violation.champion_score:.1%}, where the candidate has {violation.candidate_score:.1%})"
        )
    if result.status == "passed":
        consequence = "only had to avoid being shown worse."
    elif result.conclusion is Conclusion.MEETS_THRESHOLDS_WITH_REGRESSION:
        consequence = "is needed. A person must decide whether that is worth this regression."
    else:
        consequence = f"is needed. It does not meet gate.rule {config.rule}, so a person must decide."
    return (
        f"The champion is significantly below its threshold on {format_truncated_list(descriptions)}, so a candidate "
        f"that meets every threshold {consequence}"
    )


def describe_statistics(result: CriterionResult, comparison: ModelComparison, brier_summary: Comparison) -> list[str]:
    """Reports the Brier scores, the margins that applied, the significance level and the detectable effect."""
    if comparison.detectable_gain > comparison.max_possible_gain:
        power_description = "The champion makes too few errors on these images for any gain to be detectable."
    else:
        power_description = describe_detectable_effect(comparison.scorer, comparison.detectable_gain)
    return [
        f"Its Brier score, the error in its probabilities, is {brier_summary.candidate:.3f} against "
        f"{brier_summary.champion:.3f}.",
        *_describe_result_details(result, comparison),
        *_describe_small_classes(comparison.scorer, comparison.candidate_labels),
        f"This is comparison {comparison.context.try_number} with this champion, so superiority is tested at "
        f"{100 * comparison.spent_alpha:.2g}%. {power_description}",
    ]


def describe_detectable_effect(scorer: MetricScorer, detectable_gain: float) -> str:
    sample = scorer.sample
    unit = "independent groups" if sample.group_count < sample.image_count else "images"
    if detectable_gain > scorer.scale:
        return f"The test split has too few {unit} ({sample.group_count:,}) for any gain to be detectable."
    description = f"The minimum detectable gain on these images is about {_format_gain(detectable_gain, scorer.metric)}"
    if scorer.estimate_required_images(detectable_gain) is None:
        return f"{description}."
    return f"{description}; four times as many {unit} would halve that."


def describe_threshold_violations(violations: Sequence[ThresholdViolation]) -> list[str]:
    """Returns one sentence for each violated config key."""
    violations_by_key: dict[str, list[ThresholdViolation]] = {}
    for violation in violations:
        violations_by_key.setdefault(violation.key, []).append(violation)
    return [_describe_violated_key(key, key_violations) for key, key_violations in violations_by_key.items()]


def describe_regressions(regressions: list[Regression], config: GateConfig) -> list[str]:
    """Describes the worst subgroup regressions in full, and names the rest."""
    reasons = [
        f"The candidate is more than {100 * config.tolerance:g} points worse on {regression.comparison.name}"
        f"{' than the best earlier releases' if regression.is_cumulative else ''}: "
        f"{_format_comparison(regression.comparison, config.alpha)}."
        for regression in regressions[:_MAX_DETAILED_REGRESSIONS]
    ]
    remaining_names = [regression.comparison.name for regression in regressions[_MAX_DETAILED_REGRESSIONS:]]
    if remaining_names:
        reasons.append(f"It also regresses on {_format_names(remaining_names)}.")
    return reasons


def describe_recent_images(recent: Comparison | None, alpha: float) -> list[str]:
    return [f"On the most recent test images: {_format_comparison(recent, alpha)}."] if recent else []


def describe_weakest_class(
    scorer: MetricScorer, candidate_labels: np.ndarray, champion_labels: np.ndarray | None
) -> list[str]:
    """Names the class on which the candidate has the lowest recall, with the champion's recall if there is one."""
    recalls = scorer.compute_recalls(candidate_labels)
    name = select_weakest_class(recalls, scorer.class_sizes)
    if name is None:
        return []
    description = f"The weakest class is {name}, with a recall of {recalls[name]:.1%}"
    if champion_labels is not None:
        description += f" against the champion's {scorer.compute_recalls(champion_labels)[name]:.1%}"
    return [f"{description} on {format_count(int((scorer.labels == name).sum()), 'image')}."]


def describe_unproven_thresholds(thresholds: list[UnprovenThreshold]) -> list[str]:
    descriptions = [
        f"{'accuracy' if entry.class_name is None else f'recall of {entry.class_name}'} is {entry.score:.1%} on "
        f"{format_count(entry.image_count, 'image')}, so it may be as low as {entry.lower_bound:.1%}, against a "
        f"threshold of {entry.threshold:.1%}"
        for entry in sorted(thresholds, key=lambda entry: entry.lower_bound - entry.threshold)
    ]
    if not descriptions:
        return []
    others = f" The same holds for {len(descriptions) - 1:,} more." if len(descriptions) > 1 else ""
    return [f"A threshold is met, but there are too few test images to be sure: {descriptions[0]}.{others}"]


def describe_unrecognized_classes(classes: list[str]) -> str:
    return f"The model recognizes none of the test images of these classes: {_format_names(classes)}."


def describe_miscalibration(miscalibration: Miscalibration) -> str:
    return (
        f"Its probabilities are badly calibrated on the test images: the mean confidence is "
        f"{miscalibration.mean_confidence:.1%} where the accuracy is {miscalibration.accuracy:.1%}, which adds "
        f"{miscalibration.brier_excess:.3f} to the Brier score. The validation images may not resemble the test "
        "images. Set gate.max_calibration_error to replace this check with a limit of your own."
    )


def describe_new_class_recalls(recalls: list[NewClassRecall]) -> list[str]:
    descriptions = [
        f"{entry.name} {entry.recall:.1%} of {format_count(entry.image_count, 'image')}" for entry in recalls
    ]
    return [f"Recall of each new class: {_format_names(descriptions)}."] if recalls else []


def describe_low_new_class_recalls(recalls: list[NewClassRecall], min_recall: float) -> list[str]:
    return [
        f"The new class {entry.name} has recall {entry.recall:.1%}, under gate.min_new_class_recall ({min_recall:.0%})."
        for entry in recalls
    ]


def describe_untested_new_classes(classes: list[str]) -> str:
    return f"No test image shows whether these new classes are recognized: {_format_names(classes)}."


def describe_unchecked_classes(classes: list[str]) -> str:
    return f"gate.min_class_recall cannot be checked without a held-out test image: {_format_names(classes)}."


def describe_warnings(inputs: GateInputs, context: GateContext) -> list[str]:
    """Reports renamed classes, excluded images and missing calibration, none of which changes the status."""
    caveats = []
    if inputs.champion and inputs.champion.class_renames:
        renames = [f"{old_name} as {new_name}" for old_name, new_name in inputs.champion.class_renames.items()]
        caveats.append(f"The champion's predictions are read under the current class names: {_format_names(renames)}.")
    if not inputs.usable_mask.all():
        image_count = format_count(int((~inputs.usable_mask).sum()), "test image")
        caveats.append(f"Every metric leaves out {image_count} whose content or group is in a model's training data.")
    if not context.is_calibrated:
        caveats.append(f"Its probabilities are not calibrated, which takes {MIN_CALIBRATION_IMAGES} validation images.")
    return caveats


def _describe_result_details(result: CriterionResult, comparison: ModelComparison) -> list[str]:
    scores = result.all_class_scores
    if scores:
        metric = comparison.scorer.metric
        description = (
            f"With the new classes, the {_METRIC_NAMES[metric]} is {_format_score(scores.candidate_score, metric)} "
            f"against {_format_score(scores.champion_score, metric)}."
        )
        if scores.tolerated_loss:
            loss = _format_gain(scores.tolerated_loss, metric)
            description += f" The loss on the old classes is {loss}, which gate.tolerance allows."
        return [description]
    margin_description = f"Non-inferiority means a Brier score shown to be at most {comparison.brier_margin:.3f} higher"
    if not comparison.is_champion_best:
        margin_description += (
            f" than that of the best earlier release, from which it differs by "
            f"{comparison.mean_cumulative_regression:+.3f}"
        )
    match result.conclusion:
        case Conclusion.BETTER_BRIER_SCORE:
            return ["The Brier score shows this; the predicted labels alone have too little statistical power."]
        case Conclusion.BRIER_NON_INFERIOR:
            return [f"{margin_description}."]
        case Conclusion.BRIER_NON_INFERIORITY_NOT_SHOWN:
            max_estimate = MAX_ESTIMATE_MARGIN_FRACTION * comparison.brier_margin
            return [
                f"{margin_description}, with an estimate within {max_estimate:.3f} and a metric within gate.margin."
            ]
    return []


def _describe_violated_key(key: str, violations: list[ThresholdViolation]) -> str:
    if key == "min_class_recall":
        descriptions = [
            f"{violation.class_name} ({violation.value:.1%}, against {violation.threshold:.1%})"
            for violation in violations
        ]
        return f"Recall is under gate.min_class_recall for {_format_names(descriptions)}."
    (violation,) = violations
    if key == "min_accuracy":
        return f"Accuracy is {violation.value:.2%}, under gate.min_accuracy ({violation.threshold:.2%})."
    return f"{_UPPER_THRESHOLD_NAMES[key]} is {violation.value:.3g}, over gate.{key} ({violation.threshold:g})."


def _describe_small_classes(scorer: MetricScorer, predicted_labels: np.ndarray) -> list[str]:
    """Reports the classes that have too few test images to count toward balanced accuracy."""
    small_classes = sorted(scorer.class_sizes.keys() - set(scorer.averaged_classes))
    if not small_classes:
        return []
    is_correct = scorer.labels == predicted_labels
    descriptions = [
        f"{name} ({is_correct[scorer.labels == name].sum()} correct of {(scorer.labels == name).sum()})"
        for name in small_classes
    ]
    return [
        f"Classes with under {MIN_IMAGES_TO_AVERAGE} test images are not in the average: {_format_names(descriptions)}."
    ]


def _format_comparison(summary: Comparison, alpha: float) -> str:
    sample_size = _format_sample_size(summary.images, summary.group_count or summary.images, "image")
    interval_name = _format_interval_name(alpha)
    if summary.metric == "cost":
        return (
            f"a cost of {summary.candidate:.3g} per image against {summary.champion:.3g} on {sample_size}, a saving of "
            f"{summary.champion - summary.candidate:+.2g} ({interval_name} {summary.low:+.2g} to {summary.high:+.2g})"
        )
    return (
        f"{_METRIC_NAMES[summary.metric]} {summary.candidate:.1%} against {summary.champion:.1%} on {sample_size}, "
        f"a difference of {100 * (summary.candidate - summary.champion):+.1f} points "
        f"({interval_name} {100 * summary.low:+.1f} to {100 * summary.high:+.1f})"
    )


def _format_sample_size(image_count: int, group_count: int, noun: str) -> str:
    if group_count < image_count:
        return f"{format_count(image_count, noun)} in {format_count(group_count, 'group')}"
    return format_count(image_count, noun)


def _format_interval_name(alpha: float) -> str:
    return f"{1 - 2 * alpha:.0%} interval"


def _format_score(score: float, metric: Metric) -> str:
    return f"{score:.3g}" if metric == "cost" else f"{score:.1%}"


def _format_gain(gain: float, metric: Metric) -> str:
    return f"{gain:.2g} per image" if metric == "cost" else f"{100 * gain:.1f} points"


def _format_names(names: list[str]) -> str:
    return format_truncated_list(names, _MAX_LISTED_NAMES)
