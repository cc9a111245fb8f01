"""The CIFAR ResNet of He et al. (2015), with parameter-free shortcuts."""

from typing import TYPE_CHECKING

from pydantic import field_validator

from trainer_module.models.base import BaseModelConfig, ModelInputSpec

if TYPE_CHECKING:
    import keras


class ResNetConfig(BaseModelConfig):
    depth: int = 20  # 6n+2, for n residual blocks in each of the three stages.

    @field_validator("depth")
    @classmethod
    def _validate_depth(cls, depth: int) -> int:
        if depth < 8 or depth % 6 != 2:
            nearest_depth = max(8, round((depth - 2) / 6) * 6 + 2)
            raise ValueError(f"must be 6n+2; the nearest valid depth is {nearest_depth}")
        return depth

    def build_model(self, input_spec: ModelInputSpec) -> "keras.Model":
        import keras

        from trainer_module.models.layers import apply_conv, apply_norm_relu, build_classifier

        image = keras.Input(input_spec.input_shape)
        x = apply_norm_relu(apply_conv(image, 16))
        for filters in (16, 32, 64):
            for _ in range((self.depth - 2) // 6):
                x = _apply_residual_block(x, filters)
        return build_classifier(image, keras.layers.GlobalAveragePooling2D()(x), input_spec.class_count)


def _apply_residual_block(x: "keras.KerasTensor", filters: int) -> "keras.KerasTensor":
    """Applies two 3x3 convolutions and a shortcut. A block that adds channels also halves the resolution."""
    import keras

    from trainer_module.models.layers import BatchNorm, apply_conv, apply_norm_relu

    added_channels = filters - x.shape[-1]
    output_norm = BatchNorm()  # Creation order determines the layer names, which `train.trainable` can refer to.
    residual = apply_norm_relu(apply_conv(x, filters, stride=2 if added_channels else 1))
    residual = output_norm(apply_conv(residual, filters))
    shortcut = x
    if added_channels:
        shortcut = keras.layers.MaxPooling2D(1, 2)(shortcut)
        shortcut = keras.ops.pad(shortcut, [(0, 0), (0, 0), (0, 0), (0, added_channels)])
    return keras.layers.ReLU()(shortcut + residual)
