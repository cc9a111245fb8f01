"""`find_registry` selects a serving directory from the workspace's runs."""

import shutil

import pytest

from components.registry.discovery import find_registry
from components.storage.run_store import RunMetadata, RunStore
from components.storage.workspace import ATTEMPT_FILE_NAME, Workspace
from trainer_module.errors import ConfigError


def add_run_with_verdict(workspace, serving_dir, has_release=True):
    run_store = RunStore(workspace)
    run_id = str(len(run_store.list_runs()))
    relative_directory = workspace.make_relative_path(serving_dir)
    run_store.save_run(RunMetadata(id=run_id, name="model", serving_dir=relative_directory, workspace=workspace.root))
    (workspace.get_run_directory(run_id) / ATTEMPT_FILE_NAME).touch()
    if has_release:
        (serving_dir / "model/1").mkdir(parents=True, exist_ok=True)


def find_serving_dir(workspace, require_unambiguous=True):
    return find_registry(workspace, None, None, require_unambiguous).serving_dir


def test_find_registry_with_two_serving_directories_requires_choice(tmp_path):
    workspace = Workspace(tmp_path / "workspace")
    add_run_with_verdict(workspace, tmp_path / "prod")
    add_run_with_verdict(workspace, tmp_path / "trial", has_release=False)
    assert find_serving_dir(workspace) == tmp_path / "prod"
    add_run_with_verdict(workspace, tmp_path / "trial")
    assert find_serving_dir(workspace, require_unambiguous=False) == tmp_path / "trial"
    with pytest.raises(ConfigError, match="prod and .*trial. Choose one with --serving-dir"):
        find_serving_dir(workspace)


def test_find_registry_in_copied_workspace_rejects_original_registry(tmp_path):
    add_run_with_verdict(Workspace(tmp_path / "project/workspace"), tmp_path / "project/prod")
    shutil.copytree(tmp_path / "project", tmp_path / "copy")
    copied_workspace = Workspace(tmp_path / "copy/workspace")
    assert find_serving_dir(copied_workspace) == tmp_path / "copy/prod"
    shutil.rmtree(tmp_path / "copy/prod")
    with pytest.raises(ConfigError, match="is a copy"):
        find_serving_dir(copied_workspace)
    shutil.rmtree(tmp_path / "project/workspace")  # The workspace has now moved instead of being copied.
    assert find_serving_dir(copied_workspace) == tmp_path / "project/prod"
