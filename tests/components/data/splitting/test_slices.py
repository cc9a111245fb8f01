import json

import pandas as pd

from components.data.splitting.slices import parse_metadata_columns, select_slices


def compute_slices(rows):
    """Returns each row's slices, and the messages of the `ungated_slice` findings."""
    json_rows, findings = select_slices(parse_metadata_columns(pd.Series([json.dumps(row) for row in rows])))
    messages = [finding.message for finding in findings if finding.kind == "ungated_slice"]
    return [json.loads(json_row) for json_row in json_rows], messages


def test_frequent_values_of_high_cardinality_column_are_slices():
    rows = [{"site": str(index % 60)} for index in range(600)]
    assert compute_slices(rows) == (rows, [])


def test_rare_values_of_high_cardinality_column_are_dropped_and_reported():
    rows = [{"comment": "common" if index < 9 else str(index), "site": "b" if index else "a"} for index in range(99)]
    slices, (message,) = compute_slices([*rows, {}])
    assert slices == [*rows[:9], *[{"site": "b"}] * 90, {}]
    assert "90 of the 91 values in the column 'comment'" in message
