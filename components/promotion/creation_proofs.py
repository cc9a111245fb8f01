"""Proves that visiongate created a file, from a journal, from the file's content or from ML Metadata."""

import hashlib
import json
import os
import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from ml_metadata.proto.metadata_store_pb2 import Event, Execution
from pyarrow import ArrowException, feather

from components.data.ingest.decode_cache import compute_content_id
from components.storage.metadata_store import MetadataClient
from components.storage.ownership import has_journal, list_recorded_entries, scan_entries

# File systems take modification times from a coarser clock than ML Metadata's.
_CLOCK_TOLERANCE_SECONDS = 0.05
_DRIVER_TOLERANCE_SECONDS = 2
_ZIP_FIRST_NAME_OFFSET = 30


def is_decoded_image(file: Path) -> bool:
    """Returns whether `file` is an entry of the decoded-image cache that matches its checksum and its name."""
    with suppress(OSError, ValueError):
        checksum, header, body = file.read_bytes().split(b"\n", 2)
        return int(checksum) == compute_content_id(header + body) and file.name == f"{json.loads(header)['id']:016x}"
    return False


def is_feature_cache_file(file: Path) -> bool:
    """Returns whether `file` is a `FeatureCache` table that is named by its own checksum."""
    with suppress(OSError):
        if re.fullmatch(r"[0-9a-f]{32}\.npy", file.name):
            content = file.read_bytes()
            return file.stem == hashlib.sha256(content).hexdigest()[:32] and b"[('key', '|V16')" in content[:128]
    return False


def is_checkpoint(file: Path) -> bool:
    """Returns whether `file` parses as a training checkpoint, or as the start of one whose writer was killed."""
    with suppress(OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile):
        if re.fullmatch(r"\.phase-\d+\.npz\.partial", file.name):
            with file.open("rb") as stream:
                stream.seek(_ZIP_FIRST_NAME_OFFSET)
                return stream.read(32).startswith((b"history.npy", b"arr_0.npy"))
        if re.fullmatch(r"phase-\d+\.npz", file.name):
            with zipfile.ZipFile(file) as archive, archive.open("history.npy") as member:
                return {"epochs", "best_count"} <= set(json.loads(str(np.lib.format.read_array(member))))
    return False


def list_regular_files(directory: Path) -> list[Path]:
    """Returns the regular files directly in `directory`, without symbolic links."""
    if not directory.is_symlink():
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(directory) as entries:
            return [Path(entry.path) for entry in entries if entry.is_file(follow_symlinks=False)]
    return []


def list_checkpoints(directory: Path) -> list[str]:
    """Returns the names of the training checkpoints directly in `directory`."""
    return [file.name for file in list_regular_files(directory) if is_checkpoint(file)]


def list_output_entries(directory: Path, metadata_clients: Sequence[MetadataClient]) -> list[str]:
    """Returns the entries of the output `artifacts/NODE/OUTPUT/NAME` that visiongate can be shown to have created."""
    recorded_entries = list_recorded_entries(directory)
    if recorded_entries is None:
        return _list_published_entries(directory, metadata_clients)
    # Unlike a journal, a completion marker does not record its location, so a user's copy has a valid one too.
    if has_journal(directory) or any(_find_artifact_ids(directory, metadata) for metadata in metadata_clients):
        return recorded_entries
    return []


def list_system_entries(directory: Path, metadata_clients: Sequence[MetadataClient]) -> list[str]:
    """Returns the entries of the directory `.system/KIND/NUMBER` that TFX can be shown to have created."""
    recorded_entries = list_recorded_entries(directory)
    if recorded_entries is not None:
        return recorded_entries
    if not re.fullmatch("[0-9]{1,18}", directory.name):
        return []
    if directory.parent.name == "driver_execution":
        # TFX names this directory by its creation time in microseconds, and leaves it empty.
        creation_time = int(directory.name) / 1e6
        return ["."] if abs(directory.stat().st_mtime - creation_time) < _DRIVER_TOLERANCE_SECONDS else []
    executions = []
    for metadata in metadata_clients:
        executions += metadata.store.get_executions_by_id([int(directory.name)])
    return _list_entries_written_during(directory, executions)


def list_unjournaled_unpacked_files(directory: Path, ingest_outputs: Sequence[Path]) -> list[str]:
    """Returns the files of `unpacked/DIGEST` that its index, or the tables of `ingest_outputs`, refer to."""
    names = set()
    with suppress(OSError, ValueError, TypeError, LookupError):
        last_record = json.loads((directory / "embedded.json").read_bytes())[-1]
        _, _, _, file, offset, length, *_ = last_record  # The fields of an ImageRecord.
        size = (directory / "embedded.images").stat().st_size
        if file.endswith(f"/{directory.name}/embedded.images") and size == offset + length:
            names |= {"embedded.images", "embedded.json"}
    table_files = (file for output in ingest_outputs for file in list_regular_files(output) if file.suffix == ".table")
    for table_file in table_files:
        with suppress(OSError, ArrowException):
            for file in feather.read_table(table_file, ["file"])["file"].to_pylist():
                names.add(os.fsdecode(file).partition(f"/unpacked/{directory.name}/")[2])
    return sorted(names - {""})


def _find_artifact_ids(directory: Path, metadata: MetadataClient) -> list[int]:
    """Returns the artifacts whose URI has the same NODE/OUTPUT/NAME as `directory`. The workspace may have moved."""
    return metadata.artifact_ids_by_output.get(directory.parts[-3:], [])


def _list_published_entries(directory: Path, metadata_clients: Sequence[MetadataClient]) -> list[str]:
    """Returns the entries of an output that were written during a completed execution that published its URI."""
    executions = []
    for metadata in metadata_clients:
        artifact_ids = _find_artifact_ids(directory, metadata)
        if artifact_ids:
            events = metadata.store.get_events_by_artifact_ids(artifact_ids)
            execution_ids = {event.execution_id for event in events if event.type == Event.OUTPUT}
            executions += metadata.store.get_executions_by_id(execution_ids)
    completed_executions = [execution for execution in executions if execution.last_known_state == Execution.COMPLETE]
    return _list_entries_written_during(directory, completed_executions)


def _list_entries_written_during(directory: Path, executions: Sequence[Execution]) -> list[str]:
    if not executions:
        return []
    status_by_name = scan_entries(directory) | {".": directory.stat()}
    return [
        name
        for name, status in status_by_name.items()
        if any(_was_running_at(execution, status.st_mtime) for execution in executions)
    ]


def _was_running_at(execution: Execution, timestamp: float) -> bool:
    start_time = execution.create_time_since_epoch / 1000 - _CLOCK_TOLERANCE_SECONDS
    end_time = execution.last_update_time_since_epoch / 1000 + _CLOCK_TOLERANCE_SECONDS
    return start_time <= timestamp <= end_time
