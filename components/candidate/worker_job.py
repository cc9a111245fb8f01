"""Runs `train.workers` training processes as an indexed Kubernetes Job, from inside a Kubeflow task's pod."""

import json
import os
import secrets
import sys
import time
from pathlib import Path
from typing import Any

from pydantic import BaseModel, field_serializer

from components.storage.config import POD_NAMESPACE_FILE
from trainer_module.config import TrainingSettings
from trainer_module.errors import VisiongateError
from trainer_module.utils import console

POD_NAME_VARIABLE = "KFP_POD_NAME"  # KFP's backend sets it.
# A worker that exits with this code has printed an error that another attempt would repeat.
PERMANENT_FAILURE_EXIT_CODE = 70
_PORT = 2222
_POLL_SECONDS = 2
_MAX_ATTEMPTS = 5
_START_TIMEOUT_SECONDS = 3600
_INHERITED_VARIABLES = ("HF_HOME", "LOKY_MAX_CPU_COUNT")
_INHERITED_CONTAINER_FIELDS = ("image", "imagePullPolicy", "workingDir", "resources", "securityContext")
_INHERITED_POD_FIELDS = ("serviceAccountName", "nodeSelector", "tolerations", "imagePullSecrets", "securityContext")
# Controllers and network plugins set these, and they describe only the parent pod.
_UPSTREAM_METADATA_DOMAINS = ("argoproj.io/", "kubeflow.org/", "pipeline/", "istio.io/", "cni.", "k8s.ovn.org/")


class WorkerSpec(BaseModel):
    """The arguments of `build_training_job`, and the SavedModel with the initial weights."""

    settings: TrainingSettings
    examples_directory: Path
    transform_directory: Path
    checkpoint_directory: Path
    cache_directory: Path | None = None
    warm_start_directory: Path | None = None

    @field_serializer("settings")
    def _serialize_settings(self, settings: TrainingSettings) -> dict[str, Any]:
        return settings.dump_training_settings()

    def build_command(self) -> list[str]:
        return [sys.executable, "-m", f"{__package__}.worker", self.model_dump_json()]


def run_worker_job(command: list[str], worker_count: int) -> None:
    """Runs `command` in `worker_count` copies of this pod until all succeed, and prints the first one's output.

    If a worker is lost, all are started again, and resume from their checkpoint. Raises VisiongateError otherwise.
    """
    from kubernetes.client import ApiException

    try:
        client = _JobClient()
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            if client.run_job(command, worker_count):
                return
            console.print_message(f"  A training worker was lost, in attempt {attempt} of {_MAX_ATTEMPTS}.")
    except ApiException as error:
        raise VisiongateError(
            f"Kubernetes refused a request for train.workers ({error.status} {error.reason}).",
            remedy="Run `visiongate kubeflow install` with this config.",
        ) from None
    raise VisiongateError(f"A training worker failed in each of {_MAX_ATTEMPTS} attempts.", remedy="Check its memory.")


def build_job_manifest(name: str, parent_pod: dict[str, Any], command: list[str], worker_count: int) -> dict[str, Any]:
    """Returns a Job whose pods have the image, volume, secrets and resources of `parent_pod`, which owns it."""
    parent_spec = parent_pod["spec"]
    parent_metadata = parent_pod["metadata"]
    parent_container = next(container for container in parent_spec["containers"] if container["name"] == "main")
    volumes = [volume for volume in parent_spec["volumes"] if "persistentVolumeClaim" in volume]
    volume_names = {volume["name"] for volume in volumes}
    addresses = [f"{name}-{index}.{name}:{_PORT}" for index in range(worker_count)]
    # Kubernetes substitutes the index, which must therefore be defined first.
    tf_config = json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": "INDEX"}})
    index_path = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    variables = [
        *(entry for entry in parent_container.get("env", []) if not entry["name"].startswith(("ARGO_", "KFP_"))),
        *({"name": key, "value": os.environ[key]} for key in _INHERITED_VARIABLES if key in os.environ),
        {"name": "WORKER_INDEX", "valueFrom": {"fieldRef": {"fieldPath": index_path}}},
        {"name": "TF_CONFIG", "value": tf_config.replace('"INDEX"', "$(WORKER_INDEX)")},
    ]
    container = _select_fields(parent_container, _INHERITED_CONTAINER_FIELDS) | {
        "name": "main",
        "command": [argument.replace("$", "$$") for argument in command],
        "env": variables,
        "volumeMounts": [mount for mount in parent_container["volumeMounts"] if mount["name"] in volume_names],
    }
    pod_spec = _select_fields(parent_spec, _INHERITED_POD_FIELDS) | {
        "restartPolicy": "Never",
        "subdomain": name,
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "containers": [container],
        "volumes": volumes,
    }
    metadata = {
        field_name: {
            key: value
            for key, value in parent_metadata.get(field_name, {}).items()
            if not any(domain in key for domain in _UPSTREAM_METADATA_DOMAINS)
        }
        for field_name in ("labels", "annotations")
    }
    metadata["labels"]["sidecar.istio.io/inject"] = "false"
    owner = {"apiVersion": "v1", "kind": "Pod", "name": parent_metadata["name"], "uid": parent_metadata["uid"]}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "ownerReferences": [owner]},
        "spec": {
            "completionMode": "Indexed",
            "completions": worker_count,
            "parallelism": worker_count,
            "backoffLimit": 0,  # TensorFlow's workers cannot accept a replacement for one of them.
            "template": {"metadata": metadata, "spec": pod_spec},
        },
    }


def _select_fields(source: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: source[name] for name in names if name in source}


class _JobClient:
    def __init__(self) -> None:
        from kubernetes import client, config

        config.load_incluster_config()
        self._namespace = POD_NAMESPACE_FILE.read_text().strip()
        self._core_api = client.CoreV1Api()
        self._batch_api = client.BatchV1Api()
        parent_pod = self._core_api.read_namespaced_pod(os.environ[POD_NAME_VARIABLE], self._namespace)
        self._parent_pod = self._core_api.api_client.sanitize_for_serialization(parent_pod)

    def run_job(self, command: list[str], worker_count: int) -> bool:
        """Returns whether every worker succeeded. The Job and its Service are deleted in either case."""
        name = f"visiongate-workers-{secrets.token_hex(4)}"
        manifest = build_job_manifest(name, self._parent_pod, command, worker_count)
        job = self._batch_api.create_namespaced_job(self._namespace, manifest)
        try:
            owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job.metadata.uid}
            spec = {"clusterIP": "None", "selector": {"job-name": name}, "publishNotReadyAddresses": True}
            service = {"metadata": {"name": name, "ownerReferences": [owner]}, "spec": spec}
            self._core_api.create_namespaced_service(self._namespace, service)
            return self._wait_for_job(name, worker_count)
        finally:
            self._batch_api.delete_namespaced_job(name, self._namespace, propagation_policy="Background")

    def _wait_for_job(self, name: str, worker_count: int) -> bool:
        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError

        start_deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        printed_line_count = 0
        while True:
            time.sleep(_POLL_SECONDS)
            try:
                status = self._batch_api.read_namespaced_job(name, self._namespace).status
                pods = self._core_api.list_namespaced_pod(self._namespace, label_selector=f"job-name={name}").items
            except (ApiException, HTTPError) as error:
                if isinstance(error, ApiException) and error.status < 429:
                    raise
                continue  # The workers do not need the API server, which may be restarting.
            started_pods = [pod for pod in pods if pod.status.phase != "Pending"]
            for pod in started_pods:
                if _get_exit_code(pod) == PERMANENT_FAILURE_EXIT_CODE:
                    raise VisiongateError(next(reversed(self._read_log(pod)), "A training worker failed."))
                if pod.spec.hostname == f"{name}-0":
                    lines = self._read_log(pod)
                    for line in lines[printed_line_count:]:
                        console.print_message(line)
                    printed_line_count = max(len(lines), printed_line_count)
            if status.failed or status.succeeded == worker_count:
                return not status.failed
            if len(started_pods) < worker_count and time.monotonic() > start_deadline:
                raise VisiongateError(
                    f"Only {len(started_pods)} of train.workers ({worker_count}) started within an hour.",
                    remedy="Check the namespace's quota, and that the volume is ReadWriteMany.",
                )

    def _read_log(self, pod: Any) -> list[str]:
        from kubernetes.client import ApiException

        try:
            response = self._core_api.read_namespaced_pod_log(
                pod.metadata.name, self._namespace, _preload_content=False
            )
        except ApiException:  # The pod has been deleted, or its node is unreachable.
            return []
        return response.data.decode(errors="replace").split("\n")[:-1]


def _get_exit_code(pod: Any) -> int | None:
    states = (status.state.terminated for status in pod.status.container_statuses or ())
    return next((state.exit_code for state in states if state), None)
