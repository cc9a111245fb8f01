"""Checks that a cluster can run a config, and names the remedy for each problem."""

import dataclasses
import importlib.metadata
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from components.promotion.kserve import get_runtime_name
from components.storage.buckets import is_bucket
from components.storage.config import MYSQL_PASSWORD_VARIABLE
from pipeline.runners.kubeflow.client import connect_to_kubeflow
from pipeline.runners.kubeflow.kubectl import Kubectl, KubectlError
from pipeline.runners.kubeflow.manifests import DATABASE_NAME, DEFAULT_SERVICE_ACCOUNTS, IMAGE_USER_ID, NamespaceSetup
from pipeline.runners.kubeflow.namespace import find_service_account, start_helper_pod
from trainer_module.errors import VisiongateError

_INSTALL_REMEDY = "Run `visiongate kubeflow install`."
_POD_TIMEOUT_SECONDS = 180


class CheckResult(NamedTuple):
    name: str
    passed: bool
    message: str


def check_cluster(setup: NamespaceSetup, host: str, token: str | None) -> Iterator[CheckResult]:
    """Yields the result of each check. It starts a pod for each image, and changes nothing else."""
    yield _run_check("endpoint", lambda: _check_endpoint(setup, host, token))
    yield _run_check("account", lambda: _check_account(setup))
    yield _run_check("rights", lambda: _check_rights(setup))
    try:
        with start_helper_pod(setup, timeout_seconds=_POD_TIMEOUT_SECONDS) as pod_name:
            yield _run_check("image", lambda: _check_image(setup, pod_name))
            yield _run_check("volume", lambda: _check_volume(setup, pod_name))
    except KubectlError as error:
        remedy = "Check --image, kubeflow.image_pull_secrets, kubeflow.secrets and the volume's storage class."
        yield CheckResult("pod", False, f"{error} {remedy}")
    except VisiongateError as error:
        yield CheckResult("volume", False, str(error))
    for image in sorted(
        {entry.image for entry in setup.config.kubeflow.resources.values() if entry.image} - {setup.image}
    ):
        yield _run_check("image", partial(_check_other_image, dataclasses.replace(setup, image=image)))
    if setup.config.mysql:
        yield _run_check("database", lambda: _check_database(setup))
    yield _run_check("kserve", lambda: _check_kserve(setup))


def _run_check(name: str, check: Callable[[], str]) -> CheckResult:
    try:
        return CheckResult(name, True, check())
    except VisiongateError as error:
        return CheckResult(name, False, str(error))


def _check_endpoint(setup: NamespaceSetup, host: str, token: str | None) -> str:
    with connect_to_kubeflow(host, setup.namespace, token, setup.config) as client:
        return f"{host} answers, and has {client.count_schedules()} schedule(s) for {setup.config.name}."


def _check_account(setup: NamespaceSetup) -> str:
    account = find_service_account(setup)
    if account not in DEFAULT_SERVICE_ACCOUNTS and account not in _list_allowed_accounts(setup):
        raise VisiongateError(
            f"KFP 2.18 refuses the account {account}, and its API server could not be shown to allow it.",
            remedy="Remove kubeflow.service_account, or add it to ALLOWEDSERVICEACCOUNTS on the API server.",
        )
    return f"Runs use {account}."


def _list_allowed_accounts(setup: NamespaceSetup) -> list[str]:
    for namespace in (setup.namespace, "kubeflow"):
        deployment = Kubectl(namespace).find_object("deployment", "ml-pipeline")
        for container in deployment["spec"]["template"]["spec"]["containers"] if deployment else ():
            for variable in container.get("env", ()):
                if variable["name"] == "ALLOWEDSERVICEACCOUNTS":
                    return [name.strip() for name in variable.get("value", "").split(",")]
    return []


def _check_rights(setup: NamespaceSetup) -> str:
    account = find_service_account(setup)
    user_option = f"--as=system:serviceaccount:{setup.namespace}:{account}"
    denied_actions = []
    for namespace, rules in setup.get_rules_by_namespace().items():
        for rule in rules:
            resource, _, subresource = rule["resources"][0].partition("/")
            target = "/".join([f"{resource}.{rule['apiGroups'][0]}".rstrip("."), *rule.get("resourceNames", ())])
            for verb in rule["verbs"]:
                try:
                    Kubectl(namespace).run_command(
                        "auth", "can-i", verb, target, f"--subresource={subresource}", user_option
                    )
                except KubectlError as error:
                    if "impersonate" in str(error):
                        return "Not checked, because you may not impersonate the account."
                    denied_actions.append(f"{verb} {target}")
    if denied_actions:
        raise VisiongateError(f"{account} may not {', '.join(denied_actions)}.", remedy=_INSTALL_REMEDY)
    return f"{account} has every permission that it needs."


def _run_in_pod(setup: NamespaceSetup, pod_name: str, *command: str) -> str | None:
    """Returns the command's output, or None if it fails."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with Kubectl(setup.namespace).execute_in_pod(pod_name, command, **options) as process:
        output, _ = process.communicate()
    return None if process.returncode else output


def _check_image(setup: NamespaceSetup, pod_name: str) -> str:
    version = importlib.metadata.version("visiongate")
    output = _run_in_pod(setup, pod_name, "visiongate", "--version") or ""
    # Two checkouts may share a version number, so the command that this version added is tried as well.
    if (
        version not in output.split()
        or _run_in_pod(setup, pod_name, "visiongate", "kubeflow", "exec", "--help") is None
    ):
        raise VisiongateError(
            f"{setup.image} does not have this visiongate, version {version}.",
            remedy="Build it again from kubeflow/Containerfile, and push it.",
        )
    return f"{setup.image} has visiongate {version}."


def _check_other_image(setup: NamespaceSetup) -> str:
    with start_helper_pod(setup, timeout_seconds=_POD_TIMEOUT_SECONDS) as pod_name:
        return _check_image(setup, pod_name)


def _check_database(setup: NamespaceSetup) -> str:
    if not any(MYSQL_PASSWORD_VARIABLE in variables.values() for variables in setup.config.kubeflow.secrets.values()):
        remedy = f"Set kubeflow.secrets to {{{DATABASE_NAME}: {{password: {MYSQL_PASSWORD_VARIABLE}}}}}."
        raise VisiongateError("The tasks get no password for mysql.host.", remedy=remedy)
    if setup.has_own_database:
        database = Kubectl(setup.namespace).find_object("statefulset", DATABASE_NAME)
        if not database or not database["status"].get("readyReplicas"):
            raise VisiongateError(f"{DATABASE_NAME} is not running.", remedy=_INSTALL_REMEDY)
    return "The tasks get its password."


def _check_volume(setup: NamespaceSetup, pod_name: str) -> str:
    config = setup.config
    script = 'd=$1; until [ -e "$d" ]; do d=$(dirname "$d"); done; test -w "$d" && df -h --output=avail "$d" | tail -1'
    free_space = _run_in_pod(setup, pod_name, "sh", "-c", script, "sh", str(config.workspace))
    if free_space is None:
        raise VisiongateError(
            f"User {IMAGE_USER_ID} cannot write to {config.workspace}.",
            remedy=f"On the storage server, give user {IMAGE_USER_ID} that directory.",
        )
    is_on_volume = config.data.path.startswith("/") and not is_bucket(config.data.path)
    if is_on_volume and _run_in_pod(setup, pod_name, "test", "-r", config.data.path) is None:
        raise VisiongateError(
            f"There is no readable data at {config.data.path}.", remedy="Copy it with `visiongate kubeflow upload`."
        )
    return f"{config.kubeflow.volume} is writable, and has {free_space.strip()} free."


def _check_kserve(setup: NamespaceSetup) -> str:
    deploy = setup.config.deploy
    if not deploy:
        return "Not needed, because the config has no deploy.service."
    kubectl = Kubectl(deploy.namespace or setup.namespace)
    if "inferenceservices" not in kubectl.run_command(
        "api-resources", "--api-group=serving.kserve.io", "--output=name"
    ):
        raise VisiongateError("The cluster has no KServe.", remedy="Install it, or remove `deploy` from the config.")
    if deploy.runtime == "tensorflow":
        return "KServe is installed."
    runtime_name = get_runtime_name(deploy.service)
    runtime = kubectl.find_object("servingruntime", runtime_name)
    if not runtime or runtime["spec"]["containers"][0]["image"] != setup.image:
        raise VisiongateError(f"There is no runtime {runtime_name} with {setup.image}.", remedy=_INSTALL_REMEDY)
    return f"KServe has the runtime {runtime_name}."
