"""Ranks likely label errors by a model's disagreement with the labels. It changes no label.

`label_scores` are LABEL_SCORE_DTYPE rows.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from components.examples import Examples
from components.findings import SPLITS, Finding, format_count
from components.scoring.csv_writer import write_csv
from components.scoring.prediction_table import PredictionTable
from trainer_module.postprocessing.label_scores import compute_label_scores
from trainer_module.utils.files import open_atomic

SUSPECT_LABELS_FILE_NAME = "suspect-labels.csv"
# A label is suspect if its odds against the most probable other class are below a threshold. Noisier labels need less
# evidence, so the threshold is this multiple of the estimated noise rate, clipped to this range.
_ODDS_THRESHOLD_PER_NOISE_RATE = 4
_ODDS_THRESHOLD_RANGE = (0.06, 0.7)
# Pseudo-counts that shrink the noise rate of a split, and the error count of a class pair, toward their averages.
_SPLIT_PRIOR_COUNT = 200
_CLASS_PAIR_PRIOR_COUNT = 5
_CLASS_PAIR_EXPONENT = 0.3
# A split is ranked only if this precision is reachable with this fraction of wrong labels. With balanced classes, the
# model must then agree with about 60% of the split's labels, for any number of classes.
_MIN_PRECISION = 0.5
_MAX_NOISE_RATE = 0.25


def audit_labels(
    examples: Examples, training_label_scores: np.ndarray, predictions: PredictionTable, output_directory: Path
) -> list[Finding]:
    """Writes the suspect labels to SUSPECT_LABELS_FILE_NAME in `output_directory`, and returns the findings.

    `training_label_scores` covers the train and then the validation split. If it is empty, only the test split is
    audited, from `predictions`.
    """
    classes = predictions.read_metadata().classes
    test_label_indices = pd.Index(classes).get_indexer(predictions.read_rows()["label"])
    test_label_scores = compute_label_scores(predictions.read_probabilities(), test_label_indices)
    label_scores = np.concatenate([training_label_scores, test_label_scores])
    splits = SPLITS if len(training_label_scores) else ("test",)
    images = pd.concat([examples.columns(split, "path", "label").assign(split=split) for split in splits])
    images["suggested"] = np.array(classes, object)[label_scores["alternative_class"]]
    images["label_probability"] = label_scores["label_probability"]
    images["suggested_probability"] = label_scores["alternative_probability"]

    unranked_splits = _find_unranked_splits(images, len(classes))
    is_ranked = ~images["split"].isin(unranked_splits).to_numpy()
    ranked_images = images[is_ranked]
    suspect_indices = rank_suspect_labels(
        label_scores[is_ranked], ranked_images["label"].to_numpy(), ranked_images["split"].to_numpy()
    )
    suspects = ranked_images.iloc[suspect_indices]
    with open_atomic(output_directory / SUSPECT_LABELS_FILE_NAME) as file:
        write_csv([suspects], file)

    findings = []
    if len(suspects):
        ranked_splits = [split for split in splits if split not in unranked_splits]
        findings.append(_report_suspects(suspects, len(ranked_images), ranked_splits))
    if unranked_splits:
        findings.append(_report_unranked_splits(unranked_splits))
    return findings


def rank_suspect_labels(label_scores: np.ndarray, labels: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Returns the indices of the suspect labels, the most suspect first.

    Where the model is most confident, a disagreement is nearly always a label error. Those disagreements estimate the
    noise rate of each split, and which pairs of classes are confused.
    """
    if not len(label_scores):
        return np.zeros(0, int)
    odds = label_scores["label_probability"] / np.maximum(label_scores["alternative_probability"], 1e-30)
    confidences = np.fmax(label_scores["label_probability"], label_scores["alternative_probability"])
    is_confident = confidences >= np.median(confidences)
    table = pd.DataFrame(
        {
            "split": splits,
            "label": labels,
            "suggested": label_scores["alternative_class"],
            "is_confident": is_confident,
            "is_error": is_confident & (odds < 1),
        }
    )
    error_count = table["is_error"].sum()

    overall_noise_rate = error_count / is_confident.sum()
    split_error_counts = table.groupby("split")["is_error"].transform("sum")
    split_sizes = table.groupby("split")["is_confident"].transform("sum")
    noise_rates = (split_error_counts + _SPLIT_PRIOR_COUNT * overall_noise_rate) / (split_sizes + _SPLIT_PRIOR_COUNT)
    odds_thresholds = np.clip(_ODDS_THRESHOLD_PER_NOISE_RATE * noise_rates, *_ODDS_THRESHOLD_RANGE)

    class_count = table["label"].nunique()
    mean_pair_error_count = error_count / max(class_count * (class_count - 1), 1)
    pair_error_counts = table.groupby(["label", "suggested"])["is_error"].transform("sum")
    pair_ratios = (pair_error_counts + _CLASS_PAIR_PRIOR_COUNT) / (mean_pair_error_count + _CLASS_PAIR_PRIOR_COUNT)

    relative_odds = (odds / pair_ratios**_CLASS_PAIR_EXPONENT / odds_thresholds).to_numpy()
    order = np.argsort(relative_odds, kind="stable")
    return order[(relative_odds[order] < 1) & (odds[order] < 1)]


def estimate_precision(labels: np.ndarray, predicted_labels: np.ndarray, class_count: int) -> float:
    """Returns the expected fraction of the disagreements with `labels` in which `predicted_labels` is correct.

    Agreement alone cannot separate the model's errors from wrong labels, so this assumes the generous noise rate
    _MAX_NOISE_RATE, and that the two are independent. Then

        precision = accuracy * noise_rate / (1 - agreement)

    Cohen's kappa, less one standard error, stands for the agreement, so that neither predicting the majority class nor
    chance on a small split counts as accuracy. It is the product of the model's and the labels' kappas with the truth.
    """
    agreement = np.mean(labels == predicted_labels)
    if agreement == 1:
        return 1.0
    label_frequencies = pd.Series(labels).value_counts(normalize=True)
    chance_agreement = (label_frequencies * pd.Series(predicted_labels).value_counts(normalize=True)).sum()
    standard_error = np.sqrt(agreement * (1 - agreement) / len(labels))
    kappa = max((agreement - standard_error - chance_agreement) / (1 - chance_agreement), 0)
    chance_error_rate = 1 - 1 / class_count
    model_kappa = min(kappa / (1 - _MAX_NOISE_RATE / chance_error_rate), 1)
    accuracy = 1 - chance_error_rate * (1 - model_kappa)
    return float(min(accuracy * _MAX_NOISE_RATE / (chance_error_rate * (1 - kappa)), 1))


def _find_unranked_splits(images: pd.DataFrame, class_count: int) -> dict[str, float]:
    """Returns the model's agreement with the labels of each split whose expected precision is below _MIN_PRECISION."""
    agrees_with_label = images["label_probability"] >= images["suggested_probability"]
    predicted_labels = np.where(agrees_with_label, images["label"], images["suggested"])
    scored_images = images.assign(predicted=predicted_labels).dropna(subset="label_probability")
    return {
        str(split): float((rows["label"] == rows["predicted"]).mean())
        for split, rows in scored_images.groupby("split", sort=False)
        if estimate_precision(rows["label"].to_numpy(), rows["predicted"].to_numpy(), class_count) < _MIN_PRECISION
    }


def _report_suspects(suspects: pd.DataFrame, ranked_image_count: int, ranked_splits: list[str]) -> Finding:
    scope = "all" if len(ranked_splits) == len(SPLITS) else f"the {' and '.join(ranked_splits)} images"
    message = (
        f"Possible label errors in {format_count(len(suspects), 'image')} "
        f"({len(suspects) / ranked_image_count:.1%} of {scope}). Some will be the model's errors, and no label was "
        f"changed. {SUSPECT_LABELS_FILE_NAME}, beside the report, lists them with the most suspect first."
    )
    causes = {row.path: f"labeled {row.label}, predicted {row.suggested}" for row in suspects.itertuples()}
    return Finding(kind="suspect_label", message=message, paths=list(causes), causes=causes)


def _report_unranked_splits(agreements: dict[str, float]) -> Finding:
    split_list = ", ".join(f"{split} (it agrees with {agreement:.1%})" for split, agreement in agreements.items())
    message = (
        f"The model is not accurate enough to rank suspect labels in: {split_list}. "
        "Most of its disagreements with the labels there would be its own errors."
    )
    return Finding(kind="unranked_labels", message=message)
