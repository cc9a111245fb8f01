"""The gate's results. Release records store them, so fields may be added but not renamed or changed."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

# The gate returns `passed`. The status becomes `promoted` once the candidate is published.
Status = Literal["passed", "promoted", "rejected", "inconclusive", "held", "unchanged", "data_refused"]


class ClassMetrics(BaseModel):
    name: str
    images: int  # The support: the number of images with this label.
    precision: float | None  # None if the class is never predicted.
    recall: float | None  # None if `images` is 0, as is `f1`.
    f1: float | None


class GroupMetrics(BaseModel):
    """The accuracy and mean confidence on a subset of the images, such as a slice or a confidence bin."""

    name: str
    images: int
    accuracy: float
    confidence: float


class Metrics(BaseModel):
    """A model's metrics on the test images that neither model was trained on, in which duplicates share one weight."""

    images: int
    accuracy: float | None  # None if `images` is 0.
    classes: list[ClassMetrics]
    slices: list[GroupMetrics]
    calibration: list[GroupMetrics]  # By confidence bin.
    calibration_error: float  # The expected calibration error (ECE).
    confusion: list[tuple[str, str, int]]  # The nonzero cells, as label, predicted label and count.
    coverage: list[GroupMetrics] = []  # By minimum confidence, which is the entry's `name`.
    unfamiliar_share: float | None = None  # The fraction of images flagged as out-of-distribution.
    latency_ms: float = 0
    size_mb: float = 0


class Comparison(BaseModel):
    """The two models' scores on the same images, with a paired test of the candidate's gain."""

    name: str
    images: int
    candidate: float
    champion: float
    low: float  # `low` and `high` bound the confidence interval of the gain.
    high: float
    p_better: float  # The one-sided p-value for a gain above 0.
    metric: str = "accuracy"
    group_count: int | None = None  # Related images form a group, which is one independent sample.


class Verdict(BaseModel):
    """The gate's decision on one candidate, with its reasons and the statistics behind it."""

    model_config = ConfigDict(frozen=True)

    status: Status
    reasons: list[str]
    overall: Comparison | None = None  # On the classes that both models have.
    groups: list[Comparison] = []  # One for each class and each slice.
    recent: Comparison | None = None  # On the newest test images. None if they all arrived together.
    left_out: int = 0  # The number of test images excluded because either model was trained on them.
    group_count: int | None = None  # The number of groups among the usable test images.
    champion_accuracy: float | None = None  # On the same images as the candidate's metrics.
    images_needed: int | None = None  # The approximate test set size that would detect a gain of one point.
    smallest_gain: float | None = None  # The minimum detectable effect on this test set.
    metric: str = "accuracy"
    score: float | None = None  # The candidate's value of `metric`.
    standard: str | None = None  # The criterion that applied: better, no-worse, not-worse, new-classes or floor.
    brier: Comparison | None = None  # The gain is the decrease in the Brier score.
    try_number: int | None = None  # The number of comparisons with this champion, including this one.
    # The candidate's Brier score minus that of the best release. None if the candidate becomes the best release.
    shortfall: float | None = None
    renamed: dict[str, str] = {}  # The current name of each champion class that has been renamed or merged.
    holds: list[str] = []  # The kinds of finding that hold the candidate, even if it is rejected as well.
    confounders: list[str] = []  # Those that hold the candidate or were accepted before. A release accepts them all.


class Evaluation(BaseModel):
    metrics: Metrics
    verdict: Verdict
    champion_version: int | None
    champion_id: str | None = None
    champion_released: datetime | None = None
    challengers: int  # The number of candidates compared with that champion, including this one.
