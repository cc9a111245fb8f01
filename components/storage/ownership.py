"""Records the files that visiongate creates in a workspace, and deletes only those.

Every deletion in a workspace goes through `delete_entries`, and needs a proof for each file: a journal or a completion
marker that lists it, content that verifies as visiongate's, or a record in ML Metadata. Symbolic links are never
followed or deleted, and a directory is removed only when it is empty.
"""

import json
import os
import re
import stat
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from components.storage.checksums import COMPLETION_MARKER, JOURNAL_FILE_NAME, write_completion_marker
from trainer_module.utils import console

# A directory that contains this file is never cleaned up, because a run has read its data from it.
KEEP_MARKER = ".keep"
DIGEST_PATTERN = "[0-9a-f]{24}"
_MIN_POLL_SECONDS = 0.25
_POLL_TO_SCAN_RATIO = 50


def list_subdirectories(directory: Path, pattern: str = ".+") -> list[Path]:
    """Returns the subdirectories whose names match the regular expression `pattern`, without symbolic links."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(directory) as entries:
        return [
            Path(entry.path)
            for entry in entries
            if entry.is_dir(follow_symlinks=False) and re.fullmatch(pattern, entry.name)
        ]
    return []


def scan_entries(directory: Path) -> dict[str, os.stat_result]:
    """Returns the status of each regular file and directory below `directory`, by relative path."""
    entries: dict[str, os.stat_result] = {}
    if directory.is_symlink():
        return entries
    for parent, subdirectories, files in os.walk(directory):
        prefix = os.path.relpath(parent, directory)
        for name in subdirectories + files:
            with suppress(FileNotFoundError, PermissionError):
                status = os.lstat(os.path.join(parent, name))
                if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
                    entries[name if prefix == "." else f"{prefix}/{name}"] = status
    return entries


def record_entries(directory: Path, names: Iterable[str]) -> None:
    """Appends `names`, relative to `directory`, to its journal.

    Each line includes the directory's location in the workspace, so the journal proves nothing about a user's copy.
    """
    journal_key = _get_journal_key(directory)
    lines = "".join(f"\n{json.dumps([journal_key, name])}" for name in names)
    descriptor = os.open(directory / JOURNAL_FILE_NAME, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    with open(descriptor, "w") as journal:
        journal.write(lines)


@contextmanager
def record_new_entries(directory: Path) -> Iterator[None]:
    """Journals the entries that are written below `directory` during the block.

    Libraries and worker processes choose the file names, so a thread polls for them. After SIGKILL, only the entries
    of the last polling interval are unrecorded.
    """
    directory.mkdir(parents=True, exist_ok=True)
    initial_ctimes = {name: status.st_ctime_ns for name, status in scan_entries(directory).items()}
    stop_event = threading.Event()

    def update_journal() -> None:
        written_names = {
            name for name, status in scan_entries(directory).items() if initial_ctimes.get(name) != status.st_ctime_ns
        }
        journaled_names = _select_journaled_names(_read_journal(directory), directory)
        unrecorded_names = written_names - {JOURNAL_FILE_NAME, COMPLETION_MARKER} - journaled_names
        if unrecorded_names:
            record_entries(directory, sorted(unrecorded_names))

    def poll_directory() -> None:
        scan_seconds = 0.0
        while not stop_event.wait(max(_MIN_POLL_SECONDS, _POLL_TO_SCAN_RATIO * scan_seconds)):
            start_time = time.thread_time()
            with suppress(OSError):  # The last update retries, and raises.
                update_journal()
            scan_seconds = time.thread_time() - start_time

    if not initial_ctimes and not directory.is_symlink():
        record_entries(directory, [JOURNAL_FILE_NAME])
    thread = threading.Thread(target=poll_directory, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        update_journal()


def mark_recorded_files_complete(directory: Path) -> None:
    """Writes the completion marker of `directory`, without adopting the files that visiongate did not write."""
    journaled_names = _select_journaled_names(_read_journal(directory), directory)
    write_completion_marker(directory, journaled_names | set(_read_completion_marker(directory) or ()))


def has_journal(directory: Path) -> bool:
    """Returns whether `directory` has a journal that was written at its present location in the workspace.

    If it has none, `directory` may be a user's copy of an output, whatever `list_recorded_entries` returns: a
    completion marker records no location.
    """
    return _get_journal_key(directory) in _read_journal(directory)


def list_recorded_entries(directory: Path) -> list[str] | None:
    """Returns the entries that the journal or the completion marker of `directory` lists, or None if it has neither.

    The list is empty if the journal was written at another location. It omits files whose size has changed.
    """
    journal = _read_journal(directory)
    file_sizes = _read_completion_marker(directory)
    if not journal and file_sizes is None:
        return None
    names = _select_journaled_names(journal, directory)
    if journal and not names:
        return []
    expected_sizes = file_sizes or {}
    names |= expected_sizes.keys()
    # A completion marker lists no directories, and TensorFlow creates an empty one in every SavedModel.
    names |= {name.replace("saved_model.pb", "assets") for name in names if name.endswith("saved_model.pb")}
    entries = [
        name
        for name, status in scan_entries(directory).items()
        if name in names and name != JOURNAL_FILE_NAME and expected_sizes.get(name, status.st_size) == status.st_size
    ]
    if file_sizes is not None:
        entries.append(COMPLETION_MARKER)
    if journal:
        entries.append(JOURNAL_FILE_NAME)
    return entries


def delete_entries(directory: Path, names: Iterable[str]) -> int:
    """Deletes `names`, then the directories that this empties, up to `directory` itself. Returns the bytes freed.

    The caller must have proof that visiongate created each of `names`. They are deleted in order, so a manifest that
    comes last lets an interrupted deletion resume.
    """
    if directory.is_symlink() or os.path.lexists(directory / KEEP_MARKER):
        return 0
    freed_bytes = 0
    real_directory = directory.resolve()
    directories: set[PurePosixPath] = set()
    for name in map(PurePosixPath, names):
        path = real_directory / name
        if name.is_absolute() or os.path.realpath(path) != str(path) or not path.exists():
            continue
        directories.update(name.parents)
        if path.is_dir():
            directories.add(name)
        else:
            freed_bytes += path.stat().st_size
            path.unlink()
    for name in sorted(directories, reverse=True):
        delete_empty_directory(real_directory / name)
    return freed_bytes


def delete_empty_directory(directory: Path) -> None:
    """Removes `directory`, which visiongate created, unless it contains anything."""
    with suppress(OSError):
        directory.rmdir()


def delete_recorded_entries(directory: Path) -> int:
    """Deletes what the journal or the completion marker of `directory` lists. Returns the bytes freed."""
    return delete_entries(directory, list_recorded_entries(directory) or [])


def quarantine_path(path: Path) -> None:
    """Frees the name `path` for a new output. Anything there is renamed, because it cannot be proven deletable."""
    delete_empty_directory(path)
    if os.path.lexists(path):
        destination = path.rename(path.with_name(f"{path.name}.recovered-{uuid.uuid4().hex[:8]}"))
        console.print_message(
            f"  {path} contained files that visiongate has no record of writing. They are now in {destination}."
        )


def protect_inputs(paths: Iterable[str], roots: Iterable[Path]) -> None:
    """Exempts from cleanup each of visiongate's directories below `roots` that contains one of `paths`."""
    real_roots = [Path(os.path.realpath(root)) for root in roots]
    real_paths = {Path(os.path.realpath(path)) for path in paths}
    for directory in {parent for path in real_paths for parent in (path, *path.parents)}:
        if not any(root in directory.parents for root in real_roots) or not directory.is_dir():
            continue
        has_manifest = _read_journal(directory) or _read_completion_marker(directory) is not None
        if has_manifest or re.fullmatch(DIGEST_PATTERN, directory.name):
            (directory / KEEP_MARKER).touch()


def _get_journal_key(directory: Path) -> str:
    """Returns the trailing path parts that identify `directory` and do not change when the workspace moves."""
    path = Path(os.path.abspath(directory))
    if path.parent.name == "unpacked" and re.fullmatch(DIGEST_PATTERN, path.name):
        part_count = 2  # unpacked/DIGEST
    elif path.parent.parent.name == ".system":
        part_count = 4  # NODE/.system/KIND/NAME
    else:
        part_count = 3  # NODE/OUTPUT/NAME
    return "/".join(path.parts[-part_count:])


def _select_journaled_names(journal: dict[str, set[str]], directory: Path) -> set[str]:
    return set(journal.get(_get_journal_key(directory), ()))


def _read_manifest(path: Path) -> bytes:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        if stat.S_ISREG(path.lstat().st_mode):
            return path.read_bytes()
    return b""


def _read_journal(directory: Path) -> dict[str, set[str]]:
    """Returns the journaled names, by the key that the directory had. A crash may have truncated any line."""
    journal: dict[str, set[str]] = {}
    for line in _read_manifest(directory / JOURNAL_FILE_NAME).splitlines():
        with suppress(ValueError):
            match json.loads(line):
                case [str(journal_key), str(name)]:
                    journal.setdefault(journal_key, set()).add(name)
    return journal


def _read_completion_marker(directory: Path) -> dict[str, int] | None:
    with suppress(ValueError):
        file_sizes = json.loads(_read_manifest(directory / COMPLETION_MARKER))
        if isinstance(file_sizes, dict) and all(type(size) is int for size in file_sizes.values()):
            return file_sizes
    return None
