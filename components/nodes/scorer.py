"""Scorer: computes the candidate's and the champion's prediction for every test image."""

import json
from pathlib import Path

from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.orchestration.portable.data_types import ExecutionInfo
from tfx.proto.orchestration.driver_output_pb2 import DriverOutput
from tfx.types import Artifact, standard_artifacts

from components.candidate.trained_model import TrainedModel
from components.examples import Examples
from components.nodes.artifacts import (
    TEST_DIGEST_KEY,
    Predictions,
    PriorAttemptsArtifact,
    load_champion,
    load_pending_arrivals,
    load_trained_model,
)
from components.nodes.drivers import EMPTY_OUTPUT_NAME, Driver, build_driver_output, build_if_missing
from components.promotion.champion import sample_examples_since_release
from components.registry.release import Release
from components.scoring.batch_scoring import ScorableModel, cache_loaded_models, score_rows, score_test_split
from components.scoring.prediction_table import PredictionTable
from components.storage.checksums import compute_digest, compute_weights_digest
from components.storage.code_digest import compute_code_digest


@component
def Scorer(
    examples: InputArtifact[standard_artifacts.Examples],
    model: InputArtifact[standard_artifacts.Model],
    champion: InputArtifact[standard_artifacts.Model],
    prior_attempts: InputArtifact[PriorAttemptsArtifact],
    predictions: OutputArtifact[Predictions],
    champion_predictions: OutputArtifact[Predictions],
    champion_arrivals: OutputArtifact[Predictions],
    cache_directory: Parameter[str],
    beam_args: Parameter[str],
) -> None:
    """Scores each model on the test split, unless its predictions already exist.

    `champion_arrivals` gets the champion's predictions for a sample of the training and validation images that were
    added since its release. Both champion outputs are empty if there is no champion, or it is the candidate.
    """
    dataset = Examples(examples.uri)
    candidate, baseline = _select_models(model, champion)

    def score_test_images(scored_model: ScorableModel | None, output: Predictions) -> None:
        if scored_model:
            table = PredictionTable(Path(output.uri))
            score_test_split(scored_model, dataset, table, Path(cache_directory), json.loads(beam_args))

    def score_new_images() -> None:
        if baseline:
            rows = sample_examples_since_release(baseline, dataset, load_pending_arrivals(prior_attempts))
            table = PredictionTable(Path(champion_arrivals.uri))
            score_rows(baseline, dataset, rows, table, Path(cache_directory), json.loads(beam_args))

    # Separate blocks keep only one model in memory at a time.
    with cache_loaded_models():
        build_if_missing([predictions], lambda: score_test_images(candidate, predictions))
    with cache_loaded_models():
        build_if_missing([champion_predictions], lambda: score_test_images(baseline, champion_predictions))
        build_if_missing([champion_arrivals], score_new_images)


def _select_models(model: Artifact, champion: Artifact) -> tuple[TrainedModel | Release, Release | None]:
    """Returns the candidate and the release to compare it with. A champion is not compared with itself."""
    trained_model = load_trained_model(model)
    release = load_champion(champion)
    if release and trained_model.is_same_as(release):
        return release, None
    return trained_model, release


def _compute_predictions_key(model: TrainedModel | Release, examples: Artifact) -> str:
    return compute_digest(
        compute_weights_digest(model.saved_model),
        model.get_intensity_ranges(),
        examples.get_string_custom_property(TEST_DIGEST_KEY),
        compute_code_digest(score_test_split.__module__),
    )


class ScorerDriver(Driver):
    """Names each output by a digest of its model and images.

    The candidate's and the champion's test predictions share a parent directory, so a promoted model is not rescored.
    """

    def run(self, execution_info: ExecutionInfo) -> DriverOutput:
        (examples,) = execution_info.input_dict["examples"]
        (model,) = execution_info.input_dict["model"]
        (champion,) = execution_info.input_dict["champion"]
        (prior_attempts,) = execution_info.input_dict["prior_attempts"]
        (predictions,) = execution_info.output_dict["predictions"]
        candidate, baseline = _select_models(model, champion)

        champion_key = EMPTY_OUTPUT_NAME
        new_images_key = EMPTY_OUTPUT_NAME
        if baseline:
            champion_key = _compute_predictions_key(baseline, examples)
            dataset = Examples(examples.uri)
            new_rows = sample_examples_since_release(baseline, dataset, load_pending_arrivals(prior_attempts))
            new_images_key = compute_digest(
                champion_key, examples.uri, dataset.summary().digest, new_rows["id"].tolist()
            )
        output_directories = {
            "predictions": _compute_predictions_key(candidate, examples),
            "champion_predictions": str(Path(predictions.uri).parent / champion_key),
            "champion_arrivals": new_images_key,
        }
        return build_driver_output(execution_info, output_directories)


Scorer.DRIVER_CLASS = ScorerDriver
