"""Named groups and duplicates determine splits, through the entire audit."""

import pandas as pd
import pytest
from PIL import ImageOps

from components.data.splitting.assignment import TEST, TRAIN, VALIDATION
from components.data.splitting.ledger import Ledger
from components.findings import SPLITS
from tests.components.data.audit_helpers import run_audit
from tests.helpers import make_image, save_image, write_class_directories


def write_manifest(directory, patient_count, get_split=lambda patient, view: "", views=range(3)):
    """Writes an unrelated image for each view of each patient, so that only the `patient` column relates them."""
    rows = ["path,label,patient,split,site"]
    for patient in range(patient_count):
        for view in views:
            path = save_image(make_image([patient, view]), directory / f"images/{patient}_{view}.png")
            rows.append(f"{path},{'ab'[patient % 2]},P{patient},{get_split(patient, view)},{view}")
    manifest_path = directory / "manifest.csv"
    manifest_path.write_text("\n".join(rows))
    return manifest_path


def get_patient_splits(result):
    """Returns the set of splits that each patient's images are in."""
    splits = pd.Series(result.get_splits(lambda path: path.stem))
    return splits.groupby(lambda stem: int(stem.partition("_")[0])).agg(frozenset)


def test_patient_keeps_split_when_all_images_are_replaced(tmp_path):
    result = run_audit(write_manifest(tmp_path, 40), tmp_path)
    patient_splits = get_patient_splits(result)
    assert result.summary.counts == {"train": 72, "validation": 24, "test": 24}
    assert patient_splits.map(len).max() == 1
    assert {"grouped", "slices"} <= result.paths_by_kind.keys()
    assert "patient" not in result.examples.columns("test", "slices")["slices"][0]
    next_result = run_audit(write_manifest(tmp_path, 60, views=range(3, 6)), tmp_path)
    assert get_patient_splits(next_result)[:40].equals(patient_splits)


def test_patient_in_two_supplied_splits_is_leakage(tmp_path):
    def get_split(patient, view):
        return "test" if patient < 6 or (patient, view) == (7, 0) else "train"

    manifest_path = write_manifest(tmp_path, 30, get_split)
    learned_ids = run_audit(manifest_path, tmp_path, group_by="none").learned_ids
    result = run_audit(manifest_path, tmp_path)
    (finding,) = (finding for finding in result.summary.findings if finding.kind == "leak")
    assert [sorted(group) for group in finding.groups] == [[f"{tmp_path}/images/7_{view}.png" for view in range(3)]]
    assert get_patient_splits(result)[7] == {"test"}
    assert result.is_test_image_learned(learned_ids).sum() == 1


def test_recorded_splits_are_preserved_except_for_cross_split_group(tmp_path):
    manifest_path = write_manifest(tmp_path, 40)
    examples = run_audit(manifest_path, tmp_path / "scratch").examples
    rows = pd.concat(examples.columns(split, "path", "id") for split in SPLITS)
    patients = rows["path"].str.extract(r"(\d+)_\d\.png")[0].astype(int)
    split_by_patient = [TEST] * 10 + [VALIDATION] * 4 + [TRAIN] * 26
    recorded_splits = pd.Series([split_by_patient[patient] for patient in patients], rows["id"])
    recorded_splits[rows["id"][rows["path"].str.endswith("/0_0.png")]] = VALIDATION
    Ledger(tmp_path / "workspace/ledger").add_splits({TEST: 0.2, VALIDATION: 0.1}, recorded_splits)

    result = run_audit(manifest_path, tmp_path / "workspace")

    expected_splits = ["train"] + ["test"] * 9 + ["validation"] * 4 + ["train"] * 26
    assert [split for (split,) in get_patient_splits(result)] == expected_splits
    assert len(result.paths_by_kind["regrouped"]) == 3


@pytest.mark.parametrize("wrong_group_by", ["site", r"/[12]?\d_(\d)"])
def test_wrong_group_by_does_not_change_recorded_splits(tmp_path, wrong_group_by):
    manifest_path = write_manifest(tmp_path, 40)
    original_splits = run_audit(manifest_path, tmp_path).get_splits()
    assert run_audit(manifest_path, tmp_path, group_by=wrong_group_by).summary.counts["test"] < 12
    assert run_audit(manifest_path, tmp_path).get_splits() == original_splits


def test_placeholder_image_does_not_merge_named_groups(tmp_path):
    manifest_path = write_manifest(tmp_path, 40)
    for patient in range(40):
        save_image(make_image(99), tmp_path / f"images/{patient}_0.png")
    assert run_audit(manifest_path, tmp_path).summary.counts["test"] >= 16


def test_mirror_with_other_label_has_same_split_and_is_no_conflict(tmp_path):
    write_class_directories(tmp_path / "data", ["left"], 40)
    for index in range(40):
        save_image(ImageOps.mirror(make_image([0, 0, index])), tmp_path / f"data/right/{index}.png")
    result = run_audit(tmp_path / "data", tmp_path)
    assert not {"label_conflict", "duplicate"} & result.paths_by_kind.keys()
    splits = pd.Series(result.get_splits())
    assert splits.groupby(lambda path: path.rpartition("/")[2]).nunique().max() == 1
