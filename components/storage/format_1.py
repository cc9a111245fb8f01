"""Reads the runs of a format 1 workspace, which have no run.json."""

import json
import sqlite3
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from components.storage.buckets import normalize_location
from components.storage.workspace import Workspace

_RUN_PROPERTIES_QUERY = """SELECT run.string_value, property.name, property.string_value, create_time_since_epoch
    FROM ExecutionProperty run JOIN ExecutionProperty property USING (execution_id)
    JOIN Execution ON id = execution_id WHERE run.name = 'run_id' AND property.name IN ('registry', 'workspace')"""
CONFIG_FILE_NAME = "config.json"


@dataclass(frozen=True)
class Format1RunReader:
    """Recovers a run's metadata. A Kubeflow run stored its config, and a local run left its paths in ML Metadata."""

    workspace: Workspace

    def read_run_fields(self, run_id: str) -> dict[str, Any] | None:
        """Returns the fields of `RunMetadata` other than `id`, or None if `run_id` is not a format 1 run."""
        run_directory = self.workspace.get_run_directory(run_id)
        if not (run_directory / "steps.json").exists():
            return None
        if (run_directory / CONFIG_FILE_NAME).exists():
            return _read_kubeflow_run(run_directory / CONFIG_FILE_NAME)
        properties = self._properties_by_run_id.get(run_id)
        if not properties:
            return None
        registry_directory = normalize_location(properties["registry"])
        original_workspace = Workspace(Path(properties["workspace"]))
        return {
            "name": registry_directory.name,
            "serving_dir": original_workspace.make_relative_path(registry_directory.parent),
            "workspace": original_workspace.root,
            "started": properties["time"],
        }

    @cached_property
    def _properties_by_run_id(self) -> dict[str, dict[str, Any]]:
        properties_by_run_id: dict[str, dict[str, Any]] = defaultdict(dict)
        database_uri = f"{self.workspace.metadata.absolute().as_uri()}?mode=ro"
        with suppress(sqlite3.Error), closing(sqlite3.connect(database_uri, uri=True)) as database:
            for run_id, name, value, milliseconds in database.execute(_RUN_PROPERTIES_QUERY):
                properties_by_run_id[run_id] |= {name: value, "time": milliseconds / 1000}
        return {
            run_id: properties
            for run_id, properties in properties_by_run_id.items()
            if {"registry", "workspace"} <= properties.keys()
        }


def _read_kubeflow_run(config_file: Path) -> dict[str, Any]:
    config = json.loads(config_file.read_bytes())
    original_workspace = Workspace(Path(config["workspace"]))
    serving_dir = normalize_location(config["serving_dir"] or original_workspace.serving)
    return {
        "name": config["name"],
        "serving_dir": original_workspace.make_relative_path(serving_dir),
        "workspace": original_workspace.root,
        "mysql": config["mysql"],
        "started": config_file.stat().st_mtime,
    }
