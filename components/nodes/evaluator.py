"""Evaluator: runs the gate on the candidate's predictions, and prepares the files of its release."""

import json
from pathlib import Path

from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types import standard_artifacts

from components.candidate.search.choice_store import ChosenRecipe
from components.data.splitting.ledger import Ledger
from components.examples import Examples
from components.findings import DataSummary
from components.nodes.artifacts import (
    BLESSED_FILE_NAME,
    BLESSED_KEY,
    EVALUATION_URI_KEY,
    NOT_BLESSED_FILE_NAME,
    TRAINING_KEY_KEY,
    DataBlessing,
    Predictions,
    PriorAttemptsArtifact,
    Recipe,
    SplitLedger,
    get_schema_file,
    get_statistics_file,
    load_champion,
    load_pending_arrivals,
    load_predictions,
    load_trained_model,
)
from components.nodes.drivers import RunIdDriver, reset_output_directory
from components.promotion.attempt_store import AttemptStore
from components.promotion.attempts import PriorAttempts
from components.promotion.champion import ChampionContext
from components.promotion.evaluation import Candidate, evaluate_candidate
from components.scoring.prediction_table import PredictionTable
from components.storage.workspace import Workspace


@component
def Evaluator(
    examples: InputArtifact[standard_artifacts.Examples],
    model: InputArtifact[standard_artifacts.Model],
    predictions: InputArtifact[Predictions],
    champion: InputArtifact[standard_artifacts.Model],
    champion_predictions: InputArtifact[Predictions],
    champion_arrivals: InputArtifact[Predictions],
    data_blessing: InputArtifact[DataBlessing],
    prior_attempts: InputArtifact[PriorAttemptsArtifact],
    ledger: InputArtifact[SplitLedger],
    schema: InputArtifact[standard_artifacts.Schema],
    statistics: InputArtifact[standard_artifacts.ExampleStatistics],
    evaluation: OutputArtifact[standard_artifacts.ModelEvaluation],
    blessing: OutputArtifact[standard_artifacts.ModelBlessing],
    recorded_config: Parameter[str],
    beam_args: Parameter[str],
    run_id: Parameter[str],
    workspace_directory: Parameter[str],
    recipe: InputArtifact[Recipe] = None,
) -> None:
    """Writes TFMA's metrics, the release assets and the attempt to `evaluation`, and the decision to `blessing`.

    `blessing` has the property `passed` if the candidate passed the gate, and also `blessed` unless it is held.
    `recorded_config` is the config that a release record stores, as JSON. The settings in `recipe` replace its own.
    """
    chosen_recipe = ChosenRecipe.load(Path(recipe.uri)) if recipe else None
    candidate = Candidate(
        run_id=run_id,
        config=json.loads(recorded_config) | (chosen_recipe.settings.dump_training_settings() if chosen_recipe else {}),
        recipe_choice=chosen_recipe.choice if chosen_recipe else None,
        model=load_trained_model(model),
        training_key=model.get_string_custom_property(TRAINING_KEY_KEY),
        predictions=PredictionTable(Path(predictions.uri)),
        examples=Examples(examples.uri),
        data_summary=DataSummary.load(Path(data_blessing.uri)),
        ledger=Ledger(Path(ledger.uri)),
        schema_file=get_schema_file(schema),
        statistics_file=get_statistics_file(statistics, "train"),
    )
    champion_context = ChampionContext(
        load_champion(champion),
        load_predictions(champion_predictions),
        load_predictions(champion_arrivals),
        load_pending_arrivals(prior_attempts),
        PriorAttempts.load(Path(prior_attempts.uri)),
        AttemptStore(Workspace(Path(workspace_directory))),
    )
    evaluation_directory = reset_output_directory(evaluation)
    attempt = evaluate_candidate(candidate, champion_context, evaluation_directory, json.loads(beam_args))
    attempt.save(evaluation_directory)

    is_blessed = attempt.status == "passed"
    marker_name = BLESSED_FILE_NAME if is_blessed else NOT_BLESSED_FILE_NAME
    (reset_output_directory(blessing) / marker_name).touch()
    blessing.set_int_custom_property(BLESSED_KEY, int(is_blessed))
    blessing.set_int_custom_property("passed", int(attempt.status in ("passed", "held")))
    blessing.set_string_custom_property(EVALUATION_URI_KEY, evaluation.uri)


Evaluator.DRIVER_CLASS = RunIdDriver
