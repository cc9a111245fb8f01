"""Reads the input normalization and size from the JSON files that timm and Transformers save with their weights."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from trainer_module.errors import ConfigError
from trainer_module.input.config import Normalization

Value = TypeVar("Value")
_Parser = Callable[[dict[str, Any]], Value | None]


def read_normalization(find_file: Callable[[str], Path | None]) -> Normalization | None:
    """Returns the normalization that the weights' config files declare, or None if they declare none.

    `find_file` maps a file name to its local path, or to None if the weights have no such file. Raises ConfigError if
    a file is invalid.
    """
    return _read_value(find_file, "normalization", _parse_timm_config, _parse_preprocessor_config)


def read_image_size(find_file: Callable[[str], Path | None]) -> int | list[int] | None:
    """Like `read_normalization`, for the input's side or its height and width."""
    return _read_value(find_file, "input size", _parse_image_size)


def _read_value(find_file: Callable[[str], Path | None], value_name: str, *parsers: _Parser[Value]) -> Value | None:
    for filename, parse_config in zip(("config.json", "preprocessor_config.json"), parsers, strict=False):
        path = find_file(filename)
        if path is None:
            continue
        try:
            config = json.loads(path.read_bytes())
            # Both formats are JSON objects, so any other value is an unrelated file with the same name.
            value = parse_config(config) if isinstance(config, dict) else None
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise ConfigError(
                f"model.weights: cannot read the {value_name} from {path} ({type(error).__name__}: {error}).",
                path=path,
            ) from error
        if value:
            return value
    return None


def _parse_image_size(config: dict[str, Any]) -> int | list[int] | None:
    if "architecture" not in config:
        return config.get("image_size")
    _, height, width = config.get("pretrained_cfg", config)["input_size"]
    return height if height == width else [height, width]


def _parse_timm_config(config: dict[str, Any]) -> Normalization | None:
    pretrained_config = config.get("pretrained_cfg", config)  # timm's older format has these keys at the top level.
    if "architecture" not in config or "mean" not in pretrained_config:
        return None
    if str(config["architecture"]).startswith("tf_"):  # Their tensors have the same names, and would load.
        raise ValueError(f"{config['architecture']} has TensorFlow's padding, which is not supported")
    return _build_normalization(pretrained_config["mean"], pretrained_config["std"], rescale_factor=1 / 255)


def _parse_preprocessor_config(config: dict[str, Any]) -> Normalization | None:
    rescale_factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    if not config.get("do_normalize", True):
        return _build_normalization(0, 1, rescale_factor)
    if "image_mean" not in config:
        return None
    return _build_normalization(config["image_mean"], config["image_std"], rescale_factor)


def _build_normalization(mean: float | list[float], std: float | list[float], rescale_factor: float) -> Normalization:
    """Converts `(pixel * rescale_factor - mean) / std` to a mean and a deviation for pixels from 0 to 255."""
    statistics = np.array([np.broadcast_to(mean, 3), np.broadcast_to(std, 3)], float)
    if not (np.isfinite(statistics).all() and statistics[1].min() > 0 and rescale_factor > 0):
        raise ValueError(f"expected a finite mean and a positive std and scale, got {mean}, {std}, {rescale_factor}")
    pixel_mean, pixel_std = (statistics / rescale_factor).round(6).tolist()
    return Normalization(mean=pixel_mean, deviation=pixel_std)
