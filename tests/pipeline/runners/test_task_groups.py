import pytest

from pipeline.config.schema import KubeflowConfig
from pipeline.runners.kubeflow.task_groups import (
    TaskResources,
    can_release_in_data_task,
    get_task_resources,
    group_nodes,
)
from trainer_module.errors import ConfigError

GROUPS = {
    "data": ["Ingest", "Transform", "Statistics"],
    "training": ["Trainer"],
    "release": ["Scorer", "Announce"],
}


def get_resources(task_name, **resources):
    return get_task_resources(task_name, GROUPS, KubeflowConfig(resources=resources))


def test_only_nodes_downstream_of_trainer_are_in_the_release_task():
    upstream_ids = {
        "Ingest": [],
        "Transform": ["Ingest"],
        "Trainer": ["Transform"],
        "Statistics": ["Ingest"],
        "Scorer": ["Trainer", "Ingest"],
        "Announce": ["Scorer"],
    }
    assert group_nodes(upstream_ids) == GROUPS


def test_task_requests_the_largest_quantity_of_its_nodes():
    resources = {"Ingest": {"cpu": "1500m", "memory": "900000K"}, "Transform": {"cpu": "1", "memory": "2Gi"}}
    assert get_resources("data", **resources) == TaskResources(cpu="1500m", memory="2Gi")
    assert get_resources("training", **resources) == TaskResources()


def test_cpu_limit_is_at_least_the_request():
    assert get_resources("data", Ingest={"cpu": "4"}, default={"cpu_limit": "2"}).cpu_limit == "4"


def test_limit_of_one_node_does_not_apply_to_nodes_without_one():
    scorer = {"cpu_limit": "100m", "memory": "256Mi"}
    assert get_resources("data", Scorer=scorer) == TaskResources(memory="256Mi")
    assert get_resources("data", Scorer=scorer, default={"memory": "4Gi"}).memory_limit == "4Gi"


def test_data_task_has_the_memory_of_the_release_nodes_and_no_gpu():
    resources = {"default": {"gpus": 1}, "Scorer": {"gpus": 2, "memory": "9Gi"}, "Trainer": {"memory": "30Gi"}}
    assert get_resources("data", **resources) == TaskResources(memory="9Gi")
    assert get_resources("release", **resources).gpus == 2


def test_conflicting_images_are_rejected():
    with pytest.raises(ConfigError, match="cannot have the images a and b"):
        get_resources("release", Scorer={"image": "a"}, Announce={"image": "b"})


@pytest.mark.parametrize(("node_id", "expected"), [("Scorer", True), ("Announce", False)])
def test_user_node_with_its_own_image_never_runs_in_the_data_task(node_id, expected):
    assert can_release_in_data_task(GROUPS, KubeflowConfig(resources={node_id: {"image": "a"}})) == expected
