"""The base class of model configs. Subclasses import Keras inside `build_model`, so loading a config stays fast."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from trainer_module.input.config import Normalization, PreprocessConfig
from trainer_module.utils.base_config import TaggedConfig

if TYPE_CHECKING:
    import keras


@dataclass(frozen=True)
class ModelInputSpec:
    """The properties of the dataset that building a model may depend on."""

    input_shape: tuple[int, int, int]  # Height, width and channels.
    class_count: int
    load_sample: Callable[[], Any]  # Returns a batch of preprocessed training images.


class BaseModelConfig(TaggedConfig):
    """The `model` section. A subclass adds its keys, implements `build_model`, and is listed in MODELS."""

    def build_model(self, input_spec: ModelInputSpec) -> "keras.Model":
        """Returns a model from preprocessed images to logits."""
        raise NotImplementedError

    @property
    def normalization(self) -> Normalization | None:
        """The normalization that the pretrained weights require, or None to use the training split's statistics."""
        return None

    @property
    def starting_weights(self) -> str | None:
        """The file or Hugging Face repository of the pretrained weights, or None for random initialization."""
        return None

    @property
    def modules(self) -> list[str]:
        """The names of the modules that build this model. The training key includes their code."""
        return [type(self).__module__, *self.user_modules]

    @property
    def user_modules(self) -> list[str]:
        """The subset of `modules` that the user provides."""
        return []

    def find_image_size(self) -> int | list[int] | None:
        """Returns the default of `preprocess.size` that the pretrained weights declare, if any."""
        return None

    def pin_weights(self) -> Self:
        """Returns a copy in which any weights from Hugging Face name an exact commit."""
        return self

    def validate_input(self, preprocess: PreprocessConfig) -> None:
        """Raises ValueError if the model does not support the image shape that `preprocess` produces."""
