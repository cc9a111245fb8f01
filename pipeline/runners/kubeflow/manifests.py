"""Builds the Kubernetes objects that a config needs in its namespace."""

import json
import secrets
import string
from dataclasses import dataclass
from importlib import resources
from typing import Any

import yaml

from components.promotion.kserve import RUNTIME_MODEL_FORMAT, get_runtime_name
from components.storage.config import DeployConfig, MySQLConfig
from pipeline.config.schema import Config

Manifest = dict[str, Any]

# The accounts that run pipelines in standalone KFP and in a Kubeflow profile. KFP refuses any other by default.
DEFAULT_SERVICE_ACCOUNTS = ("pipeline-runner", "default-editor")
DATABASE_NAME = "visiongate-db"
IMAGE_USER_ID = 1000
# It marks a volume that the image's user does not own yet, so that any later `install` finishes the step.
UNINITIALIZED_ANNOTATION = "visiongate/uninitialized"
_SERVING_PORT = 8080
_HELPER_POD_SECONDS = 12 * 3600
_CONTAINER_SECURITY_CONTEXT = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


@dataclass(frozen=True)
class NamespaceSetup:
    """The objects for `config`, whose paths must be those in the cluster."""

    config: Config
    image: str
    namespace: str

    def list_initial_manifests(self) -> list[Manifest]:
        """Returns the objects that a user may edit, and that are therefore only created. The volume is another."""
        account = self.config.kubeflow.service_account
        manifests = self._build_database(self.config.mysql) if self.config.mysql and self.has_own_database else []
        if account and account not in DEFAULT_SERVICE_ACCOUNTS:
            manifests.append(self._build_object("v1", "ServiceAccount", account))
        return manifests

    def list_manifests(self, allows_predictions: bool) -> list[Manifest]:
        """Returns the objects that follow the config, and are applied again whenever it changes."""
        manifests = []
        for namespace, rules in self.get_rules_by_namespace().items():
            manifests += self._build_role(namespace, rules)
        deploy = self.config.deploy
        if deploy and deploy.runtime != "tensorflow":
            manifests.append(self._build_serving_runtime(deploy))
        if deploy and allows_predictions:
            manifests.append(self._build_authorization_policy(deploy))
        return manifests

    @property
    def has_own_database(self) -> bool:
        return self.config.mysql is not None and self.config.mysql.host == DATABASE_NAME

    @property
    def service_accounts(self) -> tuple[str, ...]:
        """The accounts, one of which runs the pipeline."""
        account = self.config.kubeflow.service_account
        return (account,) if account else DEFAULT_SERVICE_ACCOUNTS

    def get_rules_by_namespace(self) -> dict[str, list[Manifest]]:
        """Returns the RBAC rules that the run's service account needs."""
        rules = []
        if self.service_accounts[0] not in DEFAULT_SERVICE_ACCOUNTS:  # Argo and KFP's launcher run in the tasks' pods.
            rules += [
                _build_rule("argoproj.io", "workflowtaskresults", ["create", "patch"]),
                _build_rule("", "pods", ["get"]),
                _build_rule("", "configmaps", ["get"], "kfp-launcher"),
                _build_rule("", "secrets", ["get"], "mlpipeline-minio-artifact"),
            ]
        if self.config.train.workers > 1:
            rules += [
                _build_rule("batch", "jobs", ["create", "get", "delete"]),
                _build_rule("", "services", ["create"]),
                _build_rule("", "pods", ["get", "list"]),
                _build_rule("", "pods/log", ["get"]),
            ]
        rules_by_namespace = {self.namespace: rules} if rules else {}
        deploy = self.config.deploy
        if deploy:
            rules_by_namespace.setdefault(deploy.namespace or self.namespace, []).extend(
                [
                    _build_rule("serving.kserve.io", "inferenceservices", ["get", "patch"], deploy.service),
                    _build_rule("serving.kserve.io", "inferenceservices", ["create"]),  # It cannot take a name.
                    # Before KServe 0.17, only the Deployment shows whether a Standard mode rollout is complete.
                    _build_rule("apps", "deployments", ["get"], f"{deploy.service}-predictor"),
                ]
            )
        return rules_by_namespace

    def build_volume_claim(self, size: str, storage_class: str | None, access_mode: str) -> Manifest:
        spec = {"accessModes": [access_mode], "resources": {"requests": {"storage": size}}}
        if storage_class:
            spec["storageClassName"] = storage_class
        claim = self._build_object("v1", "PersistentVolumeClaim", self.config.kubeflow.volume, spec=spec)
        claim["metadata"]["annotations"] = {UNINITIALIZED_ANNOTATION: "true"}
        return claim

    def build_database_secret(self) -> Manifest:
        return self._build_object("v1", "Secret", DATABASE_NAME, stringData={"password": secrets.token_hex(16)})

    def build_helper_pod(self, service_account: str | None, takes_volume_ownership: bool = False) -> Manifest:
        """Returns an idle pod with a task's image, volume and secrets.

        With `takes_volume_ownership`, the kubelet makes every file on the volume writable by the image's user.
        """
        kubeflow = self.config.kubeflow
        variables: list[Manifest] = [
            {"name": "VISIONGATE_WORKSPACE", "value": str(self.config.workspace)},
            {"name": "VISIONGATE_NAME", "value": self.config.name},
        ]
        variables += [
            {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret_name, "key": key}}}
            for secret_name, variable_by_key in kubeflow.secrets.items()
            for key, variable in variable_by_key.items()
        ]
        default = kubeflow.get_node_resources("default")
        limits = {name: value for name, value in (("cpu", default.cpu_limit), ("memory", default.memory)) if value}
        container = {
            "name": "main",
            "image": self.image,
            "command": ["sleep", str(_HELPER_POD_SECONDS)],
            "workingDir": kubeflow.mount_path,
            "env": variables,
            "resources": {"requests": {"cpu": "10m", "memory": "128Mi"}, "limits": limits},  # A quota requires them.
            "volumeMounts": [{"name": "volume", "mountPath": kubeflow.mount_path}],
            "securityContext": _CONTAINER_SECURITY_CONTEXT,
        }
        spec = self._get_scheduling_fields() | {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "serviceAccountName": service_account,
            "securityContext": {"fsGroup": IMAGE_USER_ID} if takes_volume_ownership else {},
            "containers": [container],
            "volumes": [{"name": "volume", "persistentVolumeClaim": {"claimName": kubeflow.volume}}],
        }
        labels = kubeflow.labels | {"sidecar.istio.io/inject": "false"}
        metadata = {"generateName": "visiongate-helper-", "labels": labels, "annotations": kubeflow.annotations}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    def _build_database(self, mysql: MySQLConfig) -> list[Manifest]:
        template = string.Template(resources.files(__package__).joinpath("database.yaml").read_text())
        values = {"user": json.dumps(mysql.user), "database": json.dumps(mysql.database), "port": mysql.port}
        manifests = list(yaml.safe_load_all(template.substitute(values)))
        for manifest in manifests:
            manifest["metadata"]["namespace"] = self.namespace
        return manifests

    def _get_scheduling_fields(self) -> Manifest:
        kubeflow = self.config.kubeflow
        return {
            "nodeSelector": kubeflow.node_selector,
            "tolerations": [toleration.model_dump(exclude_none=True) for toleration in kubeflow.tolerations],
            "imagePullSecrets": [{"name": name} for name in kubeflow.image_pull_secrets],
        }

    def _build_role(self, namespace: str, rules: list[Manifest]) -> list[Manifest]:
        api_group = "rbac.authorization.k8s.io"
        name = self.config.pipeline_name
        subjects = [
            {"kind": "ServiceAccount", "name": account, "namespace": self.namespace}
            for account in self.service_accounts
        ]
        role_reference = {"apiGroup": api_group, "kind": "Role", "name": name}
        return [
            self._build_object(f"{api_group}/v1", "Role", name, namespace, rules=rules),
            self._build_object(
                f"{api_group}/v1", "RoleBinding", name, namespace, roleRef=role_reference, subjects=subjects
            ),
        ]

    def _build_serving_runtime(self, deploy: DeployConfig) -> Manifest:
        ready_check = {"httpGet": {"path": "/v2/health/ready", "port": _SERVING_PORT}, "timeoutSeconds": 5}
        container = {
            "name": "kserve-container",
            "image": self.image,
            "command": ["visiongate", "serve", "--host=0.0.0.0", f"--port={_SERVING_PORT}"],
            "args": ["--model-directory=/mnt/models", "--name={{.Name}}"],
            "ports": [{"containerPort": _SERVING_PORT, "protocol": "TCP"}],
            "startupProbe": ready_check | {"periodSeconds": 1, "failureThreshold": 300},
            "readinessProbe": ready_check | {"periodSeconds": 2},
            "livenessProbe": ready_check | {"periodSeconds": 20},
            # Requests still arrive until every node has removed the pod from the Service.
            "lifecycle": {"preStop": {"exec": {"command": ["sleep", "4"]}}},
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": _CONTAINER_SECURITY_CONTEXT,
        }
        spec = {
            "supportedModelFormats": [{"name": RUNTIME_MODEL_FORMAT}],
            "protocolVersions": ["v1", "v2"],
            "annotations": {"prometheus.kserve.io/port": str(_SERVING_PORT), "prometheus.kserve.io/path": "/metrics"},
            "imagePullSecrets": self._get_scheduling_fields()["imagePullSecrets"],
            "containers": [container],
        }
        name = get_runtime_name(deploy.service)
        return self._build_object("serving.kserve.io/v1alpha1", "ServingRuntime", name, deploy.namespace, spec=spec)

    def _build_authorization_policy(self, deploy: DeployConfig) -> Manifest:
        """The predictor's sidecar cannot see a caller's token, so this allows every request that reaches the pod."""
        selector = {"matchLabels": {"serving.kserve.io/inferenceservice": deploy.service}}
        spec = {"action": "ALLOW", "selector": selector, "rules": [{}]}
        name = f"{deploy.service}-predictions"
        return self._build_object("security.istio.io/v1beta1", "AuthorizationPolicy", name, deploy.namespace, spec=spec)

    def _build_object(
        self, api_version: str, kind: str, name: str, namespace: str | None = None, **fields: Any
    ) -> Manifest:
        labels = {"app.kubernetes.io/part-of": "visiongate"}
        metadata = {"name": name, "namespace": namespace or self.namespace, "labels": labels}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def _build_rule(api_group: str, resource: str, verbs: list[str], resource_name: str | None = None) -> Manifest:
    names = {"resourceNames": [resource_name]} if resource_name else {}
    return {"apiGroups": [api_group], "resources": [resource], "verbs": verbs, **names}
