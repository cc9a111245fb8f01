"""Lists the files of a data directory that may be tables of its images."""

from pathlib import Path

from components.data.names import find_file_split, infer_directory_splits
from components.data.sources.layout import contains_images, is_auxiliary_directory
from components.data.sources.records import has_image_suffix
from components.data.sources.references import is_documentation
from components.data.sources.scanner import DirectoryEntry, EntryKind, list_subdirectories, scan_directory
from components.data.sources.tables.readers import TABLE_SUFFIXES

# A directory with more files of one type has one for each image.
_MAX_TABLES_PER_SUFFIX = 50


def list_table_files(root: Path) -> list[Path]:
    """Searches `root`, its directories of images or splits, and two levels of directories such as `annotations`.

    Any other subdirectory is searched only for tables that are named as splits.
    """
    files = list_tables_in_directory(root)
    subdirectories = list_subdirectories(root)
    splits = infer_directory_splits([subdirectory.name for subdirectory in subdirectories])
    for subdirectory in subdirectories:
        is_auxiliary = is_auxiliary_directory(subdirectory.name)
        if is_auxiliary or subdirectory.name in splits or contains_images(subdirectory.path):
            files += list_tables_in_directory(subdirectory.path)
        else:
            files += [file for file in list_tables_in_directory(subdirectory.path) if find_file_split(file.stem)]
        for child in list_subdirectories(subdirectory.path) if is_auxiliary else ():
            if is_auxiliary_directory(child.name) and not contains_images(child.path):
                files += list_tables_in_directory(child.path)
    return files


def list_tables_in_directory(directory: Path | str) -> list[Path]:
    files = [Path(entry.path) for entry in scan_directory(directory) if _is_table_file(entry)]
    if not files:
        return []
    suffixes = [file.suffix for file in files]
    sidecar_suffixes = {suffix for suffix in set(suffixes) if suffixes.count(suffix) > _MAX_TABLES_PER_SUFFIX}
    image_stems = {entry.path.rpartition(".")[0] for entry in scan_directory(directory) if has_image_suffix(entry.path)}
    return [
        file for file in files if file.suffix not in sidecar_suffixes and str(file.with_suffix("")) not in image_stems
    ]


def _is_table_file(entry: DirectoryEntry) -> bool:
    if not entry.path.lower().endswith(TABLE_SUFFIXES) or entry.kind is not EntryKind.FILE:
        return False
    return not is_documentation(entry.path) and not entry.name.startswith("~$")  # That is Excel's lock file.
