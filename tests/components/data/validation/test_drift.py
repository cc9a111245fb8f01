import numpy as np
import pandas as pd
import pytest

from components.data.validation.drift import (
    compute_statistics,
    detect_anomalies,
    report_anomalies,
    select_drifted_rows,
    tfdv,
)
from components.examples import MEASURES


def make_sample(seed, row_count=3000):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({feature: rng.normal(120, 30, row_count).clip(0, 255) for feature in MEASURES})
    sizes = {feature: rng.choice([333, 375, 500], row_count) for feature in ("width", "height")}
    return table.assign(label=rng.choice(list("abcdefghié"), row_count), group=range(row_count), **sizes)


@pytest.fixture(scope="module")
def reference_statistics():
    return compute_statistics(make_sample(0))


def list_findings(table, reference_statistics, block_on_drift=False):
    schema = tfdv.infer_schema(reference_statistics)
    anomalies = detect_anomalies(compute_statistics(table), reference_statistics, schema)
    return list(report_anomalies(anomalies, "old and new", block_on_drift))


@pytest.mark.parametrize("row_count", [60, 3000])
def test_resample_with_outlier_is_not_drift(reference_statistics, row_count):
    table = make_sample(row_count, row_count)
    table.loc[0, "width"] = 9000
    assert list_findings(table, reference_statistics) == []


def test_resample_of_correlated_groups_is_not_drift(reference_statistics):
    grouped_table = make_sample(1, 12).loc[np.repeat(range(12), 25)].reset_index(drop=True)
    assert list_findings(grouped_table, reference_statistics) == []
    ungrouped_table = grouped_table.assign(group=range(300))
    assert [finding.kind for finding in list_findings(ungrouped_table, reference_statistics)] == ["drift"]


@pytest.mark.parametrize(
    ("block_on_drift", "is_blocking"), [(False, False), (True, True), (["brightness"], True), (["label"], False)]
)
def test_darker_images_are_drift_and_block_only_if_configured(reference_statistics, block_on_drift, is_blocking):
    table = make_sample(1)
    table["brightness"] *= 0.8
    (finding,) = list_findings(table, reference_statistics, block_on_drift)
    assert (finding.kind, finding.refuses) == ("drift", is_blocking)
    assert "brightness" in finding.message
    assert table["brightness"][select_drifted_rows(table, "brightness", reference_statistics)].max() < 112


def test_undersampled_classes_are_label_drift(reference_statistics):
    table = make_sample(1)
    is_retained = ~table["label"].isin(list("abc")) | (table.index % 10 == 0)
    (finding,) = list_findings(table[is_retained], reference_statistics)
    assert "label" in finding.message


def test_new_class_is_schema_anomaly(reference_statistics):
    table = make_sample(1)
    table.loc[0, "label"] = "zebra"
    (finding,) = list_findings(table, reference_statistics)
    assert finding.kind == "schema"
    assert "zebra" in finding.message
