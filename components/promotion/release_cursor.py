"""Cursors that mark how much of a registry ML Metadata covers. They are stored there, so they are lost with it."""

from contextlib import suppress
from typing import Any

from ml_metadata.errors import AlreadyExistsError
from ml_metadata.proto.metadata_store_pb2 import Context, ContextType

_CONTEXT_TYPE = "visiongate.registry"
_CURSOR_PROPERTY = "newest_release_time"


def read_cursor(store: Any, name: str) -> str | None:
    """Returns the value of the cursor `name`, or None if it has never been written."""
    context = store.get_context_by_type_and_name(_CONTEXT_TYPE, name)
    return context.custom_properties[_CURSOR_PROPERTY].string_value if context else None


def write_cursor(store: Any, name: str, value: str) -> None:
    """Creates or updates the cursor `name`."""
    type_id = store.put_context_type(ContextType(name=_CONTEXT_TYPE))
    context = store.get_context_by_type_and_name(_CONTEXT_TYPE, name) or Context(type_id=type_id, name=name)
    context.custom_properties[_CURSOR_PROPERTY].string_value = value
    with suppress(AlreadyExistsError):  # A concurrent run has created it.
        store.put_contexts([context])
