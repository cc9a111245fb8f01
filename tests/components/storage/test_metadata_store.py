"""Connections to ML Metadata, and the errors that they raise."""

from types import SimpleNamespace

import ml_metadata as mlmd
import pytest

from components.storage.config import MySQLConfig
from components.storage.metadata_store import (
    MetadataStoreUnavailableError,
    build_connection_config,
    open_metadata_store,
)
from components.storage.workspace import Workspace


@pytest.mark.parametrize(
    ("free_bytes", "message"), [(0, "No space left.*visiongate clean"), (1 << 30, "Check its disk")]
)
def test_open_metadata_store_reports_an_intact_database_as_unavailable(tmp_path, monkeypatch, free_bytes, message):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    with pytest.raises(MetadataStoreUnavailableError, match=message), open_metadata_store(Workspace(tmp_path), None):
        raise mlmd.errors.InternalError("Error when executing query")


def test_add_release_records_a_release_once(tmp_path):
    record_fields = {"version": 2, "kind": "manual", "when": "2026-01-01T00:00:00Z"}
    with open_metadata_store(Workspace(tmp_path), None) as client:
        for _ in range(2):
            client.add_release("/serving/model/2", record_fields, "model-id", ["missing-run"])
        (artifact,) = client.store.get_artifacts()
        (event,) = client.store.get_events_by_artifact_ids([artifact.id])
    assert artifact.custom_properties["pushed_version"].string_value == "2"
    assert event.path.steps[0].key == "pushed_model"


@pytest.mark.parametrize(
    ("database", "expected"), [("team-metadata", "`team-metadata`"), ("`order`", "`order`"), ("a`b", "`a``b`")]
)
def test_build_connection_config_quotes_the_mysql_database_name(tmp_path, database, expected):
    config = build_connection_config(Workspace(tmp_path), MySQLConfig(host="127.0.0.1", database=database))
    assert config.mysql.database == expected
