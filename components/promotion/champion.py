"""The champion's side of an evaluation: its release, its predictions, and the earlier attempts against it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from components.data.validation.arrivals import PendingArrivals, sample_new_examples
from components.examples import Examples
from components.findings import DataSummary
from components.gate.evaluation import ChampionBaseline
from components.promotion.attempt_store import AttemptStore
from components.promotion.attempts import FAILED_STATUSES, Attempt, PriorAttempts
from components.registry.release import Release
from components.scoring.prediction_table import PredictionTable
from trainer_module.errors import CorruptDataError
from trainer_module.utils import console


@dataclass(frozen=True)
class ChampionContext:
    """Evaluator's inputs that describe the champion. The gate is below the registry, so it gets `build_baseline()`."""

    champion: Release | None
    predictions: PredictionTable | None  # On the test split. None if there is no champion, or it is the candidate.
    # Its predictions on the training and validation images added since its release.
    new_example_predictions: PredictionTable | None
    pending_arrivals: PendingArrivals
    prior_attempts: PriorAttempts
    attempt_store: AttemptStore  # Has the full attempt for each summary in `prior_attempts`.

    def load_reusable_attempts(self, model_id: str, gate_key: str) -> Iterator[Attempt]:
        """Lazily loads the prior attempts whose verdicts apply to `model_id` and `gate_key`. Skips corrupt ones."""
        for summary in self.prior_attempts.attempts:
            is_match = summary.record.model_id == model_id and summary.gate_key == gate_key
            if is_match and summary.status in ("unchanged", *FAILED_STATUSES):
                try:
                    yield self.attempt_store.load_attempt(summary.run_id)
                except CorruptDataError as error:
                    console.print_message(f"Warning: {error}")

    def build_baseline(self, data_summary: DataSummary) -> ChampionBaseline | None:
        """Returns the gate's view of the champion, or None if there are no champion predictions to compare with."""
        if not (self.champion and self.predictions):
            return None
        return ChampionBaseline(
            predictions=self.predictions,
            release_class_metrics=self.champion.record.evaluation.metrics.classes,
            class_renames=data_summary.renamed,
            new_example_predictions=self.new_example_predictions,
        )


def sample_examples_since_release(champion: Release, examples: Examples, pending: PendingArrivals) -> pd.DataFrame:
    """Returns a sample of the training and validation images that the champion was not trained on."""
    learned_ids = champion.read_learned_ids()
    label_snapshot = champion.read_label_snapshot()
    if label_snapshot:
        # Duplicates and re-encoded copies have the same id in the stored column `picture`.
        learned_rows = label_snapshot.rows[label_snapshot.rows["id"].isin(learned_ids)]
        learned_ids = np.union1d(learned_ids, learned_rows["picture"])
    new_examples = sample_new_examples(examples, learned_ids, pending)
    # Training images are stored rescaled by the current intensity ranges, so a champion with others cannot score them.
    if champion.get_intensity_ranges() != examples.summary().levels:
        return new_examples[:0]
    return new_examples
