"""Collects features and logits during training, for the label audit and the out-of-distribution detector."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import tensorflow as tf

from trainer_module.input.dataset import DecodedSplit
from trainer_module.models.layers import build_embedding_function
from trainer_module.postprocessing.calibration import Calibration, fit_temperature
from trainer_module.postprocessing.label_scores import (
    LABEL_SCORE_DTYPE,
    compute_label_scores,
    cross_validate_label_scores,
)
from trainer_module.postprocessing.ood import OodDetector
from trainer_module.training.context import TrainingContext
from trainer_module.training.image_views import ImageView, list_augmented_views
from trainer_module.training.phase import PhaseSetup

# A network memorizes wrong labels late in a long training, so its logits are also taken at these fractions of a phase.
_LOGIT_SNAPSHOT_FRACTIONS = (0.2, 0.35, 0.5)
_MIN_EPOCHS_FOR_SNAPSHOTS = 12
_MAX_SNAPSHOT_LOGITS = 1 << 24
# It memorizes a small dataset almost at once, so there its features are taken at this fraction, and cross-validated.
_FEATURE_SNAPSHOT_FRACTION = 0.1
_MAX_SMALL_DATASET_IMAGES = 10_000

# A label with lower odds than this against the best other class is scored again, with test-time augmentation.
_MIN_CONFIDENT_ODDS = 2
# The limit on the cost of that, in passes over the split.
_MAX_RESCORING_PASSES = 2.5

_OOD_SAMPLE_PIXELS = 1 << 22
_MIN_OOD_SAMPLE_IMAGES = 128
_MAX_OOD_SAMPLE_IMAGES = 2000


class LabelScoreCollector:
    """Takes snapshots of the model's outputs before it can memorize wrong labels, and scores the labels from them.

    The training loop calls `on_phase_begin` and `on_epoch_end`, and includes `variables` in its checkpoints.
    """

    def __init__(self, context: TrainingContext) -> None:
        self._context = context
        self._frozen_features: np.ndarray | None = None  # A resumed head phase computes these again.
        with tf.device("CPU"):
            self._snapshot_count = tf.Variable(0, dtype=tf.int64)
            # These are scalar zeros until they are first assigned.
            self._feature_snapshot = tf.Variable(0.0, shape=tf.TensorShape(None))
            self._train_logit_sum = tf.Variable(0.0, shape=tf.TensorShape(None))
            self._validation_logit_sum = tf.Variable(0.0, shape=tf.TensorShape(None))

    @property
    def variables(self) -> list[tf.Variable]:
        """The state that a checkpoint must include, because it was computed from the weights of earlier epochs."""
        return [self._snapshot_count, self._feature_snapshot, self._train_logit_sum, self._validation_logit_sum]

    @property
    def snapshot_count(self) -> int:
        """The number of logit snapshots taken so far."""
        return int(self._snapshot_count.numpy())

    def on_phase_begin(self, setup: PhaseSetup) -> None:
        """Keeps the frozen features of a head phase, unless there are earlier features."""
        if setup.is_head and self._get_early_features() is None and setup.sampler.examples.ndim == 3:
            self._frozen_features = setup.sampler.examples[:, 0]

    def on_epoch_end(self, setup: PhaseSetup, completed_fraction: float, validation_logits: np.ndarray) -> None:
        """Takes a snapshot if one is due at `completed_fraction` of the phase."""
        if not self._needs_snapshots(setup):
            return
        train = self._context.train
        if len(train) <= _MAX_SMALL_DATASET_IMAGES:
            if completed_fraction >= _FEATURE_SNAPSHOT_FRACTION:
                self._feature_snapshot.assign(self._compute_features(train, len(train)))
        elif self.snapshot_count < sum(completed_fraction >= fraction for fraction in _LOGIT_SNAPSHOT_FRACTIONS):
            train_logits = np.concatenate([logits for _, logits in self._iterate_outputs(train, len(train))])
            self._train_logit_sum.assign(self._train_logit_sum.numpy() + train_logits)
            self._validation_logit_sum.assign(self._validation_logit_sum.numpy() + validation_logits)
            self._snapshot_count.assign_add(1)

    def compute_label_scores(self, validation_logits: np.ndarray) -> np.ndarray:
        """Returns a LABEL_SCORE_DTYPE row per training image, then per validation image. Empty under a time limit.

        `validation_logits` are those of the final weights.
        """
        context = self._context
        if context.time_budget.is_limited:
            return np.zeros(0, LABEL_SCORE_DTYPE)
        validation_labels = context.validation.labels
        summed_logits = validation_logits + self._validation_logit_sum.numpy()
        term_count = self.snapshot_count + 1
        temperature = term_count * fit_temperature(summed_logits / term_count, validation_labels)
        calibration = Calibration(temperature, np.zeros(1), 0)

        features = self._get_early_features()
        if features is None:
            train_scores = self._score_split(context.train, self._train_logit_sum.numpy(), calibration)
            validation_scores = self._score_split(context.validation, self._validation_logit_sum.numpy(), calibration)
        else:
            class_count = len(context.job.classes)
            train_scores = cross_validate_label_scores(
                features, context.train.labels, context.train_groups, class_count
            )
            validation_probabilities = calibration.compute_probabilities(summed_logits)
            validation_scores = compute_label_scores(validation_probabilities, validation_labels)
        return np.concatenate([train_scores, validation_scores])

    def fit_ood_detector(self, last_phase: PhaseSetup) -> OodDetector:
        """Fits the detector on a sample of each split, reusing a pretrained backbone's frozen features if possible."""
        context = self._context
        if last_phase.validation_features is not None and context.job.feature_cache:
            return OodDetector.fit(
                last_phase.sampler.examples[:_MAX_OOD_SAMPLE_IMAGES, 0],
                last_phase.validation_features[:_MAX_OOD_SAMPLE_IMAGES],
            )
        image_count = _OOD_SAMPLE_PIXELS // context.train.pixel_count
        image_count = min(max(image_count, _MIN_OOD_SAMPLE_IMAGES), _MAX_OOD_SAMPLE_IMAGES)
        if context.time_budget.is_limited:
            image_count //= 4
        return OodDetector.fit(
            self._compute_features(context.train, image_count), self._compute_features(context.validation, image_count)
        )

    def _get_early_features(self) -> np.ndarray | None:
        """Returns the training images' features from before the network could memorize labels, if there are any."""
        feature_snapshot = self._feature_snapshot.numpy()
        return feature_snapshot if feature_snapshot.ndim else self._frozen_features

    def _needs_snapshots(self, setup: PhaseSetup) -> bool:
        context = self._context
        logit_count = len(context.train) * len(context.job.classes)
        is_affordable = logit_count <= _MAX_SNAPSHOT_LOGITS and not context.time_budget.is_limited
        can_memorize = context.config.epochs >= _MIN_EPOCHS_FOR_SNAPSHOTS and not setup.is_head
        return is_affordable and can_memorize and self._get_early_features() is None

    def _score_split(self, split: DecodedSplit, logit_sum: np.ndarray, calibration: Calibration) -> np.ndarray:
        """Scores each label with the final weights plus `logit_sum`, and an uncertain one again over several views."""
        preprocess = self._context.job.settings.preprocess
        batch_size = split.batch_size
        scores = np.zeros(len(split), LABEL_SCORE_DTYPE)

        def update_scores(indices: np.ndarray, views: list[ImageView]) -> None:
            for start in range(0, len(indices), batch_size):
                rows = indices[start : start + batch_size]
                pixels = split.pixels[rows]
                logits = np.mean([self._run_model(view.apply_to(pixels))[1] for view in views], 0)
                if logit_sum.ndim:
                    logits += logit_sum[rows]
                scores[rows] = compute_label_scores(calibration.compute_probabilities(logits), split.labels[rows])

        shift_pixels = min(preprocess.pad, max(1, min(preprocess.decoded_shape) // 32))
        views = list_augmented_views(preprocess.flip, shift_pixels)
        update_scores(np.arange(len(split)), views[:1])
        is_uncertain = scores["label_probability"] < _MIN_CONFIDENT_ODDS * scores["alternative_probability"]
        uncertain_indices = np.flatnonzero(is_uncertain)
        if len(views) > 1 and len(uncertain_indices):
            view_count = int(_MAX_RESCORING_PASSES * len(split) / len(uncertain_indices))
            update_scores(uncertain_indices, views[:view_count])
        return scores

    def _compute_features(self, split: DecodedSplit, image_count: int) -> np.ndarray:
        return np.concatenate([features for features, _ in self._iterate_outputs(split, image_count)])

    def _iterate_outputs(self, split: DecodedSplit, image_count: int) -> Iterator[list[np.ndarray]]:
        """Yields the features and the logits of each batch, until the first `image_count` images are covered."""
        for start in range(0, min(image_count, len(split)), split.batch_size):
            yield self._run_model(split.pixels[start : start + split.batch_size])

    def _run_model(self, pixels: np.ndarray) -> list[np.ndarray]:
        """Returns the features and the logits of the center crops."""
        return [output.numpy() for output in self._traced_model(pixels)]

    @cached_property
    def _traced_model(self) -> Callable[[np.ndarray], list[tf.Tensor]]:
        compute_features_and_logits = build_embedding_function(self._context.model)
        center_crop = self._context.preprocessor.center_crop

        @tf.function(input_signature=center_crop.input_signature, autograph=False)
        def compute_outputs(pixels: tf.Tensor) -> list[tf.Tensor]:
            return [tf.cast(output, tf.float32) for output in compute_features_and_logits(center_crop(pixels))]

        return compute_outputs
