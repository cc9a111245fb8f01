"""Plans the model that a run needs, and trains it unless its network already exists."""

import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from components.candidate.cache_keys import compute_training_key, compute_user_code_digest, get_feature_cache_prefix
from components.candidate.decision_tuning import DecisionPolicy
from components.candidate.feature_precomputation import precompute_features
from components.candidate.trained_model import TrainedModel
from components.candidate.worker_job import POD_NAME_VARIABLE, WorkerSpec, run_worker_job
from components.examples import Examples
from components.findings import DataSummary
from components.gate.config import GateConfig
from components.registry.record import ModelProvenance
from components.registry.release import Release
from components.registry.release_files import ASSETS_DIRECTORY
from components.storage.checksums import compute_digest, compute_weights_digest, is_output_complete
from trainer_module.config import TrainingSettings
from trainer_module.postprocessing.label_scores import LABEL_SCORE_DTYPE
from trainer_module.training.context import TrainingJob
from trainer_module.utils import console


class TrainingPlan(BaseModel):
    """The model that a run needs: a trained network, its class names, and a decision policy."""

    training_key: str
    provenance: ModelProvenance  # Its `decision` is set only after training.
    decision_policy: DecisionPolicy

    @property
    def model_id(self) -> str:
        return compute_digest(
            self.provenance.network_id,
            self.provenance.classes_as_met,
            self.provenance.levels,
            self.decision_policy.model_dump(),
        )


def plan_training(
    settings: TrainingSettings, gate: GateConfig, data: DataSummary, champion: Release | None
) -> TrainingPlan:
    """Returns the plan for `settings`, whose weights from Hugging Face must already be pinned to a commit.

    Raises ConfigError if `gate` names a class that `data` lacks.
    """
    # Training depends on the class names only if `train.class_weights` refers to them.
    class_names = data.classes_as_met if settings.train.class_weights not in ({}, "balanced") else []
    training_key = compute_training_key(settings, compute_digest(data.training_digest, class_names))
    if champion and champion.record.origin and champion.record.training_key == training_key:
        # Otherwise each promotion of a warm-started model would cause another training, starting from that model.
        network_id = champion.record.origin.network_id
    elif champion and settings.train.warm_start:
        network_id = compute_digest(training_key, champion.record.model_id)
    else:
        network_id = training_key
    provenance = ModelProvenance(
        network_id=network_id,
        training_digest=data.training_digest,
        classes_as_met=data.classes_as_met,
        levels=data.levels,
        own_parts=compute_user_code_digest(settings),
    )
    decision_policy = DecisionPolicy.from_gate_config(gate, settings.train, data)
    return TrainingPlan(training_key=training_key, provenance=provenance, decision_policy=decision_policy)


def build_training_job(
    settings: TrainingSettings,
    examples: Examples,
    transform_directory: Path,
    checkpoint_directory: Path,
    cache_directory: Path | None = None,
) -> TrainingJob:
    """Returns a job that reads the train and validation splits. It caches frozen features in `cache_directory`."""
    return TrainingJob(
        settings,
        examples.summary().classes,
        partial(examples.batches, "train"),
        partial(examples.batches, "validation"),
        str(transform_directory),
        checkpoint_directory,
        get_feature_cache_prefix(settings, cache_directory),
        examples.columns("train", "group")["group"].to_numpy(),
    )


def build_candidate(
    plan: TrainingPlan,
    job: TrainingJob,
    examples: Examples,
    champion: Release | None,
    output_model: TrainedModel,
    log_directory: Path,
    beam_args: list[str],
) -> None:
    """Writes the planned model to `output_model`.

    The network is copied from the champion or an earlier candidate if either has it, and is otherwise trained by `job`.
    """
    # Only a run that misses the cache needs to import Keras.
    from trainer_module.export.saved_model import relabel_saved_model
    from trainer_module.fit import fit_model

    match = find_trained_network(plan.provenance.network_id, champion, output_model.directory.parent)
    if match:
        source_model, source_provenance = match
        shutil.copytree(
            source_model.saved_model, output_model.saved_model, ignore=shutil.ignore_patterns(ASSETS_DIRECTORY)
        )
        class_renames = dict(zip(source_provenance.classes_as_met, plan.provenance.classes_as_met, strict=True))
        summary = source_model.read_training_summary()
        summary = summary.model_copy(update={"classes": [class_renames[name] for name in summary.classes]})
        learned_ids = source_model.read_learned_ids()
        held_out = source_model.read_held_out()
        if isinstance(source_model, TrainedModel):
            label_scores = source_model.read_label_scores()
        else:
            label_scores = np.zeros(0, LABEL_SCORE_DTYPE)
        console.print_message("  This network has been trained before, and is reused.")
    else:
        base_model = champion if job.settings.train.warm_start else None
        precompute_features(job, examples, beam_args)
        warm_start_directory = base_model.directory if base_model else None
        _train_on_workers(job, examples, warm_start_directory)
        summary, held_out, label_scores = fit_model(job, output_model.saved_model, log_directory, warm_start_directory)
        learned_ids = examples.ids("train", "validation")
        if base_model:
            learned_ids = np.concatenate([learned_ids, base_model.read_learned_ids()])

    decision = plan.decision_policy.tune_class_weights(summary.classes, held_out)
    relabel_saved_model(output_model.saved_model, summary.classes, decision)
    provenance = plan.provenance.model_copy(update={"decision": decision})
    output_model.save_results(summary, provenance, learned_ids, held_out, label_scores)


def _train_on_workers(job: TrainingJob, examples: Examples, warm_start_directory: Path | None) -> None:
    """On Kubeflow, has `train.workers` pods write the final checkpoints, from which `fit_model` then continues."""
    worker_count = job.settings.train.workers
    if worker_count == 1 or POD_NAME_VARIABLE not in os.environ:
        return
    spec = WorkerSpec(
        settings=job.settings,
        examples_directory=examples.folder,
        transform_directory=Path(str(job.transform_directory)),
        checkpoint_directory=job.checkpoint_directory,
        cache_directory=job.feature_cache.parent if job.feature_cache else None,
        warm_start_directory=warm_start_directory,
    )
    run_worker_job(spec.build_command(), worker_count)


def find_trained_network(
    network_id: str, champion: Release | None, models_directory: Path
) -> tuple[Release | TrainedModel, ModelProvenance] | None:
    """Returns a model that has the network `network_id`, with its provenance.

    The champion's weights take precedence. A candidate in `models_directory` with the same weights is preferred to
    the release, because it also has label scores.
    """
    matches = []
    for directory in sorted(models_directory.glob("*")):
        model = TrainedModel(directory)
        if model.has_provenance and is_output_complete(directory):
            provenance = model.read_provenance()
            if provenance.network_id == network_id:
                matches.append((model, provenance))

    if champion and champion.record.origin and champion.record.origin.network_id == network_id:
        champion_digest = compute_weights_digest(champion.saved_model)
        for model, provenance in matches:
            if compute_weights_digest(model.saved_model) == champion_digest:
                return model, provenance
        return champion, champion.record.origin
    return matches[0] if matches else None
