"""`deploy_release` against a loopback API server that replays the statuses that KServe's controller writes.

They follow PropagateRawStatus, PropagateStatus and PropagateModelStatus in KServe's inference_service_status.go.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from components.promotion.kserve import DeploymentError, deploy_release
from components.registry.registry import Registry
from components.storage.config import Deployment
from tests.helpers import make_release_record, write_model_files

STANDARD_VERSIONS = ["0.15", "0.16", "0.20"]
SERVICES_PATH = "/apis/serving.kserve.io/v1beta1/namespaces/team/inferenceservices"
DEPLOYMENT_PATH = "/apis/apps/v1/namespaces/team/deployments/classifier-predictor"


def build_status(controller, generation, is_complete):
    """Returns the status of a rollout. While it is incomplete, the previous pod is ready and the new one is not."""
    condition = {"status": "True"}
    predictor = {}
    transition_status = "UpToDate"
    if controller == "knative":
        predictor["latestCreatedRevision"] = f"revision-{generation}"
        predictor["latestReadyRevision"] = f"revision-{generation if is_complete else generation - 1}"
    elif controller == "0.20":
        condition["reason"] = "NewReplicaSetAvailable" if is_complete else "MinimumReplicasAvailable"
    elif controller == "0.16" and not is_complete:
        condition = {"status": "Unknown", "reason": "ReplicaSetUpdated", "message": "ReplicaSet is progressing."}
        transition_status = "InProgress"
    return {
        "observedGeneration": generation,
        "conditions": [{"type": "PredictorReady", **condition}, {"type": "Ready", "status": condition["status"]}],
        "components": {"predictor": predictor},
        "modelStatus": {"transitionStatus": transition_status},
    }


class MockCluster(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.controller = "0.20"
        self.service = None
        self.generation = 0
        self.pending_read_count = 0  # The rollout completes after this many reads of the service.
        self.is_deployment_readable = True
        self.status_overrides = {}

    def read_service(self):
        self.pending_read_count -= 1
        status = build_status(self.controller, self.generation, self.pending_read_count < 0)
        return self.service | {"status": status | self.status_overrides}

    def read_deployment(self):
        uri = self.service["spec"]["predictor"]["model"]["storageUri"]
        annotations = {"internal.serving.kserve.io/storage-initializer-sourceuri": uri}
        return {
            "metadata": {"generation": self.generation},
            "spec": {"replicas": 1, "template": {"metadata": {"annotations": annotations}}},
            "status": {
                "observedGeneration": self.generation,
                "replicas": 1 if self.pending_read_count < 0 else 2,
                "updatedReplicas": 1,
                "availableReplicas": 1,
            },
        }


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == f"{SERVICES_PATH}/classifier" and self.server.service:
            self.send_json(200, self.server.read_service())
        elif self.path == DEPLOYMENT_PATH and self.server.is_deployment_readable:
            self.send_json(200, self.server.read_deployment())
        elif self.path == DEPLOYMENT_PATH:
            self.send_json(403, {"message": 'deployments.apps "classifier-predictor" is forbidden'})
        else:
            self.send_json(404, {"message": "not found"})

    def do_POST(self):
        self.server.service = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.generation += 1
        self.send_json(200, self.server.service)

    do_PATCH = do_POST

    def send_json(self, status_code, body):
        self.send_response(status_code)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    with MockCluster() as server:
        kubeconfig = {
            "clusters": [{"name": "mock", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "mock", "user": {}}],
            "contexts": [{"name": "mock", "context": {"cluster": "mock", "user": "mock", "namespace": "team"}}],
            "current-context": "mock",
        }
        (tmp_path / "kubeconfig").write_text(yaml.safe_dump(kubeconfig))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
        monkeypatch.setattr("components.promotion.kserve.POLL_SECONDS", 0.01)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def deploy_version(cluster, tmp_path, monkeypatch):
    """Returns a function that publishes a version, unless it exists, and deploys it."""
    monkeypatch.setattr("components.registry.registry.run_smoke_test", lambda *_: None)
    registry = Registry(tmp_path / "model")

    def publish_and_deploy(version, full_traffic=False, **settings):
        if version not in registry.list_versions():
            registry.publish_release(*write_model_files(tmp_path / "source"), make_release_record(version))
        deployment = Deployment(service="classifier", volume="models", mount_path=tmp_path, **settings)
        return deploy_release(registry, deployment, full_traffic)

    return publish_and_deploy


@pytest.mark.parametrize("controller", [*STANDARD_VERSIONS, "knative"])
def test_deploy_fails_until_a_crash_looping_pod_recovers(cluster, deploy_version, tmp_path, controller):
    cluster.controller = controller
    deploy_version(1)
    cluster.pending_read_count = float("inf")
    for _ in range(2):
        with pytest.raises(DeploymentError, match="Version 2 is released, but not deployed"):
            deploy_version(2, timeout=0.05)
    registry = Registry(tmp_path / "model")
    assert registry.store.list_markers("deployed") == [registry.get_deployed_marker(1)]

    cluster.pending_read_count = 4
    assert deploy_version(2) == "classifier serves version 2."
    assert cluster.pending_read_count < 0
    assert cluster.generation == 2


def test_deploy_ignores_status_of_previous_rollout(cluster, deploy_version):
    deploy_version(1)
    cluster.status_overrides = {"observedGeneration": 1}
    with pytest.raises(DeploymentError, match="KServe has not acted"):
        deploy_version(2, timeout=0.05)


def test_deploy_reports_failed_load_before_timeout(cluster, deploy_version):
    deploy_version(1)
    model_status = {"transitionStatus": "BlockedByFailedLoad", "lastFailureInfo": {"message": "Access denied"}}
    cluster.status_overrides = {"modelStatus": model_status}
    with pytest.raises(DeploymentError, match="classifier: Access denied"):
        deploy_version(2, timeout=5)


def test_deploy_reads_deployment_only_before_kserve_0_17(cluster, deploy_version):
    cluster.is_deployment_readable = False
    assert deploy_version(1) == "classifier serves version 1."
    cluster.controller = "0.15"
    with pytest.raises(DeploymentError, match='"classifier-predictor" is forbidden'):
        deploy_version(2)


def test_deploy_refuses_canary_in_standard_mode_until_full_traffic(cluster, deploy_version):
    deploy_version(1, canary_percent=10)
    with pytest.raises(DeploymentError, match="would give it all the traffic"):
        deploy_version(2, canary_percent=10)
    assert cluster.generation == 1
    assert deploy_version(2, full_traffic=True, canary_percent=10) == "classifier serves version 2."
    assert deploy_version(2, canary_percent=10) == "classifier serves version 2."


def test_deploy_gives_a_new_service_the_visiongate_runtime_and_keeps_an_existing_one(cluster, deploy_version):
    def get_runtime():
        model_spec = cluster.service["spec"]["predictor"]["model"]
        return model_spec["modelFormat"]["name"], model_spec.get("runtime")

    deploy_version(1)
    assert get_runtime() == ("visiongate", "classifier-runtime")
    deploy_version(1, runtime="tensorflow")
    deploy_version(2)
    assert get_runtime() == ("tensorflow", None)


def test_deploy_selects_gpu_runtime_for_a_service_with_a_gpu(cluster, deploy_version):
    deploy_version(1, runtime="tensorflow")
    cluster.service["spec"]["predictor"]["model"]["resources"] = {"limits": {"nvidia.com/gpu": "1"}}
    deploy_version(1)
    assert cluster.service["spec"]["predictor"]["model"]["runtimeVersion"] == "2.19.1-gpu"


def test_deploy_keeps_user_canary_percent_until_full_traffic(cluster, deploy_version):
    cluster.controller = "knative"
    deploy_version(1)
    assert deploy_version(2, canary_percent=10) == "classifier serves version 2, to 10% of requests."
    cluster.service["spec"]["predictor"]["canaryTrafficPercent"] = 50
    assert deploy_version(2, canary_percent=10) == "classifier serves version 2, to 50% of requests."
    assert deploy_version(2, full_traffic=True, canary_percent=10) == "classifier serves version 2."
    assert cluster.service["spec"]["predictor"]["canaryTrafficPercent"] is None
