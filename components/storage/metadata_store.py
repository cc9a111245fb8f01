"""Queries and writes to ML Metadata: the outputs of each node of a run, and the lineage of manual releases."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_metadata as mlmd
from ml_metadata.proto.metadata_store_pb2 import (
    Artifact,
    ArtifactType,
    ConnectionConfig,
    Event,
    Execution,
    ExecutionType,
)

from components.storage.config import MYSQL_PASSWORD_VARIABLE, MySQLConfig
from components.storage.workspace import Workspace
from trainer_module.errors import CorruptDataError, VisiongateError

_MIN_FREE_BYTES = 1 << 20
_MAX_CAUSE_LENGTH = 200


class MetadataStoreUnavailableError(VisiongateError):
    """ML Metadata cannot be reached or written, but is not known to be damaged."""


@dataclass(frozen=True)
class NodeExecution:
    """The result of one node in one run."""

    seconds: float
    reused: bool  # Its outputs came from a cache.
    outputs: dict[str, Path]  # Each artifact's directory, by output name.


def get_node_seconds(executions: dict[str, NodeExecution]) -> dict[str, float]:
    """Returns the duration of each execution, rounded for display, by node id."""
    return {node_id: round(execution.seconds, 2) for node_id, execution in executions.items()}


def build_connection_config(workspace: Workspace, mysql: MySQLConfig | None) -> ConnectionConfig:
    """Returns the connection to `mysql`, or to the workspace's SQLite database if that is None."""
    if mysql:
        password = os.environ.get(MYSQL_PASSWORD_VARIABLE, "")
        # ML Metadata 1.17 interpolates the name into CREATE DATABASE and USE without quoting it.
        database = "`{}`".format(mysql.database.strip("`").replace("`", "``"))
        return ConnectionConfig(mysql={**mysql.model_dump(), "database": database, "password": password})
    return ConnectionConfig(sqlite={"filename_uri": str(workspace.metadata), "connection_mode": "READWRITE_OPENCREATE"})


@contextmanager
def open_metadata_store(workspace: Workspace, mysql: MySQLConfig | None) -> Iterator["MetadataClient"]:
    """Yields a client. Store failures in the block are raised as MetadataStoreUnavailableError or CorruptDataError."""
    try:
        try:
            store = mlmd.MetadataStore(build_connection_config(workspace, mysql))
        except RuntimeError as error:
            raise _translate_store_error(error, workspace, mysql) from error
        yield MetadataClient(store)
    except mlmd.errors.StatusError as error:
        raise _translate_store_error(error, workspace, mysql) from error


def _translate_store_error(error: Exception, workspace: Workspace, mysql: MySQLConfig | None) -> VisiongateError:
    if mysql:
        return MetadataStoreUnavailableError(
            f"Cannot use MySQL at {mysql.host}:{mysql.port} as {mysql.user}.",
            remedy="Check the mysql settings and VISIONGATE_MYSQL_PASSWORD. On MySQL 8 the user needs "
            "mysql_native_password.",
        )
    # ML Metadata's errors omit SQLite's reason, so examine the disk and the database.
    path = workspace.metadata
    if shutil.disk_usage(workspace.root).free < _MIN_FREE_BYTES:
        return MetadataStoreUnavailableError(workspace.format_full_disk_message(path), path=path)
    try:
        with closing(sqlite3.connect(path)) as database:
            (check_result,) = database.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.OperationalError as sqlite_error:
        return _create_unavailable_error(path, str(sqlite_error))
    except sqlite3.DatabaseError as sqlite_error:
        check_result = str(sqlite_error)
    if check_result == "ok":
        return _create_unavailable_error(path, str(error)[:_MAX_CAUSE_LENGTH])
    cause = " ".join(check_result.split())
    return CorruptDataError(
        f"{path} is damaged ({cause}).",
        path=path,
        cause=cause,
        remedy="Restore it, or delete it and run again: the lineage of past runs is then lost, but no model or "
        "release is.",
    )


def _create_unavailable_error(path: Path, cause: str) -> MetadataStoreUnavailableError:
    return MetadataStoreUnavailableError(
        f"Cannot use {path} ({cause}).", path=path, cause=cause, remedy="Check its disk, and run again."
    )


@dataclass(frozen=True)
class MetadataClient:
    """Reads and writes runs in ML Metadata. A `context_name` is TFX's id for a run."""

    store: Any

    @cached_property
    def artifact_ids_by_output(self) -> dict[tuple[str, ...], list[int]]:
        """The ids of all artifacts, by the last three parts of their URIs. ML Metadata 1.21 has no filter queries."""
        artifact_ids: dict[tuple[str, ...], list[int]] = {}
        for artifact in self.store.get_artifacts():
            artifact_ids.setdefault(Path(artifact.uri).parts[-3:], []).append(artifact.id)
        return artifact_ids

    def list_node_executions(self, context_name: str) -> dict[str, NodeExecution]:
        """Returns the run's finished executions by node id, in the order that they ran."""
        context = self._find_run_context(context_name)
        executions = self.store.get_executions_by_context(context.id) if context else []
        return {
            execution.custom_properties["node"].string_value: self._read_node_execution(execution)
            for execution in sorted(executions, key=lambda execution: execution.id)
            if "node" in execution.custom_properties
        }

    def list_artifact_directories(self, context_name: str) -> list[Path]:
        """Returns the directory of every input and output artifact of the run."""
        return [Path(artifact.uri) for artifact in self._list_artifacts(context_name)]

    def finish_execution(self, execution_id: int, node_id: str, seconds: float) -> NodeExecution:
        """Stores `node_id` and the duration on the execution, which marks it as finished, and returns it."""
        (execution,) = self.store.get_executions_by_id([execution_id])
        # TFX's launcher returns normally when it cannot resolve a node's inputs.
        if execution.last_known_state not in (Execution.COMPLETE, Execution.CACHED):
            raise VisiongateError(
                f"{node_id} could not find the outputs of the steps before it.", remedy="Start a new run."
            )
        execution.custom_properties["node"].string_value = node_id
        execution.custom_properties["seconds"].double_value = seconds
        self.store.put_executions([execution])
        return self._read_node_execution(execution)

    def add_release(self, uri: str, record_fields: dict[str, Any], model_id: str, context_names: list[str]) -> None:
        """Records a manual release as a PushedModel whose input is the trained Model, unless it is already recorded.

        Args:
            uri: The directory or URL of the released version.
            record_fields: Fields of the release record, including `version`, `kind` and `when`. They become the
                properties of the execution.
            model_id: The `model_id` property of Trainer's output.
            context_names: The contexts of the run that evaluated the model.
        """
        release_time = record_fields["when"]
        existing_artifacts = self.store.get_artifacts_by_uri(uri)
        if any(artifact.custom_properties["when"].string_value == release_time for artifact in existing_artifacts):
            return
        artifact_type_id = self.store.put_artifact_type(
            ArtifactType(name="PushedModel", base_type=ArtifactType.MODEL), can_omit_fields=True
        )
        properties = {
            "pushed": 1,
            "pushed_version": str(record_fields["version"]),
            "pushed_destination": uri,
            "when": release_time,
        }
        pushed_model = Artifact(
            type_id=artifact_type_id, uri=uri, state=Artifact.LIVE, custom_properties=_encode_properties(properties)
        )
        execution = Execution(
            type_id=self.store.put_execution_type(ExecutionType(name=f"visiongate.{record_fields['kind']}")),
            last_known_state=Execution.COMPLETE,
            custom_properties=_encode_properties(record_fields),
        )
        trained_models = [
            artifact
            for context_name in context_names
            for artifact in self._list_artifacts(context_name)
            if _is_trained_model(artifact, model_id)
        ]
        artifacts_and_events = []
        if trained_models:
            artifacts_and_events.append((None, _create_event(Event.INPUT, "model", trained_models[-1].id)))
        artifacts_and_events.append((pushed_model, _create_event(Event.OUTPUT, "pushed_model")))
        self.store.put_execution(execution, artifacts_and_events, [])

    def _find_run_context(self, context_name: str) -> Any:
        return self.store.get_context_by_type_and_name("pipeline_run", context_name)

    def _list_artifacts(self, context_name: str) -> list[Artifact]:
        context = self._find_run_context(context_name)
        return self.store.get_artifacts_by_context(context.id) if context else []

    def _read_node_execution(self, execution: Execution) -> NodeExecution:
        events = self.store.get_events_by_execution_ids([execution.id])
        output_names = {event.artifact_id: event.path.steps[0].key for event in events if event.type == Event.OUTPUT}
        artifacts = self.store.get_artifacts_by_id(list(output_names))
        is_reused = bool(artifacts) and all(artifact.custom_properties["reused"].int_value for artifact in artifacts)
        return NodeExecution(
            seconds=execution.custom_properties["seconds"].double_value,
            reused=is_reused or execution.last_known_state == Execution.CACHED,
            outputs={output_names[artifact.id]: Path(artifact.uri) for artifact in artifacts},
        )


def _encode_properties(properties: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {
        name: {"int_value" if isinstance(value, int) else "string_value": value} for name, value in properties.items()
    }


def _create_event(event_type: int, key: str, artifact_id: int | None = None) -> Event:
    return Event(type=event_type, path={"steps": [{"key": key}, {"index": 0}]}, artifact_id=artifact_id)


def _is_trained_model(artifact: Artifact, model_id: str) -> bool:
    """Returns whether `artifact` is Trainer's output for `model_id`. Champion's copy has no `training_key`."""
    properties = artifact.custom_properties
    if "model_id" in properties:
        return "training_key" in properties and properties["model_id"].string_value == model_id
    # Earlier versions stored the id only as the name of the directory.
    return Path(artifact.uri).parts[-2:] == ("model", model_id)
