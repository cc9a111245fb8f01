"""Detects the format of a local path, and reads it so that every file is accounted for."""

import functools
from collections.abc import Callable
from pathlib import Path

from components.data.config import DataConfig
from components.data.sources.accounting import account_for_files
from components.data.sources.archives import is_archive
from components.data.sources.arrays import find_array_source
from components.data.sources.cifar import find_cifar_source
from components.data.sources.directories import read_class_directories
from components.data.sources.errors import SourceError
from components.data.sources.filtered_tree import FilteredTree
from components.data.sources.idx import find_idx_source
from components.data.sources.label_values import clear_labels_in_unlabeled_directories, normalize_labels
from components.data.sources.layout import contains_image_files, find_wrapper_directory
from components.data.sources.masks import are_masks_plausible
from components.data.sources.parquet import find_parquet_source
from components.data.sources.records import Source, has_image_suffix
from components.data.sources.references import is_documentation
from components.data.sources.scanner import (
    DirectoryEntry,
    EntryKind,
    list_entries,
    override_scans,
    read_directory,
    require_readable,
    walk_tree,
)
from components.data.sources.suggestions import SuggestionTester
from components.data.sources.tables.selection import find_table_source
from components.data.sources.tfrecords import find_tfrecord_source
from components.data.sources.webdataset import find_webdataset_source, is_webdataset_shard
from components.findings import format_truncated_list

# The format detectors, in order of precedence. Each returns None for a path in another format. If all do, a directory
# is read as class directories.
SOURCES: list[Callable[[Path, DataConfig], Source | None]] = [
    find_cifar_source,
    find_tfrecord_source,
    find_array_source,
    find_idx_source,
    find_parquet_source,
    find_webdataset_source,
    find_table_source,
]


def read_source(path: Path, config: DataConfig) -> Source:
    """Returns the contents of a file or directory. Raises SourceError, whose remedy has the settings that work."""
    cached_read_directory = functools.cache(read_directory)
    root = path if path.is_dir() else path.parent

    def read_with_config(trial_config: DataConfig) -> Source:
        return _read_filtered_source(path, root, trial_config, cached_read_directory)

    try:
        return read_with_config(config)
    except SourceError as error:
        tester = SuggestionTester(read_with_config, FilteredTree(root, [], cached_read_directory).format_pattern)
        raise tester.add_working_settings(error, config) from error


def has_container_files(directory: Path, config: DataConfig) -> bool:
    """Returns whether `directory`, or a wrapper directory in it, has files that embed images, such as Parquet."""
    if any(find_source(directory, config) for find_source in SOURCES if find_source is not find_table_source):
        return True
    wrapper_directory = find_wrapper_directory(directory)
    return wrapper_directory is not None and has_container_files(wrapper_directory, config)


def _read_filtered_source(
    path: Path, root: Path, config: DataConfig, read_entries: Callable[[str], list[DirectoryEntry]]
) -> Source:
    tree = FilteredTree(root, config.exclude, read_entries)
    with override_scans(tree.scan_directory):
        files = [file for file, kind, _ in walk_tree(path) if kind is EntryKind.FILE] if path.is_dir() else []
    if tree.mask_files and not are_masks_plausible(tree.mask_files, list(filter(has_image_suffix, files))):
        files = sorted([*files, *tree.mask_files])
        tree = FilteredTree(root, config.exclude, read_entries, skips_masks=False)
    with override_scans(tree.scan_directory):
        source = _detect_source_or_name_archives(path, config)
        records = source.records
        if config.exclude:  # A table's paths bypass the tree.
            records = [record for record in records if not tree.exclude_if_matched(record.file)]
        if source.has_unconfirmed_labels:
            records = clear_labels_in_unlabeled_directories(records, root, config.class_map)
        source = source._replace(records=normalize_labels(records, config.class_map))
        if path.is_dir():
            source = account_for_files(source, files, root, config)
    if tree.mask_files:
        tree.mask_files.difference_update(record.file for record in source.records)  # A table may list any image.
    return source._replace(findings=[*source.findings, *tree.report_skipped_paths()])


def find_sole_archive(path: Path) -> Path | None:
    """Returns the archive that `path` is, or that it contains with only documentation. A WebDataset shard is none."""
    entries = list_entries(path) if path.is_dir() else [path]
    archives = [entry for entry in entries if is_archive(entry)]
    if len(archives) != 1 or is_webdataset_shard(archives[0]):
        return None
    return archives[0] if all(entry.is_file() and is_documentation(str(entry)) for entry in entries) else None


def _detect_source_or_name_archives(path: Path, config: DataConfig) -> Source:
    archives = [file for file in list_entries(path) if is_archive(file)] if path.is_dir() else []
    if archives and not contains_image_files(path) and not has_container_files(path, config):
        names = format_truncated_list([archive.name for archive in archives])
        raise SourceError(path, f"it has no images outside archives ({names})", "Extract them.")
    return _detect_source(path, config)


def _detect_source(path: Path, config: DataConfig) -> Source:
    if path.is_dir():
        require_readable(path)
    for find_source in SOURCES:
        source = find_source(path, config)
        if source:
            return source
    if not path.is_dir():
        raise SourceError(path, "it is not a directory, a table, or an .npz, TFRecord, IDX, .zip or .tar file")
    wrapper_directory = find_wrapper_directory(path)
    if wrapper_directory:
        return _detect_source(wrapper_directory, config)
    return read_class_directories(path, config.class_depth)
