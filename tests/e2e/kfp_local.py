"""Executes a compiled KFP spec without a cluster."""

import kfp.components
import kfp.dsl
import kfp.local
import yaml

from components.report.run_result import RunResult


def run_spec(spec_file, volume_directory, **parameters):
    """Runs the spec under KFP's local runner, with a new interpreter per task. Returns the new run's result."""
    previous_runs = set(volume_directory.glob("workspace/runs/*"))
    kfp.local.init(kfp.local.SubprocessRunner(use_venv=False), pipeline_root=str(volume_directory / "kfp"))
    kfp.components.load_component_from_file(str(spec_file))(**parameters)
    (run_directory,) = set(volume_directory.glob("workspace/runs/*")) - previous_runs
    return RunResult.load(run_directory)


def run_spec_in_process(spec_file, run_id, output_artifacts, **parameters):
    """Executes the Python source that the spec embeds for the tasks, in this process. Returns the tasks' names.

    This saves each interpreter's imports. `output_artifacts` has the KFP artifact for each output's name.
    """
    spec = next(yaml.safe_load_all(spec_file.read_text()))
    definitions = spec["root"]["inputDefinitions"]["parameters"]
    parameters = {name: definition["defaultValue"] for name, definition in definitions.items()} | parameters
    tasks = list_spec_tasks(spec)

    def run_task(task_name):
        component = spec["components"][tasks[task_name]["componentRef"]["name"]]
        container = spec["deploymentSpec"]["executors"][component["executorLabel"]]["container"]
        arguments = {
            name: output_artifacts[name] for name in component.get("outputDefinitions", {}).get("artifacts", {})
        }
        for name, source in tasks[task_name]["inputs"]["parameters"].items():
            constant = source.get("runtimeValue", {}).get("constant")
            arguments[name] = run_id if constant == kfp.dsl.PIPELINE_JOB_ID_PLACEHOLDER else constant
        namespace = {}
        exec(container["command"][-1], namespace)
        return namespace[container["args"][-1]](**arguments | parameters)

    later_task_names = {"train": ["training", "release"], "fail": ["failure"], "done": []}[run_task("data")]
    for task_name in later_task_names:
        run_task(task_name)
    return ["data", *later_task_names]


def list_spec_tasks(spec):
    """Returns the tasks that have a container, by name, including those under a condition."""
    dags = [component["dag"] for component in (spec["root"], *spec["components"].values()) if "dag" in component]
    return {name: task for dag in dags for name, task in dag["tasks"].items() if not name.startswith("condition")}
