"""Extracts a zip or tar archive into one directory, with limits on its expanded size."""

import errno
import gzip
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from components.data.sources.errors import SourceError
from components.storage.checksums import is_output_complete, write_completion_marker
from components.storage.ownership import delete_entries, list_recorded_entries, quarantine_path, record_entries

MAX_MEMBERS = 10_000_000
MAX_EXPANSION_RATIO = 200
ALWAYS_ALLOWED_BYTES = 1 << 30  # MAX_EXPANSION_RATIO applies only above this expanded size.
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_CORRUPT_ARCHIVE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    EOFError,
    KeyError,  # A link to a missing member.
    RuntimeError,  # An encrypted member.
    ValueError,  # A name that is not UTF-8.
)
_MEMBER_NAME_ERRORS: dict[int | None, str] = {
    errno.ENAMETOOLONG: "is too long for the file system",
    **dict.fromkeys((errno.EEXIST, errno.EISDIR, errno.ENOTDIR), "uses one path as both a file and a directory"),
}
_MAX_DISPLAYED_NAME_LENGTH = 80


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def check_expansion(archive: Path, expanded_bytes: int, member_count: int) -> None:
    """Raises SourceError if `archive` may be a decompression bomb."""
    max_bytes = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION_RATIO * archive.stat().st_size)
    if expanded_bytes > max_bytes or member_count > MAX_MEMBERS:
        raise SourceError(
            archive,
            f"it expands past the limit of {MAX_EXPANSION_RATIO} times its size or {MAX_MEMBERS:,} files",
            "If that is expected, extract it yourself.",
        )


def extract_archive(archive: Path, output_directory: Path) -> None:
    """Creates `output_directory` atomically, with regular files only, and writes a completion marker in its parent.

    Does nothing if a complete extraction exists.

    Raises:
        SourceError: The archive is corrupt, exceeds a limit, or has a member with an invalid path.
    """
    parent_directory = output_directory.parent
    if output_directory.exists() and is_output_complete(parent_directory):
        return
    parent_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent_directory) as temporary_directory:
        staging_directory = Path(temporary_directory, output_directory.name)
        entry_names = _extract_members(archive, staging_directory)
        recorded_names = list_recorded_entries(parent_directory) or []
        stale_names = [name for name in recorded_names if name.startswith(f"{output_directory.name}/")]
        delete_entries(parent_directory, stale_names)
        quarantine_path(output_directory)
        record_entries(parent_directory, entry_names)
        staging_directory.rename(output_directory)
        write_completion_marker(parent_directory, set(entry_names))


def _extract_members(archive: Path, directory: Path) -> list[str]:
    """Returns the created entries, relative to the parent of `directory`. Each is journaled before it is written."""
    entry_names = [directory.name]
    record_entries(directory.parent, [directory.name])
    directory.mkdir()
    iterate_members = _iterate_zip_members if archive.suffix.lower() == ".zip" else _iterate_tar_members
    try:
        for member_name, content in iterate_members(archive):
            member_path = PurePosixPath(member_name.replace("\\", "/"))
            if member_path.is_absolute() or ".." in member_path.parts:
                cause = f"its member {member_name} points outside the archive's root"
                raise SourceError(archive, cause, "Create the archive again with relative paths.")
            entry_name = str(directory.name / member_path)
            entry_names.append(entry_name)
            record_entries(directory.parent, [entry_name])
            _write_member(archive, member_path, content, directory)
    except _CORRUPT_ARCHIVE_ERRORS as error:
        raise SourceError(archive, str(error).partition("\n")[0] or type(error).__name__) from error
    return entry_names


def _write_member(archive: Path, member_path: PurePosixPath, content: IO[bytes], directory: Path) -> None:
    file = directory / member_path
    try:
        if not file.parent.is_dir():
            file.parent.mkdir(parents=True)
        with file.open("wb") as stream:
            shutil.copyfileobj(content, stream)
    except OSError as error:
        if error.errno not in _MEMBER_NAME_ERRORS:
            raise
        display_name = str(member_path)
        if len(display_name) > _MAX_DISPLAYED_NAME_LENGTH:
            display_name = f"{display_name[:_MAX_DISPLAYED_NAME_LENGTH]}..."
        raise SourceError(
            archive,
            f"the name of its member {display_name!r} {_MEMBER_NAME_ERRORS[error.errno]}",
            "Rename the member and create the archive again.",
        ) from error


def _iterate_zip_members(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(archive, metadata_encoding="utf-8") as zip_file:
        members = [member for member in zip_file.infolist() if not member.filename.endswith(("/", "\\"))]
        check_expansion(archive, sum(member.file_size for member in members), len(members))
        for member in members:
            with zip_file.open(member) as content:
                yield member.filename, content


def _iterate_tar_members(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    expanded_bytes = 0
    with tarfile.open(archive) as tar_file:
        for member_count, member in enumerate(tar_file, 1):
            content = tar_file.extractfile(member)
            if content:
                # A link is extracted as a copy, so it counts with the size of its target.
                expanded_bytes += content.raw.size  # type: ignore[attr-defined]
            check_expansion(archive, expanded_bytes, member_count)
            if content:
                yield member.name, content
