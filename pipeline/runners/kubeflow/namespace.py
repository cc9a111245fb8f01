"""Installs a config's objects in its namespace, and reaches its volume through a temporary pod."""

import os
import secrets
import subprocess
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from pipeline.runners.kubeflow.kubectl import Kubectl
from pipeline.runners.kubeflow.manifests import DATABASE_NAME, UNINITIALIZED_ANNOTATION, Manifest, NamespaceSetup
from trainer_module.errors import ConfigError, VisiongateError

_EXTRACT_SCRIPT = 'mkdir -p "$1" && tar --extract --no-same-permissions --directory="$1"'
_MOVE_SCRIPT = """import os, sys
source, destination = sys.argv[1:]
for directory, _, names in os.walk(source):
    target = os.path.join(destination, os.path.relpath(directory, source))
    os.makedirs(target, exist_ok=True)
    for name in names:
        os.replace(os.path.join(directory, name), os.path.join(target, name))"""


def install_objects(setup: NamespaceSetup, volume_claim: Manifest, allows_predictions: bool) -> Iterator[str]:
    """Applies the objects, and yields a line on each. It never changes an existing volume, account or database."""
    kubectl = Kubectl(setup.namespace)
    if setup.has_own_database and not kubectl.find_object("secret", DATABASE_NAME):
        yield kubectl.send_manifest("create", setup.build_database_secret())
    for manifest in setup.list_initial_manifests():
        if not kubectl.find_object(manifest["kind"], manifest["metadata"]["name"]):
            yield kubectl.send_manifest("create", manifest)
    for manifest in setup.list_manifests(allows_predictions):
        yield kubectl.send_manifest("apply", manifest)
    volume_name = setup.config.kubeflow.volume
    existing_claim = kubectl.find_object("persistentvolumeclaim", volume_name)
    if not existing_claim:
        yield kubectl.send_manifest("create", volume_claim)
    if UNINITIALIZED_ANNOTATION in (existing_claim or volume_claim)["metadata"].get("annotations", {}):
        with kubectl.start_pod(setup.build_helper_pod(None, takes_volume_ownership=True)):
            kubectl.run_command("annotate", "persistentvolumeclaim", volume_name, f"{UNINITIALIZED_ANNOTATION}-")


def find_service_account(setup: NamespaceSetup) -> str:
    """Returns the account that runs the pipeline. Raises ConfigError if the namespace lacks it."""
    kubectl = Kubectl(setup.namespace)
    for account in setup.service_accounts:
        if kubectl.find_object("serviceaccount", account):
            return account
    remedy = "Use the namespace of standalone KFP, which is usually kubeflow, or that of a Kubeflow profile."
    raise ConfigError(
        f"The namespace {setup.namespace} has no service account {' or '.join(setup.service_accounts)}.",
        remedy="Run `visiongate kubeflow install`." if setup.config.kubeflow.service_account else remedy,
    )


def start_helper_pod(setup: NamespaceSetup, **options: float) -> AbstractContextManager[str]:
    """Returns a context manager that yields the name of a pod with a task's volume, secrets and account."""
    kubectl = Kubectl(setup.namespace)
    if not kubectl.find_object("persistentvolumeclaim", setup.config.kubeflow.volume):
        raise ConfigError(
            f"The namespace {setup.namespace} has no volume {setup.config.kubeflow.volume}.",
            remedy="Run `visiongate kubeflow install`.",
        )
    return kubectl.start_pod(setup.build_helper_pod(find_service_account(setup)), **options)


def run_remote_command(setup: NamespaceSetup, arguments: Sequence[str]) -> int:
    """Runs `visiongate ARGUMENTS` on the volume, with this process's output streams, and returns its exit code."""
    with start_helper_pod(setup) as pod_name:
        return Kubectl(setup.namespace).execute_in_pod(pod_name, ["visiongate", *arguments]).wait()


def upload_files(setup: NamespaceSetup, source: Path, destination: str) -> int:
    """Copies a file, or a directory's contents, into the directory `destination`. Returns the number of files.

    It follows symbolic links, and replaces files of the same name once all have arrived. It deletes no other file.
    """
    if not Path(os.path.normpath(destination)).is_relative_to(setup.config.kubeflow.mount_path):
        raise ConfigError(f"{destination} is not on the volume, which is at {setup.config.kubeflow.mount_path}.")
    kubectl = Kubectl(setup.namespace)
    staging_directory = f"{destination}/.upload-{secrets.token_hex(4)}"  # A run skips hidden directories.
    with start_helper_pod(setup) as pod_name:
        try:
            file_count = _send_files(kubectl, pod_name, source, staging_directory)
            kubectl.run_command("exec", pod_name, "--", "python", "-c", _MOVE_SCRIPT, staging_directory, destination)
        finally:
            kubectl.run_command("exec", pod_name, "--", "rm", "-rf", staging_directory)
    return file_count


def _send_files(kubectl: Kubectl, pod_name: str, source: Path, directory: str) -> int:
    """Streams `source` into the pod's `directory`, and returns the number of files. Raises VisiongateError."""
    process = kubectl.execute_in_pod(pod_name, ["sh", "-c", _EXTRACT_SCRIPT, "sh", directory], stdin=subprocess.PIPE)
    file_count = 0

    def prepare_member(member: tarfile.TarInfo) -> tarfile.TarInfo:
        nonlocal file_count
        file_count += member.isfile()
        member.mode |= 0o700 if member.isdir() else 0o600
        return member

    try:
        with process, tarfile.open(None, "w|", process.stdin, dereference=True) as archive:
            for path in sorted(source.iterdir()) if source.is_dir() else [source]:
                archive.add(path, path.name, filter=prepare_member)
    except OSError as error:
        raise VisiongateError(f"The upload failed, and changed nothing: {error}.") from error
    if process.returncode:
        raise VisiongateError("The upload failed, and changed nothing.", remedy="Check the volume's free space.")
    return file_count
