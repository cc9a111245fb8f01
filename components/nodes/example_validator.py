"""ExampleValidator: checks for skew between the train and test splits, and for drift from the champion's data.

It replaces TFX's component, which ignores drift comparators.
"""

from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types import artifact_utils, standard_artifacts

from components.data.config import DataConfig
from components.data.validation.anomalies import ValidationReference, validate_splits
from components.data.validation.class_changes import ChampionLabels, detect_class_changes
from components.data.validation.drift import rename_classes, tfdv
from components.data.validation.label_snapshot import LabelSnapshot, check_missing_images
from components.examples import Examples
from components.findings import DataSummary
from components.nodes.artifacts import get_schema_file, get_statistics_file, load_champion
from components.nodes.drivers import reset_output_directory
from components.registry.release import Release


@component
def ExampleValidator(
    examples: InputArtifact[standard_artifacts.Examples],
    statistics: InputArtifact[standard_artifacts.ExampleStatistics],
    schema: InputArtifact[standard_artifacts.Schema],
    champion: InputArtifact[standard_artifacts.Model],
    anomalies: OutputArtifact[standard_artifacts.ExampleAnomalies],
    data_config: Parameter[str],
) -> None:
    """Writes TFDV's anomalies for each split, and the findings, to `anomalies`.

    `data_config` is the `data` section as JSON.
    """
    dataset = Examples(examples.uri)
    config = DataConfig.model_validate_json(data_config)
    statistics_by_split = {
        split: tfdv.load_stats_binary(str(get_statistics_file(statistics, split)))
        for split in artifact_utils.decode_split_names(statistics.split_names)
    }

    references = {}
    if {"train", "test"} <= statistics_by_split.keys():
        train_schema = tfdv.load_schema_text(str(get_schema_file(schema)))
        references["test"] = ValidationReference(
            statistics_by_split["train"], train_schema, "the training and test splits"
        )
    label_changes = DataSummary()
    release = load_champion(champion)
    if release and "train" in statistics_by_split:
        label_changes = _compare_labels(release, dataset, config)
        champion_statistics = release.read_statistics()
        champion_schema = release.read_schema()
        rename_classes(champion_statistics, champion_schema, label_changes.renamed)
        references["train"] = ValidationReference(champion_statistics, champion_schema, "the champion's data and this")

    output_directory = reset_output_directory(anomalies)
    summary = validate_splits(dataset, statistics_by_split, references, config.block_on_drift, output_directory)
    findings = label_changes.findings + summary.findings
    summary.model_copy(update={"renamed": label_changes.renamed, "findings": findings}).save(output_directory)
    anomalies.split_names = artifact_utils.encode_split_names(list(references))


def _compare_labels(release: Release, dataset: Examples, config: DataConfig) -> DataSummary:
    """Returns the class renames since `release`, and the findings on changed classes and missing images."""
    champion_snapshot = release.read_label_snapshot()
    current_snapshot = LabelSnapshot.from_examples(dataset)
    champion_labels = ChampionLabels(
        release.record.training.classes, release.record.settings.data.class_map, champion_snapshot
    )
    label_changes = detect_class_changes(champion_labels, current_snapshot, dataset.summary().classes, config)
    if champion_snapshot:  # A format 1 release has no label snapshot.
        label_changes.findings += check_missing_images(champion_snapshot, current_snapshot)
    return label_changes
