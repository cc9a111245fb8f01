"""The gate's entry point: joins two models' prediction tables, and computes the candidate's metrics and verdict."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from components.findings import Finding
from components.gate.config import GateConfig
from components.gate.constraints import list_threshold_violations
from components.gate.history import ReleaseHistory
from components.gate.inputs import ErrorCounts, GateContext, GateInputs, HeldOutImages, ModelOutputs
from components.gate.model_analysis import compute_metrics
from components.gate.sample import Sample
from components.gate.schemas import ClassMetrics, Metrics, Verdict
from components.gate.verdict import compute_verdict
from components.scoring.prediction_table import PredictionTable


@dataclass(frozen=True)
class ChampionBaseline:
    """What the gate needs of the champion. It holds no `Release`, because the registry imports this package."""

    predictions: PredictionTable  # On the current test split.
    release_class_metrics: list[ClassMetrics]  # As recorded at its release.
    class_renames: dict[str, str]  # From its class names to the current ones.
    new_example_predictions: PredictionTable | None  # On training and validation images added since.


@dataclass(frozen=True)
class GateData:
    """What the gate needs of the data, besides the predictions."""

    # A row for each image of every split: `path`, `is_new`, `arrival`, and the champion's stored history.
    images: pd.DataFrame
    confounder_paths: dict[str, list[str]]  # The images of each confounder, by its name.


@dataclass(frozen=True)
class GateEvaluation:
    metrics: Metrics
    verdict: Verdict
    findings: list[Finding]  # Suspect batches of labels, and drift.
    history: pd.DataFrame | None  # The columns to add to the candidate's label snapshot, by file id.


def evaluate_predictions(
    candidate: PredictionTable,
    champion: ChampionBaseline | None,
    data: GateData,
    context: GateContext,
    latency_ms: float,
    config: GateConfig,
    output_directory: Path,
    beam_args: list[str],
) -> GateEvaluation:
    """Computes the candidate's metrics and verdict on the same usable images. TFMA writes to `output_directory`."""
    metadata = candidate.read_metadata()
    class_renames = _infer_class_renames(champion, metadata.classes) if champion else {}
    table = join_predictions(candidate, champion.predictions if champion else None, class_renames)
    usable_mask = table["usable"].to_numpy()
    slices = parse_slice_columns(table)
    images_by_path = data.images.drop_duplicates("path").set_index("path")
    test_images = images_by_path.loc[table["path"]]

    champion_outputs = None
    held_out_images = None
    if champion:
        champion_outputs = replace(
            _read_model_outputs(champion.predictions),
            class_renames=class_renames,
            inferred_renames=frozenset(class_renames.keys() - champion.class_renames),
        )
        held_out_images = _build_held_out_images(table, images_by_path, champion, champion_outputs)

    inputs = GateInputs(
        labels=table["label"].to_numpy(),
        candidate=_read_model_outputs(candidate),
        champion=champion_outputs,
        usable_mask=usable_mask,
        sample=Sample.from_table(table),
        arrivals=test_images["arrival"].to_numpy(),
        history=ReleaseHistory.from_table(test_images),
        slice_masks=_build_slice_masks(slices),
        confounder_masks={
            name: table["path"].isin(paths).to_numpy()
            for name, paths in data.confounder_paths.items()
            if name not in context.accepted_confounders and images_by_path["is_new"].reindex(paths).any()
        },
        held_out_images=held_out_images,
    )
    metrics = compute_metrics(table[usable_mask], slices[usable_mask], output_directory, beam_args)
    metrics = metrics.model_copy(update={"latency_ms": latency_ms, "size_mb": metadata.size_mb})
    verdict, history, findings = compute_verdict(inputs, context, list_threshold_violations(metrics, config), config)
    return GateEvaluation(metrics, verdict, findings, history.to_table().set_index(table["id"]) if history else None)


def join_predictions(
    candidate: PredictionTable, champion: PredictionTable | None, class_renames: dict[str, str]
) -> pd.DataFrame:
    """Returns the candidate's rows, with these columns added or updated.

    - `champion`: the champion's predicted label after `class_renames`, if there is a champion.
    - `learned`: whether either model was trained on the image.
    - `usable`: whether the image counts toward the metrics, which is when it is not `learned`.
    - `weight`: 1 divided by the number of its duplicates, itself included, so that they are one piece of evidence.
    """
    table = candidate.read_rows()
    if champion:
        champion_rows = champion.read_rows()
        table = table.assign(
            champion=_rename_labels(champion_rows["predicted"], class_renames),
            learned=table["learned"] | champion_rows["learned"],
        )
    # Duplicates have the same id in the stored column `picture`.
    return table.assign(usable=~table["learned"], weight=1 / table.groupby("picture")["picture"].transform("size"))


def parse_slice_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Expands the JSON in `table["slices"]` to one column for each manifest column. A missing value becomes ""."""
    return pd.DataFrame([json.loads(text) for text in table["slices"]], table.index).fillna("")


def _build_slice_masks(slices: pd.DataFrame) -> dict[str, np.ndarray]:
    return {
        f"{column}={value}": (slices[column] == value).to_numpy()
        for column in slices
        for value in sorted(set(slices[column]) - {""})
    }


def _read_model_outputs(predictions: PredictionTable) -> ModelOutputs:
    predicted_labels = predictions.read_rows()["predicted"].to_numpy()
    return ModelOutputs(predictions.read_metadata().classes, predicted_labels, predictions.read_probabilities())


def _rename_labels(labels: pd.Series, class_renames: dict[str, str]) -> pd.Series:
    return labels.map(lambda name: class_renames.get(name, name))


def _infer_class_renames(champion: ChampionBaseline, current_classes: list[str]) -> dict[str, str]:
    """Returns `champion.class_renames`, extended to its classes that have disappeared without a detected rename.

    Such a class maps to the most frequent label of the images that the champion assigns to it. That favors the
    champion, so an undetected merge of classes cannot look like a gain.
    """
    table = champion.predictions.read_rows()
    champion_classes = champion.predictions.read_metadata().classes
    is_unmapped = ~table["predicted"].isin([*current_classes, *champion.class_renames])
    unmapped_rows = table[is_unmapped & table["label"].isin(current_classes)]
    class_renames = dict(champion.class_renames)
    for old_name, labels in unmapped_rows.groupby("predicted")["label"]:
        modal_label = labels.mode()[0]
        # A new class that only resembles the removed one is still new, and must meet gate.min_new_class_recall.
        covers_majority = (labels == modal_label).sum() > (table["label"] == modal_label).sum() / 2
        if modal_label in champion_classes or covers_majority:
            class_renames[str(old_name)] = modal_label
    return class_renames


def _build_held_out_images(
    table: pd.DataFrame, images_by_path: pd.DataFrame, champion: ChampionBaseline, champion_outputs: ModelOutputs
) -> HeldOutImages:
    """Returns the usable test images and the new training and validation images, of the champion's classes."""
    class_renames = champion_outputs.class_renames
    label_probabilities = champion_outputs.get_label_probabilities(table["label"].to_numpy())
    is_new = images_by_path["is_new"].loc[table["path"]].to_numpy()
    tables = [table.assign(label_probability=label_probabilities, is_new=is_new, is_test=True)[table["usable"]]]
    if champion.new_example_predictions:
        new_rows = champion.new_example_predictions.read_rows()
        outputs = replace(_read_model_outputs(champion.new_example_predictions), class_renames=class_renames)
        label_probabilities = outputs.get_label_probabilities(new_rows["label"].to_numpy())
        tables.append(
            new_rows.assign(
                champion=outputs.mapped_labels, label_probability=label_probabilities, is_new=True, is_test=False
            )
        )
    columns = ["path", "label", "group", "champion", "predicted", "label_probability", "is_new", "is_test"]
    rows = pd.concat([table[columns] for table in tables], ignore_index=True)
    rows = rows[rows["label"].isin(champion_outputs.mapped_classes)]
    return HeldOutImages(
        paths=rows["path"].to_numpy(),
        labels=rows["label"].to_numpy(),
        group_ids=rows["group"].to_numpy(),
        is_new=rows["is_new"].to_numpy(),
        arrivals=images_by_path["arrival"].loc[rows["path"]].to_numpy(),
        is_test=rows["is_test"].to_numpy(),
        champion_labels=rows["champion"].to_numpy(),
        label_probabilities=rows["label_probability"].to_numpy(),
        candidate_labels=rows["predicted"].to_numpy(),
        release_errors=_count_release_errors(champion.release_class_metrics, class_renames),
    )


def _count_release_errors(class_metrics: list[ClassMetrics], class_renames: dict[str, str]) -> dict[str, ErrorCounts]:
    """Returns the champion's test errors at its release, by current class name. Merged classes are summed."""
    errors_by_class: dict[str, ErrorCounts] = {}
    for metrics in class_metrics:
        name = class_renames.get(metrics.name, metrics.name)
        totals = errors_by_class.get(name, ErrorCounts())
        error_count = round(metrics.images * (1 - (metrics.recall or 0)))
        errors_by_class[name] = ErrorCounts(totals.error_count + error_count, totals.sample_size + metrics.images)
    return errors_by_class
