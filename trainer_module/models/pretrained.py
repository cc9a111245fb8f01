"""Transfer learning: a pretrained backbone from BACKBONES, with a new linear classifier."""

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainer_module.errors import ConfigError, VisiongateError, summarize_exception
from trainer_module.input.config import Normalization, PreprocessConfig
from trainer_module.models.backbones import BACKBONES, Backbone, find_backbone_kind, is_weights_file
from trainer_module.models.base import BaseModelConfig, ModelInputSpec
from trainer_module.models.hub import WEIGHTS_FILE_NAME, download_optional_file, download_weights, pin_revision
from trainer_module.models.weights_config import read_image_size, read_normalization

if TYPE_CHECKING:
    import keras


class PretrainedConfig(BaseModelConfig):
    """The `model` section for every kind in BACKBONES, which provides the defaults of `weights` and `dropout`."""

    weights: str = Field("", min_length=1)
    dropout: float = Field(0.5, ge=0, lt=1)
    beside: str | None = None  # The kind of a second, frozen backbone, whose features are concatenated.
    output_stride: Literal[4, 8, 16, 32] | None = None
    pooling: Literal["mean", "mean-max"] | None = None

    @field_validator("output_stride", mode="before")
    @classmethod
    def _parse_stride(cls, value: Any) -> Any:
        """A literal does not accept the string that --set gives."""
        return int(value) if isinstance(value, str) and value.isdecimal() else value

    @model_validator(mode="before")
    @classmethod
    def _apply_backbone_defaults(cls, section: dict[str, Any]) -> dict[str, Any]:
        backbone = BACKBONES[section["kind"]]
        return {"weights": backbone.repository, "dropout": backbone.dropout} | section

    @model_validator(mode="after")
    def _validate_weights(self) -> Self:
        weights_kind = find_backbone_kind(self.weights)
        if weights_kind not in (None, self.kind):
            raise ValueError(f"{self.weights} holds the weights of kind {weights_kind}, and not of {self.kind}")
        if self._weights_suffix not in self.backbone.normalizations:
            raise ValueError(f"{self.kind} reads weights from {' or '.join(self.backbone.normalizations)} files")
        return self

    @model_validator(mode="after")
    def _validate_pooling(self) -> Self:
        if self.backbone.is_transformer and (self.output_stride or self.pooling):
            raise ValueError(
                f"output_stride and pooling need a convolutional backbone, and {self.kind} is a transformer"
            )
        return self

    @model_validator(mode="after")
    def _validate_second_backbone(self) -> Self:
        any_size_kinds = [kind for kind, backbone in BACKBONES.items() if backbone.size_step == 1]
        if self.beside and self.beside not in any_size_kinds:
            raise ValueError(f"beside must be one of {', '.join(any_size_kinds)}, not {self.beside!r}")
        # Validation must not read the weights' config files, which may exist only on a cluster.
        if self._second_config and self._second_config._default_normalization != self._default_normalization:
            raise ValueError(f"beside: {self.beside} needs a different normalization from {self.weights}")
        return self

    @property
    def backbone(self) -> Backbone:
        return BACKBONES[self.kind]

    @property
    def _second_config(self) -> "PretrainedConfig | None":
        return PretrainedConfig(kind=self.beside) if self.beside else None

    @property
    def _weights_suffix(self) -> str:
        return Path(self.weights if is_weights_file(self.weights) else WEIGHTS_FILE_NAME).suffix

    @property
    def _default_normalization(self) -> Normalization:
        return self.backbone.normalizations[self._weights_suffix]

    @property
    def normalization(self) -> Normalization:
        """The normalization in the weights' config files, which it may download, or else the backbone's default."""
        normalization = read_normalization(self._find_config_file) or self._default_normalization
        if self._second_config and self._second_config.normalization != normalization:
            raise ConfigError(
                f"model.beside: {self.beside} needs a different normalization from {self.weights}, which has mean "
                f"{normalization.mean} and standard deviation {normalization.deviation}.",
                remedy="Set model.beside to null.",
            )
        return normalization

    def find_image_size(self) -> int | list[int] | None:
        """Returns the size in the weights' config files, which it may download, if that replaces the backbone's."""
        return read_image_size(self._find_config_file) if self.backbone.has_variable_size else None

    def _find_config_file(self, filename: str) -> Path | None:
        """Returns the path of `filename` in the weights' directory or repository, or None if it does not apply."""
        if not is_weights_file(self.weights):
            model_id = self.pin_weights().weights
            if model_id == self._default_model_id:
                return None  # The Backbone record has this commit's values.
            return download_optional_file(model_id, filename)
        weights_path = Path(self.weights)
        if not weights_path.is_file():
            raise ConfigError(f"model.weights: there is no file {self.weights}.", path=weights_path)
        config_path = weights_path.with_name(filename)
        return config_path if self._weights_suffix == ".safetensors" and config_path.exists() else None

    @property
    def _default_model_id(self) -> str:
        return f"{self.backbone.repository}@{self.backbone.commit}"

    @property
    def starting_weights(self) -> str:
        return self.weights

    @property
    def modules(self) -> list[str]:
        loader_module = self.backbone.loader.partition(":")[0]
        second_modules = self._second_config.modules if self._second_config else []
        return [*super().modules, loader_module, *second_modules]

    def pin_weights(self) -> Self:
        if is_weights_file(self.weights):
            return self
        model_id = self._default_model_id if self.weights == self.backbone.repository else self.weights
        return self.model_copy(update={"weights": pin_revision(model_id)})

    def validate_input(self, preprocess: PreprocessConfig) -> None:
        backbone = self.backbone
        if backbone.size_step and any(side % backbone.size_step for side in preprocess.crop_shape):
            raise ValueError(
                f"{self.kind} needs preprocess.size to be a multiple of {backbone.size_step}, such as {backbone.size}, "
                f"not {preprocess.size}"
            )
        if not backbone.size_step and preprocess.crop_shape != (backbone.size, backbone.size):
            raise ValueError(
                f"{self.kind} needs preprocess.size {backbone.size}, not {preprocess.size}: "
                f"start from --recipe {backbone.recipe}"
            )
        if preprocess.channels != 3:
            raise ValueError(f"{self.kind} needs preprocess.channels 3, which also works for grayscale images")

    def get_weights_file(self) -> Path:
        """Returns the local path of the weights, and downloads them if they are not cached."""
        return Path(self.weights) if is_weights_file(self.weights) else download_weights(self.pin_weights().weights)

    def build_model(self, input_spec: ModelInputSpec) -> "keras.Model":
        """Returns the backbone and a zero-initialized classifier. Raises VisiongateError if the weights do not load."""
        import keras

        from trainer_module.models.layers import JOINED_FEATURES_LAYER_NAME, Standardize, build_classifier
        from trainer_module.models.pooling import replace_pooling

        network = self._load_backbone(input_spec)
        if self.output_stride or self.pooling:
            network = replace_pooling(network, self.output_stride or 32, self.pooling == "mean-max")
        image = network.inputs[0]
        features = network.outputs[0]
        second_backbone_offset = None
        if self._second_config:
            try:
                second_network = self._second_config._load_backbone(input_spec)
            except VisiongateError as error:
                remedy = "Check the network, or set model.beside to null."
                raise VisiongateError(error.message, path=error.path, cause=error.cause, remedy=remedy) from error
            second_network.trainable = False
            second_backbone_offset = features.shape[-1]
            features = keras.layers.Concatenate(dtype="float32", name=JOINED_FEATURES_LAYER_NAME)(
                [features, second_network(image)]
            )
        if self.backbone.is_standardized:
            features = Standardize(second_backbone_offset)(features)
        model = build_classifier(image, keras.layers.Dropout(self.dropout)(features), input_spec.class_count)
        # With this many features, a random kernel gives large logits, whose loss would dominate the first epochs.
        classifier_kernel = model.layers[-1].kernel
        classifier_kernel.assign(keras.ops.zeros(classifier_kernel.shape))
        return model

    def _load_backbone(self, input_spec: ModelInputSpec) -> "keras.Model":
        import safetensors

        build_backbone = pkgutil.resolve_name(self.backbone.loader)
        weights_path = self.get_weights_file()
        try:
            return build_backbone(weights_path, input_spec.input_shape[:2], self.dropout)
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            cause = summarize_exception(error)
            suffixes = " or ".join(self.backbone.normalizations)
            raise VisiongateError(
                f"Cannot load the {self.kind} weights {self.weights}: {cause}.",
                path=weights_path,
                cause=cause,
                remedy=f"Set model.weights to a Hugging Face repository, or to a {suffixes} file.",
            ) from error
