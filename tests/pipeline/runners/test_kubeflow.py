"""Cron translation, the spec's compatibility patches, and the client against a fake backend."""

import copy
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

from pipeline.config.overrides import load_overrides
from pipeline.config.schema import Config
from pipeline.runners.kubeflow.client import connect_to_kubeflow
from pipeline.runners.kubeflow.cron import translate_cron
from tests.e2e.kfp_local import list_spec_tasks
from tests.helpers import ROOT
from trainer_module.errors import ConfigError, VisiongateError

SIMILAR_NAMES = ["shop_floor", "shop-floor", "Shop_Floor"]
OLD_CRON = "0 0 3 * * *"
NEW_CRON = "0 0 4 * * *"


def connect_client(backend, model_name="pets"):
    return connect_to_kubeflow(backend.url, "team", "secret-token", Config(name=model_name))


def delete_schedules(backend, model_name):
    with connect_client(backend, model_name) as client:
        return client.delete_schedules()


def list_cron_expressions(schedules):
    return [schedule["trigger"]["cron_schedule"]["cron"] for schedule in schedules]


@pytest.fixture(scope="module")
def compiled_spec_text(tmp_path_factory):
    from pipeline.runners.kubeflow.compiler import compile_spec

    spec_file = tmp_path_factory.mktemp("spec") / "spec.yaml"
    key_values = [("name", "shop_floor"), ("kubeflow.secrets", {"hook": {"url": "VISIONGATE_WEBHOOK"}})]
    overrides = load_overrides(ROOT / "kubeflow/nightly.yaml", key_values, Path("/mnt/visiongate"))
    compile_spec(overrides, "image", spec_file)
    return spec_file.read_text()


@pytest.fixture
def spec_file(tmp_path):
    path = tmp_path / "pipeline.yaml"
    path.write_text("first")
    return path


@pytest.fixture
def set_schedule(kfp_server, spec_file):
    def apply_schedule(model_name="pets", cron_expression=OLD_CRON):
        with connect_client(kfp_server, model_name) as client:
            return client.set_schedule(spec_file, cron_expression, None)

    return apply_schedule


@pytest.fixture
def create_legacy_schedule(kfp_server, set_schedule, spec_file):
    """A factory of schedules as version 0.1.0 created them: under a name without a hash, described by a digest."""

    def create_schedule(model_name, display_name="visiongate-shop-floor", has_current_digest=False):
        overrides = load_overrides(None, [("name", model_name)] if model_name else [])
        parameters = {"request": {"runtimeValue": {"constant": overrides.model_dump_json()}}}
        spec_file.write_text(yaml.dump({"root": {"dag": {"tasks": {"step": {"inputs": {"parameters": parameters}}}}}}))
        set_schedule(overrides.model_name)
        schedule = kfp_server.store["recurringRuns"][-1]
        digest = schedule["description"].split()[-1] if has_current_digest else "0" * 24
        schedule.update(display_name=display_name, description=digest)
        return schedule

    return create_schedule


@pytest.mark.parametrize(
    ("cron", "expected_expression", "expected_weekdays"),
    [
        ("0 3 * * *", "0 0 3 * * *", ["Sat", "Sun", "Mon"]),
        ("30 2 * * 1-5", "0 30 2 * * 1-5", ["Mon", "Tue", "Wed"]),
        ("0 3 * * 6-7", "0 0 3 * * 0,6", ["Sat", "Sun", "Sat"]),
        ("0 3 * * sun", "0 0 3 * * sun", ["Sun"] * 3),
    ],
)
def test_translate_cron_preserves_standard_meaning(cron, expected_expression, expected_weekdays):
    expression, fire_times = translate_cron(cron, datetime(2027, 1, 1, 12, tzinfo=UTC))
    assert expression == expected_expression
    assert [f"{fire_time:%a}" for fire_time in fire_times] == expected_weekdays


@pytest.mark.parametrize("cron", ["0 0 3 * * *", "61 * * * *", "0 3 L * *", "0 3 * * 1#2", "0 0 31 2 *"])
def test_translate_cron_rejects_unsupported_expression(cron):
    with pytest.raises(ConfigError, match="--cron"):
        translate_cron(cron)


def test_compile_spec_allows_long_retries_and_omits_fields_that_older_backends_reject(compiled_spec_text):
    spec, platform_spec = yaml.safe_load_all(compiled_spec_text)
    for task in map(list_spec_tasks(spec).get, ("data", "training", "release")):
        assert task["retryPolicy"]["backoffMaxDuration"] == "604800s"
        assert "policy" not in task["retryPolicy"]
    assert "secretAsEnv" in str(platform_spec)
    assert "optional" not in str(platform_spec)


def test_set_schedule_is_idempotent_and_replaces_changed_spec(kfp_server, set_schedule, spec_file):
    for index in range(5):  # These push the model's resources past the first page.
        kfp_server.add_resource("recurringRuns", display_name=f"other{index}", namespace="team", status="DISABLED")
        kfp_server.add_resource("pipelines", display_name=f"other{index}", namespace="team")
    assert set_schedule() == "created"
    assert set_schedule() == "unchanged"
    spec_file.write_text("second")
    assert set_schedule() == "replaced"

    (schedule,) = kfp_server.store["recurringRuns"][5:]
    assert (schedule["status"], schedule["no_catchup"], int(schedule["max_concurrency"])) == ("ENABLED", True, 1)
    latest_version = kfp_server.store["pipeline_versions"][-1]
    assert latest_version["description"] == "second"
    assert schedule["pipeline_version_reference"]["pipeline_version_id"] == latest_version["pipeline_version_id"]
    assert delete_schedules(kfp_server, "pets") == 1
    assert delete_schedules(kfp_server, "pets") == 0
    assert len(kfp_server.store["recurringRuns"]) == 5


@pytest.mark.parametrize("failure_timing", ["before", "after"])
def test_set_schedule_leaves_one_enabled_whichever_request_fails(kfp_server, set_schedule, failure_timing):
    set_schedule()
    initial_store = copy.deepcopy(kfp_server.store)
    failure_count = 0
    for request_number in range(1, 14):
        kfp_server.store = copy.deepcopy(initial_store)
        kfp_server.request_count = 0
        failures = {request_number: failure_timing}
        kfp_server.select_failure = lambda request, failures=failures: failures.get(kfp_server.request_count)
        try:
            set_schedule(cron_expression=NEW_CRON)
        except VisiongateError:
            failure_count += 1
        assert len(kfp_server.list_enabled_schedules()) == 1

        failures.clear()
        set_schedule(cron_expression=NEW_CRON)
        assert list_cron_expressions(kfp_server.store["recurringRuns"]) == [NEW_CRON]
    assert 10 <= failure_count < 13  # The loop covers every request.
    assert kfp_server.max_enabled_count == 1


def test_set_schedule_keeps_old_schedule_if_enabling_always_fails(kfp_server, set_schedule):
    set_schedule()
    kfp_server.select_failure = lambda request: "before" if request.path.endswith(":enable") else None
    with pytest.raises(VisiongateError, match="500: Internal error"):
        set_schedule(cron_expression=NEW_CRON)
    assert list_cron_expressions(kfp_server.list_enabled_schedules()) == [OLD_CRON]


def test_set_schedule_keeps_replaced_schedule_until_its_run_ends(kfp_server, set_schedule):
    set_schedule()
    (old_schedule,) = kfp_server.list_enabled_schedules()
    run = kfp_server.add_resource("runs", recurring_run_id=old_schedule["recurring_run_id"], state="RUNNING")
    assert set_schedule(cron_expression=NEW_CRON) == "replaced"
    assert old_schedule in kfp_server.store["recurringRuns"]
    assert old_schedule not in kfp_server.list_enabled_schedules()
    run["state"] = "SUCCEEDED"
    assert set_schedule(cron_expression=NEW_CRON) == "unchanged"
    assert old_schedule not in kfp_server.store["recurringRuns"]


def test_pipeline_name_is_valid_and_unique_per_model():
    model_names = [*SIMILAR_NAMES, "shop--floor", "shop__floor", "shop-floor-", "A" * 63, "A" * 62 + "B", "a" * 63]
    model_names.append(Config(name="shop_floor").pipeline_name.removeprefix("visiongate-"))
    pipeline_names = [Config(name=model_name).pipeline_name for model_name in model_names]
    assert len(set(pipeline_names)) == len(model_names)
    assert all(re.fullmatch("[a-z0-9][a-z0-9-]{0,126}[a-z0-9]", name) for name in pipeline_names)
    assert pipeline_names[1] == "visiongate-shop-floor"


def test_models_with_similar_names_have_separate_schedules(kfp_server, set_schedule):
    assert [set_schedule(model_name) for model_name in SIMILAR_NAMES] == ["created"] * 3
    first_schedule, _, third_schedule = kfp_server.list_enabled_schedules()
    assert delete_schedules(kfp_server, SIMILAR_NAMES[1]) == 1
    assert kfp_server.list_enabled_schedules() == [first_schedule, third_schedule]


@pytest.mark.parametrize(("model_name", "other_name"), [("shop_floor", "shop-floor"), ("shop-floor", "shop_floor")])
def test_legacy_schedule_is_matched_only_by_its_model(
    kfp_server, set_schedule, create_legacy_schedule, model_name, other_name
):
    legacy_schedule = create_legacy_schedule(model_name)
    assert delete_schedules(kfp_server, other_name) == 0
    assert set_schedule(other_name) == "created"
    assert delete_schedules(kfp_server, other_name) == 1
    assert kfp_server.list_enabled_schedules() == [legacy_schedule]
    assert set_schedule(model_name) == "replaced"
    (schedule,) = kfp_server.store["recurringRuns"]
    assert (schedule["display_name"], schedule["status"]) == (Config(name=model_name).pipeline_name, "ENABLED")


def test_legacy_schedule_is_matched_by_compiled_spec(kfp_server, set_schedule, spec_file, compiled_spec_text):
    spec_file.write_text(compiled_spec_text)
    set_schedule("shop_floor")
    kfp_server.store["recurringRuns"][0].update(display_name="visiongate-shop-floor", description="0" * 24)
    assert delete_schedules(kfp_server, "shop_floor") == 1


def test_legacy_schedule_without_model_name_matches_default_name(kfp_server, set_schedule, create_legacy_schedule):
    create_legacy_schedule(None, "visiongate-digits-demo", has_current_digest=True)
    assert set_schedule("digits-demo") == "unchanged"
    assert delete_schedules(kfp_server, "digits-demo") == 1


def test_legacy_schedule_without_spec_is_reported_and_kept(kfp_server, create_legacy_schedule, monkeypatch):
    legacy_schedule = create_legacy_schedule("shop_floor")
    messages = []
    monkeypatch.setattr("trainer_module.utils.console.print_message", messages.append)
    kfp_server.select_failure = lambda request: "before" if "/versions/" in request.path else None
    with pytest.raises(VisiongateError, match="500"):
        delete_schedules(kfp_server, "shop_floor")

    kfp_server.select_failure = lambda request: None
    kfp_server.store["pipeline_versions"].clear()
    assert delete_schedules(kfp_server, "shop_floor") == 0
    assert kfp_server.list_enabled_schedules() == [legacy_schedule]
    assert legacy_schedule["recurring_run_id"] in messages[0]


def test_wait_for_run_ends_on_cancellation_and_on_expired_token(kfp_server, spec_file, monkeypatch):
    monkeypatch.setattr("pipeline.runners.kubeflow.client.POLL_INTERVAL_SECONDS", 0)
    kfp_server.run_states = iter(["PENDING", "RUNNING", "CANCELED"])
    with pytest.raises(VisiongateError, match="expired") as error_info, connect_client(kfp_server) as client:
        run_id = client.start_run(spec_file, None)
        assert client.wait_for_run(run_id, timeout_seconds=5)[0] == "CANCELED"
        kfp_server.token = "renewed"
        client.wait_for_run(run_id, timeout_seconds=5)
    assert "secret-token" not in str(error_info.value)


def test_connect_names_unreachable_host(kfp_server, set_schedule):
    kfp_server.server.shutdown()
    kfp_server.server.server_close()
    with pytest.raises(VisiongateError, match=f"Cannot reach Kubeflow Pipelines at {kfp_server.url}"):
        set_schedule()
