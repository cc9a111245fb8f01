"""ModelWatcher with a registry whose version numbers are reused or go down."""

from types import SimpleNamespace

import pytest

from components.registry.release import Release
from pipeline.server import model_watcher
from pipeline.server.model_watcher import ModelWatcher
from tests.components.registry.registries import STORE_KINDS, create_registry, delete_directory, publish_versions
from trainer_module.utils import console


@pytest.fixture(autouse=True)
def stub_model_loader(monkeypatch):
    def load_model(release):
        return SimpleNamespace(run_id=release.record.run_id, compute_probabilities=len)

    monkeypatch.setattr(Release, "load_model", load_model)


def poll_once(watcher):
    """Runs one iteration of the watcher's loop, and returns the run id of the loaded model."""
    iterations = iter([None])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(model_watcher, "time", SimpleNamespace(sleep=lambda _: next(iterations)))
        watcher.run()
    return watcher.current.model.run_id


@pytest.mark.parametrize("store_kind", STORE_KINDS)
def test_watcher_loads_reused_version_number(store_kind, tmp_path, monkeypatch):
    registry = create_registry(store_kind, tmp_path, monkeypatch)
    publish_versions(registry, 1)
    watcher = ModelWatcher(registry)
    loaded_model = watcher.current
    poll_once(watcher)
    assert watcher.current is loaded_model
    delete_directory(registry.directory / "1")
    publish_versions(registry, 1, run_prefix="new")
    assert poll_once(watcher) == "new1"


def test_watcher_loads_lower_version_only_after_reset(tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr(console, "print_message", messages.append)
    registry = create_registry("local", tmp_path, monkeypatch)
    publish_versions(registry, 1, 2)
    watcher = ModelWatcher(registry)
    delete_directory(registry.directory)
    publish_versions(registry, 1, run_prefix="new")
    assert poll_once(watcher) == "run2"
    assert "version 1" in messages[0]
    registry.add_reset()
    assert poll_once(watcher) == "new1"
