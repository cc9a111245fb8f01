import pandas as pd
import pytest

from components.data.config import DataConfig
from components.data.validation.class_changes import ChampionLabels, detect_class_changes
from components.data.validation.label_snapshot import LabelSnapshot


def make_snapshot(labels):
    """Returns ten images for each character of `labels`. The images are the same on every call."""
    ids = range(10 * len(labels))
    return LabelSnapshot.from_table(pd.DataFrame({"id": ids, "picture": ids, "label": [labels[i // 10] for i in ids]}))


@pytest.mark.parametrize(
    ("current_labels", "data_config", "expected_renames", "expected_findings"),
    [
        ("abc", {}, {}, []),
        ("abz", {}, {"c": "z"}, [("renamed_class", False)]),
        ("bac", {}, {"a": "b", "b": "a"}, [("exchanged_class", False)]),
        ("abb", {}, {"c": "b"}, [("merged_class", True)]),
        ("abb", {"allow_missing_classes": True}, {"c": "b"}, [("merged_class", False)]),
        ("abb", {"class_map": {"c": "b"}}, {"c": "b"}, []),
    ],
)
def test_class_changes_are_inferred_from_labels(current_labels, data_config, expected_renames, expected_findings):
    champion_labels = ChampionLabels(["a", "b", "c"], {}, make_snapshot("abc"))
    summary = detect_class_changes(
        champion_labels, make_snapshot(current_labels), sorted(set(current_labels)), DataConfig(**data_config)
    )
    assert summary.renamed == expected_renames
    assert [(finding.kind, finding.refuses) for finding in summary.findings] == expected_findings


def test_class_map_applies_to_inputs_of_champion_class_map():
    champion_labels = ChampionLabels(["a", "old"], {"raw": "old"}, None)
    config = DataConfig(class_map={"raw": "new"})
    assert detect_class_changes(champion_labels, make_snapshot("a"), ["a", "new"], config).renamed == {"old": "new"}
