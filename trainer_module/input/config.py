"""The `preprocess` config section, and pixel normalization. Imports no TensorFlow."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from trainer_module.utils.base_config import BaseConfig

# Large photos are first downscaled to a short side of about this many pixels, unless the model needs more.
WORKING_SIDE = 256
# An image that is at most this many times larger is kept as it is.
MAX_UNSHRUNK_RATIO = 1.5
# An image with a larger ratio of long side to short side is center-cropped to this ratio.
MAX_ASPECT_RATIO = 16
# The pixel value of the margins that `preprocess.fit: pad` adds.
PADDING_GRAY = 128

_PIXELS_PER_INFERENCE_BATCH = 1 << 18
_MAX_INFERENCE_BATCH_SIZE = 128


_MIN_SIDE = 8
MAX_SIDE = 1024


def _validate_size(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    """Replaces the errors of the union's members with one message."""
    try:
        return handler(value)
    except ValidationError:
        raise ValueError(
            f"must be a number of pixels from {_MIN_SIDE} to {MAX_SIDE}, or [height, width], not {value!r}"
        ) from None


_Side = Annotated[int, Field(ge=_MIN_SIDE, le=MAX_SIDE)]
_Size = Annotated[_Side | tuple[_Side, _Side], WrapValidator(_validate_size)]


class AugmentConfig(BaseConfig):
    """The `preprocess.augment` section. Each number is the largest change in either direction."""

    vertical_flip: bool = False
    rotation_degrees: float = Field(0, ge=0, le=180)
    scale: float = Field(0, ge=0, lt=1)
    brightness: float = Field(0, ge=0, lt=1)
    contrast: float = Field(0, ge=0, lt=1)


class PreprocessConfig(BaseConfig):
    """The `preprocess` section. docs/configuration.md describes each key."""

    size: _Size = 32
    resize: _Side | None = None
    fit: Literal["crop", "squash", "pad"] = "crop"
    pad: NonNegativeInt = 4
    cutout: NonNegativeInt = 0
    flip: bool = True
    average_flips: bool = False
    channels: int = 3
    augment: AugmentConfig = AugmentConfig()

    @property
    def crop_shape(self) -> tuple[int, int]:
        """`size` as height and width."""
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    @property
    def decoded_shape(self) -> tuple[int, int]:
        """The height and width of a decoded image before it is cropped to `size`. Its short side is `resize`."""
        height, width = self.crop_shape
        scale = self.resize / min(height, width) if self.resize else 1
        return round(height * scale), round(width * scale)

    @property
    def serving_mirror_flags(self) -> list[bool]:
        """For each view that a prediction is averaged over, whether it is flipped horizontally."""
        return [False, True] if self.flip and self.average_flips else [False]

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The network's input: height, width and channels."""
        return *self.crop_shape, self.channels

    @model_validator(mode="after")
    def _validate_dimensions(self) -> Self:
        if self.channels not in (1, 3):
            raise ValueError(f"channels must be 1 or 3, not {self.channels}")
        crop_side = min(self.crop_shape)
        decoded_side = min(self.decoded_shape)
        if max(self.crop_shape) > MAX_ASPECT_RATIO * crop_side:
            raise ValueError(f"size {list(self.crop_shape)} must have an aspect ratio of at most {MAX_ASPECT_RATIO}")
        if decoded_side < crop_side:
            raise ValueError(f"resize ({self.resize}) must be at least size ({crop_side})")
        if self.cutout >= crop_side:
            raise ValueError(f"cutout ({self.cutout}) must be less than size ({crop_side})")
        if self.pad >= decoded_side:
            raise ValueError(f"pad ({self.pad}) must be less than the image's side ({decoded_side})")
        return self


class Normalization(BaseConfig):
    """The input that pretrained weights expect: (pixel - mean) / deviation, for RGB values from 0 to 255."""

    mean: tuple[float, float, float]
    deviation: tuple[float, float, float] = (1, 1, 1)
    blue_first: bool = False  # Whether the normalized channels are reordered to BGR.


def get_inference_batch_size(pixel_count: int) -> int:
    """Returns a batch size that keeps a network's activations small, for images of `pixel_count` pixels.

    It is a power of two. Otherwise the last values of a batch can miss the vector instructions, and round differently.
    """
    image_count = max(_PIXELS_PER_INFERENCE_BATCH // pixel_count, 2)  # oneDNN is slow on a single image.
    return min(1 << (image_count - 1).bit_length(), _MAX_INFERENCE_BATCH_SIZE)
