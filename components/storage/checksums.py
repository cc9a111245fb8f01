"""Checksums, digests and completion markers, which detect that a directory has lost or changed a file."""

import hashlib
import json
import shutil
from collections.abc import Container
from pathlib import Path

from trainer_module.utils.files import open_atomic

COMPLETION_MARKER = ".finished"
JOURNAL_FILE_NAME = ".visiongate-journal"


def compute_checksum(file: Path) -> str:
    """Returns the SHA-256 of `file`, in hexadecimal."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def list_files(directory: Path) -> dict[str, Path]:
    """Returns every file below `directory`, by its relative path."""
    return {str(file.relative_to(directory)): file for file in sorted(directory.rglob("*")) if file.is_file()}


def compute_checksums(directory: Path) -> dict[str, str]:
    """Returns the SHA-256 of every file below `directory`, by its relative path."""
    return {name: compute_checksum(file) for name, file in list_files(directory).items()}


def copy_files(source_directory: Path, target_directory: Path) -> None:
    """Atomically copies each file of `source_directory`, which need not exist, except for hidden files."""
    for file in source_directory.glob("[!.]*"):
        with open_atomic(target_directory / file.name) as target_stream, file.open("rb") as source_stream:
            shutil.copyfileobj(source_stream, target_stream)


def write_completion_marker(directory: Path, names: Container[str] | None = None) -> None:
    """Marks a node's output as complete, and records the size of each of its files, or only of those in `names`."""
    file_sizes = {
        name: file.stat().st_size
        for name, file in list_files(directory).items()
        if COMPLETION_MARKER not in name and name != JOURNAL_FILE_NAME and (names is None or name in names)
    }
    with open_atomic(directory / COMPLETION_MARKER) as stream:
        stream.write(json.dumps(file_sizes).encode())


def is_output_complete(directory: Path) -> bool:
    """Returns whether `directory` has a completion marker, and every file that it lists has the recorded size."""
    try:
        file_sizes = json.loads((directory / COMPLETION_MARKER).read_bytes())
        return all((directory / name).stat().st_size == size for name, size in file_sizes.items())
    except (OSError, ValueError, AttributeError):
        return False


def compute_digest(*parts: object) -> str:
    """Returns a hash of the `repr` of `parts`, as 24 hexadecimal digits that can name a directory."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def compute_weights_digest(saved_model_directory: Path) -> str:
    """Returns a digest of an exported model, which distinguishes two trainings that have the same model id.

    variables.index holds a checksum of every tensor, so the weights themselves need not be read.
    """
    names = ("saved_model.pb", "variables/variables.index")
    return compute_digest(*(compute_checksum(saved_model_directory / name) for name in names))
