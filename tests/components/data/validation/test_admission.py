import pytest

from components.data.config import DataConfig
from components.data.validation.admission import check_data_rules, enforce_data_rules
from components.findings import SPLITS, DataRefusedError, DataSummary, Finding


def make_summary(**overrides):
    defaults = {"classes": ["a", "b"], "counts": dict.fromkeys(SPLITS, 9), "files_tried": 100}
    return DataSummary(**defaults | overrides)


def list_refusal_kinds(summary, **data_config):
    findings = check_data_rules(summary, ["a", "b"], DataConfig(**data_config))
    return [finding.kind for finding in findings if finding.refuses]


@pytest.mark.parametrize(("unreadable_count", "expected_kinds"), [(5, []), (6, ["too_many_unreadable"])])
def test_unreadable_files_refuse_data_only_above_threshold(unreadable_count, expected_kinds):
    finding = Finding(kind="unreadable", message="", paths=[f"{index}.png" for index in range(unreadable_count)])
    assert list_refusal_kinds(make_summary(findings=[finding])) == expected_kinds


@pytest.mark.parametrize(
    ("classes", "allow_missing_classes", "expected_kinds"),
    [(["b", "c"], False, ["vanished_class"]), (["b", "c"], True, []), (["a"], True, ["too_few_classes"])],
)
def test_missing_class_refuses_data_unless_allowed(classes, allow_missing_classes, expected_kinds):
    summary = make_summary(classes=classes)
    assert list_refusal_kinds(summary, allow_missing_classes=allow_missing_classes) == expected_kinds


def test_empty_split_refuses_data():
    assert list_refusal_kinds(make_summary(counts={"train": 9, "validation": 9, "test": 0})) == ["too_few_images"]


def test_test_split_with_only_unknown_classes_refuses_data():
    assert list_refusal_kinds(make_summary(class_counts={"z": {"test": 9}})) == ["no_shared_class"]


def test_unused_class_map_key_is_reported_without_refusal():
    summary = enforce_data_rules(make_summary(), DataSummary(), [], DataConfig(class_map={"z": "a"}))
    assert [finding.kind for finding in summary.findings] == ["unused_class_map"]


def test_blocking_validation_finding_raises_with_summary():
    finding = Finding(kind="drift", message="Drift.", refuses=True)
    with pytest.raises(DataRefusedError, match="Drift") as error_info:
        enforce_data_rules(make_summary(), DataSummary(findings=[finding]), [], DataConfig())
    assert error_info.value.summary.findings == [finding]
