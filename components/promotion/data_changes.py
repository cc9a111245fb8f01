"""Compares the current data with the champion's, for the gate: which images are new, and when each arrived."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from components.data.validation.arrivals import PendingArrivals, assign_arrivals
from components.data.validation.label_snapshot import LabelSnapshot
from components.examples import Examples
from components.findings import SPLITS, DataSummary
from components.gate.evaluation import GateData
from components.gate.holds import CONFOUNDED_KIND
from components.registry.release import Release


@dataclass(frozen=True)
class DataChanges:
    images: pd.DataFrame  # As in `GateData`, with `id`, `picture`, `label` and `is_test`.
    pending_arrivals: PendingArrivals  # Including the images that are new in this run.
    has_new_training_data: bool

    @classmethod
    def detect(
        cls, examples: Examples, champion: Release | None, pending: PendingArrivals, class_renames: dict[str, str]
    ) -> Self:
        """`class_renames` maps the champion's class names to the current ones."""
        tables = (
            examples.columns(split, "path", "id", "picture", "label").assign(is_test=split == "test")
            for split in SPLITS
        )
        images = pd.concat(tables, ignore_index=True)
        snapshot = champion.read_label_snapshot() if champion else None
        if snapshot:
            images = images.join(snapshot.look_up_images(images, class_renames))
        else:
            # A format 1 release has no snapshot, and records only the images that it was trained on.
            learned_ids = champion.read_learned_ids() if champion else np.array([], np.int64)
            images = images.assign(is_new=~images["id"].isin(learned_ids), arrival=0)
        images["arrival"], pending = assign_arrivals(images, snapshot, pending)

        champion_train_count = sum(champion.record.training_counts.values()) if champion else 0
        has_fewer_images = examples.summary().counts["train"] < champion_train_count
        return cls(images, pending, has_fewer_images or bool(images["is_new"][~images["is_test"]].any()))

    def create_snapshot(self) -> LabelSnapshot:
        return LabelSnapshot.from_table(self.images)

    def build_gate_data(self, data_summary: DataSummary) -> GateData:
        confounder_paths = defaultdict(list)
        for finding in data_summary.findings:
            if finding.kind == CONFOUNDED_KIND:
                for path, confounder_name in finding.causes.items():
                    confounder_paths[confounder_name].append(path)
        return GateData(self.images, confounder_paths)
