"""The pre-activation bottleneck ResNet of He et al. (2016), which the decay-study recipe uses."""

from typing import TYPE_CHECKING, Self

from pydantic import Field, PositiveInt, model_validator

from trainer_module.models.base import BaseModelConfig, ModelInputSpec

if TYPE_CHECKING:
    import keras


class PreactResNetConfig(BaseModelConfig):
    stages: list[PositiveInt] = Field([9, 9, 9], min_length=1)  # The number of blocks in each stage.
    filters: list[PositiveInt] = [64, 64, 128, 256]  # The channel count of the stem, and then of each stage.

    @model_validator(mode="after")
    def _validate_filters(self) -> Self:
        if len(self.filters) != len(self.stages) + 1 or min(self.filters) < 4:
            raise ValueError(f"filters {self.filters} needs one more entry than stages {self.stages}, each at least 4")
        return self

    def build_model(self, input_spec: ModelInputSpec) -> "keras.Model":
        import keras

        from trainer_module.models.layers import BatchNorm, apply_conv, apply_norm_relu, build_classifier

        image = keras.Input(input_spec.input_shape)
        x = apply_conv(BatchNorm()(image), self.filters[0])
        for stage_index, (block_count, filters) in enumerate(zip(self.stages, self.filters[1:], strict=True)):
            for block_index in range(block_count):
                stride = 2 if stage_index > 0 and block_index == 0 else 1
                preactivation = apply_norm_relu(x)
                residual = apply_conv(preactivation, filters // 4, kernel_size=1)
                residual = apply_conv(apply_norm_relu(residual), filters // 4, kernel_size=3, stride=stride)
                residual = apply_conv(apply_norm_relu(residual), filters, kernel_size=1)
                shortcut = apply_conv(preactivation, filters, kernel_size=1, stride=stride) if block_index == 0 else x
                x = residual + shortcut
        features = keras.layers.GlobalAveragePooling2D()(apply_norm_relu(x))
        return build_classifier(image, features, input_spec.class_count)
