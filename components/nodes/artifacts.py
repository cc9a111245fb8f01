"""The pipeline's artifact types, the keys of their custom properties, and the functions that open them."""

from pathlib import Path

from tfx.components.schema_gen.executor import DEFAULT_FILE_NAME as SCHEMA_FILE_NAME
from tfx.components.statistics_gen.executor import DEFAULT_FILE_NAME as STATISTICS_FILE_NAME
from tfx.types import Artifact

from components.candidate.trained_model import SERVING_FORMAT, TrainedModel
from components.data.validation.arrivals import ARRIVALS_FILE_NAME, PendingArrivals
from components.registry.release import Release
from components.scoring.prediction_table import PredictionTable

ArtifactDict = dict[str, list[Artifact]]

# Custom properties that one node sets and another reads.
MODEL_ID_KEY = "model_id"
TRAINING_KEY_KEY = "training_key"
RELEASE_VERSION_KEY = "release_version"
TRAINING_DIGEST_KEY = "training_digest"
TEST_DIGEST_KEY = "test_digest"
BLESSED_KEY = "blessed"
EVALUATION_URI_KEY = "evaluation"
SERVING_VERSION_KEY = "serving_version"

# TFX's Evaluator writes one of these marker files to a ModelBlessing artifact.
BLESSED_FILE_NAME = "BLESSED"
NOT_BLESSED_FILE_NAME = "NOT_BLESSED"


class Images(Artifact):
    """Every image of the data source, decoded and measured, in shards."""

    TYPE_NAME = "visiongate.Images"


class SplitLedger(Artifact):
    """A snapshot of the ledger: the identity and the assigned split of each image."""

    TYPE_NAME = "visiongate.SplitLedger"


class DataBlessing(Artifact):
    """All findings on data that has passed validation."""

    TYPE_NAME = "visiongate.DataBlessing"


class PriorAttemptsArtifact(Artifact):
    """The earlier attempts against the current champion, and the batches of images that they saw."""

    TYPE_NAME = "visiongate.Rivals"  # Existing metadata stores contain this name.


class Recipe(Artifact):
    """The settings that `recipe: auto` stands for in a run, and the evidence for them."""

    TYPE_NAME = "visiongate.Recipe"


class Predictions(Artifact):
    """A Parquet table with one model's prediction for each image."""

    TYPE_NAME = "visiongate.Predictions"


class SuspectLabels(Artifact):
    """The labels that the candidate's predictions contradict."""

    TYPE_NAME = "visiongate.SuspectLabels"


class Figures(Artifact):
    """The plots and sample images of one evaluation."""

    TYPE_NAME = "visiongate.Figures"


class RunReport(Artifact):
    """The run's HTML report."""

    TYPE_NAME = "visiongate.RunReport"


def load_champion(model: Artifact) -> Release | None:
    """Opens Champion's `model` output. Returns None if no release is serving."""
    version = model.get_int_custom_property(RELEASE_VERSION_KEY)
    return Release(Path(model.uri, SERVING_FORMAT), version) if version else None


def load_trained_model(model: Artifact) -> TrainedModel:
    """Opens Trainer's `model` output."""
    return TrainedModel(Path(model.uri), model.get_string_custom_property(MODEL_ID_KEY))


def load_predictions(predictions: Artifact) -> PredictionTable | None:
    """Opens one of Scorer's champion outputs. Returns None if there is no champion, or it is the candidate."""
    table = PredictionTable(Path(predictions.uri))
    return table if table.exists else None


def load_pending_arrivals(prior_attempts: Artifact) -> PendingArrivals:
    """Reads the arrivals in Champion's `rivals` output."""
    return PendingArrivals.from_bytes(Path(prior_attempts.uri, ARRIVALS_FILE_NAME).read_bytes())


def get_statistics_file(statistics: Artifact, split: str) -> Path:
    return Path(statistics.uri, f"Split-{split}", STATISTICS_FILE_NAME)


def get_schema_file(schema: Artifact) -> Path:
    return Path(schema.uri, SCHEMA_FILE_NAME)
