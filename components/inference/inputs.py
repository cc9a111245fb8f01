"""Lists and reads the images to predict. Any labels in the source are ignored."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from components.data.config import NO_COLUMN, ColumnsConfig, DataConfig
from components.data.images.codec import UnreadableImageError
from components.data.images.intensity import IntensityRanges
from components.data.images.model_input import to_model_input
from components.data.names import make_printable
from components.data.sources.archives import extract_archive, is_archive
from components.data.sources.detection import has_container_files
from components.data.sources.listing import SourceListing, is_container_file, sync_bucket_source
from components.data.sources.records import ImageRecord, describe_os_error, has_image_suffix, read_file_range
from components.data.sources.scanner import walk_files
from components.storage.buckets import is_bucket
from components.storage.workspace import Workspace
from trainer_module.errors import ConfigError


def list_input_images(
    paths: Sequence[str], extraction_directory: Path, columns: ColumnsConfig | None = None
) -> Iterator[ImageRecord]:
    """Yields a record for each image in `paths`. Raises ConfigError if a local path does not exist.

    Args:
        paths: Image files, directories, bucket URLs, or any other data source.
        extraction_directory: Where archives and container files are extracted. Its parent holds the bucket cache.
        columns: The column names, for a manifest.
    """
    for path in paths:
        if not (is_bucket(path) or os.path.exists(path)):
            raise ConfigError(f"There is no file or directory {path}.")
    unlabeled_columns = (columns or ColumnsConfig()).model_copy(update={"label": NO_COLUMN, "split": NO_COLUMN})
    config = DataConfig(columns=unlabeled_columns)
    bucket_cache = Workspace(extraction_directory.parent).bucket_cache
    for index, path in enumerate(paths):
        if is_bucket(path):
            local_path = str(sync_bucket_source(path, bucket_cache))
            for record in list_input_images([local_path], extraction_directory / f"bucket-{index}", columns):
                yield record._replace(path=bucket_cache.replace_paths_with_urls(record.path))
        elif is_archive(Path(path)):
            archive_directory = extraction_directory / f"archive-{index}"
            extract_archive(Path(path), archive_directory)
            for record in _list_local_images(str(archive_directory), extraction_directory, config):
                yield record._replace(path=record.path.replace(str(archive_directory), path, 1))
        else:
            yield from _list_local_images(path, extraction_directory, config)


def _list_local_images(path: str, extraction_directory: Path, config: DataConfig) -> Iterator[ImageRecord]:
    """Yields the image files at `path` or, if there are none, the images that a manifest or container declares."""
    has_image_files = False
    for image_file in _list_image_files(path, config):
        has_image_files = True
        yield ImageRecord(image_file, "", "", image_file)
    if not has_image_files:
        records = SourceListing(Path(path), extraction_directory, config).list_records()
        yield from (record for record in records if record.is_declared_image)


def _list_image_files(path: str, config: DataConfig) -> Iterable[str]:
    if os.path.isdir(path):
        return [] if has_container_files(Path(path), config) else filter(has_image_suffix, walk_files(path))
    return [] if is_container_file(Path(path)) else [path]


def read_input_images(
    records: Iterable[ImageRecord], intensity_ranges: IntensityRanges, failures: dict[str, str]
) -> Iterator[tuple[str, bytes]]:
    """Yields each image's printable path and the bytes to pass to the model.

    An unreadable image is skipped, and its error message is added to `failures` under its path.
    """
    for record in records:
        path = make_printable(record.path)
        try:
            content = read_file_range(record.file, record.offset, record.length)
            model_input = to_model_input(content, intensity_ranges or None)
        except OSError as error:
            failures[path] = describe_os_error(error)
        except UnreadableImageError as error:
            failures[path] = str(error)
        else:
            yield path, model_input
