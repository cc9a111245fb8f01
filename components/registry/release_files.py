"""The file layout of a release, and deletion that is limited to the files that its record lists."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from components.storage.ownership import delete_empty_directory

GRAPH_FILE = "saved_model.pb"
VARIABLES_FILES = ("variables/variables.index", "variables/variables.data-00000-of-00001")
ASSETS_DIRECTORY = "assets.extra"

# The files in ASSETS_DIRECTORY.
RECORD_FILE_NAME = "release.json"
SCHEMA_FILE_NAME = "schema.pbtxt"
STATISTICS_FILE_NAME = "statistics.pb"
LEARNED_IDS_FILE_NAME = "learned.npy"
LEDGER_FILE_NAME = "ledger.npz"
LABELS_FILE_NAME = "labels.parquet"
HELD_OUT_FILE_NAME = "held_out.npz"
APPEARANCE_FILE_NAME = "appearance.npy"
REQUIRED_ASSETS = (SCHEMA_FILE_NAME, STATISTICS_FILE_NAME, LEARNED_IDS_FILE_NAME)
# Format 1 releases have none of these.
OPTIONAL_ASSETS = (LEDGER_FILE_NAME, LABELS_FILE_NAME, HELD_OUT_FILE_NAME, APPEARANCE_FILE_NAME)

RECORD_FILE = f"{ASSETS_DIRECTORY}/{RECORD_FILE_NAME}"
RETIRED_PREFIX = "retired-"
STAGING_PREFIX = ".staging-"

# A record without checksums describes a release that has exactly these files.
_FORMAT_1_FILES = (
    GRAPH_FILE,
    "fingerprint.pb",
    *VARIABLES_FILES,
    *(f"{ASSETS_DIRECTORY}/{file_name}" for file_name in REQUIRED_ASSETS),
)


def is_asset(path: str) -> bool:
    """Returns whether `path`, relative to a release, is in ASSETS_DIRECTORY."""
    return path.startswith(f"{ASSETS_DIRECTORY}/")


def is_release_name(name: str) -> bool:
    """Returns whether the directory name `name` has the form VERSION or retired-VERSION."""
    return name.removeprefix(RETIRED_PREFIX).isdecimal()


def parse_version(release_name: str) -> int:
    """Returns the version in a directory name of the form VERSION or retired-VERSION."""
    return int(release_name.removeprefix(RETIRED_PREFIX))


def compute_record_hash(record_json: bytes) -> str:
    """Returns 12 hexadecimal digits that distinguish two releases with the same version number."""
    return hashlib.sha256(record_json).hexdigest()[:12]


def list_recorded_files(record_json: bytes) -> list[str]:
    """Returns the relative paths of a release's files, or [] if `record_json` is not a release record.

    The order is safe for deletion: the graph comes first, which hides the release, and the record comes last, so that
    an interrupted deletion can be resumed.
    """
    try:
        record = json.loads(record_json)
    except ValueError:
        return []
    if not isinstance(record, dict) or not {"format_version", "run_id", "model_id"} <= record.keys():
        return []
    paths = [path for path in record.get("checksums") or _FORMAT_1_FILES if is_contained(path)]
    return [*sorted(paths, key=lambda path: path != GRAPH_FILE), RECORD_FILE]


def is_contained(path: str) -> bool:
    """Returns whether `path` is relative and has no `..` component."""
    return not Path(path).is_absolute() and ".." not in Path(path).parts


def has_symlink(root: Path, path: str) -> bool:
    """Returns whether any component of the relative `path` below `root` is a symbolic link."""
    return any((root / prefix).is_symlink() for prefix in (Path(path), *Path(path).parents[:-1]))


def is_regular_file(root: Path, path: str) -> bool:
    """Returns whether `root / path` is a file that is reached without following a symbolic link below `root`."""
    return (root / path).is_file() and not has_symlink(root, path)


def delete_files(root: Path, directory: str, paths: Iterable[str]) -> int:
    """Deletes the regular files `paths` of `root / directory`, then their empty parents. Returns the bytes freed."""
    freed_bytes = 0
    directories = {Path(directory), Path(directory, "assets")}  # TensorFlow writes an empty `assets` directory.
    for path in paths:
        directories.update(Path(directory, parent) for parent in Path(path).parents)
        if is_regular_file(root, f"{directory}/{path}"):
            file = root / directory / path
            status = file.stat()
            file.unlink()
            if status.st_nlink == 1:
                freed_bytes += status.st_size
    for subdirectory in sorted(directories, reverse=True):
        if not has_symlink(root, str(subdirectory)):
            delete_empty_directory(root / subdirectory)
    return freed_bytes
