"""A journal proves ownership only at the location where it was written."""

import shutil

import pytest

from components.storage.checksums import write_completion_marker
from components.storage.ownership import (
    delete_recorded_entries,
    has_journal,
    list_recorded_entries,
    mark_recorded_files_complete,
    record_new_entries,
)

DIGEST = "0123456789abcdef01234567"
OUTPUT_PATH = f"artifacts/Trainer/model/{DIGEST}"
SYSTEM_PATH = "artifacts/Trainer/.system/executor_execution/5"
UNPACKED_PATH = f"unpacked/{DIGEST}"


def create_output(directory):
    with record_new_entries(directory):
        (directory / "weights").write_text("weights")
    mark_recorded_files_complete(directory)
    return directory


@pytest.mark.parametrize(
    ("original_path", "copy_path"),
    [
        (OUTPUT_PATH, "artifacts/Trainer/model/my-best-model"),
        (OUTPUT_PATH, f"artifacts/Trainer/model-backup/{DIGEST}"),
        (OUTPUT_PATH, f"artifacts/Trainer-backup/model/{DIGEST}"),
        (SYSTEM_PATH, "artifacts/Trainer-backup/.system/executor_execution/5"),
        (UNPACKED_PATH, f"artifacts/saved/data/{DIGEST}"),
    ],
)
def test_delete_recorded_entries_leaves_a_copy(tmp_path, original_path, copy_path):
    copy_directory = shutil.copytree(create_output(tmp_path / original_path), tmp_path / copy_path)
    assert not has_journal(copy_directory)
    assert delete_recorded_entries(copy_directory) == 0
    assert (copy_directory / "weights").exists()


@pytest.mark.parametrize("path", [OUTPUT_PATH, SYSTEM_PATH, UNPACKED_PATH])
def test_journal_stays_valid_when_the_workspace_is_renamed(tmp_path, path):
    create_output(tmp_path / "workspace" / path)
    directory = (tmp_path / "workspace").rename(tmp_path / "renamed") / path
    assert has_journal(directory)
    delete_recorded_entries(directory)
    assert not directory.exists()


def test_has_journal_is_false_for_a_completion_marker(tmp_path):
    (tmp_path / "weights").write_text("weights")
    write_completion_marker(tmp_path)
    assert not has_journal(tmp_path)
    assert "weights" in list_recorded_entries(tmp_path)
