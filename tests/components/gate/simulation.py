"""Seeded simulations of the gate on synthetic models whose true accuracy is known. The benchmarks use them too."""

import functools

import numpy as np
from scipy import optimize, special, stats

from components.gate.comparison import ModelComparison
from components.gate.config import GateConfig
from components.gate.criteria import check_superiority
from components.gate.hypothesis_tests import PairedBinaryTest
from components.gate.inputs import GateContext, GateInputs, ModelOutputs
from components.gate.sample import Sample
from components.gate.verdict import compute_verdict

CLASSES = ["a", "b"]
CHAMPION_ACCURACY = 0.85
DISAGREEMENT_RATE = 0.1  # Between two equally good models.


def build_gate_inputs(labels, candidate, champion, **fields):
    """By default, the images are usable and independent, and arrived together."""
    defaults = {
        "usable_mask": np.ones(len(labels), bool),
        "sample": Sample.from_groups(np.arange(len(labels))),
        "arrivals": np.zeros(len(labels), int),
    }
    return GateInputs(labels, candidate, champion, **defaults | fields)


class SimulatedTestSet:
    """Binary test images of varied difficulty, in consecutive groups of `group_size`."""

    def __init__(self, rng, image_count, group_size=1):
        self.rng = rng
        self.group_ids = np.arange(image_count) // group_size
        self.label_indices = self.group_ids % 2
        self.labels = np.array(CLASSES, object)[self.label_indices]
        self.difficulty = self._sample_noise()

    def _sample_noise(self):
        """Returns standard normal noise for each image, which is mostly shared within a group."""
        group_count = self.group_ids[-1] + 1
        group_noise = self.rng.normal(size=group_count)[self.group_ids]
        if group_count == len(group_noise):
            return group_noise
        return 0.9 * group_noise + 0.19**0.5 * self.rng.normal(size=len(group_noise))

    def sample_model(self, accuracy=CHAMPION_ACCURACY):
        """Returns the outputs of a new model whose true accuracy is `accuracy`."""
        correlation = compute_model_correlation()
        margins = (
            stats.norm.ppf(accuracy)
            + correlation**0.5 * self.difficulty
            + (1 - correlation) ** 0.5 * self._sample_noise()
        )
        positive_probabilities = special.expit(2 * margins * (2 * self.label_indices - 1))
        predicted_labels = np.array(CLASSES, object)[(positive_probabilities > 0.5).astype(int)]
        probabilities = np.stack([1 - positive_probabilities, positive_probabilities], 1)
        return ModelOutputs(CLASSES, predicted_labels, probabilities)

    def build_inputs(self, candidate, champion):
        return build_gate_inputs(self.labels, candidate, champion, sample=Sample.from_groups(self.group_ids))

    def is_promoted(self, candidate, champion, try_number):
        """Returns whether a candidate with a changed recipe passes the default gate."""
        inputs = self.build_inputs(candidate, champion)
        context = GateContext(try_number=try_number, config_changes=("train.epochs",))
        # The rest of the gate is slow and can only refuse, so it runs only if the superiority test passes.
        if check_superiority(ModelComparison(inputs, champion, context, GateConfig())).status != "passed":
            return False
        return compute_verdict(inputs, context, [], GateConfig()).verdict.status == "passed"


@functools.cache
def compute_model_correlation():
    """Returns the correlation of two models' margins at which they disagree on DISAGREEMENT_RATE of the images."""
    error_thresholds = [-stats.norm.ppf(CHAMPION_ACCURACY)] * 2

    def compute_excess_disagreement(correlation):
        distribution = stats.multivariate_normal(cov=[[1, correlation], [correlation, 1]], seed=0)
        return 2 * (1 - CHAMPION_ACCURACY - distribution.cdf(error_thresholds)) - DISAGREEMENT_RATE

    return round(optimize.brentq(compute_excess_disagreement, 0, 0.99, xtol=1e-3), 2)


def simulate_first_false_promotions(image_count, group_size, max_comparisons, trial_count):
    """Returns, for each trial, the first try number at which an equally good candidate passes, or infinity."""
    try_numbers = np.full(trial_count, np.inf)
    for trial in range(trial_count):
        test_set = SimulatedTestSet(np.random.default_rng([image_count, group_size, trial]), image_count, group_size)
        champion = test_set.sample_model()
        for try_number in range(1, max_comparisons + 1):
            if test_set.is_promoted(test_set.sample_model(), champion, try_number):
                try_numbers[trial] = try_number
                break
    return try_numbers


def simulate_promotion_rate(image_count, accuracy_gain, try_number, trial_count):
    """Returns the fraction of trials in which a candidate with this true `accuracy_gain` passes."""
    promotion_count = 0
    for trial in range(trial_count):
        test_set = SimulatedTestSet(np.random.default_rng([image_count, trial]), image_count)
        candidate = test_set.sample_model(CHAMPION_ACCURACY + accuracy_gain)
        promotion_count += test_set.is_promoted(candidate, test_set.sample_model(), try_number)
    return promotion_count / trial_count


def simulate_grouped_error_rates(group_count, mean_group_size, correlated_fraction, trial_count):
    """Returns the type I error rates of the accuracy tests at a 5% level.

    In `correlated_fraction` of the groups, each model is correct on all of the images or on none.
    """
    rng = np.random.default_rng(group_count)

    def sample_outcomes(group_ids, correlated_mask, accuracy_gain):
        """Returns whether the candidate, and whether the champion, is correct on each image."""
        loss_rate = DISAGREEMENT_RATE / 2
        win_rate = loss_rate + accuracy_gain
        rates = [win_rate, loss_rate, 1 - win_rate - loss_rate]
        group_outcomes = rng.choice(["win", "loss", "tie"], group_count, p=rates)
        image_outcomes = rng.choice(["win", "loss", "tie"], len(group_ids), p=rates)
        outcomes = np.where(correlated_mask, group_outcomes[group_ids], image_outcomes)
        return outcomes != "loss", outcomes != "win"

    p_values = []
    for _ in range(trial_count):
        group_ids = np.repeat(np.arange(group_count), np.maximum(rng.poisson(mean_group_size, group_count), 1))
        correlated_mask = (rng.random(group_count) < correlated_fraction)[group_ids]
        equal_outcomes = sample_outcomes(group_ids, correlated_mask, 0)
        worse_outcomes = sample_outcomes(group_ids, correlated_mask, -0.02)
        p_values.append(
            [
                PairedBinaryTest.from_outcomes(*equal_outcomes, group_ids).compute_p_value(),
                PairedBinaryTest.from_outcomes(*worse_outcomes, group_ids).compute_p_value(-0.02),
                PairedBinaryTest.from_outcomes(*equal_outcomes).compute_p_value(),
            ]
        )
    names = ["equal promoted", "2 points worse called not worse", "equal promoted if groups are ignored"]
    return dict(zip(names, (np.array(p_values) <= 0.05).mean(axis=0).tolist(), strict=True))
