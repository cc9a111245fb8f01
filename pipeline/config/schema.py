"""The top-level Config. It does not import TensorFlow, so invalid settings are reported immediately."""

import hashlib
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, SecretStr, field_validator

from components.candidate.search.config import SearchConfig
from components.data.config import DataConfig
from components.gate.config import GateConfig
from components.storage.buckets import StoragePath
from components.storage.config import DeployConfig, Deployment, MySQLConfig
from components.storage.workspace import Workspace
from trainer_module.config import TrainingSettings
from trainer_module.utils.base_config import BaseConfig, ImportPath

DEMO_NAME = "digits-demo"
_MAX_NAME_LENGTH = 63
# The keys that a release records in addition to the training settings, in the format of pydantic's `include`.
_RECORDED_KEYS: dict[str, Any] = {
    "name": True,
    "recipe": True,
    "data": {"path", "test_share", "validation_share", "group_by", "class_map", "columns", "class_depth", "levels"},
    "gate": True,
    "set_by_user": True,
}


class ResourcesConfig(BaseConfig):
    """The Kubernetes resources and the container image of one pipeline step."""

    cpu: str | None = Field(None, pattern=r"^\d+(\.\d+)?m?$")
    cpu_limit: str | None = Field(None, pattern=r"^\d+(\.\d+)?m?$")
    memory: str | None = Field(None, pattern=r"^\d+(Ki|Mi|Gi|Ti|K|M|G|T)$")
    gpus: NonNegativeInt = 0
    image: str | None = None


class TolerationConfig(BaseConfig):
    """A toleration, with the field names of a pod's spec."""

    key: str | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: str | None = None
    effect: Literal["NoExecute", "NoSchedule", "PreferNoSchedule"] | None = None
    tolerationSeconds: int | None = None


class KubeflowConfig(BaseConfig):
    """The `kubeflow` section."""

    volume: str = "visiongate"
    mount_path: str = Field("/mnt/visiongate", pattern="^/")
    secrets: dict[str, dict[str, str]] = {}  # {Secret name: {Secret key: environment variable}}
    resources: dict[str, ResourcesConfig] = {}  # Keyed by node id, or "default".
    retries: NonNegativeInt = 2
    service_account: str | None = None
    node_selector: dict[str, str] = {}
    tolerations: list[TolerationConfig] = []
    image_pull_secrets: list[str] = []
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}

    def get_node_resources(self, node_id: str) -> ResourcesConfig:
        """Returns `resources.default`, overridden by the keys that are set for `node_id`."""
        values: dict[str, Any] = {}
        for key in ("default", node_id):
            if key in self.resources:
                values |= self.resources[key].model_dump(exclude_unset=True)
        return ResourcesConfig(**values)


class NotifyConfig(BaseConfig):
    """The `notify` section."""

    webhook: SecretStr | None = None

    @property
    def webhook_value(self) -> str | None:
        """The plain-text value of `webhook`: a URL, or $NAME for an environment variable."""
        return self.webhook.get_secret_value() if self.webhook else None

    @field_validator("webhook", mode="before")
    @classmethod
    def _validate_webhook(cls, value: object) -> object:
        webhook = value.get_secret_value() if isinstance(value, SecretStr) else value
        if webhook is not None and not (isinstance(webhook, str) and webhook.startswith(("https://", "http://", "$"))):
            raise ValueError("must be an http or https URL, or $NAME for an environment variable that holds one")
        return value


class Config(TrainingSettings):
    """All settings of a pipeline run. docs/configuration.md describes each key."""

    name: str = "classifier"
    recipe: str | None = None
    data: DataConfig = DataConfig()
    search: SearchConfig = SearchConfig()
    gate: GateConfig = GateConfig()
    notify: NotifyConfig = NotifyConfig()
    deploy: DeployConfig | None = None
    prune: bool = True
    workspace: Path = Path("workspace")
    serving_dir: StoragePath | None = None
    extend: ImportPath | None = None
    beam_args: list[str] = []
    mysql: MySQLConfig | None = None
    kubeflow: KubeflowConfig = KubeflowConfig()
    # The dotted keys that the user set, which `build_config` fills in. None means every key.
    set_by_user: list[str] | None = None

    @property
    def registry(self) -> StoragePath:
        """The directory that holds this model's releases."""
        return (self.serving_dir or Workspace(self.workspace).serving) / self.name

    @property
    def deployment(self) -> Deployment | None:
        """The KServe deployment target, or None without a `deploy` section."""
        if not self.deploy:
            return None
        volume_settings = self.kubeflow.model_dump(include={"volume", "mount_path"})
        return Deployment(**self.deploy.model_dump(), **volume_settings)

    @property
    def pipeline_name(self) -> str:
        """The unique Kubeflow name of this model's pipeline.

        Kubeflow allows no uppercase letters or underscores, so a `name` that must be normalized gets a hash suffix.
        """
        normalized_name = "-".join(re.findall("[a-z0-9]+", self.name.lower()))
        if normalized_name == self.name:
            return f"visiongate-{normalized_name}"
        # A normalized name never has two consecutive hyphens, so this cannot collide with one.
        name_hash = hashlib.sha256(self.name.encode()).hexdigest()[:8]
        return f"visiongate-{normalized_name}--{name_hash}"

    @property
    def former_pipeline_name(self) -> str:
        """The name of a Kubeflow schedule that version 0.1.0 created. Several models may have the same one."""
        return f"visiongate-{self.name.lower().replace('_', '-')}"

    def dump_recorded_config(self) -> dict[str, Any]:
        """Returns the keys that a release records. Infrastructure keys are omitted, because they may hold secrets."""
        return self.dump_training_settings() | self.model_dump(mode="json", include=_RECORDED_KEYS)

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if not re.fullmatch("[A-Za-z0-9][A-Za-z0-9_-]*", name):
            raise ValueError(f"must be letters, digits, - and _, starting with a letter or digit, not {name!r}")
        if len(name) > _MAX_NAME_LENGTH:
            raise ValueError(f"must be at most {_MAX_NAME_LENGTH} characters, not {len(name)}")
        return name
