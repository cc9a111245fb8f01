"""Parses a YAML config file and --set flags into an ordered list of overrides."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from components.data.config import DIGITS, DOWNLOADS
from components.storage.buckets import is_bucket, parse_bucket_url
from pipeline.config import builder
from pipeline.config.schema import DEMO_NAME, Config
from pipeline.config.settings import (
    YAML_NULL_VALUES,
    KeyPath,
    Override,
    Settings,
    flatten_settings,
    get_override_value,
    parse_yaml,
    read_settings,
)
from trainer_module.errors import ConfigError
from trainer_module.models.backbones import is_weights_file


class ConfigOverrides(BaseModel):
    """The keys that the user set, not yet validated. A later entry takes precedence over an earlier one."""

    entries: list[Override] = []

    def add_settings(self, settings: Settings, base_directory: Path) -> "ConfigOverrides":
        """Returns a copy with the nested `settings` appended. Relative paths are resolved against `base_directory`."""
        entries = list(self.entries)
        for key_path, value in flatten_settings(settings):
            if key_path == ("data",) and isinstance(value, str | Path):
                key_path = ("data", "path")
            if _is_section(key_path) and not value:
                continue  # An empty section, such as `gate:`, keeps its defaults.
            entries.append((key_path, _resolve_relative_path(key_path, value, base_directory)))
        return ConfigOverrides(entries=entries)

    def add_dotted_keys(self, pairs: Iterable[tuple[str, Any]], base_directory: Path) -> "ConfigOverrides":
        """Returns a copy with `pairs`, such as ("train.epochs", 5), appended as by `add_settings`."""
        overrides = self
        for dotted_key, value in pairs:
            settings = value
            for key in reversed(dotted_key.split(".")):
                settings = {key: settings}
            overrides = overrides.add_settings(settings, base_directory)
        return overrides

    def get_value(self, *key_path: str) -> Any:
        """Returns the last value set for `key_path`, or None."""
        return get_override_value(self.entries, *key_path)

    @property
    def is_demo(self) -> bool:
        """Whether the data is the built-in digits dataset."""
        return self.get_value("data", "path") in (None, DIGITS)

    @property
    def model_name(self) -> str:
        """The value of `name`. It needs no validation, so it also works for another version's overrides."""
        default_name = DEMO_NAME if self.is_demo else Config().name
        return self.get_value("name") or default_name

    @property
    def webhook(self) -> str | None:
        """The value of `notify.webhook`. It needs no validation, so an invalid config can be reported to it."""
        webhook = self.get_value("notify", "webhook")
        return webhook if isinstance(webhook, str) else None

    @property
    def specifies_model(self) -> bool:
        """Whether a recipe or a `model` key is set, which disables automatic recipe selection."""
        return bool(self.get_value("recipe")) or any(key_path[0] == "model" for key_path, _ in self.entries)

    def build_config(self, defaults: Settings | None = None) -> Config:
        """Returns the validated Config, or raises ConfigError.

        `defaults` holds a recipe's name and adjustments to it. The entries take precedence over both.
        """
        if defaults or self.specifies_model:
            return builder.build_config(self.entries, self.model_name, defaults or {})
        if self.is_demo:
            return builder.build_config(self.entries, self.model_name, {"recipe": builder.DEMO_RECIPE})
        return builder.build_provisional_config(self.entries, self.model_name)


def load_overrides(
    config_path: Path | None, pairs: Iterable[tuple[str, Any]], base_directory: Path | None = None
) -> ConfigOverrides:
    """Returns the overrides in the YAML file `config_path`, followed by the (dotted key, value) `pairs`.

    Relative paths are resolved against `base_directory`. By default, that is the file's directory for a path in the
    file, and the working directory for a path in `pairs`.
    """
    overrides = ConfigOverrides()
    if config_path:
        overrides = overrides.add_settings(read_settings(config_path), base_directory or config_path.parent)
    return overrides.add_dotted_keys(pairs, base_directory or Path())


def parse_override(argument: str) -> tuple[str, Any]:
    """Splits the KEY=VALUE argument of --set. A list, a mapping, a quoted string or a null is parsed as YAML."""
    key, separator, value = argument.partition("=")
    if not separator or "://" in key:
        redacted_argument = re.sub(r"\w+://.*", "URL", argument)  # A webhook's URL is a secret.
        raise ConfigError(f"--set takes KEY=VALUE, such as train.epochs=5, not {redacted_argument!r}.")
    is_yaml = value.startswith(("[", "{", '"', "'")) or value in YAML_NULL_VALUES
    return key.strip(), parse_yaml(value, f"--set {key}") if is_yaml else value


def _is_section(key_path: KeyPath) -> bool:
    return len(key_path) == 1 and isinstance(getattr(Config(), key_path[0], None), BaseModel)


def _resolve_relative_path(key_path: KeyPath, value: Any, base_directory: Path) -> Any:
    """Returns an absolute path or a bucket URL if `value` is a location, and otherwise `value` unchanged."""
    if not (isinstance(value, str | Path) or is_bucket(value)):
        return value
    location = str(value)
    if not _is_location(key_path, location, base_directory):
        return value
    dotted_key = ".".join(key_path)
    supports_buckets = key_path in (("data", "path"), ("serving_dir",))
    if supports_buckets and is_bucket(location):
        scheme, object_path = parse_bucket_url(location)
        return f"{scheme}://{object_path}"
    if "://" in location:
        scheme = location.partition(":")[0]
        bucket_hint = ", or an s3:// or gs:// bucket" if supports_buckets else ""
        raise ConfigError(f"{dotted_key} must be a local or mounted path{bucket_hint}, and not a {scheme} URL.")
    if not location:
        raise ConfigError(f"{dotted_key}: the path is empty.")
    return os.path.abspath(base_directory / os.path.expanduser(location))


def _is_location(key_path: KeyPath, value: str, base_directory: Path) -> bool:
    """Returns whether `value` is a path or a URL, rather than the name of a dataset or of a repository."""
    if key_path == ("data", "path"):
        return value != DIGITS and (value not in DOWNLOADS or (base_directory / value).exists())
    if key_path == ("model", "weights"):
        return is_weights_file(value)
    return key_path in (("workspace",), ("serving_dir",))
