"""Reads and writes the directory of Trainer's `model` artifact."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from components.registry.record import ModelProvenance
from components.registry.release import Release
from components.registry.release_files import HELD_OUT_FILE_NAME
from components.storage.checksums import compute_weights_digest
from trainer_module.errors import translate_read_errors
from trainer_module.export.inference import Classifier
from trainer_module.training.summary import TrainingSummary
from trainer_module.utils.files import save_json

SERVING_FORMAT = "Format-Serving"  # The subdirectory of a Model artifact in which TFX expects the SavedModel.
_SUMMARY_FILE_NAME = "training.json"
_PROVENANCE_FILE_NAME = "origin.json"
_LEARNED_IDS_FILE_NAME = "learned.npy"
_LABEL_SCORES_FILE_NAME = "opinions.npy"


@dataclass(frozen=True)
class TrainedModel:
    """A candidate's SavedModel and training results. Its readers raise CorruptDataError for an unreadable file."""

    directory: Path
    model_id: str = ""  # The artifact's `model_id` property.

    @property
    def id(self) -> str:
        """`model_id`, or a digest of the weights for a model that has none, such as the output of a user's node."""
        return self.model_id or compute_weights_digest(self.saved_model)

    @property
    def saved_model(self) -> Path:
        return self.directory / SERVING_FORMAT

    @property
    def has_provenance(self) -> bool:
        return (self.directory / _PROVENANCE_FILE_NAME).exists()

    def read_training_summary(self) -> TrainingSummary:
        path = self.directory / _SUMMARY_FILE_NAME
        with self._translate_read_errors(path):
            return TrainingSummary.model_validate_json(path.read_bytes())

    def read_provenance(self) -> ModelProvenance:
        path = self.directory / _PROVENANCE_FILE_NAME
        with self._translate_read_errors(path):
            return ModelProvenance.model_validate_json(path.read_bytes())

    def read_learned_ids(self) -> np.ndarray:
        """Returns the ids of the training and validation images of this model, and of any it was warm-started from."""
        return self._read_array(_LEARNED_IDS_FILE_NAME)

    def read_label_scores(self) -> np.ndarray:
        """Returns the score of each training and validation label. It is empty for a network copied from a release."""
        return self._read_array(_LABEL_SCORES_FILE_NAME)

    def read_held_out(self) -> dict[str, np.ndarray]:
        """Returns the `probabilities` and `labels` of a sample of images that the model was not fitted on."""
        path = self.directory / HELD_OUT_FILE_NAME
        with self._translate_read_errors(path), np.load(path) as arrays:
            return dict(arrays)

    def get_intensity_ranges(self) -> dict[str, tuple[float, float]]:
        """Returns the black and white levels that the model expects for each kind of high-bit-depth image."""
        return self.read_provenance().levels

    def is_same_as(self, release: Release) -> bool:
        """Returns whether `release` has this model's id, or its weights and intensity ranges."""
        has_same_weights = compute_weights_digest(release.saved_model) == compute_weights_digest(self.saved_model)
        has_same_ranges = release.get_intensity_ranges() == self.get_intensity_ranges()
        return release.record.model_id == self.id or (has_same_weights and has_same_ranges)

    def load_model(self) -> Classifier:
        with self._translate_read_errors(self.saved_model):
            return Classifier(self.saved_model)

    def save_results(
        self,
        summary: TrainingSummary,
        provenance: ModelProvenance,
        learned_ids: np.ndarray,
        held_out: dict[str, np.ndarray],
        label_scores: np.ndarray,
    ) -> None:
        """Writes every file of the artifact except the SavedModel."""
        save_json(self.directory / _SUMMARY_FILE_NAME, summary)
        save_json(self.directory / _PROVENANCE_FILE_NAME, provenance)
        np.save(self.directory / _LEARNED_IDS_FILE_NAME, np.unique(learned_ids))
        np.save(self.directory / _LABEL_SCORES_FILE_NAME, label_scores)
        np.savez(self.directory / HELD_OUT_FILE_NAME, **held_out)  # type: ignore[arg-type]

    def _read_array(self, file_name: str) -> np.ndarray:
        path = self.directory / file_name
        with self._translate_read_errors(path):
            return np.load(path)

    def _translate_read_errors(self, path: Path) -> AbstractContextManager[None]:
        return translate_read_errors(path, f"Delete {self.directory}, and the next run trains it again.")
