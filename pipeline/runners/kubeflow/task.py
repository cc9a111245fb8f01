"""The entry point of each Kubeflow pod, which executes one group of the graph's nodes."""

import os
from pathlib import Path
from typing import Any, NoReturn

from components.findings import DataRefusedError
from components.registry.record import KUBEFLOW_RUN_VARIABLE
from components.report.run_result import RunResult
from components.storage.workspace import Workspace
from pipeline import process
from pipeline.config.overrides import ConfigOverrides, parse_override
from pipeline.config.resolution import resolve_config
from pipeline.config.schema import Config, NotifyConfig
from pipeline.runners.kubeflow.resources import check_gpus, limit_worker_count
from pipeline.runners.kubeflow.task_groups import (
    DATA_TASK,
    RELEASE_TASK,
    TRAINING_TASK,
    can_release_in_data_task,
    get_task_resources,
    group_nodes,
)
from pipeline.runners.kubeflow.task_log import TaskStatus, print_task_start, print_task_status
from pipeline.runners.kubeflow.task_outputs import TaskArtifacts
from pipeline.runners.lifecycle import manage_run, notify_on_config_error
from trainer_module.errors import VisiongateError, translate_read_errors
from trainer_module.utils import console
from trainer_module.utils.files import save_json

# What the data task returns, besides "done". KFP publishes no artifact of a failed task, so another task fails the run.
TRAINING_OUTCOME = "train"
FAILURE_OUTCOME = "fail"


def run_task(
    task_name: str,
    overrides_json: str,
    data_path: str,
    run_overrides: list[str],
    run_id: str,
    artifacts: TaskArtifacts | None = None,
) -> str:
    """Executes the task's nodes of the run `run_id`, and returns what the run must do next.

    `overrides_json` is the ConfigOverrides that the spec was compiled with. `data_path` and `run_overrides`, a list of
    KEY=VALUE strings, are the run's parameters. A VisiongateError exits the process with its code, failing the pod.
    """
    process.configure_process()
    print_task_start(task_name)
    overrides = ConfigOverrides.model_validate_json(overrides_json)
    try:
        with notify_on_config_error(overrides, run_id):
            overrides = _apply_run_parameters(overrides, data_path, run_overrides)
            config = overrides.build_config()
        workspace = Workspace(config.workspace)
        os.environ.setdefault("HF_HOME", str(workspace.downloads / "huggingface"))
        os.environ[KUBEFLOW_RUN_VARIABLE] = run_id
        with manage_run(config, process.capture_command_errors, run_id) as run_state:
            run_state.result = _launch_nodes(task_name, _pin_config(overrides, workspace, run_id), run_id)
    except VisiongateError as error:
        print_task_status(TaskStatus(error=str(error), exit_code=error.exit_code))
        exit_with_error(str(error), error.exit_code)

    result = run_state.result
    print_task_status(TaskStatus(result=result))
    if result is None:
        return TRAINING_OUTCOME
    console.print_message(f"{result.status}: {' '.join(result.reasons)}")
    if artifacts:
        artifacts.publish_result(result, config)
    if result.exit_code and task_name != DATA_TASK:
        exit_with_error(result.next_step, result.exit_code)
    return FAILURE_OUTCOME if result.exit_code else "done"


def exit_with_error(message: str, exit_code: int) -> NoReturn:
    console.print_message(f"Error: {message}")
    process.exit_process(exit_code)


def _apply_run_parameters(overrides: ConfigOverrides, data_path: str, run_overrides: list[str]) -> ConfigOverrides:
    """Returns `overrides` with the run's parameters added. Their relative paths are relative to the volume's mount."""
    key_values: list[tuple[str, Any]] = [("data", data_path)] if data_path else []
    key_values += map(parse_override, run_overrides)
    return overrides.add_dotted_keys(key_values, Path(overrides.build_config().kubeflow.mount_path))


def _pin_config(overrides: ConfigOverrides, workspace: Workspace, run_id: str) -> Config:
    """Saves the resolved config unless an earlier task has, and returns the saved one.

    All tasks therefore use one recipe, even if the data that selected it changes during the run.
    """
    config_file = workspace.get_run_directory(run_id) / "config.json"
    if not config_file.exists():
        # The webhook's URL is a secret, so it is not saved.
        save_json(config_file, resolve_config(overrides).model_copy(update={"notify": NotifyConfig()}))
    with translate_read_errors(config_file, "Start a new run."):
        return Config.model_validate_json(config_file.read_bytes())


def _launch_nodes(task_name: str, config: Config, run_id: str) -> RunResult | None:
    """Returns the run's result, or None if a later task continues the run."""
    from pipeline.runners.launcher import PipelineRun

    run = PipelineRun(config, run_id)
    groups = group_nodes(run.upstream_ids_by_node)
    resources = get_task_resources(task_name, groups, config.kubeflow)
    limit_worker_count(resources.cpu)
    check_gpus(resources.gpus, task_name)

    def launch_group(group_name: str) -> None:
        for node_id in groups[group_name]:
            run.launch_node(node_id)

    try:
        launch_group(task_name)
        if task_name == TRAINING_TASK:
            return None
        if task_name == DATA_TASK:
            if not can_release_in_data_task(groups, config.kubeflow) or run.needs_training():
                return None
            launch_group(RELEASE_TASK)
    except DataRefusedError:
        pass
    return run.load_result()
