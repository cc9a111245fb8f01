"""The pipeline on a real cluster with Kubeflow Pipelines and KServe: `make kubeflow-test`.

It uses kubectl's current context, and the variables in REQUIRED_VARIABLES. The tests of one model run in order.
"""

import json
import os
import shutil
import time

import pytest

from pipeline import load_config, run
from tests.helpers import write_digit_directories
from tests.long.kubeflow_cluster import REQUIRED_VARIABLES, ClusterModel, wait_for_value

SETTINGS = {"recipe": "dense", "train": {"epochs": 60, "precision": "float32"}}
COMPARED_FIELDS = ("status", "version", "test_accuracy", "counts", "reasons")
# Prints the version of each response, or the error, until its input closes.
REQUEST_SCRIPT = """import base64, json, select, sys, urllib.request
url, image_file = sys.argv[1:]
data = [base64.b64encode(open(image_file, "rb").read()).decode()]
body = json.dumps({"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": data}]}).encode()
while True:
    try:
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        print(json.load(urllib.request.urlopen(request, timeout=10))["model_version"], flush=True)
    except Exception as error:
        print(repr(error), flush=True)
    if select.select([sys.stdin], [], [], 0.05)[0]:
        break"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    missing_variables = [name for name in REQUIRED_VARIABLES if not os.environ.get(name)]
    assert not missing_variables, f"Set {', '.join(missing_variables)}"
    directory = tmp_path_factory.mktemp("model")
    write_digit_directories(directory / "all", "0123456789")
    for file in directory.glob("all/*/*.png"):
        if int(file.stem) % 3 == 0:
            (directory / "data" / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, directory / "data" / file.parent.name)
    with ClusterModel(directory, SETTINGS).install() as cluster_model:
        cluster_model.run_command("upload", "data")
        yield cluster_model


def start_requests(model):
    url = f"http://{model.name}-predictor/v2/models/{model.name}/infer"
    return model.start_in_pod("python", "-c", REQUEST_SCRIPT, url, "data/0/0.png")


def get_served_version(model):
    return start_requests(model).communicate()[0].split("\n")[0]


def run_locally(model, data_name):
    """Returns the compared fields of a local run, on a copy of the directory `data_name`."""
    shutil.copytree(model.directory / data_name, model.directory / "local/data", dirs_exist_ok=True)
    overrides = {f"train.{key}": value for key, value in SETTINGS["train"].items()}
    locations = {"data": model.directory / "local/data", "workspace": model.directory / "local/workspace"}
    return select_compared_fields(run(load_config(None, overrides, recipe="dense", **locations)).model_dump())


def select_compared_fields(result):
    return {name: result[name] for name in COMPARED_FIELDS}


def test_doctor_passes_and_names_a_missing_volume(model):
    assert "FAILED" not in model.run_command("doctor").stdout
    assert "has no volume absent" in model.run_command("doctor", "--set=kubeflow.volume=absent", code=1).stdout


def test_failed_upload_changes_nothing(model):
    source = model.directory / "broken"
    source.mkdir()
    (source / "a.txt").write_text("old")
    model.run_command("upload", "broken", "--to=notes")
    (source / "a.txt").write_text("new")
    (source / "b.txt").symlink_to("absent")
    assert "changed nothing" in model.run_command("upload", "broken", "--to=notes", code=1).stderr
    assert model.run_in_pod("sh", "-c", "ls -A notes; cat notes/a.txt") == "a.txt\nold"


def test_schedule_promotes_then_skips_then_promotes_new_data(model):
    model.run_command("schedule", "--cron=* * * * *")
    selector = f"pipeline/runid={model.wait_for_run_start(0).run_id}"
    training_pod = wait_for_value(lambda: model.find_running_pod(selector, "Epoch 2/"))
    model.run_kubectl("delete", training_pod, "--wait=false")
    wait_for_value(lambda: model.find_running_pod(selector, "Resuming after epoch"))
    model.wait_for_run_end(0)
    assert get_served_version(model) == "1"

    wait_for_value(lambda: len(model.list_webhook_calls()) == 2)
    model.run_command("upload", "all")
    model.wait_for_run_start(2)
    assert "stays until its run ends" in model.run_command("schedule", "--cron=0 0 29 2 *").stderr
    model.wait_for_run_end(2)
    assert get_served_version(model) == "2"

    runs = model.list_runs()
    assert [scheduled_run.state for scheduled_run in runs] == ["SUCCEEDED"] * 3
    results = [model.read_result(scheduled_run) for scheduled_run in runs]
    assert [result["status"] for result in results] == ["promoted", "unchanged", "promoted"]
    assert list(map(select_compared_fields, results)) == [run_locally(model, name) for name in ("data", "data", "all")]
    unchanged_tasks = {task.display_name for task in model.client.get_run(runs[1].run_id).run_details.task_details}
    assert "data" in unchanged_tasks and "training" not in unchanged_tasks
    record = json.loads(model.run_command("exec", "--", "models", "show", "--json").stdout)
    assert record["environment"]["kubeflow_run_id"] == runs[2].run_id
    assert record["environment"]["image"] == os.environ["VISIONGATE_IMAGE"]


def test_rollback_fails_no_request(model):
    with start_requests(model) as requests:
        assert "serves version 3" in model.run_command("exec", "--", "models", "rollback").stderr
        time.sleep(10)  # The old pod stops in this time.
        versions = requests.communicate()[0].splitlines()
    assert set(versions) == {"2", "3"}
    assert (versions[0], versions[-1]) == ("2", "3")
    print(f"{len(versions)} requests during the rollback")


def test_unloadable_model_is_not_deployed_and_the_old_one_answers(model):
    # KServe mounts a release's pinned copy. This one is corrupt, while the release itself passes the smoke test.
    weights_directory = f"workspace/serving/{model.name}/.pinned/4/4/variables"
    script = 'until [ -e "$1" ]; do sleep 0.05; done; rm -r "$1"'
    with (
        model.start_in_pod("sh", "-c", script, "sh", weights_directory),
        start_requests(model) as requests,
    ):
        process = model.run_command("exec", "--", "models", "rollback", "2", code=1)
        versions = requests.communicate()[0].splitlines()
    assert "Version 4 is released, but not deployed" in process.stderr
    assert set(versions) == {"3"}


def test_refused_data_fails_the_run_with_a_report_and_one_webhook_call(model):
    model.run_in_pod("sh", "-c", "mkdir refused && cp -r data/0 refused")
    call_count = len(model.list_webhook_calls())
    result = json.loads(model.run_command("run", "--data=refused", "--wait", "--json", code=3).stdout)
    failed_run = model.client.get_run(result["run_id"])
    assert (result["status"], failed_run.state) == ("data_refused", "FAILED")
    assert result["reasons"]
    assert "<html" in model.run_in_pod("cat", result["report"])
    assert [call["status"] for call in model.list_webhook_calls()[call_count:]] == ["data_refused"]
    print(f"Refused after {failed_run.finished_at - failed_run.created_at}")


def test_training_on_two_workers_survives_the_loss_of_one(tmp_path):
    write_digit_directories(tmp_path / "data", "0123456789")
    settings = SETTINGS | {"train": SETTINGS["train"] | {"workers": 2}, "deploy": None}
    with ClusterModel(tmp_path, settings).install() as model:
        model.run_command("upload", "data")
        model.run_command("run")
        selector = "batch.kubernetes.io/job-completion-index=1"
        model.run_kubectl("delete", wait_for_value(lambda: model.find_running_pod(selector, "Epoch 2/")))
        wait_for_value(lambda: model.find_running_pod(selector, "Resuming after epoch"))
        result = model.read_result(model.wait_for_run_end(0))
    assert result["status"] == "promoted"
    assert result["test_accuracy"] > 0.95
