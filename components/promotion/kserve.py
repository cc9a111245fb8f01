"""Points a KServe InferenceService at the champion, and waits until the rollout is complete."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from components.registry.registry import Registry
from components.storage.buckets import StoragePath
from components.storage.config import POD_NAMESPACE_FILE, Deployment
from trainer_module.errors import VisiongateError

POLL_SECONDS = 2
RUNTIME_MODEL_FORMAT = "visiongate"
_REQUEST_TIMEOUT_SECONDS = 30
_API_GROUP = "serving.kserve.io"
_API_VERSION = "v1beta1"
_REPLACED_ROLLOUT_ANNOTATION = "visiongate/replaces"
_SETTINGS_ANNOTATION = "visiongate/settings"
_SOURCE_URI_ANNOTATION = "internal.serving.kserve.io/storage-initializer-sourceuri"
_ROLLOUT_COMPLETE_REASON = "NewReplicaSetAvailable"
_FAILED_TRANSITION_STATUSES = ("BlockedByFailedLoad", "InvalidSpec")
_MISSING_RUNTIME_REASONS = ("RuntimeNotRecognized", "NoSupportingRuntime")


class DeploymentError(VisiongateError):
    """A release is published, but the InferenceService does not serve it."""


class _InferenceServiceClient:
    """Reads and writes one InferenceService, with the pod's service account or else the user's kubeconfig."""

    def __init__(self, deployment: Deployment) -> None:
        from kubernetes import client, config

        try:
            config.load_incluster_config()
            default_namespace = POD_NAMESPACE_FILE.read_text().strip()
        except config.ConfigException:
            kubeconfig_path = os.environ.get("KUBECONFIG")
            config.load_kube_config(kubeconfig_path)
            _, active_context = config.list_kube_config_contexts(kubeconfig_path)
            default_namespace = active_context["context"].get("namespace", "default")
        self.service_name = deployment.service
        self._api = client.CustomObjectsApi()
        self._namespace = deployment.namespace or default_namespace
        self._collection = (_API_GROUP, _API_VERSION, self._namespace, "inferenceservices")

    def read_service(self) -> dict[str, Any]:
        """Returns the InferenceService, or {} if it does not exist."""
        from kubernetes.client import ApiException

        try:
            return self._api.get_namespaced_custom_object(
                *self._collection, self.service_name, _request_timeout=_REQUEST_TIMEOUT_SECONDS
            )
        except ApiException as error:
            if error.status != 404:
                raise
            return {}

    def read_predictor_deployment(self) -> dict[str, Any]:
        """Returns the Kubernetes Deployment that KServe creates in Standard mode."""
        name = f"{self.service_name}-predictor"
        return self._api.get_namespaced_custom_object(
            "apps", "v1", self._namespace, "deployments", name, _request_timeout=_REQUEST_TIMEOUT_SECONDS
        )

    def create_service(self, manifest: dict[str, Any]) -> None:
        self._api.create_namespaced_custom_object(
            *self._collection, manifest, _request_timeout=_REQUEST_TIMEOUT_SECONDS
        )

    def patch_service(self, manifest: dict[str, Any]) -> None:
        self._api.patch_namespaced_custom_object(
            *self._collection, self.service_name, manifest, _request_timeout=_REQUEST_TIMEOUT_SECONDS
        )


def deploy_release(registry: Registry, deployment: Deployment, full_traffic: bool = False) -> str:
    """Creates or updates the InferenceService to serve the champion, and returns a message for the user.

    A new version receives `deployment.canary_percent` of the traffic, unless it is a rollback or `full_traffic` is
    set. Raises DeploymentError if the rollout fails or exceeds `deployment.timeout` seconds.
    """
    release = registry.get_champion()
    with _translate_errors(f"Version {release.version} is released, but not deployed to {deployment.service}"):
        storage_uri = _get_storage_uri(registry.pin_version(release.version), deployment)
        client = _InferenceServiceClient(deployment)
        service = client.read_service()
        runtime_fields = _select_runtime(deployment, service)
        has_new_runtime = any(_get_model_spec(service).get(key) != value for key, value in runtime_fields.items())
        canary_percent = _get_predictor(service).get("canaryTrafficPercent")
        is_new_model = _get_model_spec(service).get("storageUri") != storage_uri
        has_new_settings = _get_annotation(service, _SETTINGS_ANNOTATION) != _serialize_settings(deployment)
        has_canary = canary_percent is not None
        # Otherwise the service is left as it is, including a canary percentage that a user has set on it.
        if is_new_model or has_new_runtime or has_new_settings or (full_traffic and has_canary):
            allows_canary = bool(service) and not full_traffic and release.record.kind != "rollback"
            canary_percent = deployment.canary_percent if allows_canary and (is_new_model or has_canary) else None
            if canary_percent and is_new_model:
                _require_traffic_splitting(service.get("status", {}))
            replaced_rollout = _get_replaced_rollout(service, deployment, is_new_model or has_new_runtime)
            manifest = _build_manifest(
                deployment, runtime_fields | {"storageUri": storage_uri}, canary_percent, replaced_rollout
            )
            if service:
                client.patch_service(manifest)
            else:
                client.create_service(manifest)
        status = _wait_until_serving(client, storage_uri, deployment.timeout)
    # Only Knative mode reads canaryTrafficPercent.
    if canary_percent and not _is_standard_mode(status):
        return f"{deployment.service} serves version {release.version}, to {canary_percent}% of requests."
    registry.mark_deployed(release.version)
    return f"{deployment.service} serves version {release.version}."


def _require_traffic_splitting(status: dict[str, Any]) -> None:
    if status.get("components") and _is_standard_mode(status):
        raise DeploymentError(
            "the service is in KServe's Standard mode, where deploy.canary_percent would give it all the traffic. To "
            "deploy it anyway, give `models deploy` the option --whole"
        )


def _get_storage_uri(pinned_directory: StoragePath, deployment: Deployment) -> str:
    if not isinstance(pinned_directory, Path):
        # KServe treats the URI as a prefix, so without the slash, version 1 would also download version 10.
        return f"{pinned_directory}/"
    if not pinned_directory.is_relative_to(deployment.mount_path):
        raise DeploymentError(
            f"the serving directory is neither in a bucket nor under kubeflow.mount_path, {deployment.mount_path}"
        )
    return f"pvc://{deployment.volume}/{pinned_directory.relative_to(deployment.mount_path)}"


def get_runtime_name(service_name: str) -> str:
    """Returns the name of the ServingRuntime that runs `visiongate serve` for the service."""
    return f"{service_name}-runtime"


def _select_runtime(deployment: Deployment, service: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of the model's spec that select its server. By default, a service keeps the one it has."""
    model_spec = _get_model_spec(service)
    model_format = model_spec.get("modelFormat", {}).get("name")
    if deployment.runtime == "auto" and model_format not in (None, "tensorflow"):
        return {key: model_spec[key] for key in ("modelFormat", "runtime") if key in model_spec}
    if deployment.runtime == "visiongate" or (deployment.runtime == "auto" and not model_format):
        runtime_name = get_runtime_name(deployment.service)
        return {"modelFormat": {"name": RUNTIME_MODEL_FORMAT}, "runtime": runtime_name, "runtimeVersion": None}
    version = deployment.runtime_version
    # KServe selects TF Serving's GPU image only if no version is given.
    if str(model_spec.get("resources", {}).get("limits", {}).get("nvidia.com/gpu", 0)) != "0":
        version = f"{version.removesuffix('-gpu')}-gpu"
    removed_fields = {"runtime": None} if model_format == RUNTIME_MODEL_FORMAT else {}
    return {"modelFormat": {"name": "tensorflow"}, "runtimeVersion": version, **removed_fields}


def _serialize_settings(deployment: Deployment) -> str:
    return deployment.model_dump_json(include={"runtime_version", "service_account", "canary_percent"})


def _build_manifest(
    deployment: Deployment, model_spec: dict[str, Any], canary_percent: int | None, replaced_rollout: str
) -> dict[str, Any]:
    """Returns a JSON merge patch, which keeps the fields that a user has set, such as resources. None removes one."""
    predictor: dict[str, Any] = {
        "model": model_spec,
        "canaryTrafficPercent": canary_percent,
        "automountServiceAccountToken": False,
    }
    if deployment.service_account:
        predictor["serviceAccountName"] = deployment.service_account
    annotations = {
        _REPLACED_ROLLOUT_ANNOTATION: replaced_rollout,
        _SETTINGS_ANNOTATION: _serialize_settings(deployment),
    }
    return {
        "apiVersion": f"{_API_GROUP}/{_API_VERSION}",
        "kind": "InferenceService",
        "metadata": {"name": deployment.service, "annotations": annotations},
        "spec": {"predictor": predictor},
    }


def _get_predictor(service: dict[str, Any]) -> dict[str, Any]:
    return service.get("spec", {}).get("predictor", {})


def _get_model_spec(service: dict[str, Any]) -> dict[str, Any]:
    return _get_predictor(service).get("model", {})


def _get_annotation(resource: dict[str, Any], name: str) -> str:
    return resource.get("metadata", {}).get("annotations", {}).get(name, "")


def _get_condition(status: dict[str, Any], condition_type: str) -> dict[str, str]:
    return next((condition for condition in status.get("conditions", []) if condition["type"] == condition_type), {})


def _get_latest_revision(status: dict[str, Any]) -> str | None:
    return status.get("components", {}).get("predictor", {}).get("latestCreatedRevision")


def _get_rollout_id(status: dict[str, Any]) -> str:
    """Identifies the rollout that `status` describes.

    KServe's observedGeneration is the generation of the resource that it creates, so it cannot be compared with the
    InferenceService's own generation.
    """
    return f"{status.get('observedGeneration')} {_get_latest_revision(status)}"


def _get_replaced_rollout(service: dict[str, Any], deployment: Deployment, has_new_model_spec: bool) -> str:
    """Returns the id of the rollout whose status is stale once the service is updated."""
    has_new_account = deployment.service_account not in (None, _get_predictor(service).get("serviceAccountName"))
    if service and (has_new_model_spec or has_new_account):
        return _get_rollout_id(service.get("status", {}))
    return _get_annotation(service, _REPLACED_ROLLOUT_ANNOTATION)


def _is_standard_mode(status: dict[str, Any]) -> bool:
    """Returns whether a ready service runs as a plain Deployment. Only Knative mode has revisions."""
    return not _get_latest_revision(status)


def _is_rollout_complete(client: _InferenceServiceClient, status: dict[str, Any], storage_uri: str) -> bool:
    """Returns whether the pods that make a service Ready serve `storage_uri`, and not the previous version."""
    if not _is_standard_mode(status):
        return status["components"]["predictor"].get("latestReadyRevision") == _get_latest_revision(status)
    reason = _get_condition(status, "PredictorReady").get("reason")
    if reason:
        return reason == _ROLLOUT_COMPLETE_REASON
    # Before 0.17, KServe drops the reason of a true condition. These are the criteria of `kubectl rollout status`.
    predictor_deployment = client.read_predictor_deployment()
    spec = predictor_deployment["spec"]
    replica_status = predictor_deployment.get("status", {})
    updated_count = replica_status.get("updatedReplicas", 0)
    return (
        _get_annotation(spec["template"], _SOURCE_URI_ANNOTATION) == storage_uri
        and replica_status.get("observedGeneration", 0) >= predictor_deployment["metadata"]["generation"]
        and updated_count >= max(spec["replicas"], replica_status.get("replicas", 0))
        and replica_status.get("availableReplicas", 0) >= updated_count
    )


def _find_pending_reason(client: _InferenceServiceClient, service: dict[str, Any], storage_uri: str) -> str | None:
    """Returns why `service` does not serve `storage_uri` yet, or None if it does.

    Raises DeploymentError if it never will.
    """
    if _get_model_spec(service).get("storageUri") != storage_uri:
        raise DeploymentError("another client changed the service during the rollout")
    status = service.get("status", {})
    # Until KServe reconciles the service, the status is still that of the previous version.
    if not status or _get_rollout_id(status) == _get_annotation(service, _REPLACED_ROLLOUT_ANNOTATION):
        return "KServe has not acted on it"
    ready_condition = _get_condition(status, "Ready")
    model_status = status.get("modelStatus", {})
    transition_status = model_status.get("transitionStatus", "UpToDate")
    if ready_condition.get("status") == "True" and transition_status == "UpToDate":
        if _is_rollout_complete(client, status, storage_uri):
            return None
        return (
            "its rollout is incomplete and the previous version still receives requests. Check the pods with the "
            f"label {_API_GROUP}/inferenceservice={client.service_name}"
        )
    failure_message = model_status.get("lastFailureInfo", {}).get("message")
    reason = failure_message or ready_condition.get("message") or "it is still starting"
    if transition_status in _FAILED_TRANSITION_STATUSES:
        if model_status.get("lastFailureInfo", {}).get("reason") in _MISSING_RUNTIME_REASONS:
            reason = f"{reason.rstrip('.')}. Run `visiongate kubeflow install`, or set deploy.runtime to tensorflow"
        raise DeploymentError(reason)
    return reason


def _wait_until_serving(client: _InferenceServiceClient, storage_uri: str, timeout_seconds: float) -> dict[str, Any]:
    """Returns the service's status once it serves `storage_uri`. Raises DeploymentError on failure or timeout."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        service = client.read_service()
        pending_reason = _find_pending_reason(client, service, storage_uri)
        if pending_reason is None:
            return service["status"]
        if time.monotonic() > deadline:
            raise DeploymentError(
                f"it was not ready within deploy.timeout ({timeout_seconds:g} s), because {pending_reason}"
            )
        time.sleep(min(POLL_SECONDS, timeout_seconds))


@contextmanager
def _translate_errors(message_prefix: str) -> Iterator[None]:
    """Turns any failure in the block into a DeploymentError whose message is `message_prefix` and the cause."""
    try:
        yield
    except Exception as error:
        cause = _describe_error(error).rstrip(".")
        raise DeploymentError(f"{message_prefix}: {cause}.", cause=cause) from None


def _describe_error(error: Exception) -> str:
    """Never returns the Kubernetes client's own message, which contains HTTP headers."""
    if isinstance(error, VisiongateError):
        return str(error)
    with suppress(KeyError, TypeError, ValueError):
        return json.loads(getattr(error, "body", ""))["message"]  # The API server's Status object.
    return f"Kubernetes cannot be reached ({type(error).__name__})"
