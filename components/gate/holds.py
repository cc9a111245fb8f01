"""Finds the problems in the data that hold a candidate until they are corrected, or a person accepts them."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from components.findings import Finding
from components.gate import hold_messages
from components.gate.config import GateConfig
from components.gate.drift_evidence import explain_by_drift
from components.gate.inputs import GateContext, GateInputs, HeldOutImages
from components.gate.label_batches import SuspectBatch, find_suspect_batches
from components.gate.shortcuts import find_shortcuts

SUSPECT_BATCH_KIND = "suspect_batch"
CONFOUNDED_KIND = "confounded"
_MAX_REASONS_PER_KIND = 3


@dataclass
class Holds:
    kinds: list[str] = field(default_factory=list)  # The kinds of finding that hold the candidate.
    reasons: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # Suspect batches and drift. The data checks find the rest.
    shortcuts: list[str] = field(default_factory=list)  # The names of the confounders that hold the candidate.
    drift_reason: str | None = None  # Why a suspect batch does not hold it.

    def add_hold(self, kind: str, reasons: list[str]) -> None:
        if reasons:
            self.kinds.append(kind)
            self.reasons += reasons[:_MAX_REASONS_PER_KIND]


def find_holds(inputs: GateInputs, context: GateContext, config: GateConfig) -> Holds:
    """Checks for swapped classes, mislabeled batches and shortcuts."""
    holds = Holds()
    if context.is_champion:
        return holds
    for finding in context.blocking_findings:
        holds.add_hold(finding.kind, [finding.message])

    images = inputs.held_out_images
    if images:
        batches = find_suspect_batches(images, config.alpha, config.tolerance)
        drift_evidence, batches = explain_by_drift(images, batches, config.alpha)
        holds.findings = _report_batches(images, batches)
        holds.add_hold(SUSPECT_BATCH_KIND, [finding.message for finding in holds.findings])
        if drift_evidence:
            holds.drift_reason = hold_messages.describe_drift(drift_evidence)
            holds.findings.append(Finding(kind="drift", message=holds.drift_reason))

    holds.shortcuts = find_shortcuts(inputs, config.alpha)
    holds.add_hold(CONFOUNDED_KIND, list(map(hold_messages.describe_shortcut, holds.shortcuts)))
    return holds


def _report_batches(images: HeldOutImages, batches: list[SuspectBatch]) -> list[Finding]:
    """Returns one finding for each class, on as few images as possible."""
    batches_by_class = defaultdict(list)
    for batch in batches:
        batches_by_class[batch.class_name].append(batch)
    class_mask = np.any([batch.mask for batch in batches if batch.class_name], axis=0)
    # The test of all the classes together adds nothing to a window in which some class is suspect.
    pooled_batches = [batch for batch in batches_by_class.pop(None, []) if not (batch.mask & class_mask).any()]
    return [
        _report_class(images, [batch for batch in class_batches if batch.is_single_arrival] or class_batches)
        for class_batches in (*batches_by_class.values(), pooled_batches)
        if class_batches
    ]


def _report_class(images: HeldOutImages, batches: list[SuspectBatch]) -> Finding:
    mask = np.any([batch.mask for batch in batches], axis=0)
    error_mask = mask & (images.champion_labels != images.labels)
    predicted_labels = images.champion_labels[error_mask]
    message = hold_messages.describe_suspect_batch(
        batches[0].class_name,
        predicted_label=pd.Series(predicted_labels).mode()[0],
        error_count=int(error_mask.sum()),
        image_count=int(mask.sum()),
        old_error_rate=batches[0].old_error_rate,
    )
    causes = {
        path: f"the champion predicts {label}"
        for path, label in zip(images.paths[error_mask], predicted_labels, strict=True)
    }
    return Finding(kind=SUSPECT_BATCH_KIND, message=message, paths=list(causes), causes=causes)
