"""Tests whether a candidate may have learned a confounder, such as a camera's stamp, in place of the class."""

import numpy as np
import pandas as pd
from scipy import stats

from components.gate.inputs import GateInputs

# The test runs whenever confounded images are added, and a false positive needs a person.
_ALPHA_FRACTION = 0.1
_MIN_REFERENCE_GROUPS = 5


def find_shortcuts(inputs: GateInputs, alpha: float) -> list[str]:
    """Returns each name in `inputs.confounder_masks` on which the candidate's result may rest.

    It may if the candidate is significantly more confident on a class's images with the confounder than on those
    without it (Mann-Whitney), or if there are too few test images of either kind to tell.
    """
    if not inputs.confounder_masks:
        return []
    table = pd.DataFrame(
        {
            "label": inputs.labels,
            "group": inputs.sample.group_ids,
            "probability": inputs.candidate.get_label_probabilities(inputs.labels),
        }
    )
    corrected_alpha = _ALPHA_FRACTION * alpha / len(inputs.confounder_masks)
    return [
        name
        for name, mask in inputs.confounder_masks.items()
        if _is_distinguished(table[inputs.usable_mask & mask], table[inputs.usable_mask & ~mask], corrected_alpha)
    ]


def _is_distinguished(confounded_rows: pd.DataFrame, other_rows: pd.DataFrame, alpha: float) -> bool:
    class_count = confounded_rows["label"].nunique()
    if not class_count:
        return True
    for label, class_rows in confounded_rows.groupby("label"):
        reference_probabilities = _average_by_group(other_rows[other_rows["label"] == label])
        if len(reference_probabilities) < _MIN_REFERENCE_GROUPS:
            return True
        test = stats.mannwhitneyu(_average_by_group(class_rows), reference_probabilities, alternative="greater")
        if test.pvalue <= alpha / class_count:
            return True
    return False


def _average_by_group(rows: pd.DataFrame) -> np.ndarray:
    return rows.groupby("group")["probability"].mean().to_numpy()
