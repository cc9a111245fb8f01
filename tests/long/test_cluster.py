"""Integration tests against a real Kubernetes API server, MariaDB, Buildah and TensorFlow.

They need root on Debian: `make cluster-test`.
"""

import json
import os
import shutil
import subprocess
import sys
import urllib.request

import numpy as np
import pytest
import yaml
from PIL import Image

from components.storage.config import DeployConfig
from tests.e2e.test_photos import write_photos
from tests.helpers import ROOT, run_cli, run_cli_json, write_digit_directories
from tests.long.servers import create_interpreter, find_free_port, run_command, wait_until

CRD_URL = (
    "https://raw.githubusercontent.com/kserve/kserve/v0.15.2/config/crd/full/serving.kserve.io_inferenceservices.yaml"
)
PREDICT_SCRIPT = """import sys, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
outputs = model.signatures["serving_default"](tf.constant([open(file, "rb").read() for file in sys.argv[2:]]))
print(outputs["probabilities"].numpy().tolist())"""
QUICK_RUN_OPTIONS = ["--recipe", "dense", "--set", "train.epochs=3"]


@pytest.fixture
def kubectl(tmp_path, start):
    """Returns the kubectl command for an API server with KServe's CRD and `install`'s objects, no controllers."""
    crd_path = os.environ.get("KSERVE_CRD") or urllib.request.urlretrieve(CRD_URL, tmp_path / "crd.yaml")[0]
    etcd_url = f"http://127.0.0.1:{find_free_port()}"
    peer_port = find_free_port()
    port = find_free_port()
    key_file = tmp_path / "key.pem"
    run_command("openssl", "genrsa", "-out", key_file, 2048)
    (tmp_path / "tokens").write_text("admin-token,admin,1,system:masters\n")
    start(
        *(
            "etcd",
            f"--data-dir={tmp_path}/etcd",
            f"--listen-client-urls={etcd_url}",
            f"--advertise-client-urls={etcd_url}",
        ),
        f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
    )
    start(
        *("kube-apiserver", f"--etcd-servers={etcd_url}", f"--cert-dir={tmp_path}", f"--secure-port={port}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *("--authorization-mode=RBAC", f"--token-auth-file={tmp_path}/tokens", "--service-account-issuer=local"),
        *(f"--service-account-key-file={key_file}", f"--service-account-signing-key-file={key_file}"),
    )
    kubectl = ["kubectl", f"--server=https://127.0.0.1:{port}", "--token=admin-token", "--insecure-skip-tls-verify"]
    kubectl += [f"--cache-dir={tmp_path}/cache", "--namespace=team"]
    wait_until(*kubectl, "get", "--raw=/readyz")
    run_command(*kubectl, "apply", "--server-side", "-f", crd_path)
    wait_until(*kubectl, "get", "inferenceservices")
    run_command(*kubectl, "create", "namespace", "team")
    run_command(*kubectl, "label", "namespace", "team", "pod-security.kubernetes.io/warn=restricted")
    settings = ["kubeflow.service_account=visiongate", "mysql.host=visiongate-db", "deploy.runtime=tensorflow"]
    arguments = [ROOT / "kubeflow/nightly.yaml", "--render", "--image=image", "--namespace=team"]
    manifests = run_cli("kubeflow", "install", *arguments, *(f"--set={setting}" for setting in settings)).stdout
    run_command(*kubectl, "apply", "--validate=strict", "--warnings-as-errors", "-f", "-", input=manifests)
    run_command(*kubectl, "apply", "--validate=strict", "--warnings-as-errors", "-f", ROOT / "kubeflow/dask.yaml")
    return kubectl


def test_pusher_deploys_with_shipped_role_and_rollback_redeploys(tmp_path, kubectl, monkeypatch):
    server_url = kubectl[1].partition("=")[2]
    token = run_command(*kubectl, "create", "token", "visiongate").strip()
    kubeconfig = {
        "clusters": [{"name": "c", "cluster": {"server": server_url, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "u", "user": {"token": token}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u", "namespace": "team"}}],
    }
    (tmp_path / "kubeconfig").write_text(yaml.safe_dump(kubeconfig | {"current-context": "x"}))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    write_digit_directories(tmp_path / "data", list("abcdefgh"))
    run_arguments = ["run", "--data=data", "--recipe=dense", "--set=preprocess.size=8"]
    run_arguments += [
        f"--set=kubeflow.mount_path={tmp_path}",
        "--set=deploy={service: classifier, timeout: 2, canary_percent: 10}",
    ]

    def get_predictor():
        return json.loads(run_command(*kubectl, "get", "isvc/classifier", "-ojson"))["spec"]["predictor"]

    def set_ready_revision(revision):
        revisions = dict.fromkeys(("latestCreatedRevision", "latestReadyRevision"), revision)
        status = {"conditions": [{"type": "Ready", "status": "True"}], "components": {"predictor": revisions}}
        run_command(
            *kubectl,
            "patch",
            "isvc/classifier",
            "--subresource=status",
            "--type=merge",
            "-p",
            json.dumps({"status": status}),
        )

    first_result = run_cli_json(*run_arguments, "--set=train={epochs: 1, learning_rate: 0.0003}", cwd=tmp_path, code=1)
    assert first_result["status"] == "promoted" and "not ready" in first_result["not_deployed"]
    pinned_uri = "pvc://visiongate/workspace/serving/classifier/.pinned"
    assert (get_predictor()["model"]["storageUri"], get_predictor().get("canaryTrafficPercent")) == (
        f"{pinned_uri}/1",
        None,
    )
    set_ready_revision("one")
    assert "serves version 1" in run_cli("models", "deploy", cwd=tmp_path).stderr

    # The Ready condition still describes version 1.
    assert "has not acted" in run_cli_json(*run_arguments, cwd=tmp_path, code=1)["not_deployed"]
    set_ready_revision("two")
    assert run_cli_json(*run_arguments, cwd=tmp_path)["status"] == "unchanged"
    assert (get_predictor()["model"]["storageUri"], get_predictor()["canaryTrafficPercent"]) == (f"{pinned_uri}/2", 10)

    run_command(
        *kubectl, "patch", "isvc/classifier", "--type=merge", "-p", '{"spec":{"predictor":{"canaryTrafficPercent":50}}}'
    )
    assert "to 50% of requests" in run_cli("models", "deploy", cwd=tmp_path).stderr
    assert (
        run_cli_json(*run_arguments, "--set=deploy.service_account=reader", cwd=tmp_path, code=1)["status"]
        == "unchanged"
    )
    assert (get_predictor()["serviceAccountName"], get_predictor()["canaryTrafficPercent"]) == ("reader", 10)

    assert "Version 3 is released" in run_cli("models", "rollback", cwd=tmp_path, code=1).stderr
    assert (get_predictor()["model"]["storageUri"], get_predictor().get("canaryTrafficPercent")) == (
        f"{pinned_uri}/3",
        None,
    )
    registry_directory = tmp_path / "workspace/serving/classifier"
    index_path = "variables/variables.index"
    assert [path.name for path in (registry_directory / ".pinned/3").iterdir()] == ["3"]
    assert (registry_directory / ".pinned/3/3" / index_path).read_bytes() == (
        registry_directory / "1" / index_path
    ).read_bytes()
    assert not any(
        token.encode() in file.read_bytes() for file in (tmp_path / "workspace").rglob("*") if file.is_file()
    )


def test_shipped_role_has_least_privilege(kubectl):
    def is_allowed(*action):
        command = [*kubectl, "auth", "can-i", *action, "--as=system:serviceaccount:team:visiongate"]
        return subprocess.run(command, capture_output=True).returncode == 0

    assert is_allowed("get", "configmap/kfp-launcher")
    assert is_allowed("get", "deployment/classifier-predictor")
    assert not any([is_allowed("get", "deployment/another"), is_allowed("patch", "deployment/classifier-predictor")])
    assert not any(
        [is_allowed("get", "secret/visiongate-db"), is_allowed("list", "secrets"), is_allowed("create", "pods")]
    )
    assert not any(
        [is_allowed("patch", "isvc/another"), is_allowed("delete", "isvc/classifier"), is_allowed("list", "isvc")]
    )


def test_pipeline_runs_with_mariadb_metadata_store(tmp_path, start, monkeypatch):
    port = find_free_port()
    options = ["--no-defaults", f"--datadir={tmp_path}/db", "--user=root"]
    run_command("mariadb-install-db", *options)
    start("mariadbd", *options, "--bind-address=127.0.0.1", f"--port={port}", f"--socket={tmp_path}/socket")
    client = ["mariadb", "--no-defaults", f"--socket={tmp_path}/socket", "-Ne"]
    wait_until(*client, "select 1")
    run_command(
        *client, "create database visiongate; grant all on visiongate.* to visiongate@localhost identified by 'pw-7731'"
    )
    arguments = ["run", *QUICK_RUN_OPTIONS, "--set", "mysql.host=127.0.0.1", "--set", f"mysql.port={port}"]
    monkeypatch.setenv("VISIONGATE_MYSQL_PASSWORD", "wrong")
    assert "VISIONGATE_MYSQL_PASSWORD" in run_cli(*arguments, cwd=tmp_path, code=1).stderr
    monkeypatch.setenv("VISIONGATE_MYSQL_PASSWORD", "pw-7731")
    assert [run_cli_json(*arguments, cwd=tmp_path)["status"] for _ in range(2)] == ["promoted", "unchanged"]
    assert int(run_command(*client, "select count(*) from visiongate.Execution")) == 30
    assert run_cli_json(*arguments, "--set=seed=1", "--set=gate.min_accuracy=1", cwd=tmp_path)["status"] == "rejected"
    run_cli("models", "promote", "--reason=checked", cwd=tmp_path)
    assert int(run_command(*client, "select count(*) from visiongate.Execution")) == 46
    monkeypatch.delenv("VISIONGATE_MYSQL_PASSWORD")
    assert "next run will add" in run_cli("models", "rollback", cwd=tmp_path).stderr
    assert "artifacts were left" in run_cli("clean", cwd=tmp_path).stderr
    assert not any(b"pw-7731" in file.read_bytes() for file in (tmp_path / "workspace").rglob("*") if file.is_file())


def test_pipeline_runs_in_container_image(tmp_path):
    buildah = ["buildah", f"--root={tmp_path}/storage", f"--runroot={tmp_path}/run"]
    base_directory = tmp_path / "base"
    run_command("debootstrap", "--variant=minbase", "--include=ca-certificates", "trixie", base_directory)
    # Behind a proxy, the base image needs the host's CA certificates.
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", base_directory / "etc/machine.pem")
    container = run_command(*buildah, "from", "scratch").strip()
    run_command(*buildah, "add", container, base_directory, "/")
    run_command(
        *buildah, "config", *(f"--env={name}=/etc/machine.pem" for name in ("SSL_CERT_FILE", "PIP_CERT")), container
    )
    run_command(*buildah, "commit", "--rm", container, "debian13")
    build_arguments = [
        "build",
        "--isolation=chroot",
        "--pull-never",
        "--build-arg=BASE=localhost/debian13",
        "-t",
        "visiongate",
    ]
    run_command(*buildah, *build_arguments, "-f", ROOT / "kubeflow/Containerfile", ROOT)

    volume = tmp_path / "volume"
    volume.mkdir()
    os.chown(volume, 1000, 1000)
    container = run_command(*buildah, "from", "--pull-never", "visiongate").strip()
    container_command = [*buildah, "run", "--isolation=chroot", f"--volume={volume}:/mnt/visiongate", container, "--"]
    version_script = "import os, importlib.metadata; print(os.getuid(), importlib.metadata.version('ml-metadata')[:4])"
    assert run_command(*container_command, "python3", "-c", version_script).split() == ["1000", "1.21"]
    import_log = run_command(*container_command, "sh", "-c", "python3 -v -c 'import tensorflow' 2>&1")
    assert "bytecode is stale" not in import_log
    arguments = [*QUICK_RUN_OPTIONS, "--workspace=/mnt/visiongate/workspace", "--json"]
    result = json.loads(run_command(*container_command, "visiongate", "run", *arguments))
    run_command(*buildah, "rm", "--all")
    assert result["status"] == "promoted"


@pytest.mark.parametrize("recipe", ["fast", "resnet20", "photos"])
def test_release_predicts_the_same_with_serving_tensorflow_version(recipe, tmp_path, request):
    """TF Serving is built from the TensorFlow of the same version."""
    version = DeployConfig(service="any").runtime_version
    python = create_interpreter(request.config.cache.mkdir(f"tensorflow-{version}"), f"tensorflow-cpu=={version}")
    write_photos(tmp_path / "data", range(100))
    options = ["--set=train={epochs: 8, batch_size: 8}", "--set=preprocess.fit=squash"]
    run_cli("run", "--data=data", f"--recipe={recipe}", *options, cwd=tmp_path)
    files = sorted(tmp_path.glob("data/test/*/*"))[::4]
    for file, suffix in zip(list(files), ("jpg", "gif", "bmp"), strict=False):
        files.append(file.with_suffix(f".{suffix}"))
        Image.open(file).save(files[-1])
    model_directory = tmp_path / "workspace/serving/classifier/1"
    actual = json.loads(run_command(python, "-c", PREDICT_SCRIPT, model_directory, *files))
    expected = json.loads(run_command(sys.executable, "-c", PREDICT_SCRIPT, model_directory, *files))
    np.testing.assert_allclose(actual, expected, atol=1e-3)
