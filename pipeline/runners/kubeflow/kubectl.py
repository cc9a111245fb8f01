"""Runs the user's kubectl, with its context and credentials, in one namespace."""

import json
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from trainer_module.errors import ConfigError, VisiongateError

_EXIT_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS = 0.5
_START_TIMEOUT_SECONDS = 600  # The image is several gigabytes.
_FATAL_WAITING_REASONS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError")


class KubectlError(VisiongateError):
    """kubectl failed. `cause` is its message."""


@dataclass(frozen=True)
class Kubectl:
    namespace: str

    def start_process(self, *arguments: str, **options: Any) -> subprocess.Popen[Any]:
        """`options` are those of `subprocess.Popen`. Raises ConfigError if kubectl is not installed."""
        try:
            return subprocess.Popen(["kubectl", f"--namespace={self.namespace}", *arguments], **options)
        except FileNotFoundError:
            raise ConfigError("This command needs kubectl on PATH, with access to the cluster.") from None

    def run_command(self, *arguments: str, input_text: str = "") -> str:
        """Returns the command's output. Raises KubectlError."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with self.start_process(*arguments, **pipes, text=True) as process:
            stdout, stderr = process.communicate(input_text)
        if process.returncode:
            cause = (stderr.strip() or stdout.strip()).rpartition("\n")[2].rstrip(".")
            raise KubectlError(f"kubectl {arguments[0]} failed: {cause}.", cause=cause)
        return stdout

    def find_object(self, kind: str, name: str) -> dict[str, Any] | None:
        output = self.run_command("get", kind, name, "--ignore-not-found", "--output=json")
        return json.loads(output) if output else None

    def send_manifest(self, verb: str, manifest: dict[str, Any]) -> str:
        """Runs `kubectl VERB` on `manifest`, in the namespace that it names, and returns the line that is printed."""
        kubectl = Kubectl(manifest["metadata"].get("namespace", self.namespace))
        return kubectl.run_command(verb, "--filename=-", input_text=json.dumps(manifest)).strip()

    @contextmanager
    def start_pod(self, manifest: dict[str, Any], timeout_seconds: float = _START_TIMEOUT_SECONDS) -> Iterator[str]:
        """Creates a pod, yields its name once it is running, and deletes it, even on a signal."""
        previous_handlers = {number: signal.signal(number, signal.default_int_handler) for number in _EXIT_SIGNALS}
        try:
            name = self.run_command("create", "--filename=-", "--output=name", input_text=json.dumps(manifest))
            name = name.strip().removeprefix("pod/")
            try:
                self._wait_until_running(name, timeout_seconds)
                yield name
            finally:
                self.run_command("delete", "pod", name, "--wait=false", "--ignore-not-found")
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def execute_in_pod(self, pod_name: str, command: Sequence[str], **options: Any) -> subprocess.Popen[Any]:
        """Starts `command` in the pod. It has an input only if `options` has `stdin`."""
        flags = ["--stdin"] if "stdin" in options else []
        return self.start_process("exec", *flags, pod_name, "--", *command, **options)

    def _wait_until_running(self, pod_name: str, timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        while True:
            status = (self.find_object("pod", pod_name) or {}).get("status", {"phase": "Deleted"})
            if status["phase"] == "Running":
                return
            waiting = status.get("containerStatuses", [{}])[0].get("state", {}).get("waiting", {})
            messages = [entry.get("message") for entry in (waiting, *status.get("conditions", []))]
            is_fatal = status["phase"] != "Pending" or waiting.get("reason") in _FATAL_WAITING_REASONS
            if is_fatal or time.monotonic() > deadline:
                cause = next(filter(None, messages), f"its phase is {status['phase']}").rstrip(".")
                raise KubectlError(f"The pod {pod_name} did not start: {cause}.", cause=cause)
            time.sleep(_POLL_SECONDS)
