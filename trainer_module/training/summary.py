"""The training summary that is stored with a model and in its release record. Imports no TensorFlow."""

from pydantic import BaseModel

AUGMENTATION_FILE_NAME = "augmentation.npy"


class EpochSummary(BaseModel):
    """The metrics of one epoch. `loss` and `accuracy` are averages over its training batches."""

    phase: int  # The phase's index, from 0.
    learning_rate: float  # Read from the optimizer, for the epoch's first batch.
    loss: float
    accuracy: float
    validation_loss: float
    validation_accuracy: float
    seconds: float
    images: int = 0  # The number of images trained on. The earliest release records omit it.


class TrainingSummary(BaseModel):
    """The history of all phases, and the validation metrics of the final weights before calibration."""

    classes: list[str]
    history: list[EpochSummary]
    validation_accuracy: float
    validation_loss: float
    temperature: float
    calibration_images: int | None = None  # 0 means that there were too few to fit the temperature.
    parameters: int
    precision: str
    images_per_second: float
    pretrained: str | None = None  # The initial weights: a file, or a Hugging Face repository and commit.
