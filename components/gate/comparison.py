"""Paired tests of the candidate against the champion, on the test images of the classes that both have."""

from functools import cached_property

import numpy as np
import pandas as pd

from components.gate.config import GateConfig
from components.gate.history import ReleaseHistory
from components.gate.hypothesis_tests import PairedScoreTest, PairedTest, compute_detectable_effect
from components.gate.inputs import GateContext, GateInputs, ModelOutputs
from components.gate.metrics import BRIER_PSEUDO_GAIN, MetricScorer, compute_brier_scores
from components.gate.schemas import Comparison

# Either the Brier test or the metric test can show superiority, so they split the comparison's alpha.
_BRIER_ALPHA_FRACTION = 0.85
_FIRST_COMPARISON_ALPHA_FRACTION = 0.7
# The Brier non-inferiority margin is this fraction of the champion's score, clipped to these multiples of gate.margin.
_RELATIVE_BRIER_MARGIN = 0.1
_MIN_BRIER_MARGIN_MULTIPLE = 0.5
_MAX_BRIER_MARGIN_MULTIPLE = 1.5
# The estimated regression may use this fraction of the margin. Otherwise a year of clearly worse candidates too often
# has one that is lucky enough to pass.
MAX_ESTIMATE_MARGIN_FRACTION = 0.2


def compute_alpha_spending(alpha: float, try_number: int) -> float:
    """Returns the significance level of comparison `try_number` with one champion. The levels sum to `alpha`."""
    if try_number == 1:
        return _FIRST_COMPARISON_ALPHA_FRACTION * alpha
    return 2 * (1 - _FIRST_COMPARISON_ALPHA_FRACTION) * alpha / (try_number * (try_number + 1))


def summarize_test(
    name: str, test: PairedTest, candidate_score: float, champion_score: float, alpha: float, metric: str = "accuracy"
) -> Comparison:
    """Returns the stored form of `test`, with a confidence interval that has `alpha` in each tail."""
    return Comparison(
        name=name,
        images=test.image_count,
        group_count=test.group_count,
        candidate=candidate_score,
        champion=champion_score,
        low=test.compute_lower_bound(alpha),
        high=-test.swap_models().compute_lower_bound(alpha),
        p_better=test.compute_p_value(),
        metric=metric,
    )


class ModelComparison:
    """Compares the predicted labels by `gate.metric`, and the probabilities by the Brier score.

    Per-image arrays have one row for each image in `row_mask`: the usable test images of the shared classes.
    Tests of superiority use part of `spent_alpha`. All others use `gate.alpha`, however many came before.
    """

    def __init__(self, inputs: GateInputs, champion: ModelOutputs, context: GateContext, config: GateConfig) -> None:
        self.inputs = inputs
        self.champion = champion
        self.context = context
        self.config = config
        self.spent_alpha = compute_alpha_spending(config.alpha, context.try_number)
        self.brier_alpha = _BRIER_ALPHA_FRACTION * self.spent_alpha
        self.metric_alpha = (1 - _BRIER_ALPHA_FRACTION) * self.spent_alpha
        self.shared_classes = sorted(set(inputs.candidate.classes) & set(champion.mapped_classes))
        label_indices = inputs.get_label_indices(self.shared_classes)
        self.row_mask = inputs.usable_mask & (label_indices >= 0)
        self.label_indices = label_indices[self.row_mask]
        self.candidate_labels = inputs.candidate.predicted_labels[self.row_mask]
        self.champion_labels = champion.mapped_labels[self.row_mask]
        self.sample = inputs.sample.select_rows(self.row_mask)
        self.scorer = MetricScorer(context.metric, inputs.labels[self.row_mask], self.sample, config)
        self.candidate_correct = self.candidate_labels == self.scorer.labels
        self.champion_correct = self.champion_labels == self.scorer.labels

    @cached_property
    def history(self) -> ReleaseHistory:
        """The results of earlier releases, with no missing values."""
        history = self.inputs.history or ReleaseHistory.create_empty(len(self.row_mask))
        return history.select_rows(self.row_mask).fill_missing(self.champion_correct)

    @cached_property
    def relabeled_champion_correct(self) -> np.ndarray:
        """Whether the champion would be correct under the candidate's decision rule."""
        probabilities = self.champion.renormalize_probabilities(self.shared_classes, self.row_mask)
        return self.context.decision.select_labels(self.shared_classes, probabilities) == self.scorer.labels

    @cached_property
    def predicts_new_class(self) -> np.ndarray:
        """Whether the candidate predicts a class that the champion lacks."""
        return ~pd.Index(self.candidate_labels, dtype=object).isin(self.shared_classes)

    @cached_property
    def candidate_brier_scores(self) -> np.ndarray:
        return self._compute_brier_scores(self.inputs.candidate)

    @cached_property
    def champion_brier_scores(self) -> np.ndarray:
        return self._compute_brier_scores(self.champion)

    @cached_property
    def cumulative_brier_regression(self) -> np.ndarray:
        """The candidate's Brier score minus that of the best release so far."""
        regression = self.candidate_brier_scores - self.champion_brier_scores
        return regression if self.is_champion_best else regression + self.history.brier_regression

    @cached_property
    def is_champion_best(self) -> bool:
        return self._compute_weighted_mean(self.history.brier_regression) <= 0

    @cached_property
    def mean_cumulative_regression(self) -> float:
        return self._compute_weighted_mean(self.cumulative_brier_regression)

    @cached_property
    def metric_test(self) -> PairedTest:
        return self.scorer.build_paired_test(self.candidate_labels, self.champion_labels)

    @cached_property
    def brier_test(self) -> PairedScoreTest:
        return self._build_brier_test(self.champion_brier_scores - self.candidate_brier_scores)

    @cached_property
    def brier_margin(self) -> float:
        """The non-inferiority margin of the Brier score."""
        margin = _RELATIVE_BRIER_MARGIN * self._compute_weighted_mean(self.champion_brier_scores)
        min_margin = _MIN_BRIER_MARGIN_MULTIPLE * self.config.margin
        max_margin = _MAX_BRIER_MARGIN_MULTIPLE * self.config.margin
        return float(np.clip(margin, min_margin, max_margin))

    @property
    def metric_margin(self) -> float:
        """`gate.margin` in the metric's units."""
        return self.config.margin * self.scorer.scale

    @cached_property
    def max_possible_gain(self) -> float:
        """The gain in the metric of a model that makes no errors."""
        perfect_scores = self.scorer.score_examples(self.scorer.labels)
        return self.sample.compute_mean(perfect_scores - self.scorer.score_examples(self.champion_labels))

    @cached_property
    def detectable_gain(self) -> float:
        """The approximate minimum gain in the metric that either test detects with 80% power.

        A gain in the Brier score is converted on the assumption that errors decrease in proportion to it.
        """
        scorer = self.scorer
        gains = scorer.score_examples(self.candidate_labels) - scorer.score_examples(self.champion_labels)
        metric_effect = compute_detectable_effect(scorer.build_gain_test(gains).standard_error, self.metric_alpha)
        champion_brier_score = max(self._compute_weighted_mean(self.champion_brier_scores), 1e-9)
        brier_to_metric_ratio = max(self.max_possible_gain / champion_brier_score, scorer.scale / 2)
        brier_effect = compute_detectable_effect(self.brier_test.standard_error, self.brier_alpha)
        single_image_gain = scorer.scale / len(gains)
        return float(max(min(metric_effect, brier_effect * brier_to_metric_ratio), single_image_gain))

    def is_metric_better(self) -> bool:
        return self.metric_test.compute_p_value() <= self.metric_alpha

    def is_brier_better(self) -> bool:
        return self.brier_test.compute_p_value() <= self.brier_alpha

    def is_metric_worse(self, margin: float = 0) -> bool:
        """Returns whether the candidate's metric is significantly worse than the champion's, by over `margin`."""
        return self.metric_test.swap_models().compute_p_value(margin) <= self.config.alpha

    def is_brier_worse(self, margin: float = 0) -> bool:
        """Returns whether the candidate's Brier score is significantly worse than the champion's, by over `margin`."""
        return self.brier_test.swap_models().compute_p_value(margin) <= self.config.alpha

    def is_non_inferior(self) -> bool:
        """Returns whether any regression from the best release is shown to be within `brier_margin`."""
        if self.mean_cumulative_regression > MAX_ESTIMATE_MARGIN_FRACTION * self.brier_margin:
            return False
        test = self._build_brier_test(-self.cumulative_brier_regression)
        return test.compute_p_value(-self.brier_margin) <= self.config.alpha

    def summarize_metric_test(self) -> Comparison:
        candidate_score = self.scorer.compute_score(self.candidate_labels)
        champion_score = self.scorer.compute_score(self.champion_labels)
        return summarize_test(
            "all shared classes",
            self.metric_test,
            candidate_score,
            champion_score,
            self.config.alpha,
            self.scorer.metric,
        )

    def summarize_brier_test(self) -> Comparison:
        candidate_score = self._compute_weighted_mean(self.candidate_brier_scores)
        champion_score = self._compute_weighted_mean(self.champion_brier_scores)
        return summarize_test("Brier score", self.brier_test, candidate_score, champion_score, self.config.alpha)

    def _compute_brier_scores(self, model: ModelOutputs) -> np.ndarray:
        """Returns the per-image scores under the class mapping that is most favorable to `model`."""
        class_weights = np.array([self.scorer.class_weights.get(name, 0) for name in self.shared_classes])
        scores_by_mapping = []
        for outputs in model.list_class_mappings():
            probabilities = outputs.renormalize_probabilities(self.shared_classes, self.row_mask)
            scores_by_mapping.append(
                compute_brier_scores(probabilities, self.label_indices, class_weights, self.sample.weights)
            )
        return min(scores_by_mapping, key=self._compute_weighted_mean)

    def _compute_weighted_mean(self, values: np.ndarray) -> float:
        """Returns the mean of per-image `values`, with the classes weighted as in the metric."""
        return self.sample.compute_mean(values * self.scorer.image_weights) / self.scorer.scale

    def _build_brier_test(self, gains: np.ndarray) -> PairedScoreTest:
        weights = self.scorer.image_weights / self.scorer.scale
        pseudo_gain = BRIER_PSEUDO_GAIN * max((weights**2).mean(), 1)
        return self.sample.build_score_test(gains * weights, pseudo_gain)
