"""Pruning and notification at the end of a run, for every entry point."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
from click.testing import CliRunner

from components.report.run_result import RunResult
from components.storage.workspace import Workspace
from pipeline import load_config, run
from pipeline.cli import visiongate
from pipeline.config.overrides import load_overrides
from pipeline.runners.kubeflow.task import run_task
from pipeline.runners.lifecycle import manage_run
from pipeline.webhook import WebhookNotifier
from trainer_module.errors import ConfigError


@pytest.fixture(autouse=True)
def hooks(monkeypatch):
    """Mocks of the actions that end a run."""
    mocks = SimpleNamespace(prune_workspace=mock.Mock(), send_result=mock.Mock(), send_failure=mock.Mock())
    monkeypatch.setitem(sys.modules, "components.promotion.cleanup", mocks)
    monkeypatch.setattr(WebhookNotifier, "send_result", mocks.send_result)
    monkeypatch.setattr(WebhookNotifier, "send_failure", mocks.send_failure)
    monkeypatch.setattr("pipeline.process.configure_process", lambda: None)
    monkeypatch.setattr("pipeline.process.exit_process", sys.exit)
    return mocks


def invoke_command(*arguments):
    CliRunner().invoke(visiongate, list(map(str, arguments)), catch_exceptions=False)


def start_api_run(workspace_directory, prune):
    run(load_config(workspace=workspace_directory, prune=prune))


def start_cli_run(workspace_directory, prune):
    invoke_command("run", "--workspace", workspace_directory, "--set", f"prune={prune}")


def start_sweep(workspace_directory, prune):
    invoke_command("sweep", "--workspace", workspace_directory, "--set", f"prune={prune}")


def start_kubeflow_task(workspace_directory, prune):
    overrides = load_overrides(None, [("workspace", str(workspace_directory)), ("prune", prune)])
    with pytest.raises(SystemExit) as exit_info:
        run_task("data", overrides.model_dump_json(), "", [], "run-1")
    raise exit_info.value.__context__


@pytest.mark.parametrize("prune", [True, False])
@pytest.mark.parametrize("start_run", [start_api_run, start_cli_run, start_sweep, start_kubeflow_task])
def test_failed_run_prunes_notifies_and_raises_original_error(tmp_path, monkeypatch, hooks, start_run, prune):
    raise_error = mock.Mock(side_effect=RuntimeError("training failed"))
    runner_module = SimpleNamespace(run_pipeline=raise_error, run_sweep=raise_error, PipelineRun=raise_error)
    for module_name in ("local", "tuning", "launcher"):
        monkeypatch.setitem(sys.modules, f"pipeline.runners.{module_name}", runner_module)
    pruned_workspaces = []

    def fail_pruning(workspace):
        with workspace.lock_exclusively():  # The run must have released its lock.
            pruned_workspaces.append(workspace)
        raise ValueError("pruning failed")

    hooks.prune_workspace.side_effect = fail_pruning
    with pytest.raises(Exception, match="training failed"):
        start_run(tmp_path, prune)
    assert pruned_workspaces == ([Workspace(tmp_path)] if prune else [])
    hooks.send_failure.assert_called_once()
    hooks.send_result.assert_not_called()


def test_invalid_config_is_sent_to_webhook(tmp_path, hooks):
    with pytest.raises(ConfigError):
        invoke_command("run", "--workspace", tmp_path, "--set", "train.epochs=0")
    with pytest.raises(SystemExit, match="2"):
        run_task("data", load_overrides(None, []).model_dump_json(), "", ["train.epochs=0"], "run-1")
    assert hooks.send_failure.call_count == 2
    hooks.prune_workspace.assert_not_called()


def test_manage_run_does_nothing_after_intermediate_task_or_interrupt(tmp_path, hooks):
    config = load_config(workspace=tmp_path)
    with manage_run(config, nullcontext, "run-1"):
        pass
    with pytest.raises(KeyboardInterrupt), manage_run(config, nullcontext):
        raise KeyboardInterrupt
    for hook in vars(hooks).values():
        hook.assert_not_called()


def test_manage_run_sends_each_notification_once_across_retries(tmp_path, hooks):
    config = load_config(workspace=tmp_path)
    result = RunResult.model_construct(status="data_refused")
    for _ in range(2):
        with pytest.raises(RuntimeError), manage_run(config, nullcontext, "run-1"):
            raise RuntimeError("node failed")
    for _ in range(2):
        with pytest.raises(RuntimeError), manage_run(config, nullcontext, "run-1") as run_state:
            run_state.result = result
            raise RuntimeError("data refused")
    hooks.send_failure.assert_called_once()
    hooks.send_result.assert_called_once_with(result)
