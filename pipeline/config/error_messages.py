"""Formats pydantic's validation errors as one line per config key, with suggestions for misspellings."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from trainer_module.utils.base_config import UNKNOWN_KIND_ERROR_TYPE

_KEY_BY_ABBREVIATION = {"lr": "train.learning_rate"}
# An error's location includes a label for the union member that pydantic tried, such as `dict[str,float]`.
_UNION_LABEL_PATTERN = re.compile(r"bool|\w+\[.*\]")


def list_config_keys(config_class: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yields the dotted keys of `config_class`, with * for a list index or a mapping key. Keys may repeat."""
    for name, field in config_class.model_fields.items():
        yield prefix + name
        wildcard = "*." if get_origin(field.annotation) in (list, dict) else ""
        for section_class in _list_section_classes(field.annotation):
            yield from list_config_keys(section_class, f"{prefix}{name}.{wildcard}")


def _list_section_classes(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yields the pydantic models in a type annotation, including union members and container elements."""
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for type_argument in get_args(annotation):
        yield from _list_section_classes(type_argument)


def format_suggestion(text: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the choice most similar to `text`, or "" if none is similar."""
    matches = difflib.get_close_matches(text.lower(), list(choices), n=1, cutoff=0.4)
    return f" Did you mean {matches[0]}?" if matches else ""


def format_validation_error(error: ValidationError, config_class: type[BaseModel]) -> str:
    """Returns a line of the form "KEY: PROBLEM" for each invalid key in `error`, which `config_class` raised."""
    valid_keys = list(list_config_keys(config_class))
    message_by_key = {}
    for details in error.errors():
        key_path = [str(part) for part in details["loc"] if not _UNION_LABEL_PATTERN.fullmatch(str(part))]
        if details["type"] == UNKNOWN_KIND_ERROR_TYPE:
            key_path.append("kind")
        key = ".".join(key_path) or "config"
        message_by_key[key] = _describe_error(details, key, valid_keys)
    return "\n".join(f"{key}: {message}" for key, message in message_by_key.items())


def _describe_error(details: ErrorDetails, key: str, valid_keys: list[str]) -> str:
    error_type = details["type"]
    value = details["input"]
    if error_type == "extra_forbidden":
        return f"there is no such key.{_suggest_key(key, valid_keys)}"
    if error_type == "literal_error":
        return _describe_invalid_choice(value, details["ctx"]["expected"])
    if error_type == UNKNOWN_KIND_ERROR_TYPE:
        return _describe_invalid_choice(value["kind"], details["ctx"]["expected"])
    if error_type == "value_error":
        return f"{details['ctx']['error']}."
    if key.partition(".")[0] == "notify":  # The value may be a secret URL, so the message omits it.
        return "must be a mapping with the key webhook."
    if error_type == "model_type":
        child_keys = [valid_key for valid_key in valid_keys if valid_key.startswith(f"{key}.")]
        return f"must be a mapping, not {value!r}.{format_suggestion(f'{key}.kind', child_keys)}"
    if error_type == "missing":
        return "is required."
    return f"{details['msg'].removeprefix('Input ')}, not {'empty' if value is None else value}."


def _describe_invalid_choice(value: object, formatted_choices: str) -> str:
    """`formatted_choices` is the quoted list in pydantic's error context, such as "'crop', 'squash' or 'pad'"."""
    choices = re.findall(r"'([^']+)'", formatted_choices)
    return f"{value!r} is not one of {formatted_choices}.{format_suggestion(str(value), choices)}"


def _suggest_key(unknown_key: str, valid_keys: list[str]) -> str:
    """Suggests an abbreviation's full key, a key with the same name in another section, or else a similar key."""
    name = unknown_key.rpartition(".")[2]
    if name in _KEY_BY_ABBREVIATION:
        return f" Did you mean {_KEY_BY_ABBREVIATION[name]}?"
    for valid_key in valid_keys:
        if valid_key.endswith(f".{name}") and "*" not in valid_key:
            return f" Did you mean {valid_key}?"
    return format_suggestion(unknown_key, valid_keys)
