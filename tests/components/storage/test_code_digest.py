"""What a code digest covers, and how it affects the training key and the recipe."""

import importlib

import pytest

from components.candidate.cache_keys import compute_training_key, compute_user_code_digest
from components.promotion.config_diff import list_config_changes
from components.registry.record import ModelProvenance
from components.storage import code_digest
from components.storage.checksums import compute_digest
from components.storage.code_digest import _compute_library_digest, compute_code_digest
from pipeline.config.overrides import load_overrides
from tests.helpers import make_release_record
from trainer_module.errors import ConfigError


@pytest.mark.parametrize("module", ["components.data.moved", "trainer_module.utils.moved"])
def test_compute_code_digest_raises_for_a_missing_project_module(module):
    with pytest.raises(ModuleNotFoundError, match=module):
        compute_code_digest("components.data.audit", module)


@pytest.mark.parametrize("module", ["missing_builder", "missing_package.builder", "moved_package"])
def test_compute_code_digest_raises_config_error_for_a_missing_user_module(module, tmp_path, monkeypatch):
    (tmp_path / "moved_package/__pycache__").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=f"Cannot import {module}"):
        compute_code_digest(module)


def install_library(site_packages, version):
    (site_packages / "layer_library.py").write_text(f"VERSION = {version}")
    metadata_directory = site_packages / "layer_library.dist-info"
    metadata_directory.mkdir(exist_ok=True)
    (metadata_directory / "METADATA").write_text(f"Name: layer_library\nVersion: {version}\n")
    (metadata_directory / "RECORD").write_text(f"layer_library.py,sha256={version},11\n")
    importlib.invalidate_caches()
    _compute_library_digest.cache_clear()


@pytest.fixture
def config(tmp_path, monkeypatch):
    """A config whose builder imports version 1 of an installed library."""
    (tmp_path / "site-packages").mkdir()
    install_library(tmp_path / "site-packages", 1)
    (tmp_path / "library_builder.py").write_text("import layer_library\nimport builder_settings")
    (tmp_path / "builder_settings.py").write_text("WIDTH = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.setattr(code_digest, "_get_distributions_by_package", lambda: {"layer_library": ["layer_library"]})
    yield load_overrides(None, [("model", {"kind": "custom", "builder": "library_builder:build"})]).build_config()
    _compute_library_digest.cache_clear()


def list_recipe_changes(config, champion_digest):
    provenance = ModelProvenance(
        network_id="n", training_digest="d", classes_as_met=[], own_parts=compute_user_code_digest(config)
    )
    champion_provenance = provenance.model_copy(update={"own_parts": champion_digest})
    return list_config_changes(
        config.dump_recorded_config(),
        provenance,
        make_release_record(1, config=config.dump_recorded_config(), origin=champion_provenance),
    )


def test_library_upgrade_changes_the_training_key_but_not_the_recipe(config, tmp_path):
    champion_key = compute_training_key(config, "data")
    champion_digest = compute_user_code_digest(config)
    install_library(tmp_path / "site-packages", 2)
    assert compute_training_key(config, "data") != champion_key
    assert list_recipe_changes(config, champion_digest) == []

    (tmp_path / "builder_settings.py").write_text("WIDTH = 2")
    assert len(list_recipe_changes(config, champion_digest)) == 1


def test_library_upgrade_keeps_the_recipe_when_the_stored_digest_includes_libraries(config, tmp_path):
    champion_digest = compute_digest(compute_code_digest("library_builder"), None)
    assert list_recipe_changes(config, champion_digest) == []
    install_library(tmp_path / "site-packages", 2)
    assert list_recipe_changes(config, champion_digest) == []


def test_user_code_digest_of_a_built_in_model_equals_the_stored_value():
    assert (
        compute_user_code_digest(load_overrides(None, [("recipe", "dense")]).build_config())
        == "053530fafa40963812bc2c81"
    )
