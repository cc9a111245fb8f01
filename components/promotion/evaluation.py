"""Runs the gate on a scored candidate, or reuses an earlier verdict, and builds the attempt."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from components.candidate.trained_model import TrainedModel
from components.data.images.codec import NATIVE_FORMATS
from components.data.splitting.ledger import Ledger
from components.data.validation.anomalies import attach_thumbnails
from components.data.validation.arrivals import ARRIVALS_FILE_NAME
from components.examples import Examples
from components.findings import DataSummary
from components.gate.config import GateConfig
from components.gate.constraints import list_threshold_violations
from components.gate.evaluation import ChampionBaseline, GateData, GateEvaluation, evaluate_predictions
from components.gate.holds import CONFOUNDED_KIND
from components.gate.inputs import GateContext
from components.gate.messages import describe_threshold_violations
from components.gate.schemas import Evaluation
from components.promotion.attempts import FAILED_STATUSES, Attempt, hold_if_needed
from components.promotion.champion import ChampionContext
from components.promotion.config_diff import list_config_changes
from components.promotion.data_changes import DataChanges
from components.promotion.release_assets import save_gate_history, write_release_assets
from components.registry.recipe_choice import RecipeChoice
from components.registry.record import ReleaseRecord, RunEnvironment
from components.registry.recorded_config import RecordedConfig
from components.registry.release import Release
from components.registry.smoke_test import SmokeTestError, start_smoke_test
from components.scoring.prediction_batch import measure_latency_ms
from components.scoring.prediction_table import PredictionTable
from components.storage.checksums import compute_checksums, compute_digest, compute_weights_digest
from components.storage.code_digest import compute_code_digest


@dataclass(frozen=True)
class Candidate:
    """Evaluator's inputs that describe the candidate and its data."""

    run_id: str
    config: dict[str, Any]  # Copied to `ReleaseRecord.config`. Read it through `settings` and `gate_config`.
    model: TrainedModel
    training_key: str
    predictions: PredictionTable  # On the test split.
    examples: Examples
    data_summary: DataSummary  # Includes the findings of every data check.
    ledger: Ledger
    schema_file: Path
    statistics_file: Path
    recipe_choice: RecipeChoice | None = None

    @cached_property
    def settings(self) -> RecordedConfig:
        return RecordedConfig.model_validate(self.config)

    @cached_property
    def gate_config(self) -> GateConfig:
        """The complete `gate` section. `settings.gate` has only the keys that are read from old records."""
        return GateConfig.model_validate(self.config["gate"])


def evaluate_candidate(
    candidate: Candidate, champion_context: ChampionContext, output_directory: Path, beam_args: list[str]
) -> Attempt:
    """Returns the candidate's attempt, which reuses an earlier verdict if nothing has changed.

    TFMA's metrics, the pending arrivals and the assets of the candidate's release are written to `output_directory`.
    """
    champion = champion_context.champion
    champion_record = champion.record if champion else None
    context = _build_gate_context(candidate, champion_context)
    model_id = champion_record.model_id if champion_record and context.is_champion else candidate.model.id
    gate_key = _compute_gate_key(candidate, champion, context)

    @cache
    def detect_data_changes() -> DataChanges:
        renames = candidate.data_summary.renamed
        return DataChanges.detect(candidate.examples, champion, champion_context.pending_arrivals, renames)

    if not context.is_champion:
        write_release_assets(
            output_directory,
            model=candidate.model,
            predictions=candidate.predictions,
            examples=candidate.examples,
            label_snapshot=detect_data_changes().create_snapshot(),
            ledger=candidate.ledger,
            schema_file=candidate.schema_file,
            statistics_file=candidate.statistics_file,
        )

    reusable_attempts = champion_context.load_reusable_attempts(model_id, gate_key)
    cached_attempt = find_cached_attempt(
        champion_record, model_id, candidate.data_summary.digest, gate_key, reusable_attempts, candidate.run_id
    )
    if cached_attempt and context.is_champion:
        return _add_threshold_warnings(cached_attempt, candidate.gate_config)
    if cached_attempt:
        return cached_attempt

    baseline = champion_context.build_baseline(candidate.data_summary)
    data_changes = detect_data_changes()
    gate_data = data_changes.build_gate_data(candidate.data_summary)
    context = replace(context, has_new_training_data=data_changes.has_new_training_data)
    evaluation, smoke_tested_checksums = _run_gate(candidate, baseline, gate_data, context, output_directory, beam_args)
    if baseline:
        (output_directory / ARRIVALS_FILE_NAME).write_bytes(data_changes.pending_arrivals.to_bytes())
    if evaluation.history is not None:
        save_gate_history(output_directory, evaluation.history)
    attempt = Attempt(
        run_id=candidate.run_id,
        status=evaluation.verdict.status,
        reasons=evaluation.verdict.reasons,
        record=_build_record(candidate, champion_context, model_id, evaluation),
        gate_key=gate_key,
        load_checked=smoke_tested_checksums,
        suspects=attach_thumbnails(evaluation.findings, candidate.examples) if evaluation.findings else None,
    )
    if champion and context.is_champion:
        reasons = [_describe_unchanged_model(champion.version), "It was evaluated again, on the current test images."]
        return _add_threshold_warnings(attempt.copy_with_status("unchanged", reasons), candidate.gate_config)
    return hold_if_needed(attempt, champion_record)


def find_cached_attempt(
    champion: ReleaseRecord | None,
    model_id: str,
    data_digest: str,
    gate_key: str,
    prior_attempts: Iterable[Attempt],
    run_id: str,
) -> Attempt | None:
    """Returns an `unchanged` attempt for `run_id` if this model already has a verdict on this data, or else None."""

    def build_unchanged_attempt(record: ReleaseRecord, reasons: list[str]) -> Attempt:
        return Attempt(run_id=run_id, status="unchanged", reasons=reasons, record=record)

    if champion and champion.model_id == model_id and champion.data_digest == data_digest:
        return build_unchanged_attempt(champion, [_describe_unchanged_model(champion.version)])
    for attempt in prior_attempts:
        if attempt.record.model_id != model_id or attempt.gate_key != gate_key or attempt.run_id == run_id:
            continue
        if attempt.status == "unchanged":
            return build_unchanged_attempt(attempt.record, [attempt.reasons[0]])
        if attempt.status in FAILED_STATUSES:
            reason = f"Nothing has changed since run {attempt.run_id}, whose verdict is reused: {attempt.status}."
            unchanged_attempt = build_unchanged_attempt(attempt.record, [reason, *attempt.reasons])
            return unchanged_attempt.model_copy(update={"standing": attempt.status})
    return None


def _build_gate_context(candidate: Candidate, champion_context: ChampionContext) -> GateContext:
    data_summary = candidate.data_summary
    provenance = candidate.model.read_provenance()
    champion = champion_context.champion
    champion_provenance = champion.record.origin if champion else None
    config_changes = []
    if champion:
        config_changes = list_config_changes(candidate.config, provenance, champion.record, data_summary.renamed)
    return GateContext(
        metric=candidate.gate_config.select_metric(counts["train"] for counts in data_summary.class_counts.values()),
        try_number=champion_context.prior_attempts.get_comparison_number(candidate.model.id, data_summary.digest),
        config_changes=tuple(config_changes),
        has_champion_weights=champion_provenance is not None
        and champion_provenance.network_id == provenance.network_id,
        is_champion=champion is not None and candidate.model.is_same_as(champion),
        is_calibrated=candidate.model.read_training_summary().calibration_images != 0,
        decision=provenance.decision,
        blocking_findings=tuple(finding for finding in data_summary.findings if finding.kind == "exchanged_class"),
        accepted_confounders=tuple(champion.record.evaluation.verdict.confounders) if champion else (),
    )


def _compute_gate_key(candidate: Candidate, champion: Release | None, context: GateContext) -> str:
    """Returns a digest of the inputs and the code that determine the verdict."""
    model_digests = [
        (compute_weights_digest(model.saved_model), model.get_intensity_ranges())
        for model in (candidate.model, champion)
        if model
    ]
    return compute_digest(
        candidate.gate_config.model_dump(mode="json"),
        model_digests,
        context.config_changes,
        candidate.data_summary.digest,
        candidate.data_summary.renamed,
        [finding.message for finding in candidate.data_summary.findings if finding.kind == CONFOUNDED_KIND],
        compute_code_digest("components.gate.evaluation"),
    )


def _run_gate(
    candidate: Candidate,
    baseline: ChampionBaseline | None,
    gate_data: GateData,
    context: GateContext,
    output_directory: Path,
    beam_args: list[str],
) -> tuple[GateEvaluation, dict[str, str]]:
    """Returns the evaluation and, if a new model passed both the gate and the smoke test, its files' checksums."""
    model = candidate.model
    latency_ms = candidate.predictions.read_metadata().latency_ms
    config = candidate.gate_config
    if config.max_latency_ms:  # The stored latency may be from another machine, or from under load.
        latency_ms = measure_latency_ms(model.load_model(), next(candidate.examples.images("test")))
    classes = model.read_training_summary().classes
    # TFMA and the smoke test each use one core for about the same time, so they run concurrently.
    with start_smoke_test(model.saved_model, classes, output_directory) as wait_for_smoke_test:
        evaluation = evaluate_predictions(
            candidate.predictions, baseline, gate_data, context, latency_ms, config, output_directory, beam_args
        )
        if evaluation.verdict.status != "passed" or context.is_champion:
            return evaluation, {}
        try:
            wait_for_smoke_test()
        except SmokeTestError:  # Pusher repeats the smoke test, and reports the failure.
            return evaluation, {}
        return evaluation, compute_checksums(model.saved_model)


def _build_record(
    candidate: Candidate, champion_context: ChampionContext, model_id: str, evaluation: GateEvaluation
) -> ReleaseRecord:
    """Returns the record that would be published with the candidate."""
    champion = champion_context.champion
    return ReleaseRecord(
        name=candidate.settings.name,
        version=champion.version + 1 if champion else 1,
        run_id=candidate.run_id,
        why=" ".join(evaluation.verdict.reasons),
        config=candidate.config,
        data_digest=candidate.data_summary.digest,
        training_key=candidate.training_key,
        model_id=model_id,
        origin=candidate.model.read_provenance(),
        environment=RunEnvironment.detect(),
        group_columns=candidate.data_summary.group_columns,
        training_counts={name: counts["train"] for name, counts in candidate.data_summary.class_counts.items()},
        native_formats=[f"8-bit {name}" for name in NATIVE_FORMATS],
        recipe_choice=candidate.recipe_choice,
        training=candidate.model.read_training_summary(),
        evaluation=Evaluation(
            metrics=evaluation.metrics,
            verdict=evaluation.verdict,
            champion_version=champion.version if champion else None,
            champion_id=champion.record.model_id if champion else None,
            champion_released=champion.record.when if champion else None,
            challengers=champion_context.prior_attempts.count_compared_candidates(model_id) if champion else 0,
        ),
    )


def _add_threshold_warnings(attempt: Attempt, gate_config: GateConfig) -> Attempt:
    """Returns a copy of an attempt whose model is the champion, with a warning for each threshold that it violates."""
    violations = list_threshold_violations(attempt.record.evaluation.metrics, gate_config)
    warnings = [
        f"The serving model violates a threshold. {description}"
        for description in describe_threshold_violations(violations)
    ]
    return attempt.copy_with_status(attempt.status, attempt.reasons + warnings)


def _describe_unchanged_model(version: int) -> str:
    return f"The training data, config and code are those of version {version}, which is serving."
