"""Which version a rollback restores, and what it does with damaged or retired versions."""

import pytest

from components.registry.release_files import LEARNED_IDS_FILE_NAME, RECORD_FILE
from components.registry.retirement import delete_old_versions
from components.registry.rollback import publish_rollback, select_rollback_version
from tests.components.registry.registries import create_registry, interrupt_push, publish_versions, read_champion_graph
from tests.helpers import make_release_record
from tests.memory_bucket import MemoryBucket
from trainer_module.errors import ConfigError, CorruptDataError


@pytest.fixture
def registry(tmp_path, monkeypatch):
    return create_registry("local", tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("champion_version", "rollbacks", "expected_version"),
    [
        (1, {}, None),
        (3, {}, 2),
        (4, {4: {"restored_from": 2, "replaced_version": 3}}, 1),
        (5, {4: {"restored_from": 2, "replaced_version": 3}}, 4),
        (4, {4: {"restored_from": 1, "replaced_version": 2}}, None),
        # Version 2 was reverted by a format 1 rollback, which has no `replaced_version`.
        (5, {3: {"restored_from": 1}, 5: {"restored_from": 3, "replaced_version": 4}}, 1),
    ],
)
def test_select_rollback_version_skips_reverted_versions(champion_version, rollbacks, expected_version):
    records = {version: make_release_record(version, kind="rollback", **rollbacks[version]) for version in rollbacks}
    assert select_rollback_version(champion_version, range(1, champion_version + 1), records) == expected_version


def test_consecutive_rollbacks_go_further_back(registry):
    publish_versions(registry, 1, 2, 3)
    assert publish_rollback(registry, "bad").restored_from == 2
    assert read_champion_graph(registry) == "run2"
    record = publish_rollback(registry, "also bad")
    assert (record.version, record.holds) == (5, ["run3", "run2"])
    assert read_champion_graph(registry) == "run1"
    with pytest.raises(ConfigError, match="no earlier version"):
        publish_rollback(registry, "nothing left")


def test_rollback_rejects_retired_unknown_and_current_versions(registry):
    publish_versions(registry, 1, 2, 3)
    delete_old_versions(registry, 1)
    with pytest.raises(ConfigError, match="removed the model of version 1. Other versions to roll back to: 2."):
        publish_rollback(registry, "bad", 1)
    for version in (3, 9):
        with pytest.raises(ConfigError, match=f"Version {version} is not an earlier version"):
            publish_rollback(registry, "bad", version)


@pytest.mark.parametrize("path", ["saved_model.pb", "variables/data", f"assets.extra/{LEARNED_IDS_FILE_NAME}"])
def test_rollback_to_damaged_version_names_file(registry, path):
    publish_versions(registry, 1, 2)
    file = registry.directory / "1" / path
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(CorruptDataError, match=f"version 2 is still serving. {file} is damaged") as error_info:
        publish_rollback(registry, "bad")
    assert error_info.value.remedy == "Other versions to roll back to: none."
    assert registry.list_versions() == [1, 2]


@pytest.mark.parametrize("content", ["[]", "", "{}", '{"format_version": "x"}', '{"format_version": 1}'])
def test_rollback_succeeds_with_damaged_champion_record(registry, content):
    publish_versions(registry, 1, 2)
    file = registry.directory / "2" / RECORD_FILE
    file.write_text(content)
    with pytest.raises(CorruptDataError, match=f"{file} is damaged.*roll back"):
        _ = registry.get_champion().record
    assert publish_rollback(registry, "damaged").version == 3
    assert read_champion_graph(registry) == "run1"


def test_rollback_supersedes_unfinished_push(tmp_path, monkeypatch):
    registry = create_registry("bucket", tmp_path, monkeypatch)
    publish_versions(registry, 1, 2)
    interrupt_push(registry, 3)
    served_model_ids = set()
    copy_object = MemoryBucket.cp_file

    def copy_and_record_champion(*arguments):
        copy_object(*arguments)
        served_model_ids.add(registry.get_champion().record.model_id)

    monkeypatch.setattr(MemoryBucket, "cp_file", copy_and_record_champion)
    record = publish_rollback(registry, "bad")
    assert (record.version, record.restored_from, record.holds) == (4, 1, ["run2"])
    assert served_model_ids == {"run2", "run1"}
    with pytest.raises(ConfigError, match="no earlier version"):
        publish_rollback(registry, "again")
