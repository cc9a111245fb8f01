"""A wide, shallow residual network that minimizes time to accuracy, based on ideas from Jordan's airbench."""

from typing import TYPE_CHECKING, Self

from pydantic import Field, PositiveInt, model_validator

from trainer_module.models.base import BaseModelConfig, ModelInputSpec

if TYPE_CHECKING:
    import keras


_LOGIT_SCALE = 1 / 8
_REFERENCE_IMAGE_SIZE = 32
_MAX_UNPOOLED_SIZE = 4


class FastNetConfig(BaseModelConfig):
    widths: list[PositiveInt] = Field([64, 128, 128], min_length=1)  # The channel count of each stage.
    blocks: list[int] = [0, 0, 1]  # The number of residual layers in each stage.
    stride: int = Field(2, ge=1, le=2)  # The first layer's stride at _REFERENCE_IMAGE_SIZE.

    @model_validator(mode="after")
    def _validate_blocks(self) -> Self:
        if len(self.blocks) != len(self.widths) or min(self.blocks) < 0:
            raise ValueError(f"blocks {self.blocks} needs one count, 0 or more, for each entry of widths {self.widths}")
        return self

    def build_model(self, input_spec: ModelInputSpec) -> "keras.Model":
        import keras

        from trainer_module.models.fastnet_layers import apply_activation, apply_identity_conv, apply_whitening
        from trainer_module.models.layers import build_classifier

        image = keras.Input(input_spec.input_shape)
        # The stride is proportional to the image size, so the cost of the later layers is almost independent of it.
        stride = max(1, round(self.stride * min(input_spec.input_shape[:2]) / _REFERENCE_IMAGE_SIZE))
        x = apply_whitening(image, input_spec.load_sample(), patch_size=max(2, stride), stride=stride)
        x = keras.layers.ReLU()(x)
        for width, block_count in zip(self.widths, self.blocks, strict=True):
            x = apply_identity_conv(x, width)
            if min(x.shape[1:3]) > _MAX_UNPOOLED_SIZE:
                x = keras.layers.MaxPooling2D(2)(x)
            x = apply_activation(x)
            for _ in range(block_count):
                x = x + apply_activation(apply_identity_conv(x, width))
        features = keras.layers.GlobalMaxPooling2D()(x)
        return build_classifier(image, keras.layers.Rescaling(_LOGIT_SCALE)(features), input_spec.class_count)
