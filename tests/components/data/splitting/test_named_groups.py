import pandas as pd
import pytest

from components.data.splitting.named_groups import select_named_groups
from trainer_module.errors import ConfigError

ROW_INDICES = range(200)
IMAGES = pd.DataFrame(
    {
        "path": [f"/run7/data/{i // 100}/p{i // 4}_{i % 4}.png" for i in ROW_INDICES],
        "label": [str(i // 100) for i in ROW_INDICES],
    }
)


def select_groups(group_by=None, **value_functions):
    """Selects groups from metadata columns, each of which is a function of the row index."""
    columns = {column: [str(get_value(i)) for i in ROW_INDICES] for column, get_value in value_functions.items()}
    return select_named_groups(IMAGES, pd.DataFrame(columns, IMAGES.index), group_by, "/run7/data")


@pytest.mark.parametrize("column", ["group", "patient_id", "patient id", "patientid", "subject", "video", "herd_id"])
def test_group_column_is_inferred_and_reported(column):
    groups = select_groups(**{column: lambda i: i // 4, "scan_id": lambda i: i // 2, "camera": lambda i: i % 25})
    assert groups.columns[0] == column
    assert repr(column) in groups.findings[0].message
    assert "form 50 groups" in groups.findings[0].message


@pytest.mark.parametrize(
    ("column", "get_value", "expected_kinds"),
    [
        ("class id", lambda i: i // 100, []),
        ("image_id", lambda i: i, []),
        ("annotator_id", lambda i: i % 25, []),
        ("grid", lambda i: i % 25, []),
        ("age_group", lambda i: i % 30, []),
        ("scene", lambda i: i // 20, ["ungrouped"]),
        ("subject_id", lambda i: i // 100, ["ungrouped"]),
        ("herd_id", lambda i: min(i, 100) // 2, ["ungrouped"]),  # One class is a single herd.
    ],
)
def test_unsuitable_column_is_not_inferred(column, get_value, expected_kinds):
    groups = select_groups(**{column: get_value})
    assert not groups.columns
    assert groups.names.isna().all()
    assert [finding.kind for finding in groups.findings] == expected_kinds


@pytest.mark.parametrize("column", ["patientid", "patient", "lesion_id"])
def test_plain_group_column_is_used_with_few_groups(column):
    assert select_groups(**{column: lambda i: i // 20}).columns == [column]
    groups = select_groups(**{column: lambda i: min(i, 100) // 2})
    assert groups.columns == [column]
    assert [finding.kind for finding in groups.findings] == ["grouped", "unsplittable_class"]
    assert "cannot be in every split: 1." in groups.findings[1].message


def test_column_with_few_values_does_not_displace_patients():
    assert select_groups(group_id=lambda i: i % 3, patient_id=lambda i: i // 4).columns == ["patient_id"]


def test_column_that_cuts_across_primary_column_is_rejected():
    groups = select_groups(patient_id=lambda i: i // 4, series_number=lambda i: i % 22)
    assert groups.columns == ["patient_id"]
    assert [finding.kind for finding in groups.findings] == ["grouped", "ungrouped"]


def test_secondary_column_fills_missing_values_of_primary_column():
    groups = select_groups(
        patient_id=lambda i: "NA" if i // 4 % 2 or i % 4 == 3 else i // 4, lesion_id=lambda i: i // 4
    )
    assert list(pd.factorize(groups.names)[0]) == [i // 4 for i in ROW_INDICES]


def test_group_names_are_normalized():
    names = select_groups(patient=lambda i: [f"{i // 4}", f"{i // 4}.0", f"{i // 4:03}", "Unknown"][i % 4]).names
    assert names.nunique() == 50
    assert names.isna().sum() == 50
    assert select_groups("owner", owner=lambda i: "pP"[i % 2] + str(i // 4)).names.nunique() == 50


def test_group_by_accepts_column_pattern_or_none():
    assert select_groups("Site", site=lambda i: i % 5).names.nunique() == 5
    assert select_groups(r"p(\d+)_").names.nunique() == 50
    assert select_groups(r"(\d+)").names.nunique() == 2  # The parent directory run7 is not searched.
    assert select_groups("none", patient=lambda i: i // 4).names.isna().all()


@pytest.mark.parametrize(
    ("group_by", "expected_message"), [("ste", "columns are: site"), ("(x+)", "no path"), ("(", "neither")]
)
def test_invalid_group_by_raises_config_error(group_by, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        select_groups(group_by, site=lambda i: i % 5)
