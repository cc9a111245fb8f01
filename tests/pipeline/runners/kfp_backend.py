"""A loopback server with the routes of Kubeflow Pipelines' v2beta1 API that visiongate uses."""

import itertools
import json
import threading

import flask
import yaml
from werkzeug.serving import make_server

API_PREFIX = "/apis/v2beta1"
PAGE_SIZE = 2
ID_FIELDS = {
    "pipelines": "pipeline_id",
    "pipeline_versions": "pipeline_version_id",
    "experiments": "experiment_id",
    "runs": "run_id",
    "recurringRuns": "recurring_run_id",
}


class FakeBackend:
    """An in-memory backend.

    Attributes:
        store: The resources, by kind.
        select_failure: Returns "before" or "after" to fail a request before or after it takes effect, or None.
        run_states: The states that successive requests for a run return.
        task_log: The log of a run's only pod, which has one label and one annotation.
        max_enabled_count: The most schedules that were ever enabled at once.
    """

    def __init__(self):
        self.store = {kind: [] for kind in ID_FIELDS}
        self.token = "secret-token"
        self.request_count = 0
        self.select_failure = lambda request: None
        self.run_states = iter(["SUCCEEDED"])
        self.task_log = ""
        self.max_enabled_count = 0
        self._id_counter = itertools.count()
        self.server = make_server("127.0.0.1", 0, self._create_app())
        self.url = f"http://127.0.0.1:{self.server.port}"
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()

    def add_resource(self, kind, **fields):
        resource = fields | {ID_FIELDS[kind]: f"id-{next(self._id_counter)}"}
        self.store[kind].append(resource)
        return resource

    def list_enabled_schedules(self):
        return [schedule for schedule in self.store["recurringRuns"] if schedule["status"] == "ENABLED"]

    def _filter_resources(self, kind, fields):
        return [resource for resource in self.store[kind] if fields.items() <= resource.items()]

    def _get_page(self, kind, **fields):
        query = flask.request.args
        for predicate in json.loads(query.get("filter") or "{}").get("predicates", []):
            fields[predicate["key"]] = predicate["stringValue"]
        matches = self._filter_resources(kind, fields)
        if not matches:
            return {}
        start = int(query.get("page_token") or 0)
        page = {kind: matches[start : start + PAGE_SIZE], "total_size": len(matches)}
        if start + PAGE_SIZE < len(matches):
            page["next_page_token"] = str(start + PAGE_SIZE)
        return page

    def _get_resource(self, kind, resource_id):
        matches = self._filter_resources(kind, {ID_FIELDS[kind]: resource_id})
        return matches[0] if matches else flask.abort(404)

    def _create_app(self):
        app = flask.Flask(__name__)
        request = flask.request

        @app.before_request
        def authorize_request():
            self.request_count += 1
            flask.g.failure = self.select_failure(request)
            if request.headers.get("Authorization") != f"Bearer {self.token}":
                return {"code": 16, "message": "Unauthenticated"}, 401
            return ({"code": 13, "message": "Internal error"}, 500) if flask.g.failure == "before" else None

        @app.after_request
        def inject_response_failure(response):
            self.max_enabled_count = max(self.max_enabled_count, len(self.list_enabled_schedules()))
            return flask.Response(status=504) if flask.g.failure == "after" else response

        @app.get(f"{API_PREFIX}/<any(pipelines, experiments, recurringruns):kind>")
        def list_resources(kind):
            return self._get_page(kind.replace("runs", "Runs"), namespace=request.args["namespace"])

        @app.get(f"{API_PREFIX}/pipelines/<pipeline_id>/versions")
        def list_versions(pipeline_id):
            return self._get_page("pipeline_versions", pipeline_id=pipeline_id)

        @app.get(f"{API_PREFIX}/pipelines/<pipeline_id>/versions/<version_id>")
        def get_version(pipeline_id, version_id):
            return self._get_resource("pipeline_versions", version_id)

        @app.post(f"{API_PREFIX}/pipelines/upload")
        def upload_pipeline():
            name = request.args["name"]
            if self._filter_resources("pipelines", {"display_name": name}):
                flask.abort(409)
            return self.add_resource("pipelines", display_name=name, namespace=request.args["namespace"])

        @app.post(f"{API_PREFIX}/pipelines/upload_version")
        def upload_version():
            fields = {"display_name": request.args["name"], "pipeline_id": request.args["pipelineid"]}
            if self._filter_resources("pipeline_versions", fields):
                flask.abort(409)
            spec_text = request.files["uploadfile"].read().decode()
            spec, *platform_specs = yaml.safe_load_all(spec_text)
            if platform_specs:
                spec = {"pipeline_spec": spec, "platform_spec": platform_specs[0]}
            # The description exposes the uploaded text to tests.
            return self.add_resource("pipeline_versions", **fields, description=spec_text, pipeline_spec=spec)

        @app.post(f"{API_PREFIX}/experiments")
        def create_experiment():
            return self.add_resource("experiments", **request.json)

        @app.post(f"{API_PREFIX}/runs")
        def create_run():
            self._get_resource("pipeline_versions", request.json["pipeline_version_reference"]["pipeline_version_id"])
            return self.add_resource("runs", **request.json)

        @app.get(f"{API_PREFIX}/runs")
        def list_runs():
            return self._get_page("runs")

        @app.get(f"{API_PREFIX}/runs/<run_id>")
        def get_run(run_id):
            details = {"task_details": [{"display_name": "executor", "child_tasks": [{"pod_name": "workflow-123"}]}]}
            return self._get_resource("runs", run_id) | {"state": next(self.run_states), "run_details": details}

        @app.get("/apis/v1alpha1/runs/<run_id>/nodes/workflow-metadata-1-1-retry-system-container-impl-123/log")
        def read_log(run_id):
            return self.task_log

        @app.post(f"{API_PREFIX}/recurringruns")
        def create_schedule():
            namespace = self._get_resource("experiments", request.json["experiment_id"])["namespace"]
            status = request.json["mode"] + "D"
            return self.add_resource("recurringRuns", **request.json, namespace=namespace, status=status)

        @app.post(f"{API_PREFIX}/recurringruns/<schedule_id>:<any(enable, disable):mode>")
        def set_schedule_mode(schedule_id, mode):
            self._get_resource("recurringRuns", schedule_id).update(mode=mode.upper(), status=f"{mode.upper()}D")
            return {}

        @app.delete(f"{API_PREFIX}/recurringruns/<schedule_id>")
        def delete_schedule(schedule_id):
            self.store["recurringRuns"].remove(self._get_resource("recurringRuns", schedule_id))
            return {}

        return app
