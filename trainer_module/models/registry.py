"""The registry of model architectures, and the discriminated union for the `model` section."""

import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from trainer_module.models.backbones import BACKBONES
from trainer_module.models.base import BaseModelConfig
from trainer_module.utils.base_config import build_tagged_union

# The training key follows import statements. Import paths keep one model's code out of another model's key.
MODELS = {
    "resnet": "trainer_module.models.resnet:ResNetConfig",
    "preact-resnet": "trainer_module.models.preact_resnet:PreactResNetConfig",
    "fastnet": "trainer_module.models.fastnet:FastNetConfig",
    "dense": "trainer_module.models.dense:DenseConfig",
    "custom": "trainer_module.models.custom:CustomModelConfig",
}
_PRETRAINED_CONFIG_PATH = "trainer_module.models.pretrained:PretrainedConfig"


def load_model_classes() -> dict[str, type[BaseModelConfig]]:
    """Returns the config class for each value of `model.kind`."""
    import_paths = MODELS | dict.fromkeys(BACKBONES, _PRETRAINED_CONFIG_PATH)
    return {kind: pkgutil.resolve_name(import_path) for kind, import_path in import_paths.items()}


def _validate_unused_key(kind: str, key: str, has_default_value: bool) -> None:
    """Raises ValueError if `key`, which belongs to another kind, has a value that would be silently ignored."""
    if has_default_value:
        return
    if key == "weights":
        raise ValueError(
            f"weights must be of one of these families: {', '.join(BACKBONES)}. If they are, set model.kind to it"
        )
    valid_keys = sorted(load_model_classes()[kind].model_fields.keys() - {"kind"})
    raise ValueError(f"{key} does not apply to kind {kind}, which takes {', '.join(valid_keys)}")


if TYPE_CHECKING:
    ModelConfig = BaseModelConfig
else:
    ModelConfig = build_tagged_union(
        load_model_classes, default_kind="resnet", validate_unused_key=_validate_unused_key
    )
_MODEL_CONFIG_ADAPTER = TypeAdapter(ModelConfig)


def parse_model_config(section: Mapping[str, Any]) -> BaseModelConfig:
    """Returns the config for the keys of a `model` section. Raises pydantic's ValidationError if they are invalid."""
    return _MODEL_CONFIG_ADAPTER.validate_python(section)
