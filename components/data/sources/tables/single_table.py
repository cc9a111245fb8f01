"""Reads one table as a source: locates its images, and reports the tables that are not used with it."""

import os
from pathlib import Path

from components.data.config import DataConfig
from components.data.names import (
    find_file_split,
    infer_directory_splits,
)
from components.data.sources.errors import SourceError
from components.data.sources.records import Source
from components.data.sources.tables.discovery import list_tables_in_directory
from components.data.sources.tables.manifest import Manifest, read_manifest
from components.data.sources.tables.path_resolver import ImagePathResolver
from components.data.sources.tables.table import NoImageColumnError
from components.findings import Finding, format_count, format_truncated_list
from components.storage.bucket_cache import BucketCache


def create_path_resolver(table_directory: Path, config: DataConfig) -> ImagePathResolver:
    image_directory = table_directory
    if config.columns.folder:
        image_directory = Path(os.path.normpath(table_directory / config.columns.folder))
    if not image_directory.is_relative_to(table_directory):
        # Of a bucket, only the table's prefix has been downloaded.
        bucket_cache = BucketCache.find_enclosing_cache(image_directory)
        if bucket_cache:
            bucket_cache.sync_prefix(bucket_cache.replace_paths_with_urls(str(image_directory)))
    if not image_directory.is_dir():
        cause = f"data.columns.folder is {config.columns.folder!r}, but there is no such directory"
        raise SourceError(image_directory, cause)
    return ImagePathResolver(image_directory)


def read_explicit_manifest(file: Path, config: DataConfig) -> Source:
    resolver = create_path_resolver(file.parent, config)
    manifest = read_manifest(file, config.columns, resolver, find_file_split(file.stem))
    if manifest.records and not manifest.has_images():
        raise create_missing_images_error(manifest)
    sibling_stems = [sibling.stem for sibling in list_tables_in_directory(file.parent) if sibling.suffix == file.suffix]
    splits_by_stem = infer_directory_splits(sibling_stems)
    unused_reasons = {}
    if file.stem in splits_by_stem:
        reason = "set data.path to its directory to read both tables"
        unused_reasons = {str(file.with_stem(stem)): reason for stem in splits_by_stem if stem != file.stem}
    return Source(
        [file],
        manifest.records,
        format_description=f"the table {file.name}, with {manifest.column_mapping.format_description()}",
        findings=report_unused_tables(unused_reasons),
    )


def create_missing_images_error(manifest: Manifest) -> NoImageColumnError:
    cause = "none of the images that it lists exists"
    if manifest.records:
        cause += f", such as {os.path.relpath(manifest.records[0].file, manifest.file.parent)}"
    remedy = "If they are in another directory, data.columns.folder names it."
    return NoImageColumnError(manifest.file, cause, remedy)


def report_unused_tables(reasons_by_path: dict[str, str]) -> list[Finding]:
    if not reasons_by_path:
        return []
    names = format_truncated_list([os.path.basename(path) for path in reasons_by_path])
    message = f"Did not use {format_count(len(reasons_by_path), 'table')}: {names}."
    return [Finding(kind="unused_table", message=message, paths=list(reasons_by_path), causes=reasons_by_path)]
