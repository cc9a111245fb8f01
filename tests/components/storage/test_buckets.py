"""Bucket URLs as StoragePath values."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from upath import UPath

from components.registry.store import create_release_store
from components.storage.buckets import normalize_location, parse_bucket_url, translate_bucket_errors
from components.storage.format_1 import Format1RunReader
from components.storage.run_store import RunMetadata, RunStore
from components.storage.workspace import Workspace
from pipeline.config.overrides import load_overrides
from pipeline.config.schema import Config
from tests.memory_bucket import install_memory_bucket, make_s3_error
from trainer_module.errors import VisiongateError

KEYS = ["prod", "../a", "a/..", "a#1", "a?versionId=1", "a?generation=1", "a%20b", " a ", "a::b"]


@pytest.mark.parametrize("protocol", ["s3", "gs"])
@pytest.mark.parametrize("key", KEYS)
def test_normalize_location_preserves_key(protocol, key):
    url = f"{protocol}://team/{key}"
    path = normalize_location(url)
    assert isinstance(path, UPath)
    assert str(path) == str(path.absolute()) == str((path / "model").parent) == url
    assert parse_bucket_url(path / "model") == (protocol, f"team/{key}/model")
    assert path / "model" == normalize_location(f"{url}/model")
    assert (path / "model").parent == pickle.loads(pickle.dumps(path)) == path


@pytest.mark.parametrize("url", ["s3://team//prod", "s3://team/./prod", "s3://team/prod/."])
def test_normalize_location_drops_empty_and_dot_parts(url):
    assert str(normalize_location(url)) == "s3://team/prod"


@pytest.mark.parametrize("url", ["s3://team", "s3://team/", "/s3:/team"])
def test_normalize_location_accepts_bucket_root(url):
    registry_directory = normalize_location(url) / "model"
    assert str(registry_directory) == "s3://team/model"
    assert registry_directory.parent == normalize_location(url)


@pytest.mark.parametrize(
    ("stored_value", "expected"),
    [("s3://team/prod", "s3://team/prod"), ("/gs:/team/prod", "gs://team/prod"), ("/mnt/prod", "/mnt/prod")],
)
@pytest.mark.parametrize(("model_class", "fields"), [(Config, {}), (RunMetadata, {"id": "run", "name": "model"})])
def test_serving_dir_round_trips_through_json_and_pickle(model_class, fields, stored_value, expected):
    model = model_class.model_validate_json(json.dumps(fields | {"serving_dir": stored_value}))
    assert isinstance(model.serving_dir, Path) == expected.startswith("/")
    assert json.loads(model.model_dump_json())["serving_dir"] == expected
    assert model_class.model_validate_json(model.model_dump_json()) == model
    assert model_class.model_validate(model.model_dump()) == model
    assert pickle.loads(pickle.dumps(model)) == model


def test_load_overrides_accepts_bucket_path():
    path = normalize_location("s3://team/prod")
    overrides = load_overrides(None, [("serving_dir", path)])
    assert overrides.model_validate_json(overrides.model_dump_json()).build_config().serving_dir == path


def test_format_1_kubeflow_run_resolves_stored_bucket_path(tmp_path):
    workspace = Workspace(tmp_path)
    run_directory = workspace.get_run_directory("run")
    run_directory.mkdir(parents=True)
    (run_directory / "steps.json").write_text("{}")
    config = {"name": "model", "workspace": "/mnt/workspace", "serving_dir": "/s3:/team/prod", "mysql": None}
    (run_directory / "config.json").write_text(json.dumps(config))
    run = RunMetadata(id="run", **Format1RunReader(workspace).read_run_fields("run"))
    assert str(RunStore(workspace).resolve_serving_dir(run)) == "s3://team/prod"


def test_list_children_preserves_names_that_resemble_urls(monkeypatch):
    bucket = install_memory_bucket(monkeypatch)
    names = ["data:a,b", "model"]
    for name in names:
        bucket.pipe_file(f"team/prod/{name}/file", b"")
    children = create_release_store(normalize_location("s3://team/prod")).list_children()
    assert [child.name for child in children] == names


def test_upath_is_imported_only_for_bucket_and_without_client():
    script = """
import sys
import pipeline.cli.models
from pipeline.config.schema import Config
Config(serving_dir="prod").model_dump_json()
assert not {"upath", "fsspec"} & sys.modules.keys()
for url in ("s3://team/prod", "gs://team/prod"):
    str(Config(serving_dir=url).registry.absolute().parent)
assert not {"s3fs", "gcsfs", "botocore"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("code", "expected_remedy"), [("AccessDenied", "credentials"), ("InvalidObjectState", "archive")]
)
def test_bucket_error_names_the_remedy(code, expected_remedy):
    with pytest.raises(VisiongateError, match=expected_remedy), translate_bucket_errors("s3://team/data"):
        raise make_s3_error(code)
