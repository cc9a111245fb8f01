"""AttemptStore's index, and the prior attempts that the gate reads."""

import json
import shutil

import pytest

from components.gate.schemas import ClassMetrics
from components.promotion.attempt_store import AttemptStore
from components.promotion.attempts import Attempt, PriorAttempts
from components.promotion.champion import ChampionContext
from components.promotion.evaluation import find_cached_attempt
from components.promotion.retention import list_candidate_outputs
from components.registry.registry import Registry
from components.storage.workspace import Workspace
from tests.helpers import make_metrics, make_release_record
from trainer_module.errors import CorruptDataError


@pytest.fixture
def attempt_store(tmp_path):
    return AttemptStore(Workspace(tmp_path))


@pytest.fixture
def loaded_run_ids(monkeypatch):
    run_ids = []
    load_attempt = Attempt.load

    def record_load(directory):
        run_ids.append(directory.name)
        return load_attempt(directory)

    monkeypatch.setattr(Attempt, "load", record_load)
    return run_ids


def save_attempt(attempt_store, run_id, status="rejected", class_count=0):
    class_metrics = ClassMetrics(name="class", images=1, precision=1, recall=1, f1=1)
    record = make_release_record(2, run_id)
    record.evaluation = record.evaluation.model_copy(
        update={"metrics": make_metrics(classes=[class_metrics] * class_count)}
    )
    attempt = Attempt(run_id=run_id, status=status, reasons=["reason"], record=record, gate_key="gate")
    attempt.save(attempt_store.workspace.get_run_directory(run_id))
    return attempt


def load_prior_attempts(attempt_store):
    return PriorAttempts(
        attempts=attempt_store.list_prior_attempts(Registry(attempt_store.workspace.serving / "model"), 1)
    )


def list_statuses(attempt_store):
    return {attempt.run_id: attempt.status for attempt in attempt_store.list_attempts()}


def test_prior_attempts_file_size_is_independent_of_class_count(attempt_store, tmp_path):
    for index in range(5):
        save_attempt(attempt_store, f"run-{index}", class_count=1000)
    load_prior_attempts(attempt_store).save(tmp_path)
    assert len(PriorAttempts.load(tmp_path).attempts) == 5
    assert (tmp_path / "rivals.json").stat().st_size < 5 * 1000


def test_prior_attempts_file_with_full_attempts_loads(attempt_store, tmp_path):
    attempt = save_attempt(attempt_store, "first")
    (tmp_path / "rivals.json").write_text(json.dumps({"attempts": [attempt.model_dump(mode="json")], "tries": []}))
    assert PriorAttempts.load(tmp_path).get_comparison_number("second", "data") == 2


def test_prior_attempts_and_retention_parse_only_new_attempts(attempt_store, loaded_run_ids):
    save_attempt(attempt_store, "first")
    attempt_store.list_attempts()
    save_attempt(attempt_store, "second")
    assert len(load_prior_attempts(attempt_store).attempts) == 2
    assert list(list_candidate_outputs(attempt_store.workspace, None, 3))
    assert loaded_run_ids == ["first", "second"]


def test_index_follows_added_modified_and_deleted_runs(attempt_store):
    save_attempt(attempt_store, "deleted")
    save_attempt(attempt_store, "modified")
    attempt_store.list_attempts()
    shutil.rmtree(attempt_store.workspace.get_run_directory("deleted"))
    save_attempt(attempt_store, "modified", "promoted")
    save_attempt(attempt_store, "added")
    assert list_statuses(attempt_store) == {"modified": "promoted", "added": "rejected"}


def test_attempt_damaged_after_indexing_is_reported(attempt_store):
    save_attempt(attempt_store, "first")
    attempt_store.list_attempts()
    (attempt_store.workspace.get_run_directory("first") / "attempt.json").write_text("{")
    with pytest.raises(CorruptDataError, match="first/attempt.json"):
        attempt_store.list_attempts()
    assert attempt_store.list_attempts(skip_damaged=True) == []


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"[]", b'{"entries": {"first": 1}}'])
def test_damaged_index_is_rebuilt(attempt_store, content):
    save_attempt(attempt_store, "first")
    attempt_store.list_attempts()
    (index_path,) = attempt_store.workspace.root.glob(".*.json")
    expected = index_path.read_bytes()
    index_path.write_bytes(content)
    assert list_statuses(attempt_store) == {"first": "rejected"}
    assert index_path.read_bytes() == expected


def test_unwritable_index_does_not_fail_listing(attempt_store):
    save_attempt(attempt_store, "first")
    (attempt_store.workspace.root / ".visiongate-attempts.json").mkdir()
    assert list_statuses(attempt_store) == {"first": "rejected"}


def test_load_reusable_attempts_loads_only_matching_attempt(attempt_store, loaded_run_ids):
    save_attempt(attempt_store, "other")
    save_attempt(attempt_store, "held", "held")
    expected = save_attempt(attempt_store, "reused", class_count=3)
    champion_context = ChampionContext(None, None, None, None, load_prior_attempts(attempt_store), attempt_store)
    loaded_run_ids.clear()
    assert list(champion_context.load_reusable_attempts("held", "gate")) == []
    assert list(champion_context.load_reusable_attempts("reused", "other gate")) == []
    cached_attempt = find_cached_attempt(
        None, "reused", "data", "gate", champion_context.load_reusable_attempts("reused", "gate"), "new"
    )
    assert (cached_attempt.standing, cached_attempt.record, loaded_run_ids) == ("rejected", expected.record, ["reused"])

    shutil.rmtree(attempt_store.workspace.get_run_directory("reused"))
    assert list(champion_context.load_reusable_attempts("reused", "gate")) == []


def test_find_cached_attempt_requires_same_model_and_gate_key():
    champion = make_release_record(1)
    record = make_release_record(2, "model")
    attempts = [Attempt(run_id="first", status="rejected", reasons=[], record=record, gate_key="gate")]
    assert find_cached_attempt(champion, "model", "data", "gate", attempts, "second").status == "unchanged"
    assert find_cached_attempt(champion, "model", "data", "other gate", attempts, "second") is None
    assert find_cached_attempt(champion, "other model", "data", "gate", attempts, "second") is None
