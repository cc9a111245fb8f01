"""A user-defined Keras model, built by the function that `model.builder` names."""

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from trainer_module.errors import ConfigError
from trainer_module.models.base import BaseModelConfig, ModelInputSpec
from trainer_module.utils.base_config import ImportPath

if TYPE_CHECKING:
    import keras


class CustomModelConfig(BaseModelConfig):
    """`builder` takes the input shape and the class count, and returns a model from images to logits."""

    builder: ImportPath | None = None

    @model_validator(mode="after")
    def _require_builder(self) -> Self:
        if not self.builder:
            raise ValueError("kind custom needs builder, as module:function")
        return self

    @property
    def user_modules(self) -> list[str]:
        return [str(self.builder).partition(":")[0]]

    def pin_weights(self) -> Self:
        # The builder's module may extend sys.path on import, and the training key needs that to resolve its imports.
        self._import_builder()
        return self

    def _import_builder(self) -> Callable[..., "keras.Model"]:
        try:
            return pkgutil.resolve_name(str(self.builder))
        except (ImportError, AttributeError) as error:
            raise ConfigError(f"model.builder: cannot import {self.builder}: {error}") from error

    def build_model(self, input_spec: ModelInputSpec) -> "keras.Model":
        """Calls the builder. Raises ConfigError unless its model outputs one logit per class."""
        import numpy as np

        class_count = input_spec.class_count
        model = self._import_builder()(input_spec.input_shape, class_count)
        outputs = np.asarray(model(input_spec.load_sample()[:4]), np.float32)
        if outputs.shape[1:] != (class_count,):
            raise ConfigError(
                f"model.builder: {self.builder} must output {class_count} logits, not shape {outputs.shape[1:]}."
            )
        if outputs.min() >= 0 and np.allclose(outputs.sum(1), 1, atol=1e-2):
            raise ConfigError(
                f"model.builder: {self.builder} must output logits, not probabilities.",
                remedy="Remove its last softmax: the export adds one.",
            )
        return model
