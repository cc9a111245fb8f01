"""Pusher's logic: applies the blessing to an attempt, and publishes the attempt if it passed."""

from pathlib import Path

from components.data.validation.arrivals import ARRIVALS_FILE_NAME
from components.gate.schemas import Status
from components.promotion.attempts import Attempt, hold_if_needed
from components.registry.record import ReleaseRecord
from components.registry.registry import Registry, VersionConflictError
from trainer_module.utils import console


def apply_blessing(
    attempt: Attempt, is_blessed: bool, blessing_node: str | None, champion: ReleaseRecord | None
) -> Attempt:
    """Returns `attempt` with the status that results from the blessing.

    `blessing_node` is the id of the user's node that produced the blessing, or None if the gate did. Such a node can
    overrule the gate in either direction, but it cannot release a held candidate.
    """
    if champion and champion.model_id == attempt.record.model_id:
        if champion.run_id == attempt.run_id and champion.kind == "gate":  # The run restarted after its own push.
            return attempt.copy_with_status("promoted", champion.evaluation.verdict.reasons)
        return attempt
    # The gate does not bless a model that it holds, but a user's node that blesses it agrees with the gate.
    expects_blessing = attempt.status == "passed" or (attempt.status == "held" and blessing_node is not None)
    if is_blessed == expects_blessing:
        return attempt

    action = "blessed" if is_blessed else "did not bless"
    reasons = [
        f"{blessing_node or 'The blessing'} {action} the model, overruling the gate, which found as follows.",
        *attempt.record.evaluation.verdict.reasons,
    ]
    record = attempt.record.copy_with_new_author(run_id=attempt.run_id, why=" ".join(reasons))
    status: Status = "passed" if is_blessed else "rejected"
    # It has no `gate_key`, because that key does not cover the user's node, so later runs must not reuse the result.
    overridden_attempt = Attempt(
        run_id=attempt.run_id, status=status, reasons=reasons, record=record, suspects=attempt.suspects
    )
    if is_blessed and attempt.record.evaluation.verdict.holds:
        return overridden_attempt.copy_with_status("held", reasons)
    return hold_if_needed(overridden_attempt, champion)


def record_comparison(
    attempt: Attempt, evaluation_directory: Path, champion: ReleaseRecord, registry: Registry
) -> None:
    """Records the attempt's comparison with `champion`, and its new images, so that every workspace has them."""
    comparison_number = attempt.record.evaluation.verdict.try_number
    if attempt.status == "unchanged" or not comparison_number:
        return
    try:
        registry.add_comparison(champion.network_id, comparison_number, attempt.comparison_id)
        registry.write_arrivals((evaluation_directory / ARRIVALS_FILE_NAME).read_bytes())
    except OSError as error:
        console.print_message(
            f"  Cannot write to {registry.directory} ({error.strerror}), so only this workspace counts this comparison."
        )


def push_if_passed(attempt: Attempt, model_directory: Path, evaluation_directory: Path, registry: Registry) -> Attempt:
    """Publishes the SavedModel in `model_directory` if `attempt` passed, and returns the updated attempt.

    Its status becomes `promoted`, or `inconclusive` if another run replaced the champion first.
    """
    if attempt.status != "passed":
        return attempt
    try:
        record = registry.publish_release(
            model_directory,
            evaluation_directory,
            attempt.record,
            smoke_test_directory=evaluation_directory,
            tested_checksums=attempt.load_checked,
        )
    except VersionConflictError as error:
        return attempt.copy_with_status("inconclusive", [error.message])
    return attempt.model_copy(update={"status": "promoted", "record": record})
