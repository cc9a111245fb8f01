"""A multilayer perceptron with dropout."""

from typing import TYPE_CHECKING

from pydantic import Field, PositiveInt

from trainer_module.models.base import BaseModelConfig, ModelInputSpec

if TYPE_CHECKING:
    import keras


class DenseConfig(BaseModelConfig):
    units: list[PositiveInt] = [256, 128]  # The width of each hidden layer.
    dropout: float = Field(0.5, ge=0, lt=1)

    def build_model(self, input_spec: ModelInputSpec) -> "keras.Model":
        import keras

        from trainer_module.models.layers import build_classifier

        image = keras.Input(input_spec.input_shape)
        x = keras.layers.Flatten()(image)
        for unit_count in self.units:
            dropout = keras.layers.Dropout(self.dropout)  # Layers draw their random seeds in creation order.
            x = dropout(keras.layers.Dense(unit_count, activation="relu")(x))
        return build_classifier(image, x, input_spec.class_count)
