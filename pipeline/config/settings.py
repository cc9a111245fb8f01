"""Reads YAML as unvalidated settings, and converts between nested settings and (key path, value) pairs."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from trainer_module.errors import ConfigError

Settings = dict[str, Any]
KeyPath = tuple[str, ...]  # A dotted key, split at its dots.
Override = tuple[KeyPath, Any]

MAX_CONFIG_BYTES = 1 << 20
YAML_NULL_VALUES = ("", "~", "null")


class _StringLoader(yaml.BaseLoader):
    """Loads every non-null scalar as a string, and rejects duplicate keys.

    pydantic converts each string to its field's type. YAML's implicit typing would misread `007`, `no` and `1e-3`.
    """

    def construct_scalar(self, node: Any) -> Any:
        return None if not node.style and node.value in YAML_NULL_VALUES else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        previous_keys = []
        for key_node, _ in node.value:
            if key_node.value in previous_keys:
                raise yaml.MarkedYAMLError(problem=f"{key_node.value} is set twice", problem_mark=key_node.start_mark)
            previous_keys.append(key_node.value)
            if isinstance(key_node, yaml.ScalarNode):
                key_node.style = '"'  # A key is always a string, even `null` or `~`.
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes, source_name: str) -> Any:
    """Returns `text` as nested dicts and lists of strings and None. A ConfigError names `source_name`."""
    try:
        return yaml.load(text, _StringLoader)
    except yaml.MarkedYAMLError as error:
        location = f"{source_name}, line {error.problem_mark.line + 1}" if error.problem_mark else source_name
        raise ConfigError(f"{location}: not valid YAML: {error.problem}") from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{source_name} is not UTF-8 text.", remedy="Save it as UTF-8.") from error


def read_settings(path: Path) -> Settings:
    """Returns the mapping in a YAML file. Raises ConfigError if the file is unreadable, empty or not a mapping."""
    data_remedy = "Pass a dataset with --data."
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ConfigError(f"{path} is over 1 MB, so it is not a config.", path=path, remedy=data_remedy)
        settings = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        remedy = data_remedy if path.is_dir() else ""
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}.", path=path, remedy=remedy) from error
    if not settings:
        remedy = "Add keys such as `data: photos`, or omit the file."
        raise ConfigError(f"The config {path} sets nothing.", path=path, remedy=remedy)
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must be a mapping of keys to values, such as `recipe: resnet20`.", path=path)
    return settings


def flatten_settings(settings: Settings, prefix: KeyPath = ()) -> Iterator[Override]:
    """Yields the key path and the value of each leaf. Lists and empty mappings are leaves."""
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from flatten_settings(value, (*prefix, str(key)))
        else:
            yield (*prefix, str(key)), value


def get_override_value(overrides: Sequence[Override], *key_path: str) -> Any:
    """Returns the last value that `overrides` gives `key_path`, or None."""
    return dict(overrides).get(key_path)


def set_nested_value(settings: Settings, key_path: KeyPath, value: Any) -> None:
    """Stores a copy of `value` at `key_path`, and creates missing sections. Raises ConfigError for a bad list index."""
    container: Any = settings
    for key in key_path[:-1]:
        subscript: Any = _parse_subscript(container, key, key_path)
        child = container[subscript] if isinstance(container, list) else container.get(subscript)
        if not isinstance(child, dict | list):
            container[subscript] = {}
        container = container[subscript]
    container[_parse_subscript(container, key_path[-1], key_path)] = copy.deepcopy(value)


def _parse_subscript(container: Settings | list[Any], key: str, key_path: KeyPath) -> str | int:
    if not isinstance(container, list):
        return key
    if not key.isdecimal() or int(key) >= len(container):
        raise ConfigError(
            f"{'.'.join(key_path)}: the list has no index {key}. Its length is {len(container)}; indices start at 0."
        )
    return int(key)
