"""Trainer's entry point: trains, calibrates and exports the model of a `TrainingJob`."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer_module.export.saved_model import ExportSpec, export_saved_model, load_warm_start_weights
from trainer_module.postprocessing.calibration import Calibration, fit_calibration
from trainer_module.training.context import TrainingContext, TrainingJob
from trainer_module.training.cross_validation import can_cross_validate, compute_calibration_logits
from trainer_module.training.label_scoring import LabelScoreCollector
from trainer_module.training.loop import train_phases
from trainer_module.training.phase import PhaseSetup
from trainer_module.training.summary import AUGMENTATION_FILE_NAME, TrainingSummary

# The limit on images times classes in `TrainingResult.held_out`.
_MAX_HELD_OUT_PROBABILITIES = 250_000


class TrainingResult(NamedTuple):
    """The outputs of training other than the SavedModel.

    Attributes:
        summary: The history and the validation metrics.
        held_out: The calibrated `probabilities` and the `labels` of images that the model was not fitted on.
        label_scores: A LABEL_SCORE_DTYPE row for each training image, then each validation image. Empty under
            `train.time_limit`.
    """

    summary: TrainingSummary
    held_out: dict[str, np.ndarray]
    label_scores: np.ndarray


def fit_model(
    job: TrainingJob, model_directory: Path, log_directory: Path, warm_start_directory: Path | None = None
) -> TrainingResult:
    """Trains the job's model, resuming from its checkpoints if there are any, and exports it.

    Args:
        job: The settings and the data.
        model_directory: Receives the SavedModel.
        log_directory: An existing directory that receives TensorBoard's logs and the augmentation examples.
        warm_start_directory: A SavedModel that provides the initial weights.

    Raises:
        ConfigError: A setting does not match the model, the classes or the devices.
        TrainingDivergedError: The loss became NaN or infinite.
    """
    context = _create_context(job, warm_start_directory)
    np.save(log_directory / AUGMENTATION_FILE_NAME, context.generate_augmentation_examples())

    collector = LabelScoreCollector(context)
    history, validation_logits, last_phase = train_phases(context, collector, log_directory)
    with context.use_fast_kernels():
        label_scores = collector.compute_label_scores(validation_logits)
        ood_detector = collector.fit_ood_detector(last_phase)
    calibration, held_out = _calibrate_model(context, last_phase, validation_logits)

    model = context.build_export_model()
    export_spec = ExportSpec(
        preprocessor=context.preprocessor,
        preprocess=job.settings.preprocess,
        classes=job.classes,
        calibration=calibration,
        ood_detector=ood_detector,
        features_key=job.feature_cache.name if job.feature_cache else None,
    )
    export_saved_model(model, export_spec, model_directory)

    validation_loss, validation_accuracy = context.evaluate_validation_logits(validation_logits)
    summary = TrainingSummary(
        classes=job.classes,
        history=history,
        validation_accuracy=validation_accuracy,
        validation_loss=validation_loss,
        temperature=calibration.temperature,
        calibration_images=calibration.image_count,
        parameters=model.count_params(),
        precision=context.precision,
        images_per_second=sum(epoch.images for epoch in history) / sum(epoch.seconds for epoch in history),
        pretrained=job.settings.model.starting_weights,
    )
    return TrainingResult(summary, held_out, label_scores)


def fit_checkpoints(job: TrainingJob, warm_start_directory: Path | None) -> None:
    """Trains the job's model and exports nothing. A later `fit_model` finds every epoch in the checkpoints."""
    context = _create_context(job, warm_start_directory)
    with tempfile.TemporaryDirectory() as log_directory:
        train_phases(context, LabelScoreCollector(context), Path(log_directory))


def _create_context(job: TrainingJob, warm_start_directory: Path | None) -> TrainingContext:
    context = TrainingContext(job)
    if warm_start_directory:
        load_warm_start_weights(context.model, job.classes, warm_start_directory)
    return context


def _calibrate_model(
    context: TrainingContext, last_phase: PhaseSetup, validation_logits: np.ndarray
) -> tuple[Calibration, dict[str, np.ndarray]]:
    """Fits the calibration on validation and any out-of-fold logits. Also returns `TrainingResult.held_out`."""
    logits = validation_logits
    labels = context.validation.labels[: len(logits)]
    if can_cross_validate(context, last_phase):
        out_of_fold_logits, out_of_fold_labels = compute_calibration_logits(context, last_phase)
        logits = np.concatenate([logits, out_of_fold_logits])
        labels = np.concatenate([labels, out_of_fold_labels])
    calibration = fit_calibration(logits, labels, context.class_sizes, context.class_weights * context.sampling_weights)
    row_count = _MAX_HELD_OUT_PROBABILITIES // len(context.job.classes)
    held_out = {
        "probabilities": calibration.compute_probabilities(logits[:row_count]).astype(np.float32),
        "labels": labels[:row_count],
    }
    return calibration, held_out
