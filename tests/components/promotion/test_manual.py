"""Manual promotions, rollbacks and deployments, including in a registry that has lost releases."""

import json
import shlex
import shutil

import pytest
from click.testing import CliRunner

from components.promotion import manual
from components.promotion.attempt_store import AttemptStore
from components.promotion.attempts import Attempt
from components.promotion.kserve import DeploymentError
from components.promotion.manual import deploy_with_last_run_config, record_manual_releases, roll_back_release
from components.registry.release import Release
from components.registry.rollback import publish_rollback
from components.registry.watermark import RegistryBehindError
from components.storage.metadata_store import open_metadata_store
from components.storage.run_store import RunMetadata, RunStore
from components.storage.workspace import ATTEMPT_FILE_NAME, RESULT_FILE_NAME, Workspace
from pipeline.cli.models import models_group
from tests.components.registry.registries import create_registry, publish_versions
from tests.helpers import make_release_record, write_model_files

DEPLOY_SETTINGS = {"service": "live", "volume": "models", "mount_path": "/"}


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace(tmp_path / "project/workspace")
    workspace.create()
    return workspace


@pytest.fixture
def registry(tmp_path, monkeypatch):
    return create_registry("local", tmp_path, monkeypatch)


@pytest.fixture
def bucket_registry(tmp_path, monkeypatch):
    return create_registry("bucket", tmp_path, monkeypatch)


@pytest.fixture
def deployed_model_ids(monkeypatch):
    """Replaces KServe, and lists the model id of each deployment."""
    model_ids = []

    def record_deployment(registry, deployment, full_traffic):
        model_ids.append(registry.get_champion().record.model_id)
        return f"{deployment.service} is ready."

    monkeypatch.setattr(manual, "deploy_release", record_deployment)
    return model_ids


def start_run(workspace, registry, run_id, deploy=None):
    """Saves a run's metadata, and returns its directory."""
    serving_dir = workspace.make_relative_path(registry.serving_dir)
    run = RunMetadata(id=run_id, name="model", serving_dir=serving_dir, workspace=workspace.root, deploy=deploy)
    RunStore(workspace).save_run(run)
    return workspace.get_run_directory(run_id)


def add_finished_run(workspace, registry, run_id, candidate_version, status, deploy=None):
    run_directory = start_run(workspace, registry, run_id, deploy)
    attempt = Attempt(run_id=run_id, status=status, reasons=[], record=make_release_record(candidate_version, run_id))
    AttemptStore(workspace).add_attempt(attempt, *write_model_files(workspace.root / run_id))
    serving_version = candidate_version if status == "promoted" else candidate_version - 1
    (run_directory / RESULT_FILE_NAME).write_text(json.dumps({"version": serving_version or None}))


def invoke_models(*arguments):
    return CliRunner().invoke(models_group, list(map(str, arguments)), catch_exceptions=False).output


def promote_run(workspace, run_id, *options):
    """Returns the version that `visiongate models promote` published."""
    arguments = ["promote", run_id, "--reason=checked", "--json", "--workspace", workspace.root, *options]
    return json.loads(invoke_models(*arguments))["version"]


def test_promote_accepts_partial_run_id(workspace, registry):
    add_finished_run(workspace, registry, "20270101-abcdef", 1, "held")
    assert promote_run(workspace, "abcdef") == 1
    assert registry.list_versions() == [1]


def test_promote_into_emptied_registry_requires_reset(workspace, registry):
    add_finished_run(workspace, registry, "first", 1, "held")
    promote_run(workspace, "first")
    publish_versions(registry, 2)
    roll_back_release(workspace, registry, "bad", None)
    shutil.rmtree(registry.serving_dir)
    with pytest.raises(RegistryBehindError, match="has seen version 3 .* no release") as error_info:
        promote_run(workspace, "first")
    assert not registry.serving_dir.exists()
    reset_command = shlex.split(error_info.value.remedy.split("`")[1])
    assert "version 1" in invoke_models(*reset_command[2:])
    assert promote_run(workspace, "first") == 1


def test_promote_without_watermark_file_detects_lost_release(workspace, registry):
    publish_versions(registry, 1, 2)
    add_finished_run(workspace, registry, "second", 2, "promoted")
    add_finished_run(workspace, registry, "third", 3, "held")
    roll_back_release(workspace, registry, "bad", None)
    shutil.rmtree(workspace.root / "watermarks")
    shutil.rmtree(registry.directory / "3")
    with pytest.raises(RegistryBehindError, match="has seen version 3 .* now 2"):
        promote_run(workspace, "third")


def test_promote_accepts_new_serving_directory_and_moved_workspace(workspace, registry, tmp_path):
    add_finished_run(workspace, registry, "first", 1, "held")
    promote_run(workspace, "first")
    assert promote_run(workspace, "first", "--serving-dir", tmp_path / "new") == 1
    add_finished_run(workspace, registry, "second", 2, "held")
    (tmp_path / "project").rename(tmp_path / "moved")
    assert promote_run(Workspace(tmp_path / "moved/workspace"), "second") == 2


def test_stale_registry_allows_only_rollback_to_explicit_version(workspace, registry, deployed_model_ids):
    publish_versions(registry, 1, 2)
    add_finished_run(workspace, registry, "second", 2, "promoted", DEPLOY_SETTINGS)
    roll_back_release(workspace, registry, "bad", None)
    shutil.rmtree(registry.directory / "3")
    with pytest.raises(RegistryBehindError, match="has seen version 3"):
        deploy_with_last_run_config(workspace, registry)
    with pytest.raises(RegistryBehindError, match="has seen version 3.*give the version"):
        roll_back_release(workspace, registry, "bad", None)
    assert registry.list_versions() == [1, 2]
    assert roll_back_release(workspace, registry, "bad", 1).version == 3
    assert deployed_model_ids == ["run1", "run1"]


def test_rollback_does_not_create_missing_workspace(registry, tmp_path):
    publish_versions(registry, 1, 2)
    assert roll_back_release(Workspace(tmp_path / "missing"), registry, "bad", None).restored_from == 1
    assert not (tmp_path / "missing").exists()


def test_deploy_uses_last_run_with_verdict(workspace, bucket_registry, deployed_model_ids):
    publish_versions(bucket_registry, 1)
    bucket_registry.pin_version(1)
    (start_run(workspace, bucket_registry, "scheduled", DEPLOY_SETTINGS) / ATTEMPT_FILE_NAME).touch()
    start_run(workspace, bucket_registry, "failed-check")
    assert deploy_with_last_run_config(workspace, bucket_registry)
    assert deployed_model_ids == ["run1"]
    (start_run(workspace, bucket_registry, "without-service") / ATTEMPT_FILE_NAME).touch()
    with pytest.raises(DeploymentError, match="delete s3://team/prod/model/.pinned"):
        deploy_with_last_run_config(workspace, bucket_registry)


def test_record_manual_releases_reads_only_new_records(workspace, bucket_registry, monkeypatch):
    publish_versions(bucket_registry, *range(1, 6))
    read_versions = set()
    get_asset_path = Release.get_asset_path

    def record_read(release, file_name):
        read_versions.add(release.version)
        return get_asset_path(release, file_name)

    with open_metadata_store(workspace, None) as metadata:
        record_manual_releases(metadata, workspace, bucket_registry)
        publish_rollback(bucket_registry, "bad")
        monkeypatch.setattr(Release, "get_asset_path", record_read)
        record_manual_releases(metadata, workspace, bucket_registry)
        assert len(metadata.store.get_artifacts_by_uri(bucket_registry.get_version_uri(6))) == 1
    publish_versions(bucket_registry, 7)
    assert read_versions == {5, 6, 7}
