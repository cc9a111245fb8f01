"""A model with its own volume, service and webhook receiver on a cluster that the environment names."""

import json
import os
import secrets
import subprocess
import time
from contextlib import ExitStack, contextmanager

import kfp
import yaml

from pipeline.config.overrides import load_overrides
from pipeline.runners.kubeflow.client import TERMINAL_STATES
from pipeline.runners.kubeflow.manifests import NamespaceSetup
from pipeline.runners.kubeflow.namespace import start_helper_pod
from tests.helpers import run_cli
from tests.long.servers import run_command

REQUIRED_VARIABLES = ("KF_PIPELINES_ENDPOINT", "KFP_NAMESPACE", "VISIONGATE_IMAGE")
WEBHOOK_SCRIPT = """import http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        with open("webhook.jsonl", "ab") as file:
            file.write(self.rfile.read(int(self.headers["Content-Length"])) + b"\\n")
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer(("", 8000), Handler).serve_forever()"""


def wait_for_value(get_value, timeout_seconds=900):
    """Returns the first true value of `get_value`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := get_value()):
        assert time.monotonic() < deadline, f"No value within {timeout_seconds} s"
        time.sleep(2)
    return value


class ClusterModel:
    """Every object that it creates has the random `name`, or is named after it."""

    def __init__(self, directory, settings):
        self.name = f"test-{secrets.token_hex(3)}"
        self.directory = directory
        self.namespace = os.environ["KFP_NAMESPACE"]
        self.client = kfp.Client(
            os.environ["KF_PIPELINES_ENDPOINT"], namespace=self.namespace, existing_token=os.environ.get("KFP_TOKEN")
        )
        self.helper_pod = None
        kubeflow = {"volume": self.name, "resources": {"default": {"cpu": "200m", "memory": "4Gi"}}}
        kubeflow["labels"] = {"visiongate-test": self.name}
        kubeflow["secrets"] = {self.name: {"url": "VISIONGATE_WEBHOOK"}}
        config = {"name": self.name, "data": "data", "deploy": {"service": self.name, "timeout": 120}}
        (directory / "config.yaml").write_text(yaml.safe_dump(config | {"kubeflow": kubeflow} | settings))

    @contextmanager
    def install(self):
        """Installs the model's objects, starts a pod that receives its webhook, and deletes them afterwards."""
        with ExitStack() as stack:
            stack.callback(self._delete_objects)
            webhook_url = f"http://{self.name}-webhook:8000"
            self.run_kubectl("create", "secret", "generic", self.name, f"--from-literal=url={webhook_url}")
            self.run_command("install", "--volume-size=2Gi", *os.environ.get("INSTALL_ARGS", "").split())
            config = load_overrides(self.directory / "config.yaml", []).build_config()
            setup = NamespaceSetup(config, os.environ["VISIONGATE_IMAGE"], self.namespace)
            self.helper_pod = stack.enter_context(start_helper_pod(setup))
            self.run_kubectl("label", "pod", self.helper_pod, f"webhook={self.name}")
            self.run_kubectl(
                "expose",
                "pod",
                self.helper_pod,
                f"--name={self.name}-webhook",
                "--port=8000",
                f"--selector=webhook={self.name}",
            )
            start_script = 'touch webhook.jsonl; python -c "$1" > /dev/null 2>&1 &'
            self.run_in_pod("sh", "-c", start_script, "sh", WEBHOOK_SCRIPT)
            yield self

    def run_command(self, command, *arguments, code=0):
        """Runs `visiongate kubeflow COMMAND` with the model's config."""
        return run_cli("kubeflow", command, "config.yaml", *arguments, code=code, cwd=self.directory)

    def run_kubectl(self, *arguments):
        return run_command("kubectl", f"--namespace={self.namespace}", *arguments)

    def run_in_pod(self, *command):
        """Runs `command` at the volume's root."""
        return self.run_kubectl("exec", self.helper_pod, "--", *command)

    def start_in_pod(self, *command):
        prefix = ["kubectl", f"--namespace={self.namespace}", "exec", "--stdin", self.helper_pod, "--"]
        return subprocess.Popen([*prefix, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def list_webhook_calls(self):
        return [json.loads(line) for line in self.run_in_pod("cat", "webhook.jsonl").splitlines()]

    def list_runs(self):
        """Returns the model's runs, oldest first."""
        experiment = self.client.get_experiment(experiment_name=f"visiongate-{self.name}", namespace=self.namespace)
        runs = self.client.list_runs(experiment_id=experiment.experiment_id, namespace=self.namespace, page_size=100)
        return sorted(runs.runs or [], key=lambda run: run.created_at)

    def wait_for_run_start(self, index):
        return wait_for_value(lambda: self.list_runs()[index:])[0]

    def wait_for_run_end(self, index):
        wait_for_value(lambda: self.wait_for_run_start(index).state in TERMINAL_STATES)
        return self.list_runs()[index]

    def read_result(self, run):
        return json.loads(self.run_in_pod("cat", f"workspace/runs/{run.run_id}/result.json"))

    def find_running_pod(self, selector, log_text):
        """Returns one of this model's running pods that has the labels `selector` and has printed `log_text`."""
        selector += f",visiongate-test={self.name}"
        pods = self.run_kubectl("get", "pods", "-l", selector, "--field-selector=status.phase=Running", "-oname")
        for pod in pods.split():
            command = ["kubectl", f"--namespace={self.namespace}", "logs", pod, "--container=main"]
            if log_text in subprocess.run(command, capture_output=True, text=True).stdout:
                return pod
        return None

    def _delete_objects(self):
        self.run_command("unschedule")
        objects = [f"{kind}/{self.name}" for kind in ("inferenceservice", "secret", "persistentvolumeclaim")]
        objects += [f"{kind}/visiongate-{self.name}" for kind in ("role", "rolebinding")]
        objects += [f"service/{self.name}-webhook", f"servingruntime/{self.name}-runtime"]
        self.run_kubectl("delete", *objects, "--ignore-not-found", "--wait=false")
