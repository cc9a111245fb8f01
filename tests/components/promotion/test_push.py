"""The status that holds and blessings give an attempt."""

import pytest

from components.promotion.attempts import Attempt, hold_if_needed
from components.promotion.push import apply_blessing, push_if_passed
from tests.components.registry.registries import create_registry, publish_versions
from tests.helpers import make_release_record, write_model_files


def make_attempt(status, require_approval=False):
    record = make_release_record(2, config={"gate": {"require_approval": require_approval}})
    return Attempt(run_id="run", status=status, reasons=["because"], record=record, gate_key="key")


@pytest.mark.parametrize(
    ("champion_fields", "status", "expected_status"),
    [
        ({"kind": "rollback"}, "passed", "held"),
        ({"kind": "rollback"}, "rejected", "rejected"),
        ({"kind": "gate", "holds": ["run"]}, "passed", "passed"),  # Format 1 copied `holds` to later releases.
        ({"kind": "manual"}, "passed", "passed"),
    ],
)
def test_hold_if_needed_holds_passed_attempt_while_champion_is_rollback(champion_fields, status, expected_status):
    champion = make_release_record(1, **champion_fields)
    assert hold_if_needed(make_attempt(status), champion).status == expected_status


@pytest.mark.parametrize(("status", "expected_status"), [("passed", "held"), ("rejected", "rejected")])
def test_hold_if_needed_with_required_approval_holds_only_passed_attempt(status, expected_status):
    assert hold_if_needed(make_attempt(status, require_approval=True), None).status == expected_status


@pytest.mark.parametrize(
    ("status", "is_blessed", "champion_kind", "expected_status"),
    [
        ("passed", True, "gate", "passed"),
        ("passed", False, "gate", "rejected"),
        ("inconclusive", False, "gate", "inconclusive"),
        ("inconclusive", True, "gate", "passed"),
        ("inconclusive", True, "rollback", "held"),
        ("held", True, "gate", "held"),
        ("held", False, "gate", "rejected"),
    ],
)
def test_apply_blessing_overrules_gate_but_keeps_hold(status, is_blessed, champion_kind, expected_status):
    champion = make_release_record(1, "earlier", kind=champion_kind)
    attempt = apply_blessing(make_attempt(status), is_blessed, "CustomNode", champion)
    assert attempt.status == expected_status
    assert bool(attempt.gate_key) == (expected_status == status)  # Later runs may reuse only the gate's verdict.


def test_push_if_passed_after_champion_changed_is_inconclusive(tmp_path, monkeypatch):
    registry = create_registry("local", tmp_path, monkeypatch)
    publish_versions(registry, 1, 2)
    assert push_if_passed(make_attempt("passed"), *write_model_files(tmp_path), registry).status == "inconclusive"
    assert registry.get_champion().record.run_id == "run2"
