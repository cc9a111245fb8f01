"""Scans directory trees that may contain symbolic links, operating system metadata and unreadable entries."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from components.data.names import make_printable
from components.data.sources.errors import SourceError
from components.data.sources.records import NOT_A_FILE_MESSAGE, describe_os_error, has_image_suffix
from components.storage.workspace import WORKSPACE_MARKER
from trainer_module.utils import console

_IGNORED_NAMES = {
    "__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__", "icon\r",
    "lost+found", "system volume information",
}  # fmt: skip


class EntryKind(Enum):
    FILE = auto()
    DIRECTORY = auto()
    SPECIAL_FILE = auto()  # A pipe, socket or device.
    BROKEN_LINK = auto()
    DUPLICATE_LINK = auto()  # A link to a directory whose images are read under another path.
    UNREADABLE_DIRECTORY = auto()


class DirectoryEntry(NamedTuple):
    path: str
    kind: EntryKind
    error: str = ""  # Why the entry is skipped, unless it is a FILE or a DIRECTORY.

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def is_directory(self) -> bool:
        return self.kind is EntryKind.DIRECTORY


_scan_override: ContextVar[Callable[[str], list[DirectoryEntry]] | None] = ContextVar("scan_override", default=None)


@contextmanager
def override_scans(scan: Callable[[str], list[DirectoryEntry]]) -> Iterator[None]:
    """Makes `scan_directory` call `scan` in the block, so that every format's reader sees the same filtered tree."""
    token = _scan_override.set(scan)
    try:
        yield
    finally:
        _scan_override.reset(token)


def scan_directory(directory: Path | str) -> list[DirectoryEntry]:
    """Returns the result of `read_directory`, or of the function that overrides it."""
    return list((_scan_override.get() or read_directory)(str(directory)))


def read_directory(directory: str) -> list[DirectoryEntry]:
    """Returns the entries of `directory` by name, without hidden files, system files and visiongate workspaces.

    If `directory` cannot be listed, the result is one UNREADABLE_DIRECTORY entry for the directory itself.
    """
    try:
        os.stat(os.path.join(directory, "."))  # Listing a directory and entering it are separate permissions.
        with os.scandir(directory) as iterator:
            os_entries = [entry for entry in iterator if not _is_ignored_name(entry.name)]
    except OSError as error:
        return [DirectoryEntry(str(directory), EntryKind.UNREADABLE_DIRECTORY, describe_os_error(error))]
    os_entries.sort(key=lambda entry: entry.name)
    return [entry for entry in map(_classify_entry, os_entries) if not _is_workspace(entry)]


def require_readable(directory: Path | str) -> None:
    """Raises SourceError if `directory` cannot be listed."""
    for entry in scan_directory(directory):
        if entry.kind is EntryKind.UNREADABLE_DIRECTORY:
            raise SourceError(entry.path, entry.error)


def list_entries(directory: Path | str) -> list[Path]:
    """Returns the regular files and the directories directly in `directory`."""
    entries = scan_directory(directory)
    return [Path(entry.path) for entry in entries if entry.kind in (EntryKind.FILE, EntryKind.DIRECTORY)]


def list_subdirectories(directory: Path | str) -> list[DirectoryEntry]:
    return [entry for entry in scan_directory(directory) if entry.is_directory]


def _is_ignored_name(name: str) -> bool:
    return name.startswith(".") or name.lower() in _IGNORED_NAMES


def _is_workspace(entry: DirectoryEntry) -> bool:
    return entry.is_directory and os.path.exists(f"{entry.path}/{WORKSPACE_MARKER}")


def _classify_entry(entry: os.DirEntry[str]) -> DirectoryEntry:
    try:
        if entry.is_file():
            return DirectoryEntry(entry.path, EntryKind.FILE)
        if not stat.S_ISDIR(entry.stat().st_mode):
            return DirectoryEntry(entry.path, EntryKind.SPECIAL_FILE, NOT_A_FILE_MESSAGE)
    except OSError as error:
        return DirectoryEntry(entry.path, EntryKind.BROKEN_LINK, describe_os_error(error))
    if entry.is_symlink():
        target = Path(entry).resolve()
        if any(parent.resolve().is_relative_to(target) for parent in Path(os.path.abspath(entry)).parents):
            return DirectoryEntry(entry.path, EntryKind.DUPLICATE_LINK, "a link to a parent directory")
    return DirectoryEntry(entry.path, EntryKind.DIRECTORY)


class DirectoryWalker:
    """Visits each directory once, however many symbolic links point to it."""

    def __init__(self) -> None:
        self._claimed_directories: set[Path] = set()
        self._claimed_ancestors: set[Path] = set()

    def claim_directory(self, directory: DirectoryEntry) -> DirectoryEntry:
        """Claims the tree of `directory` and returns it, or returns a DUPLICATE_LINK if it overlaps a claimed tree."""
        real_path = Path(directory.path).resolve()
        if real_path in self._claimed_ancestors or self._is_inside_claimed_tree(real_path):
            reason = "a link to images that are read under another path"
            return DirectoryEntry(directory.path, EntryKind.DUPLICATE_LINK, reason)
        self._claimed_directories.add(real_path)
        self._claimed_ancestors.update(real_path.parents)
        return directory

    def _is_inside_claimed_tree(self, real_path: Path) -> bool:
        """A hidden subdirectory does not count as inside, because the scan of that tree skips it."""
        return any(
            not any(map(_is_ignored_name, real_path.relative_to(ancestor).parts))
            for ancestor in (real_path, *real_path.parents)
            if ancestor in self._claimed_directories
        )

    def iterate_leaves(self, entry: DirectoryEntry) -> Iterator[DirectoryEntry]:
        """Yields the files and the skipped entries under `entry` depth-first, or `entry` itself if it is one."""
        if not entry.is_directory:
            yield entry
            return
        for child in scan_directory(entry.path):
            if child.kind is EntryKind.DIRECTORY:
                yield from self.iterate_leaves(self.claim_directory(child) if os.path.islink(child.path) else child)
            else:
                yield child


def walk_tree(directory: Path | str) -> Iterator[DirectoryEntry]:
    """Yields the files and the skipped entries under `directory`, following each symbolic link at most once."""
    walker = DirectoryWalker()
    return walker.iterate_leaves(walker.claim_directory(DirectoryEntry(str(directory), EntryKind.DIRECTORY)))


def walk_files(directory: Path | str) -> Iterator[str]:
    """Yields each file under `directory`, and each broken link with an image suffix. Prints any other skipped entry."""
    for entry in walk_tree(directory):
        if entry.kind is EntryKind.FILE or (entry.kind is EntryKind.BROKEN_LINK and has_image_suffix(entry.path)):
            yield entry.path
        else:
            console.print_message(f"Skipped {make_printable(entry.path)}: {entry.error}.")
