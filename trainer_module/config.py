"""The `train` config section, and the settings that determine a trained model. Does not import TensorFlow."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from trainer_module.errors import ConfigError
from trainer_module.input.config import AugmentConfig, PreprocessConfig
from trainer_module.models.registry import ModelConfig, parse_model_config
from trainer_module.schedules import DEFAULT_SCHEDULE, ScheduleConfig
from trainer_module.utils.base_config import BaseConfig, Fraction

MAX_BALANCED_CLASS_RATIO = 5
MIN_CALIBRATION_IMAGES = 30
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600}


def is_unbalanced(class_sizes: Iterable[int]) -> bool:
    """Returns whether the largest class exceeds MAX_BALANCED_CLASS_RATIO times the smallest non-empty class."""
    nonzero_sizes = [size for size in class_sizes if size]
    return max(nonzero_sizes, default=0) > MAX_BALANCED_CLASS_RATIO * min(nonzero_sizes, default=0)


def compute_class_weights(
    class_weights: str | dict[str, float], classes: Sequence[str], class_sizes: Iterable[int]
) -> list[float]:
    """Returns the loss weight of each of `classes`.

    Args:
        class_weights: The value of `train.class_weights`: "balanced", or weights by class name, which default to 1.
        classes: The class names, in label order.
        class_sizes: The number of training images in each class.

    Raises:
        ConfigError: `class_weights` names a class that is not in `classes`.
    """
    if isinstance(class_weights, str):
        image_counts = list(class_sizes)
        mean_count = sum(image_counts) / len(classes)
        return [mean_count / image_count for image_count in image_counts]
    unknown_classes = class_weights.keys() - set(classes)
    if unknown_classes:
        raise ConfigError(
            f"train.class_weights: there is no class {min(unknown_classes)!r}. The classes are {classes}."
        )
    return [class_weights.get(class_name, 1) for class_name in classes]


class OptimizerConfig(BaseConfig):
    """The `train.optimizer` section."""

    kind: Literal["sgd", "adam", "adamw", "rmsprop", "adagrad", "adadelta", "muon"] = "sgd"
    momentum: float = Field(0.9, ge=0, lt=1)
    nesterov: bool = False


class PhaseConfig(BaseConfig):
    """One training phase: which layers train, for how many epochs, and at what learning rate."""

    epochs: PositiveInt = 30
    learning_rate: PositiveFloat = 0.1
    schedule: ScheduleConfig = DEFAULT_SCHEDULE
    trainable: str = "all"

    @model_validator(mode="after")
    def _validate_warmup(self) -> Self:
        if self.schedule.warmup_epochs >= self.epochs:
            raise ValueError(f"schedule.warmup_epochs must be less than epochs ({self.epochs})")
        return self


def _parse_duration(duration: Any) -> Any:
    """Converts a string such as 90s, 10m or 1.5h to seconds. Any other value is left for pydantic to validate."""
    if not isinstance(duration, str):
        return duration
    match = re.fullmatch(r"(?P<amount>\d+\.?\d*) *(?P<unit>[smh])", duration)
    return float(match["amount"]) * _SECONDS_PER_UNIT[match["unit"]] if match else duration


Duration = Annotated[PositiveFloat, BeforeValidator(_parse_duration)]  # In seconds.


class TrainConfig(PhaseConfig):
    """The `train` section: the last phase, the phases before it, and the settings common to all phases."""

    pre_phases: list[PhaseConfig] = []
    batch_size: PositiveInt = 128
    optimizer: OptimizerConfig = OptimizerConfig()
    weight_decay: NonNegativeFloat = 1e-4
    label_smoothing: float = Field(0, ge=0, lt=1)
    class_weights: Literal["balanced"] | dict[str, PositiveFloat] = {}
    balanced_sampling: Fraction = 0
    early_stopping: PositiveInt | None = None
    time_limit: Duration | None = None
    warm_start: bool = False
    cache_frozen: bool = True
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    devices: list[str] = []
    workers: PositiveInt = 1

    @model_validator(mode="after")
    def _validate_workers(self) -> Self:
        if self.workers > 1 and (self.time_limit or self.devices):
            raise ValueError("workers cannot be combined with time_limit or devices")
        if self.workers > 1 and self.batch_size % self.workers:
            raise ValueError(f"batch_size ({self.batch_size}) must be a multiple of workers ({self.workers})")
        return self

    @property
    def phases(self) -> list[PhaseConfig]:
        """Every phase, in training order."""
        return [*self.pre_phases, self]


class TrainingSettings(BaseConfig):
    """The config keys that affect the trained model."""

    seed: int = Field(0, ge=0, lt=2**31)
    preprocess: PreprocessConfig = PreprocessConfig()
    model: ModelConfig = parse_model_config({})
    train: TrainConfig = TrainConfig()

    def dump_training_settings(self) -> dict[str, Any]:
        """Returns this class's fields as JSON values, without the fields that a subclass adds."""
        return self.model_dump(mode="json", include=set(TrainingSettings.model_fields))

    def uses_frozen_features(self, phase: PhaseConfig) -> bool:
        """Returns whether `phase` trains on features that are computed once. `preprocess.augment` needs the pixels."""
        needs_pixels = phase is self.train and self.preprocess.augment != AugmentConfig()
        return phase.trainable == "head" and self.train.cache_frozen and not needs_pixels

    def pin_weights(self) -> Self:
        """Returns a copy in which any weights from Hugging Face name an exact commit."""
        return self.model_copy(update={"model": self.model.pin_weights()})

    @model_validator(mode="after")
    def _validate_model_input(self) -> Self:
        self.model.validate_input(self.preprocess)
        return self
