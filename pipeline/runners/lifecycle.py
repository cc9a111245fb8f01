"""The lifecycle around every run: output redirection, the workspace lock, pruning and the webhook. Imports no TFX."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from components.report.run_result import RunResult
from components.storage.workspace import Workspace
from pipeline.config.overrides import ConfigOverrides
from pipeline.config.schema import Config
from pipeline.webhook import WebhookNotifier
from trainer_module.utils import console

# Takes the path of the workspace's log, and returns the context in which the run executes.
OutputRedirector = Callable[[Path], AbstractContextManager[object]]


@dataclass
class RunState:
    """What the block of `manage_run` reports back. `result` stays None if another process will continue the run."""

    result: RunResult | None = None


@contextmanager
def manage_run(
    config: Config, redirect_output: OutputRedirector, shared_run_id: str | None = None
) -> Iterator[RunState]:
    """Runs the block with the model's workspace lock held, and its output redirected by `redirect_output`.

    The run ends if the block sets the state's `result` or raises an Exception. The workspace is then pruned, and the
    webhook gets the result, or else the failure. KeyboardInterrupt skips both.

    `shared_run_id` identifies a run whose nodes execute in separate processes, as on Kubeflow. Those wait for the lock,
    where a local run raises WorkspaceLockedError, and a retry does not repeat a notification.
    """
    workspace = Workspace(config.workspace)
    state = RunState()
    try:
        workspace.create()
        with redirect_output(workspace.log):
            try:
                with workspace.lock_for_run(config.name, wait=shared_run_id is not None):
                    yield state
            except Exception:
                _prune_if_enabled(config)
                raise
            if state.result:
                _prune_if_enabled(config)
    except Exception as error:
        _send_notification(config, state.result or error, shared_run_id)
        raise
    if state.result:
        _send_notification(config, state.result, shared_run_id)


@contextmanager
def notify_on_config_error(overrides: ConfigOverrides, run_id: str | None = None) -> Iterator[None]:
    """Sends an exception of the block to the webhook. It is for validating `overrides`, before there is a Config."""
    try:
        yield
    except Exception as error:
        WebhookNotifier(overrides.webhook, overrides.model_name).send_failure(error, run_id)
        raise


def _prune_if_enabled(config: Config) -> None:
    """Prunes the workspace if `config.prune` is set. A failure is printed, so that it never hides the run's result."""
    if not config.prune:
        return
    try:
        from components.promotion.cleanup import prune_workspace

        prune_workspace(Workspace(config.workspace))
    except Exception as error:
        with suppress(OSError):  # The log may be on a full disk.
            console.print_message(f"The workspace was not pruned. {type(error).__name__}: {error}")


def _send_notification(config: Config, outcome: RunResult | Exception, shared_run_id: str | None) -> None:
    if shared_run_id:
        run_directory = Workspace(config.workspace).get_run_directory(shared_run_id)
        if not _claim_notification(run_directory, "result" if isinstance(outcome, RunResult) else "failure"):
            return
    notifier = WebhookNotifier(config.notify.webhook_value, config.name)
    if isinstance(outcome, RunResult):
        notifier.send_result(outcome)
    else:
        notifier.send_failure(outcome, shared_run_id)


def _claim_notification(run_directory: Path, kind: str) -> bool:
    """Creates the marker file for this `kind` of notification. Returns False if an earlier attempt already has."""
    try:
        run_directory.mkdir(parents=True, exist_ok=True)
        (run_directory / f".told-{kind}").touch(exist_ok=False)
    except OSError as error:  # With an unwritable workspace, a repeated notification is better than none.
        return not isinstance(error, FileExistsError)
    return True
