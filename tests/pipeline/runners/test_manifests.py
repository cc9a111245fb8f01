"""The objects of `kubeflow install`, and the Job of `train.workers`."""

import json

from components.candidate.worker_job import build_job_manifest
from pipeline.config.schema import Config
from pipeline.runners.kubeflow.manifests import NamespaceSetup


def index_manifests(**settings):
    setup = NamespaceSetup(Config(name="pets", **settings), "image:1", "team")
    manifests = [*setup.list_initial_manifests(), *setup.list_manifests(False)]
    return {(manifest["kind"], manifest["metadata"].get("namespace")): manifest for manifest in manifests}


def test_default_config_needs_only_a_volume():
    assert index_manifests() == {}


def test_role_names_the_configured_service_in_its_namespace():
    manifests = index_manifests(deploy={"service": "shop", "namespace": "serving"})
    assert set(manifests) == {("Role", "serving"), ("RoleBinding", "serving"), ("ServingRuntime", "serving")}
    rules = manifests["Role", "serving"]["rules"]
    assert [rule.get("resourceNames") for rule in rules] == [["shop"], None, ["shop-predictor"]]
    assert rules[1]["verbs"] == ["create"]
    assert {subject["namespace"] for subject in manifests["RoleBinding", "serving"]["subjects"]} == {"team"}
    assert manifests["ServingRuntime", "serving"]["spec"]["containers"][0]["image"] == "image:1"


def test_custom_account_is_created_and_bound():
    manifests = index_manifests(kubeflow={"service_account": "trainer"})
    assert manifests["ServiceAccount", "team"]["metadata"]["name"] == "trainer"
    assert [subject["name"] for subject in manifests["RoleBinding", "team"]["subjects"]] == ["trainer"]


def test_database_has_the_configured_user_and_namespace():
    database = index_manifests(mysql={"host": "visiongate-db", "user": "007"})["StatefulSet", "team"]
    assert {"name": "MARIADB_USER", "value": "007"} in database["spec"]["template"]["spec"]["containers"][0]["env"]


def test_helper_pod_selects_the_configured_model():
    pod = NamespaceSetup(Config(name="pets"), "image:1", "team").build_helper_pod(None)
    assert {"name": "VISIONGATE_NAME", "value": "pets"} in pod["spec"]["containers"][0]["env"]


def test_worker_pods_copy_the_parent_pod_without_the_state_of_argo():
    container = {
        "name": "main",
        "image": "image:1",
        "resources": {"limits": {"nvidia.com/gpu": "1"}},
        "env": [{"name": "ARGO_TEMPLATE", "value": "{}"}, {"name": "AWS_REGION", "value": "north"}],
        "volumeMounts": [{"name": "data", "mountPath": "/mnt"}, {"name": "argo", "mountPath": "/var/run/argo"}],
    }
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "v"}}, {"name": "argo", "emptyDir": {}}]
    labels = {"team": "vision", "workflows.argoproj.io/workflow": "w"}
    parent_pod = {
        "metadata": {"name": "parent", "uid": "1", "labels": labels},
        "spec": {"containers": [{"name": "wait"}, container], "volumes": volumes, "nodeSelector": {"pool": "gpu"}},
    }
    template = build_job_manifest("job", parent_pod, ["train", "$(AWS_REGION)"], 2)["spec"]["template"]
    (worker,) = template["spec"]["containers"]
    variables = {entry["name"]: entry.get("value") for entry in worker["env"]}
    assert "ARGO_TEMPLATE" not in variables and variables["AWS_REGION"] == "north"
    assert json.loads(variables["TF_CONFIG"].replace("$(WORKER_INDEX)", "1")) == {
        "cluster": {"worker": ["job-0.job:2222", "job-1.job:2222"]},
        "task": {"type": "worker", "index": 1},
    }
    assert worker["command"] == ["train", "$$(AWS_REGION)"]
    assert (worker["resources"], worker["volumeMounts"]) == (container["resources"], container["volumeMounts"][:1])
    assert (template["spec"]["volumes"], template["spec"]["nodeSelector"]) == (volumes[:1], {"pool": "gpu"})
    assert set(template["metadata"]["labels"]) == {"team", "sidecar.istio.io/inject"}
