"""Manages runs and schedules on a Kubeflow Pipelines backend, through kfp.Client."""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import kfp
from kfp_server_api import ApiException
from urllib3.exceptions import HTTPError

from components.storage.checksums import compute_digest
from pipeline.config.overrides import ConfigOverrides
from pipeline.config.schema import Config, KubeflowConfig
from pipeline.runners.kubeflow.task_groups import DATA_TASK
from pipeline.runners.kubeflow.task_log import TaskStatus, parse_task_log
from trainer_module.errors import VisiongateError
from trainer_module.utils import console

POLL_INTERVAL_SECONDS = 2
TERMINAL_STATES = ("SUCCEEDED", "FAILED", "SKIPPED", "CANCELED")
_REQUEST_ERRORS = (ApiException, HTTPError, TimeoutError)
_PAGE_SIZE = 100
_MAX_POLL_FAILURES = 60
# With a hyphen and a digest of 24 characters, this keeps a version's name within Kubernetes' limit of 63.
_MAX_VERSION_PREFIX_LENGTH = 38
# Existing schedules have descriptions of this form.
_DESCRIPTION_TEMPLATE = "Trains {model_name} with settings {digest}"
_DESCRIPTION_PATTERN = r"Trains (\S+) with settings \w+"


@contextmanager
def connect_to_kubeflow(host: str, namespace: str, token: str | None, config: Config) -> Iterator["KubeflowClient"]:
    """Yields a client for the model `config.name`. A failed request in the block raises VisiongateError."""
    try:
        yield KubeflowClient(kfp.Client(host, namespace=namespace, existing_token=token), namespace, config)
    except _REQUEST_ERRORS as error:
        # The original exception is dropped, because its text contains HTTP headers.
        raise VisiongateError(_format_request_error(error, host)) from None


class KubeflowClient:
    """Manages one model's pipeline, experiment and schedule, which are all named `name`."""

    def __init__(self, client: kfp.Client, namespace: str, config: Config) -> None:
        self.name = config.pipeline_name
        self._legacy_name = config.former_pipeline_name
        self._model_name = config.name
        self._task_template = _get_task_template(config.kubeflow)
        self._client = client
        self._namespace = namespace

    def start_run(self, spec_file: Path, service_account: str | None) -> str:
        """Uploads the spec, starts a run of it, and returns the run's id."""
        return self._client.run_pipeline(**self._upload_spec(spec_file), service_account=service_account).run_id

    def wait_for_run(self, run_id: str, timeout_seconds: float) -> tuple[str, TaskStatus]:
        """Prints the tasks' progress, and returns the run's terminal state and the last status that a task printed.

        Raises VisiongateError after `timeout_seconds`.
        """
        # kfp's own wait calls gcloud when the token expires, and never returns for a canceled run.
        deadline = time.monotonic() + timeout_seconds
        printed_line_counts: dict[str, int] = {}
        statuses: dict[str, TaskStatus] = {}
        while True:
            run = self._fetch_run(run_id)
            for pod_name in _list_task_pods(run, self._task_template):
                if pod_name not in statuses:
                    lines, status = parse_task_log(self._read_pod_log(run_id, pod_name))
                    for line in lines[printed_line_counts.get(pod_name, 0) :]:
                        console.print_message(line)
                    printed_line_counts[pod_name] = max(len(lines), printed_line_counts.get(pod_name, 0))
                    statuses |= {pod_name: status} if status else {}
            if run.state in TERMINAL_STATES:
                return run.state, next(reversed(statuses.values()), TaskStatus())
            if time.monotonic() > deadline:
                raise VisiongateError(
                    f"Run {run_id} has not finished within --timeout {timeout_seconds:g}. It continues in the cluster."
                )
            time.sleep(POLL_INTERVAL_SECONDS)

    def _fetch_run(self, run_id: str) -> Any:
        """Retries for a while if the backend is unavailable, since a wait may last for hours."""
        for _ in range(_MAX_POLL_FAILURES):
            try:
                return self._client.get_run(run_id)
            except _REQUEST_ERRORS as error:
                if isinstance(error, ApiException) and error.status < 429:
                    raise
            time.sleep(POLL_INTERVAL_SECONDS)
        raise VisiongateError(f"Kubeflow Pipelines has stopped answering. Run {run_id} continues in the cluster.")

    def _read_pod_log(self, run_id: str, pod_name: str) -> str:
        """Returns "" for a pod that has not started, or whose log is gone. kfp's client has no method for this."""
        try:
            response = self._client._run_api.api_client.call_api(
                f"/apis/v1alpha1/runs/{run_id}/nodes/{pod_name}/log",
                "GET",
                auth_settings=["Bearer"],
                _return_http_data_only=True,
                _preload_content=False,
            )
        except _REQUEST_ERRORS:
            return ""
        return response.data.decode(errors="replace")

    def count_schedules(self) -> int:
        return len(self._list_schedules())

    def set_schedule(
        self, spec_file: Path, cron_expression: str, service_account: str | None
    ) -> Literal["created", "replaced", "unchanged"]:
        """Makes these settings the model's only enabled schedule. `cron_expression` has Kubeflow's six fields."""
        digest = compute_digest(spec_file.read_bytes(), cron_expression, service_account)
        schedules = self._list_schedules()
        target = next((schedule for schedule in schedules if (schedule.description or "").endswith(digest)), None)
        is_unchanged = target is not None and _is_enabled(target)
        if target is None:
            # Schedules cannot be edited. A replacement starts disabled, so the old one stays if the backend rejects it.
            target = self._client.create_recurring_run(
                **self._upload_spec(spec_file),
                description=_DESCRIPTION_TEMPLATE.format(model_name=self._model_name, digest=digest),
                cron_expression=cron_expression,
                max_concurrency=1,
                no_catchup=True,
                enabled=not schedules,
                service_account=service_account,
            )
        if not schedules:
            return "created"

        obsolete_schedules = [schedule for schedule in schedules if schedule is not target]
        if not _is_enabled(target):
            enabled_ids = [schedule.recurring_run_id for schedule in obsolete_schedules if _is_enabled(schedule)]
            self._switch_schedule(enabled_ids, target.recurring_run_id)
        self._remove_schedules(obsolete_schedules)
        return "unchanged" if is_unchanged else "replaced"

    def delete_schedules(self) -> int:
        """Removes the model's schedules, and returns their number."""
        schedules = self._list_schedules()
        self._remove_schedules(schedules)
        return len(schedules)

    def _upload_spec(self, spec_file: Path) -> dict[str, str]:
        """Uploads the spec as a version named by its digest, unless it exists. Returns the arguments that start it."""
        pipelines = _iterate_pages(self._client.list_pipelines, "pipelines", namespace=self._namespace)
        pipeline = _find_by_display_name(pipelines, self.name)
        if pipeline is None:
            pipeline = self._client.upload_pipeline(str(spec_file), self.name, namespace=self._namespace)

        version_name = f"{self.name[:_MAX_VERSION_PREFIX_LENGTH]}-{compute_digest(spec_file.read_bytes())}"
        versions = _iterate_pages(
            self._client.list_pipeline_versions, "pipeline_versions", pipeline_id=pipeline.pipeline_id
        )
        version = _find_by_display_name(versions, version_name)
        if version is None:
            version = self._client.upload_pipeline_version(str(spec_file), version_name, pipeline.pipeline_id)

        experiment = self._client.create_experiment(self.name, namespace=self._namespace)
        return {
            "experiment_id": experiment.experiment_id,
            "version_id": version.pipeline_version_id,
            "pipeline_id": pipeline.pipeline_id,
            "job_name": self.name,
        }

    def _list_schedules(self) -> list[Any]:
        """Returns the model's schedules, including one that version 0.1.0 created, which would otherwise keep firing.

        Several models may share that version's name for a schedule, so each schedule's model is checked.
        """
        schedules = _iterate_pages(self._client.list_recurring_runs, "recurring_runs", namespace=self._namespace)
        name_matches = [schedule for schedule in schedules if schedule.display_name in (self.name, self._legacy_name)]
        return [schedule for schedule in name_matches if self._find_scheduled_model(schedule) == self._model_name]

    def _find_scheduled_model(self, schedule: Any) -> str | None:
        """Returns the name of the model that `schedule` trains. Version 0.1.0 recorded it only in the spec."""
        description_match = re.fullmatch(_DESCRIPTION_PATTERN, schedule.description or "")
        if description_match:
            return description_match[1]
        model_name = _read_model_name(schedule.pipeline_spec or self._fetch_spec(schedule.pipeline_version_reference))
        if not model_name:
            console.print_message(
                f"Skipped the schedule {schedule.display_name} ({schedule.recurring_run_id}), because its spec is "
                f"missing or names no model. If it trains {self._model_name}, remove it in Kubeflow's UI."
            )
        return model_name

    def _fetch_spec(self, version_reference: Any) -> Any:
        """Returns the spec of a pipeline version, or None if the version does not exist."""
        if not (version_reference and version_reference.pipeline_id and version_reference.pipeline_version_id):
            return None
        try:
            version = self._client.get_pipeline_version(
                version_reference.pipeline_id, version_reference.pipeline_version_id
            )
        except ApiException as error:
            if error.status != 404:
                raise
            return None
        return version.pipeline_spec

    def _switch_schedule(self, old_ids: list[str], new_id: str) -> None:
        """Disables `old_ids` and enables `new_id`. If that fails, it re-enables an old schedule."""
        for old_id in old_ids:  # A no-op, which verifies that the rollback works before anything changes.
            self._client.enable_recurring_run(old_id)
        try:
            for old_id in old_ids:
                self._client.disable_recurring_run(old_id)
            self._client.enable_recurring_run(new_id)
        except _REQUEST_ERRORS:
            try:
                # A request that failed may still have taken effect.
                if old_ids and not any(map(_is_enabled, self._list_schedules())):
                    self._client.enable_recurring_run(old_ids[0])
            except _REQUEST_ERRORS:
                raise VisiongateError(
                    "The backend became unreachable while the schedule was being replaced, so it may now be disabled.",
                    remedy="Run this command again.",
                ) from None
            raise

    def _remove_schedules(self, schedules: list[Any]) -> None:
        """Deletes each schedule. One that has an active run is only disabled, because deletion would kill the run."""
        for schedule in schedules:
            self._client.disable_recurring_run(schedule.recurring_run_id)
            if self._has_active_run(schedule):
                console.print_message(
                    "An old schedule is disabled, and stays until its run ends. A later command removes it."
                )
            else:
                self._client.delete_recurring_run(schedule.recurring_run_id)

    def _has_active_run(self, schedule: Any) -> bool:
        runs = _iterate_pages(
            self._client.list_runs, "runs", experiment_id=schedule.experiment_id, namespace=self._namespace
        )
        return any(
            run.recurring_run_id == schedule.recurring_run_id and run.state not in TERMINAL_STATES for run in runs
        )


def _get_task_template(config: KubeflowConfig) -> str:
    """Returns KFP's name for the Argo template of a task that has a retry policy."""
    has_metadata = config.annotations or config.labels
    prefix = f"metadata-{len(config.annotations)}-{len(config.labels)}-" if has_metadata else ""
    return f"{prefix}retry-system-container-impl"


def _list_task_pods(run: Any, template: str) -> list[str]:
    """Returns the pod of each attempt of each task, oldest first.

    KFP gives Argo's node ids, WORKFLOW-HASH, as `pod_name`. Argo names the pods WORKFLOW-TEMPLATE-HASH.
    """
    tasks = (run.run_details and run.run_details.task_details) or []
    executors = sorted((task for task in tasks if task.display_name == "executor"), key=lambda t: str(t.start_time))
    node_ids = (child.pod_name.rpartition("-") for task in executors for child in task.child_tasks or ())
    return [f"{workflow_name}-{template}-{node_hash}" for workflow_name, _, node_hash in node_ids]


def _format_request_error(error: Exception, host: str) -> str:
    if not isinstance(error, ApiException):
        return f"Cannot reach Kubeflow Pipelines at {host}. Check --host, and any port forward."
    if error.status in (401, 403):
        return f"{host} refused the request ({error.status}): the token is missing, expired, or not for this namespace."
    message = error.reason
    with suppress(ValueError, TypeError, KeyError):  # A proxy's response need not be JSON.
        message = json.loads(error.body)["message"]
    return f"{host} returned HTTP {error.status}: {message}"


def _iterate_pages(list_method: Callable[..., Any], field_name: str, **arguments: str) -> Iterator[Any]:
    """Yields the items in the field `field_name` of each page that `list_method` returns."""
    page_token = ""
    while True:
        page = list_method(page_token=page_token, page_size=_PAGE_SIZE, **arguments)
        yield from getattr(page, field_name) or []
        page_token = page.next_page_token
        if not page_token:
            return


def _find_by_display_name(resources: Iterator[Any], display_name: str) -> Any:
    return next((resource for resource in resources if resource.display_name == display_name), None)


def _read_model_name(spec: Any) -> str | None:
    """Returns the name of the model that a spec trains, or None if it is not a visiongate spec."""
    with suppress(AttributeError, LookupError, ValueError):
        # The backend nests a spec that has Kubernetes settings.
        tasks = spec.get("pipeline_spec", spec)["root"]["dag"]["tasks"]
        task = tasks.get(DATA_TASK) or list(tasks.values())[0]
        overrides_json = task["inputs"]["parameters"]["request"]["runtimeValue"]["constant"]
        return ConfigOverrides.model_validate_json(overrides_json).model_name
    return None


def _is_enabled(schedule: Any) -> bool:
    return schedule.status == "ENABLED" if schedule.status else schedule.mode == "ENABLE"
