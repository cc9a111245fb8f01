"""Reads and verifies one release: a SavedModel with its record and other assets in assets.extra."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from components.registry.record import FORMAT_VERSION, ReleaseRecord
from components.registry.release_files import (
    APPEARANCE_FILE_NAME,
    ASSETS_DIRECTORY,
    GRAPH_FILE,
    HELD_OUT_FILE_NAME,
    LABELS_FILE_NAME,
    LEARNED_IDS_FILE_NAME,
    LEDGER_FILE_NAME,
    RECORD_FILE_NAME,
    RETIRED_PREFIX,
    SCHEMA_FILE_NAME,
    STATISTICS_FILE_NAME,
    VARIABLES_FILES,
    is_asset,
)
from components.storage.checksums import compute_checksum
from trainer_module.errors import CorruptDataError, VisiongateError, translate_read_errors
from trainer_module.export.inference import Classifier
from trainer_module.training.summary import TrainingSummary

if TYPE_CHECKING:
    from components.data.validation.label_snapshot import LabelSnapshot


_REMEDY = (
    "Restore it from a backup, or roll back to an undamaged version. If there is none, move the release's directory "
    "out of the serving directory and run the pipeline: it prints the `visiongate models reset` command that lets it "
    "release a new version."
)


@dataclass(frozen=True)
class Release:
    """One version of a model. Every method that reads a file raises CorruptDataError, with its path, if it cannot.

    For a release in a bucket, `directory` is in the local cache, and the three callbacks fill it. They are the
    `ReleaseStore` methods of the same names.
    """

    directory: Path
    version: int
    fetch_entry: Callable[[], None] = field(default=lambda: None, compare=False)
    refetch_entry: Callable[[], bool] = field(default=lambda: False, compare=False)
    fetch_record: Callable[[], None] = field(default=lambda: None, compare=False)

    @property
    def saved_model(self) -> Path:
        """The local SavedModel directory, which is downloaded first if necessary."""
        self.fetch_entry()
        return self.directory

    @property
    def is_retired(self) -> bool:
        """Whether `visiongate clean` has deleted the model, leaving only the assets."""
        return self.directory.name.startswith(RETIRED_PREFIX)

    @cached_property
    def record(self) -> ReleaseRecord:
        """The content of release.json. Raises VisiongateError if its format is newer than FORMAT_VERSION."""
        path = self.get_asset_path(RECORD_FILE_NAME)
        with _translate_errors(path):
            fields = json.loads(path.read_bytes())
            if not isinstance(fields, dict) or "format_version" not in fields:
                raise ValueError("it is not a release record")
            if fields["format_version"] > FORMAT_VERSION:
                raise VisiongateError(
                    f"{self.directory} was written by a newer visiongate: its format_version is "
                    f"{fields['format_version']}, and this version reads up to {FORMAT_VERSION}.",
                    path=path,
                    remedy="Upgrade to read it.",
                )
            return ReleaseRecord(**fields)

    def get_asset_path(self, file_name: str) -> Path:
        """Returns the local path of a file in assets.extra, which is downloaded first if necessary."""
        if file_name == RECORD_FILE_NAME:
            self.fetch_record()
        else:
            self.fetch_entry()
        return self.directory / ASSETS_DIRECTORY / file_name

    def get_intensity_ranges(self) -> dict[str, tuple[float, float]]:
        """Returns the range that rescales each kind of high-bit-depth image, or {} if training had no such image."""
        return self.record.origin.levels if self.record.origin else {}

    def read_training_summary(self) -> TrainingSummary:
        return self.record.training

    def read_learned_ids(self) -> np.ndarray:
        """Returns the ids of the images that trained this model or any model that it was warm-started from."""
        return self._read_array(LEARNED_IDS_FILE_NAME)

    def read_appearance_statistics(self) -> np.ndarray:
        """Returns the appearance statistics of a sample of the training images, for drift tests."""
        return self._read_array(APPEARANCE_FILE_NAME)

    def read_ledger(self) -> dict[str, np.ndarray]:
        """Returns the exported ledger (each image's perceptual hash and split), or {} if the release has none."""
        return self._read_optional_arrays(LEDGER_FILE_NAME)

    def read_held_out(self) -> dict[str, np.ndarray]:
        """Returns the probabilities and labels of a sample of held-out images, or {} if the release has none."""
        return self._read_optional_arrays(HELD_OUT_FILE_NAME)

    def read_label_snapshot(self) -> "LabelSnapshot | None":
        """Returns the label that each image had at the release, or None if the release has no snapshot."""
        from components.data.validation.label_snapshot import LabelSnapshot

        path = self.get_asset_path(LABELS_FILE_NAME)
        with _translate_errors(path):
            return LabelSnapshot.load(path) if path.exists() else None

    def read_schema(self) -> Any:
        """Returns the TFDV `Schema` of the release's data."""
        from google.protobuf import text_format
        from tensorflow_metadata.proto.v0.schema_pb2 import Schema

        path = self.get_asset_path(SCHEMA_FILE_NAME)
        with _translate_errors(path):
            return _require_nonempty(text_format.Parse(path.read_bytes(), Schema()))

    def read_statistics(self) -> Any:
        """Returns the TFDV `DatasetFeatureStatisticsList` of the release's data."""
        from tensorflow_metadata.proto.v0.statistics_pb2 import DatasetFeatureStatisticsList

        path = self.get_asset_path(STATISTICS_FILE_NAME)
        with _translate_errors(path):
            return _require_nonempty(DatasetFeatureStatisticsList.FromString(path.read_bytes()))

    def load_model(self) -> Classifier:
        """Verifies the SavedModel's files, and loads it."""
        self.verify_files(include_assets=False)
        with _translate_errors(self.directory):
            return Classifier(self.directory)

    def verify_files(self, include_assets: bool = True) -> None:
        """Raises CorruptDataError if a file is missing or differs from its checksum. It does not load the model."""
        self.fetch_entry()
        try:
            self._verify_local_files(include_assets)
        except CorruptDataError:
            if not self.refetch_entry():
                raise
            self._verify_local_files(include_assets)  # Only the cached copy may have been damaged.

    def passes_verification(self) -> bool:
        """Returns whether `verify_files` succeeds."""
        try:
            self.verify_files()
        except CorruptDataError:
            return False
        return True

    def _verify_local_files(self, include_assets: bool) -> None:
        if not self.record.checksums:
            self._verify_without_checksums(include_assets)
        for relative_path, expected_checksum in self.record.checksums.items():
            if include_assets or not is_asset(relative_path):
                path = self.directory / relative_path
                with _translate_errors(path):
                    if compute_checksum(path) != expected_checksum:
                        raise ValueError("it has changed since its release")

    def _verify_without_checksums(self, include_assets: bool) -> None:
        """Checks a format 1 release: its model files must not be empty, and its assets must parse."""
        for relative_path in (GRAPH_FILE, *VARIABLES_FILES):
            path = self.directory / relative_path
            with _translate_errors(path):
                if not path.stat().st_size:
                    raise ValueError("it is empty")
        if include_assets:
            self.read_learned_ids()
            self.read_schema()
            self.read_statistics()

    def _read_array(self, file_name: str) -> np.ndarray:
        path = self.get_asset_path(file_name)
        with _translate_errors(path):
            return np.load(path)

    def _read_optional_arrays(self, file_name: str) -> dict[str, np.ndarray]:
        path = self.get_asset_path(file_name)
        if not path.exists():
            return {}
        with _translate_errors(path), np.load(path) as arrays:
            return dict(arrays)


def _translate_errors(path: Path) -> AbstractContextManager[None]:
    return translate_read_errors(path, _REMEDY)


def _require_nonempty(proto: Any) -> Any:
    """Returns `proto`, unless it has no fields: an empty file parses as a valid protocol buffer."""
    if not proto.ByteSize():
        raise ValueError("it is empty")
    return proto
