"""Compares frozen features and then, if they leave much to gain, fine-tuned networks by successive halving."""

import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from components.candidate.search.candidates import CENTER, WHOLE_IMAGE, CandidateBuilder, Crop
from components.candidate.search.config import SearchSpace
from components.candidate.search.sample import SearchSample
from components.examples import Examples
from components.findings import DataSummary
from components.registry.recipe_choice import RecipeCandidate, RecipeChoice, Trial
from trainer_module.errors import VisiongateError
from trainer_module.training.cluster_folds import Folds, HeldOutScore, split_by_cluster
from trainer_module.training.feature_weighting import compute_backbone_scales
from trainer_module.training.trials import extract_training_features, iterate_trial_logits
from trainer_module.utils import console
from trainer_module.utils.features import standardize_features

_MIN_SCORED_IMAGES = 20  # In each fold.
# A crop discards part of each image, and a change of recipe unsettles the gate, so both need this much evidence.
_STANDARD_ERRORS_TO_SWITCH = 2
_SUFFICIENT_ACCURACY = 0.95
# Fine-tuning the light backbone does not close a larger gap than this to the Brier score of the joined features.
_MAX_LIGHT_LOSS_RATIO = 1.25
_ROUND_EXAMPLES = (800, 2000)  # Half of the candidates continue after each round.
_MAX_AFFECTED_CLASSES = 5


def search_recipes(
    space: SearchSpace, examples: Examples, cache_directory: Path, incumbent: RecipeCandidate | None
) -> RecipeChoice:
    """Returns the best candidate for the training split. It reads neither the validation nor the test split.

    `incumbent`, the earlier choice, wins unless another candidate is clearly better.
    """
    start_time = time.monotonic()
    search = _Search(space, examples.summary(), SearchSample.draw(examples, cache_directory), incumbent)
    try:
        search.compare_candidates()
    except VisiongateError as error:  # Trainer reports it too, if the chosen candidate has the same problem.
        console.print_message(f"  The search stopped early. {error}")
        search.choice.is_complete = False
        if not search.choice.trials:
            search.choice.candidate = RecipeCandidate(name="frozen dinov2-small", recipe="photos")
    if incumbent and (search.choice.exceeded_time_limit or not search.choice.is_complete):
        search.choice.candidate = incumbent
    return search.choice.model_copy(update={"seconds": round(time.monotonic() - start_time, 1)})


class _Result(NamedTuple):
    candidate: RecipeCandidate
    score: HeldOutScore
    logits: np.ndarray  # Held out.


class _Search:
    """`choice` is the best result so far."""

    def __init__(
        self, space: SearchSpace, data: DataSummary, sample: SearchSample, incumbent: RecipeCandidate | None
    ) -> None:
        self._space = space
        self._sample = sample
        self._incumbent_name = incumbent.name if incumbent else ""
        self._was_fine_tuned = incumbent is not None and incumbent.recipe != "photos"
        self._builder = CandidateBuilder(data.counts["train"], sample.mean_size)
        self._deadline = time.monotonic() + space.search.time_limit
        is_accuracy = space.gate.select_metric(counts["train"] for counts in data.class_counts.values()) == "accuracy"
        class_weights = (sample.class_sizes if is_accuracy else 1) / np.bincount(sample.labels)
        self._weights = class_weights[sample.labels]
        self.choice = RecipeChoice(
            candidate=self._builder.build_joined_candidate(WHOLE_IMAGE),
            training_images=data.counts["train"],
            class_count=len(data.classes),
        )

    def compare_candidates(self) -> None:
        light_candidates = [self._builder.build_light_candidate(crop) for crop in (WHOLE_IMAGE, CENTER)]
        light_features = [self._extract_features(candidate)[0] for candidate in light_candidates]
        folds = Folds.from_clusters(self._sample.labels, self._weights, self._sample.group_ids, light_features)
        if min((folds.is_scorable & rows).sum() for rows in (folds.is_second, ~folds.is_second)) < _MIN_SCORED_IMAGES:
            console.print_message("  There are too few independent images to compare recipes.")
            return
        crop, light = self._select_crop(
            *map(partial(self._try_features, folds=folds), light_candidates, light_features)
        )
        self.choice.candidate = light.candidate
        if self._is_out_of_time():
            return

        heavy = self._compare_heavy_features(crop, folds)
        best = heavy if self._is_preferred(heavy, light) else light
        self.choice.candidate = best.candidate
        can_gain = (
            best.score.accuracy < _SUFFICIENT_ACCURACY and light.score.loss < _MAX_LIGHT_LOSS_RATIO * best.score.loss
        )
        if can_gain or self._was_fine_tuned:
            self.choice.candidate = self._compare_fine_tuning(crop, folds, best).candidate

    def _compare_heavy_features(self, crop: Crop, folds: Folds) -> _Result:
        """Returns the result of DINOv2 joined with a second backbone, or alone if that adds only cost."""
        candidate = self._builder.build_joined_candidate(crop)
        first_features, second_features = self._extract_features(candidate)
        features = np.concatenate([first_features, second_features], 1)
        features *= compute_backbone_scales(features, folds, first_features.shape[1])
        joined = self._try_features(candidate, features, folds)
        self._measure_gap(features, folds, joined.logits)
        if self._builder.is_small:
            return joined
        alone = self._try_features(self._builder.build_dinov2_candidate(crop), first_features, folds)
        return alone if self._is_preferred(alone, joined, _STANDARD_ERRORS_TO_SWITCH) else joined

    def _select_crop(self, whole: _Result, center: _Result) -> tuple[Crop, _Result]:
        was_center = self._incumbent_name.endswith(CENTER.name)
        standard_errors = -_STANDARD_ERRORS_TO_SWITCH if was_center else _STANDARD_ERRORS_TO_SWITCH
        return (CENTER, center) if center.score.is_better_than(whole.score, standard_errors) else (WHOLE_IMAGE, whole)

    def _try_features(self, candidate: RecipeCandidate, features: np.ndarray, folds: Folds) -> _Result:
        logits = folds.compute_ridge_logits(features)
        return _Result(candidate, self._record_trial(candidate, folds.score_logits(logits)), logits)

    def _compare_fine_tuning(self, crop: Crop, folds: Folds, frozen: _Result) -> _Result:
        """Trains on the first fold and scores on the second. The winner must then match `frozen` there."""
        is_held_out = folds.is_second & folds.is_scorable
        frozen_score = self._record_trial(frozen.candidate, folds.score_logits(frozen.logits, is_held_out))
        frozen = frozen._replace(score=frozen_score)
        candidates = {candidate.name: candidate for candidate in self._builder.list_fine_tuning_candidates(crop)}
        trials = {}
        for name, candidate in candidates.items():
            # A class that only the second fold has is fitted too, because a model needs an image of each class.
            job = self._sample.build_job(self._space.build_settings(candidate), ~is_held_out, is_held_out)
            trials[name] = iterate_trial_logits(job, _ROUND_EXAMPLES)
        results: dict[str, _Result] = {}
        for example_count in np.cumsum(_ROUND_EXAMPLES).tolist():
            for name, trial in trials.items():
                if not self._is_out_of_time():
                    logits = next(trial)
                    score = HeldOutScore.from_logits(logits, folds.labels[is_held_out], folds.weights[is_held_out])
                    results[name] = _Result(
                        candidates[name], self._record_trial(candidates[name], score, example_count), logits
                    )
            ranking = sorted((name for name in trials if name in results), key=lambda name: results[name].score.loss)
            if self._incumbent_name in ranking and self._is_preferred(
                results[self._incumbent_name], results[ranking[0]]
            ):
                ranking.sort(key=lambda name: name != self._incumbent_name)
            trials = {name: trials[name] for name in ranking[: (len(ranking) + 1) // 2]}
        # A fine-tuned network gains more from the full training's images and steps, so it wins a tie.
        return next((results[name] for name in trials if self._is_preferred(results[name], frozen)), frozen)

    def _is_preferred(self, preferred: _Result, other: _Result, tolerance: float = 1) -> bool:
        """Returns whether `preferred` is at most `tolerance` standard errors worse, unless either is the incumbent."""
        if preferred.candidate.name == self._incumbent_name:
            tolerance = _STANDARD_ERRORS_TO_SWITCH
        elif other.candidate.name == self._incumbent_name:
            tolerance = -_STANDARD_ERRORS_TO_SWITCH
        return preferred.score.is_better_than(other.score, -tolerance)

    def _extract_features(self, candidate: RecipeCandidate) -> list[np.ndarray]:
        every_image = np.ones(len(self._sample.labels), bool)
        job = self._sample.build_job(self._space.build_settings(candidate), every_image, ~every_image)
        return [standardize_features(features) for features in extract_training_features(job)]

    def _measure_gap(self, features: np.ndarray, cluster_folds: Folds, cluster_logits: np.ndarray) -> None:
        labels = self._sample.labels
        random_folds = Folds(labels, self._weights, split_by_cluster(labels, self._sample.group_ids, None))
        random_logits = random_folds.compute_ridge_logits(features)
        self.choice.random_fold_accuracy = random_folds.score_logits(random_logits).accuracy
        self.choice.scored_images = int(cluster_folds.is_scorable.sum())
        self.choice.cluster_fold_accuracy = cluster_folds.score_logits(cluster_logits).accuracy
        lost_images = (random_logits.argmax(1) == labels).astype(int) - (cluster_logits.argmax(1) == labels)
        lost_recalls = np.bincount(labels, lost_images) / np.bincount(labels)
        class_indices = np.argsort(-lost_recalls, kind="stable")[:_MAX_AFFECTED_CLASSES]
        self.choice.most_affected_classes = [
            self._sample.classes[index] for index in class_indices if lost_recalls[index] > 0
        ]

    def _record_trial(self, candidate: RecipeCandidate, score: HeldOutScore, example_count: int = 0) -> HeldOutScore:
        trial = Trial(
            name=candidate.name,
            training_examples=example_count,
            scored_images=len(score.losses),
            accuracy=score.accuracy,
            brier_score=score.loss,
        )
        self.choice.trials.append(trial)
        training = f", after {example_count:,} examples" if example_count else ""
        console.print_message(
            f"  Tried {trial.name}{training}: accuracy {trial.accuracy:.1%}, Brier score {trial.brier_score:.3f} "
            f"on {trial.scored_images} images"
        )
        return score

    def _is_out_of_time(self) -> bool:
        is_late = time.monotonic() > self._deadline
        if is_late:
            self.choice.exceeded_time_limit = self._space.search.time_limit
            console.print_message("  Skipping a trial, because search.time_limit has passed.")
        return is_late
