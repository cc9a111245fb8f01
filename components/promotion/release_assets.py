"""Writes the files that a release stores in `assets.extra/`."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

from components.candidate.trained_model import TrainedModel
from components.data.images.appearance import compute_appearance
from components.data.images.codec import decode_image
from components.data.splitting.ledger import Ledger
from components.data.validation.label_snapshot import LabelSnapshot
from components.examples import Examples
from components.registry.release_files import (
    APPEARANCE_FILE_NAME,
    HELD_OUT_FILE_NAME,
    LABELS_FILE_NAME,
    LEARNED_IDS_FILE_NAME,
    LEDGER_FILE_NAME,
    SCHEMA_FILE_NAME,
    STATISTICS_FILE_NAME,
)
from components.registry.smoke_test import SMOKE_TEST_IMAGE_COUNT, save_smoke_test_images
from components.scoring.prediction_table import PredictionTable

_APPEARANCE_SAMPLE_SIZE = 400


def write_release_assets(
    output_directory: Path,
    *,
    model: TrainedModel,
    predictions: PredictionTable,
    examples: Examples,
    label_snapshot: LabelSnapshot,
    ledger: Ledger,
    schema_file: Path,
    statistics_file: Path,
) -> None:
    """Writes every asset but the record. `predictions` are the model's on the test split of `examples`."""
    shutil.copyfile(schema_file, output_directory / SCHEMA_FILE_NAME)
    shutil.copyfile(statistics_file, output_directory / STATISTICS_FILE_NAME)
    shutil.copyfile(model.directory / HELD_OUT_FILE_NAME, output_directory / HELD_OUT_FILE_NAME)
    # A model is reused when the same pixels are in different files, so the current files count as learned too.
    learned_ids = np.union1d(model.read_learned_ids(), examples.ids("train", "validation"))
    np.save(output_directory / LEARNED_IDS_FILE_NAME, learned_ids)
    np.save(output_directory / APPEARANCE_FILE_NAME, compute_training_appearance(examples))
    label_snapshot.save(output_directory / LABELS_FILE_NAME)
    ledger.export_arrays(output_directory / LEDGER_FILE_NAME)
    smoke_test_images = list(itertools.islice(examples.images("test"), SMOKE_TEST_IMAGE_COUNT))
    save_smoke_test_images(output_directory, smoke_test_images, predictions.read_probabilities(SMOKE_TEST_IMAGE_COUNT))


def save_gate_history(output_directory: Path, history_by_id: pd.DataFrame) -> None:
    """Adds the gate's history of each test image to the label snapshot that `write_release_assets` wrote."""
    snapshot_file = output_directory / LABELS_FILE_NAME
    LabelSnapshot.load(snapshot_file).add_columns(history_by_id).save(snapshot_file)


def compute_training_appearance(examples: Examples) -> np.ndarray:
    """Returns the appearance features of a sample of training images, with at most one image from each group."""
    row_indices = examples.columns("train", "group").drop_duplicates().index[:_APPEARANCE_SAMPLE_SIZE]
    encoded_images = examples.pick("train", row_indices).values()
    return np.array([compute_appearance(decode_image(content).rgb) for content in encoded_images], np.float32)
