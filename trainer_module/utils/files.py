"""Atomic file writes, cleanup of temporary paths, and glob-safe paths for TensorFlow."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel

_GLOB_CHARACTERS = frozenset("[*?\\")
_temporary_paths: list[Path] = []


@contextmanager
def remove_on_exit(path: Path) -> Iterator[Path]:
    """Removes `path`, a temporary file or directory that the caller created, when the block ends."""
    _temporary_paths.append(path)
    try:
        yield path
    finally:
        _remove_path(path)
        _temporary_paths.remove(path)


def remove_temporary_paths() -> None:
    """Removes the path of every open `remove_on_exit` block. Call it before `os._exit`, which unwinds nothing."""
    for path in list(_temporary_paths):
        _remove_path(path)


def _remove_path(path: Path) -> None:
    with suppress(OSError):  # A failed cleanup must not hide the original error.
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


@contextmanager
def open_atomic(path: Path, unique_temp_name: bool = False) -> Iterator[BinaryIO]:
    """Yields a temporary file that replaces `path` when the block succeeds, so a crash never leaves a partial file.

    Set `unique_temp_name` if another process may write `path` concurrently, as when Beam retries a work item.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_name = uuid.uuid4().hex if unique_temp_name else path.name
    temporary_path = path.with_name(f".{temporary_name}.partial")
    file = temporary_path.open("wb")
    with remove_on_exit(temporary_path):
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)


def save_json(path: Path, value: BaseModel) -> None:
    """Writes the pydantic model `value` to `path` atomically."""
    with open_atomic(path) as file:
        file.write(value.model_dump_json(indent=1).encode())


@contextmanager
def create_glob_safe_path(directory: Path | str) -> Iterator[str]:
    """Yields a path to `directory` without glob characters, which is a temporary symlink if necessary.

    TensorFlow uses the same string as a glob pattern and as a literal path, so escaping does not work.
    """
    if _GLOB_CHARACTERS.isdisjoint(str(directory)):
        yield str(directory)
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        link_path = os.path.join(temporary_directory, "directory")
        os.symlink(os.path.abspath(directory), link_path)
        yield link_path
