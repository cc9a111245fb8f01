"""Groups the graph's nodes into a few Kubeflow tasks, because each task costs about 30 s before it does any work."""

from collections.abc import Mapping, Sequence

from kubernetes.utils import parse_quantity

from pipeline.config.schema import KubeflowConfig, ResourcesConfig
from trainer_module.errors import ConfigError

DATA_TASK = "data"
TRAINING_TASK = "training"
RELEASE_TASK = "release"
TRAINER_NODE_ID = "Trainer"
# These run as well on a CPU, so the data task may run them when there is nothing to train.
_PORTABLE_NODE_IDS = {TRAINER_NODE_ID, "Scorer", "LabelAudit", "Evaluator", "Pusher", "Report"}


class TaskResources(ResourcesConfig):
    """Here `memory` is only the request."""

    memory_limit: str | None = None


def group_nodes(upstream_ids_by_node: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Returns the node ids of each task. The argument and each list are in topological order."""
    groups: dict[str, list[str]] = {DATA_TASK: [], TRAINING_TASK: [TRAINER_NODE_ID], RELEASE_TASK: []}
    for node_id, upstream_ids in upstream_ids_by_node.items():
        if node_id != TRAINER_NODE_ID:
            needs_model = not {TRAINER_NODE_ID, *groups[RELEASE_TASK]}.isdisjoint(upstream_ids)
            groups[RELEASE_TASK if needs_model else DATA_TASK].append(node_id)
    return groups


def can_release_in_data_task(groups: Mapping[str, Sequence[str]], config: KubeflowConfig) -> bool:
    """Returns False if a user's node after Trainer has its own image or GPUs, which the data task lacks."""
    user_resources = (config.resources.get(node_id) for node_id in set(groups[RELEASE_TASK]) - _PORTABLE_NODE_IDS)
    return not any(resources and (resources.image or resources.gpus) for resources in user_resources)


def get_task_resources(task_name: str, groups: Mapping[str, Sequence[str]], config: KubeflowConfig) -> TaskResources:
    """Returns the largest request of any node that the task may run. There is a limit only if every node has one.

    Raises ConfigError for conflicting images.
    """
    node_ids = groups[task_name]
    own_resources = [config.get_node_resources(node_id) for node_id in node_ids]
    keyed_resources = [config.resources[node_id] for node_id in node_ids if node_id in config.resources]
    images = {resources.image for resources in keyed_resources if resources.image}
    if len(images) > 1:
        raise ConfigError(
            f"kubeflow.resources: the steps {', '.join(node_ids)} share one pod, so they cannot have the images "
            f"{' and '.join(sorted(images))}."
        )
    sized_resources = own_resources
    gpu_resources = own_resources
    if task_name == DATA_TASK:
        sized_resources = own_resources + [config.get_node_resources(node_id) for node_id in groups[RELEASE_TASK]]
        gpu_resources = keyed_resources  # No built-in data step uses a GPU, so the default does not apply.

    def find_largest(field_name: str) -> str | None:
        quantities = filter(None, (getattr(resources, field_name) for resources in sized_resources))
        return max(quantities, key=parse_quantity, default=None)

    def find_limit(field_name: str) -> str | None:
        return find_largest(field_name) if all(getattr(entry, field_name) for entry in sized_resources) else None

    cpu = find_largest("cpu")
    cpu_limit = find_limit("cpu_limit")
    return TaskResources(
        cpu=cpu,
        cpu_limit=max(cpu_limit, cpu, key=parse_quantity) if cpu and cpu_limit else cpu_limit,
        memory=find_largest("memory"),
        memory_limit=find_limit("memory"),
        gpus=max((resources.gpus for resources in gpu_resources), default=0),
        image=images.pop() if images else config.get_node_resources("default").image,
    )
