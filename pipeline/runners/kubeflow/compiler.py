"""Compiles the TFX graph to a KFP 2 pipeline spec, with a task for each group of nodes."""

from pathlib import Path
from typing import Any

from kfp import compiler, dsl, kubernetes
from kfp.dsl import HTML, ClassificationMetrics, Markdown, Metrics, Model, Output

from components.registry.record import IMAGE_VARIABLE
from pipeline.config.error_messages import format_suggestion
from pipeline.config.overrides import ConfigOverrides
from pipeline.config.schema import KubeflowConfig
from pipeline.graph import define_pipeline
from pipeline.runners.kubeflow.task import FAILURE_OUTCOME, TRAINING_OUTCOME
from pipeline.runners.kubeflow.task_groups import (
    DATA_TASK,
    RELEASE_TASK,
    TRAINING_TASK,
    TaskResources,
    get_task_resources,
    group_nodes,
)
from pipeline.webhook import WEBHOOK_VARIABLE
from trainer_module.errors import ConfigError

RETRY_BACKOFF = "30s"
MAX_RETRY_DURATION_SECONDS = 7 * 24 * 3600
_FAILURE_TASK = "failure"
_FAILURE_TASK_RESOURCES = TaskResources(cpu="100m", memory="256Mi", memory_limit="256Mi")


# KFP copies the source of these functions into the spec, so they import what they use. client.py reads the
# parameter `request`, a ConfigOverrides as JSON, from the specs of existing schedules.
def run_nodes(
    task: str,
    request: str,
    data: str,
    overrides: list,
    run_id: str,
    verdict: Output[Markdown],
    report: Output[HTML],
    metrics: Output[Metrics],
    confusion_matrix: Output[ClassificationMetrics],
    model: Output[Model],
) -> str:
    from pipeline.runners.kubeflow.task import run_task
    from pipeline.runners.kubeflow.task_outputs import TaskArtifacts

    artifacts = TaskArtifacts(verdict, report, metrics, confusion_matrix, model)
    return run_task(task, request, data, overrides, run_id, artifacts)


def run_training_nodes(task: str, request: str, data: str, overrides: list, run_id: str) -> None:
    from pipeline.runners.kubeflow.task import run_task

    run_task(task, request, data, overrides, run_id)


def fail_run() -> None:
    raise SystemExit("The data was refused, or the model was not deployed. The data task's verdict has the cause.")


def compile_spec(config_overrides: ConfigOverrides, image: str, output_file: Path) -> None:
    """Writes a KFP spec whose tasks run the pipeline in the container `image`.

    Raises ConfigError if the spec would contain the webhook's URL, or `kubeflow.resources` is invalid for the graph.
    """
    config = config_overrides.build_config()
    _reject_webhook_url(config_overrides)
    nodes = define_pipeline(config).components
    _validate_resource_keys(config.kubeflow, [node.id for node in nodes])
    groups = group_nodes({node.id: [upstream.id for upstream in node.upstream_nodes] for node in nodes})
    default_data_path = config_overrides.get_value("data", "path") or ""

    def add_task(name: str, function: Any, resources: TaskResources, **arguments: Any) -> Any:
        task_image = resources.image or image
        component = dsl.component(function, base_image=task_image, install_kfp_package=False)
        component.name = component.component_spec.name = name  # It names the task's pods and artifacts.
        task = component(**arguments).set_env_variable(IMAGE_VARIABLE, task_image)
        _configure_task(task, config.kubeflow, resources)
        return task

    # The parameters of this function are the run parameters in Kubeflow's UI.
    @dsl.pipeline(name=config.pipeline_name)
    def define_tasks(data: str = default_data_path, overrides: list = []):  # type: ignore[no-untyped-def]  # noqa: B006
        def add_group(name: str, function: Any) -> Any:
            task = add_task(
                name,
                function,
                get_task_resources(name, groups, config.kubeflow),
                task=name,
                request=config_overrides.model_dump_json(),
                data=data,
                overrides=overrides,
                run_id=dsl.PIPELINE_JOB_ID_PLACEHOLDER,
            )
            _give_workspace_access(task, config.kubeflow)
            return task

        outcome = add_group(DATA_TASK, run_nodes).outputs["Output"]
        with dsl.If(outcome == TRAINING_OUTCOME, name="new-model"):
            training_task = add_group(TRAINING_TASK, run_training_nodes)
            add_group(RELEASE_TASK, run_nodes).after(training_task)
        with dsl.If(outcome == FAILURE_OUTCOME, name="failed-run"):
            default = config.kubeflow.get_node_resources("default")
            add_task(
                _FAILURE_TASK,
                fail_run,
                _FAILURE_TASK_RESOURCES.model_copy(
                    update={"image": default.image, "cpu_limit": default.cpu_limit and "1"}
                ),
            )

    _patch_pipeline_spec(define_tasks)
    compiler.Compiler().compile(define_tasks, str(output_file))


def _reject_webhook_url(overrides: ConfigOverrides) -> None:
    if any(key[0] == "notify" and value and not str(value).startswith("$") for key, value in overrides.entries):
        raise ConfigError(
            "notify.webhook: anyone who can see a run can read its spec, so the URL cannot go there.",
            remedy=f"Put it in a secret, and set kubeflow.secrets to {{SECRET: {{KEY: {WEBHOOK_VARIABLE}}}}}.",
        )


def _validate_resource_keys(config: KubeflowConfig, node_ids: list[str]) -> None:
    unknown_ids = config.resources.keys() - {"default", *node_ids}
    if unknown_ids:
        unknown_id = min(unknown_ids)
        raise ConfigError(
            f"kubeflow.resources: there is no step {unknown_id}.{format_suggestion(unknown_id, node_ids)}"
        )


def _give_workspace_access(task: Any, config: KubeflowConfig) -> None:
    # kfp 2.18's `policy` argument stays unset, so that the spec omits a field that older backends reject.
    task.set_retry(config.retries, RETRY_BACKOFF)
    kubernetes.mount_pvc(task, config.volume, config.mount_path)
    for secret_name, variable_by_key in config.secrets.items():
        kubernetes.use_secret_as_env(task, secret_name, variable_by_key)


def _configure_task(task: Any, config: KubeflowConfig, resources: TaskResources) -> None:
    task.set_caching_options(False)  # KFP's cache does not detect changes to the data.
    if resources.cpu:
        task.set_cpu_request(resources.cpu)
    if resources.cpu_limit:
        task.set_cpu_limit(resources.cpu_limit)
    if resources.memory:
        task.set_memory_request(resources.memory)
    if resources.memory_limit:
        task.set_memory_limit(resources.memory_limit)
    if resources.gpus:
        task.set_accelerator_type("nvidia.com/gpu").set_accelerator_limit(resources.gpus)
        task.set_env_variable("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    kubernetes.set_security_context(task, run_as_non_root=True)  # The backend sets the rest of the restricted profile.
    for add_entry, entries in (
        (kubernetes.add_node_selector, config.node_selector),
        (kubernetes.add_pod_label, config.labels),
        (kubernetes.add_pod_annotation, config.annotations),
    ):
        for key, value in entries.items():
            add_entry(task, key, value)
    for toleration in config.tolerations:
        fields = toleration.model_dump(exclude={"tolerationSeconds"})
        kubernetes.add_toleration(task, **fields, toleration_seconds=toleration.tolerationSeconds)
    if config.image_pull_secrets:
        kubernetes.set_image_pull_secrets(task, config.image_pull_secrets)


def _patch_pipeline_spec(pipeline: Any) -> None:
    """Edits two fields of the spec that kfp's API cannot set in every supported version."""
    components = [pipeline.pipeline_spec.root, *pipeline.pipeline_spec.components.values()]
    for task in (
        task for component in components if component.HasField("dag") for task in component.dag.tasks.values()
    ):
        if task.HasField("retry_policy"):
            # Argo counts this from the first attempt, and kills a retry when it expires. kfp 2.16 caps it at an hour.
            task.retry_policy.backoff_max_duration.seconds = MAX_RETRY_DURATION_SECONDS
    for platform in pipeline.platform_spec.platforms.values():
        for executor in platform.deployment_spec.executors.values():
            for secret in dict(executor.items()).get("secretAsEnv", ()):
                if "optional" in secret:  # kfp always writes this field, and backends 2.14.0 to 2.14.4 reject it.
                    del secret["optional"]
