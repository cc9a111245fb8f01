"""Tries the settings that a SourceError suggests, so that a remedy names only those that work on the data."""

import json
import os
import shlex
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import yaml

from components.data.config import DataConfig
from components.data.names import make_printable
from components.data.sources.errors import SourceError, Suggestion
from components.data.sources.records import Source, sample_evenly
from components.findings import format_count, format_truncated_list

_MAX_TRIALS_PER_ERROR = 6
_MAX_PRINTED_SUGGESTIONS = 3
_MAX_COMBINED_SETTINGS = 2
_EXISTENCE_SAMPLE_SIZE = 20


class SuggestionTester:
    """`read_source` reads the data with a config. `format_pattern` returns the `data.exclude` pattern of a path."""

    def __init__(self, read_source: Callable[[DataConfig], Source], format_pattern: Callable[[str], str]) -> None:
        self._read_source = read_source
        self._format_pattern = format_pattern

    def add_working_settings(self, error: SourceError, config: DataConfig) -> SourceError:
        """Returns `error` with a remedy that starts with the working settings, and the classes that each one gives."""
        choices = list(islice(self._iterate_choices(error, config, {}), _MAX_PRINTED_SUGGESTIONS))
        remedy = f"Use {', or '.join(choices)}. {error.remedy}" if choices else error.remedy
        return SourceError(str(error.path), error.cause, remedy.strip(), error.location)

    def _iterate_choices(self, error: SourceError, config: DataConfig, settings: dict[str, Any]) -> Iterator[str]:
        for suggestion in error.suggestions[:_MAX_TRIALS_PER_ERROR]:
            value = self._get_value(suggestion, config)
            trial_config = _apply_setting(config, suggestion.key, value)
            trial_settings = settings | {suggestion.key: value}
            try:
                outcome = _describe_outcome(self._read_source(trial_config))
            except SourceError as next_error:
                if len(settings) < len(trial_settings) < _MAX_COMBINED_SETTINGS:
                    yield from self._iterate_choices(next_error, trial_config, trial_settings)
                continue
            if outcome:
                options = " ".join(_format_option(*setting) for setting in trial_settings.items())
                yield make_printable(f"{options} to read {outcome}")

    def _get_value(self, suggestion: Suggestion, config: DataConfig) -> Any:
        if suggestion.key != "exclude":
            return suggestion.value
        return [*config.exclude, *map(self._format_pattern, suggestion.value)]


def _apply_setting(config: DataConfig, key: str, value: Any) -> DataConfig:
    if key.startswith("columns."):
        key, value = "columns", config.columns.model_copy(update={key.removeprefix("columns."): value})
    return config.model_copy(update={key: value})


def _format_option(key: str, value: Any) -> str:
    """`--set` parses YAML, so any value that is not a plain word is written as JSON."""
    is_plain = isinstance(value, str) and value.replace(" ", "").isidentifier() and yaml.safe_load(value) == value
    return "--set " + shlex.quote(f"data.{key}={value if is_plain else json.dumps(value, ensure_ascii=False)}")


def _describe_outcome(source: Source) -> str | None:
    """Returns None unless `source` has existing images in at least two classes, which are not one for each image."""
    if source.read_embedded_images:
        return source.format_description
    records = [record for record in source.records if record.label and record.is_declared_image]
    classes = sorted({record.label for record in records})
    sample = sample_evenly(records, _EXISTENCE_SAMPLE_SIZE)
    missing_count = sum("://" not in record.file and not os.path.exists(record.file) for record in sample)
    if not 2 <= len(classes) <= len(records) / 2 or missing_count > len(sample) / 2:
        return None
    splits = " with their splits" if any(record.split for record in records) else ""
    class_names = format_truncated_list(classes, 4)
    return f"{format_count(len(records), 'image')} in {len(classes):,} classes ({class_names}){splits}"
