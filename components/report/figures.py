"""The plots and sample images of a run's report. They are slow to draw, so an unchanged run reuses them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from components.candidate.trained_model import TrainedModel
from components.data.images.codec import to_data_uri
from components.examples import Examples
from components.gate.evaluation import join_predictions
from components.registry.record import ReleaseRecord
from components.report.sample_images import select_sample_images
from components.scoring.prediction_table import PredictionTable
from trainer_module.training.summary import AUGMENTATION_FILE_NAME

_FIGURES_FILE_NAME = "figures.json"


@dataclass(frozen=True)
class FigureInputs:
    examples: Examples
    model: TrainedModel
    candidate: PredictionTable
    champion: PredictionTable | None
    training_log_directory: Path  # The directory of Trainer's `model_run` output.


def draw_figures(record: ReleaseRecord, inputs: FigureInputs, output_directory: Path) -> None:
    """Draws each figure as a data URI, and saves them in `output_directory` for `load_figures`."""
    # An unchanged run draws nothing, so it does not import matplotlib.
    from components.report.plots import encode_figure, plot_calibration, plot_training_curves

    predictions = join_predictions(inputs.candidate, inputs.champion, record.evaluation.verdict.renamed)
    # A run may load the file that an earlier version wrote, so these keys must not change.
    figures = {
        "curves": [encode_figure(figure) for figure in plot_training_curves(record.training.history)],
        "calibration": encode_figure(plot_calibration(record.evaluation.metrics.calibration)),
        "augmentation": _encode_augmentation_samples(inputs.training_log_directory / AUGMENTATION_FILE_NAME),
        "exhibits": select_sample_images(predictions, inputs.examples, inputs.model.load_model),
    }
    (output_directory / _FIGURES_FILE_NAME).write_text(json.dumps(figures))


def load_figures(directory: Path) -> dict[str, Any]:
    """Returns the figures that `draw_figures` saved in `directory`."""
    return json.loads((directory / _FIGURES_FILE_NAME).read_bytes())


def _encode_augmentation_samples(samples_file: Path) -> list[list[str]]:
    """Returns the augmented views of each sample image as data URIs, or nothing if training saved none."""
    samples = np.load(samples_file) if samples_file.exists() else []
    return [[to_data_uri(Image.fromarray(view.squeeze())) for view in views] for views in samples]
