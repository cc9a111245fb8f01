"""The gate's inputs: two models' predictions on the same test images, and the context of the comparison."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from components.findings import Finding
from components.gate.config import Metric
from components.gate.history import ReleaseHistory
from components.gate.sample import Sample
from trainer_module.postprocessing.decision import Decision


@dataclass(frozen=True)
class ModelOutputs:
    """One model's predictions, with the mapping from its class names to the current ones."""

    classes: list[str]
    predicted_labels: np.ndarray  # A class name for each image.
    probabilities: np.ndarray  # Shape (images, classes).
    class_renames: dict[str, str] = field(default_factory=dict)  # From the model's name to the current name.
    # The keys of `class_renames` that were inferred from predictions. They may have been removed and not renamed.
    inferred_renames: frozenset[str] = frozenset()

    @property
    def mapped_classes(self) -> list[str]:
        """The current class name of each column of `probabilities`. Merged classes have the same name."""
        return [self.class_renames.get(name, name) for name in self.classes]

    @property
    def mapped_labels(self) -> np.ndarray:
        """`predicted_labels` under the current class names."""
        if not self.class_renames:
            return self.predicted_labels
        return np.array([self.class_renames.get(name, name) for name in self.predicted_labels], object)

    def get_label_probabilities(self, labels: np.ndarray) -> np.ndarray:
        """Returns each image's probability of its label in `labels`, which is 0 for a class that the model lacks."""
        class_indices, classes = pd.factorize(np.array(self.mapped_classes, object))
        is_label_column = pd.Index(classes).get_indexer(labels)[:, None] == class_indices
        return self.probabilities.sum(1, where=is_label_column)

    def list_class_mappings(self) -> list["ModelOutputs"]:
        """Returns these outputs and, if any rename was inferred, a copy that treats those classes as removed."""
        if not self.inferred_renames:
            return [self]
        confirmed_renames = {
            old_name: new_name
            for old_name, new_name in self.class_renames.items()
            if old_name not in self.inferred_renames
        }
        return [self, replace(self, class_renames=confirmed_renames)]

    def renormalize_probabilities(self, classes: list[str], row_mask: np.ndarray) -> np.ndarray:
        """Returns the probabilities of the rows in `row_mask`, conditional on the label being one of `classes`."""
        probabilities = self.probabilities[row_mask]
        if self.mapped_classes == classes:
            return probabilities
        target_columns = {name: index for index, name in enumerate(classes)}
        merged_probabilities = np.full((len(probabilities), len(classes)), np.finfo(np.float32).tiny, np.float32)
        for source_column, name in enumerate(self.mapped_classes):
            if name in target_columns:
                merged_probabilities[:, target_columns[name]] += probabilities[:, source_column]
        return merged_probabilities / merged_probabilities.sum(1, keepdims=True)


class ErrorCounts(NamedTuple):
    error_count: int = 0
    sample_size: int = 0


@dataclass(frozen=True)
class HeldOutImages:
    """Images of the champion's classes that it was not trained on: test images, and new training images."""

    paths: np.ndarray
    labels: np.ndarray
    group_ids: np.ndarray
    is_new: np.ndarray  # The image was added or relabeled since the champion's release.
    arrivals: np.ndarray  # The number of the batch in which it was.
    is_test: np.ndarray
    champion_labels: np.ndarray
    label_probabilities: np.ndarray  # The champion's probability of the image's label.
    candidate_labels: np.ndarray  # Only meaningful where `is_test`.
    # The champion's errors by class at its release. They replace a class's old images if most have been deleted.
    release_errors: Mapping[str, ErrorCounts] = field(default_factory=dict)


@dataclass(frozen=True)
class GateInputs:
    """The test set and both models' predictions. Every array has one row for each test image."""

    labels: np.ndarray
    candidate: ModelOutputs
    champion: ModelOutputs | None
    usable_mask: np.ndarray  # False for an image that either model was trained on.
    sample: Sample
    arrivals: np.ndarray  # The number of the batch in which the image was first seen. A later batch has a higher one.
    history: ReleaseHistory | None = None
    slice_masks: dict[str, np.ndarray] = field(default_factory=dict)  # By "column=value".
    # The confounders that have new images, and that no person has accepted.
    confounder_masks: dict[str, np.ndarray] = field(default_factory=dict)
    held_out_images: HeldOutImages | None = None  # It has its own rows.

    def get_label_indices(self, classes: list[str]) -> np.ndarray:
        """Returns the index of each image's label in `classes`, or -1."""
        return pd.Index(classes, dtype=object).get_indexer(self.labels)


@dataclass(frozen=True)
class GateContext:
    """The candidate metadata that the gate uses besides the predictions."""

    metric: Metric = "accuracy"
    try_number: int = 1  # The number of comparisons with this champion, or with no champion, including this one.
    config_changes: tuple[str, ...] = ()  # The user's config keys that differ from the champion's.
    has_new_training_data: bool = False  # Images were added, removed or relabeled since the champion's release.
    has_champion_weights: bool = False  # Only its class names or its decision rule differ from the champion's.
    is_champion: bool = False  # The serving model itself is being evaluated on new test images.
    is_calibrated: bool = True
    decision: Decision = field(default_factory=Decision)
    blocking_findings: tuple[Finding, ...] = ()  # Data problems that a person must review before any release.
    accepted_confounders: tuple[str, ...] = ()  # `Verdict.confounders` of the champion.
