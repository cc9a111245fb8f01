"""The training images that a search uses, which bound its time and memory."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from components.candidate.cache_keys import get_feature_cache_prefix
from components.examples import Examples
from trainer_module.config import TrainingSettings
from trainer_module.training.context import TrainingJob

_MAX_IMAGES = 600
_MAX_CLASSES = 75
_BLOCK_SIZE = 64


@dataclass(frozen=True)
class SearchSample:
    """At most _MAX_IMAGES encoded images, with as many of each class as the data allows.

    Attributes:
        labels: Each image's index in `classes`.
        class_sizes: The number of images of each of `classes` in the whole training split.
        mean_size: That split's `Examples.compute_mean_size`.
    """

    images: list[bytes]
    classes: list[str]
    labels: np.ndarray
    group_ids: np.ndarray
    class_sizes: np.ndarray
    mean_size: tuple[int, int]
    cache_directory: Path

    @classmethod
    def draw(cls, examples: Examples, cache_directory: Path) -> "SearchSample":
        """Selects images by their content hash, so that a sample changes little when the data grows."""
        rows = examples.columns("train", "label", "id", "group").sort_values("id", kind="stable")
        class_sizes = rows["label"].value_counts(sort=False).nlargest(_MAX_CLASSES).sort_index()
        rows = rows[rows["label"].isin(class_sizes.index)]
        ranks = rows.groupby("label").cumcount()
        rows = rows.loc[ranks.sort_values(kind="stable").index[:_MAX_IMAGES]].sort_index()
        images_by_row = examples.pick("train", rows.index)
        return cls(
            images=[images_by_row[row] for row in rows.index],
            classes=class_sizes.index.tolist(),
            labels=pd.Index(class_sizes.index).get_indexer(rows["label"]),
            group_ids=rows["group"].to_numpy(),
            class_sizes=class_sizes.to_numpy(),
            mean_size=examples.compute_mean_size("train"),
            cache_directory=cache_directory,
        )

    def build_job(self, settings: TrainingSettings, is_fitted: np.ndarray, is_held_out: np.ndarray) -> TrainingJob:
        """Returns a job that trains on one subset of the images and validates on another. Both are masks."""
        train_rows = np.flatnonzero(is_fitted)
        validation_rows = np.flatnonzero(is_held_out)
        # The weights by name may refer to a class that the sample lacks.
        settings = settings.model_copy(update={"train": settings.train.model_copy(update={"class_weights": {}})})
        return TrainingJob(
            settings,
            self.classes,
            train=lambda: self._list_blocks(train_rows),
            validation=lambda: self._list_blocks(validation_rows),
            transform_directory=None,
            checkpoint_directory=self.cache_directory,
            feature_cache=get_feature_cache_prefix(settings, self.cache_directory),
            train_groups=self.group_ids[train_rows],
        )

    def _list_blocks(self, rows: np.ndarray) -> list[tuple[list[bytes], list[str]]]:
        blocks = np.split(rows, range(_BLOCK_SIZE, len(rows), _BLOCK_SIZE))
        return [
            ([self.images[row] for row in block], [self.classes[self.labels[row]] for row in block]) for block in blocks
        ]
