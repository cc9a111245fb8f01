"""The `mysql` and `deploy` config sections, which run.json stores for later promotions and rollbacks."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat

from trainer_module.utils.base_config import BaseConfig

_KUBERNETES_NAME_PATTERN = r"^[a-z]([-a-z0-9]{0,51}[a-z0-9])?$"

MYSQL_PASSWORD_VARIABLE = "VISIONGATE_MYSQL_PASSWORD"
POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class MySQLConfig(BaseConfig):
    """The MySQL server of ML Metadata. The password comes from the variable VISIONGATE_MYSQL_PASSWORD."""

    host: str
    port: int = Field(3306, ge=1, le=65535)
    database: str = "visiongate"
    user: str = "visiongate"


class DeployConfig(BaseConfig):
    """The KServe InferenceService that serves the champion."""

    service: str = Field(pattern=_KUBERNETES_NAME_PATTERN)
    namespace: str | None = None
    canary_percent: int | None = Field(None, ge=1, le=99)
    timeout: PositiveFloat = 600  # In seconds.
    runtime: Literal["auto", "visiongate", "tensorflow"] = "auto"
    runtime_version: str = "2.19.1"
    service_account: str | None = None


class Deployment(DeployConfig):
    """The `deploy` section, with the volume through which the cluster reads a serving directory on disk."""

    volume: str
    mount_path: Path
