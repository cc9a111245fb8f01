"""Locates the data, detects its format and lists its images."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from components.data.config import DIGITS, DOWNLOADS, DataConfig
from components.data.names import make_printable
from components.data.sources.archives import extract_archive
from components.data.sources.arrays import load_digits_source
from components.data.sources.detection import find_sole_archive, read_source
from components.data.sources.errors import SourceError
from components.data.sources.label_values import normalize_labels
from components.data.sources.records import (
    EMBEDDED_IMAGES_FILE_NAME,
    EmbeddedImage,
    ImageRecord,
    describe_os_error,
    has_image_suffix,
    pack_embedded_images,
    raise_if_exhausted,
)
from components.data.sources.tables.readers import TABLE_SUFFIXES
from components.findings import DataSummary, Finding
from components.storage.bucket_cache import BucketCache
from components.storage.buckets import is_bucket
from components.storage.checksums import compute_digest
from components.storage.code_digest import compute_code_digest
from components.storage.ownership import protect_inputs, record_new_entries
from components.storage.workspace import Workspace
from trainer_module.errors import DataError, VisiongateError
from trainer_module.utils import console
from trainer_module.utils.files import open_atomic


def locate_source(config: DataConfig, workspace: Workspace) -> Path:
    """Returns the local path of `config.path`, after downloading a named data set or a bucket prefix."""
    if config.path in DOWNLOADS:
        return _download_data_set(config, workspace.downloads)
    return sync_bucket_source(config.path, workspace.bucket_cache)


def sync_bucket_source(uri: str, bucket_cache: BucketCache) -> Path:
    """Downloads a bucket URL and returns the path of its local copy. A local path is returned unchanged.

    For a file that refers to its siblings, such as a manifest, the parent prefix is downloaded too.

    Raises:
        DataError: The bucket has no object at or under `uri`.
    """
    if not is_bucket(uri):
        return Path(uri)
    local_path = bucket_cache.sync_prefix(uri)
    if not local_path.exists():
        raise DataError(f"There is no data at {uri}.", remedy="Check the bucket's name and the path.")
    if local_path.is_file() and is_container_file(local_path) and local_path.suffix.lower() != ".npz":
        bucket_cache.sync_prefix(uri.rpartition("/")[0])
    return local_path


def is_container_file(path: Path) -> bool:
    """Returns whether the name of `path` is that of a file that embeds or lists many images."""
    name = path.name.lower()
    if has_image_suffix(name):
        return False
    return name.endswith((".npz", *TABLE_SUFFIXES)) or ".tfrec" in name or "ubyte" in name


class SourceListing:
    """The images at a local path, in any supported format.

    Attributes:
        extraction_directory: The subdirectory of `unpacked_directory` to which an archive or the embedded images are
            extracted, once for each version of the data.
    """

    def __init__(self, path: Path, unpacked_directory: Path, config: DataConfig | None = None) -> None:
        """Scans `path`, and raises SourceError if it is missing, corrupt or ambiguous."""
        config = config or DataConfig()
        self._path = path
        self._declared_classes = config.class_map.keys()
        self._read_path = path  # For an archive, this becomes the extracted copy.
        self._unpacked_directory = unpacked_directory
        self._workspace = Workspace(unpacked_directory.parent)
        self._bucket_cache = self._workspace.bucket_cache
        with self._translate_source_errors():
            is_digits = str(path) == DIGITS
            if not is_digits:
                path.stat()  # Raises if the data was removed after the config was validated.
            archive = None if is_digits else find_sole_archive(path)
            if archive:
                self._path = archive
                self.extraction_directory = self._get_extraction_directory([archive], config)
                extract_archive(archive, self.extraction_directory / "files")
                self._read_path = self.extraction_directory / "files"
                source = read_source(self._read_path, config)
            else:
                source = load_digits_source() if is_digits else read_source(path, config)
                self.extraction_directory = self._get_extraction_directory(source.files, config)
        self._source = source._replace(records=self._download_bucket_objects(source.records))
        self._protect_inputs()

    def compute_fingerprint(self) -> str:
        """Returns a digest that changes when any file of the data is added, removed, moved or modified."""
        hasher = hashlib.sha256(repr([_format_file_state(file) for file in self._source.files]).encode())
        hasher.update(repr([finding.paths for finding in self._source.findings]).encode())
        for record in self._source.records:
            line = f"{_format_file_state(record.file)} {record.label} {record.split} {record.listing_error}\n"
            hasher.update(os.fsencode(line))
        return hasher.hexdigest()[:24]

    def list_records(self) -> list[ImageRecord]:
        """Returns every record, extracting embedded images if needed. Raises SourceError for a corrupt container."""
        records = list(self._source.records)
        if self._source.read_embedded_images:
            embedded_records = self._load_embedded_records(self._source.read_embedded_images)
            records += normalize_labels(embedded_records, self._declared_classes)
        if self._read_path == self._path and not self._path.is_relative_to(self._bucket_cache.root):
            return records
        return [record._replace(path=self._to_display_path(record.path)) for record in records]

    def build_summary(self) -> DataSummary:
        """Returns the description of the detected format, and the findings about the files that are not used."""
        return DataSummary(
            reading=make_printable(self._source.format_description),
            findings=[self._to_display_finding(finding) for finding in self._source.findings],
        )

    def _get_extraction_directory(self, container_files: Iterable[Path], config: DataConfig) -> Path:
        # The index in that directory depends on the readers' code, and contains absolute paths.
        return self._unpacked_directory / compute_digest(
            *map(_format_file_state, container_files),
            compute_code_digest(__name__),
            config.columns,
            config.exclude,
            self._unpacked_directory,
        )

    def _download_bucket_objects(self, records: Sequence[ImageRecord]) -> Sequence[ImageRecord]:
        """Downloads the bucket URLs that a manifest lists, and points their records at the local copies."""
        urls = {record.file for record in records if record.file.startswith(("s3:", "gs:"))}
        if not urls:
            return records
        self._bucket_cache.sync_objects(urls)
        return [
            record._replace(file=str(self._bucket_cache.get_local_path(record.file))) if record.file in urls else record
            for record in records
        ]

    def _protect_inputs(self) -> None:
        """Exempts the data from cleanup if it is in a directory that an earlier run created."""
        directories = {record.file.rpartition("/")[0] for record in self._source.records}
        extraction_prefix = str(self.extraction_directory)
        input_directories = [directory for directory in directories if not directory.startswith(extraction_prefix)]
        protect_inputs([str(self._path), *input_directories], [self._unpacked_directory, self._workspace.artifacts])

    def _load_embedded_records(self, read_images: Callable[[], Iterable[EmbeddedImage]]) -> list[ImageRecord]:
        index_file = self.extraction_directory / "embedded.json"
        if not (index_file.exists() and (self.extraction_directory / EMBEDDED_IMAGES_FILE_NAME).exists()):
            with record_new_entries(self.extraction_directory):
                with self._translate_source_errors():
                    records = pack_embedded_images(read_images(), self.extraction_directory)
                with open_atomic(index_file) as stream:
                    stream.write(json.dumps(records).encode())
        return [ImageRecord(*fields) for fields in json.loads(index_file.read_bytes())]

    def _to_display_path(self, path: str) -> str:
        """Maps a path in an extracted archive or in the bucket cache to the path or URL that the user configured."""
        if path.startswith(str(self._read_path)):
            path = str(self._path) + path.removeprefix(str(self._read_path))
        return self._bucket_cache.replace_paths_with_urls(path)

    def _to_display_finding(self, finding: Finding) -> Finding:
        paths = [make_printable(self._to_display_path(path)) for path in finding.paths]
        causes = {
            make_printable(self._to_display_path(path)): make_printable(cause) for path, cause in finding.causes.items()
        }
        return finding.model_copy(update={"message": make_printable(finding.message), "paths": paths, "causes": causes})

    @contextmanager
    def _translate_source_errors(self) -> Iterator[None]:
        """Raises failures to read the data as SourceError, with the path that the user configured."""
        try:
            yield
        except SourceError as error:
            raise error.with_path(self._to_display_path(str(error.path))) from error
        except OSError as error:
            if not error.filename or Path(error.filename).is_relative_to(self._unpacked_directory):
                raise  # The workspace caused this, and not the data.
            raise SourceError(self._to_display_path(str(error.filename)), describe_os_error(error)) from error


def _format_file_state(file: Path | str) -> str:
    try:
        file_stat = os.stat(file)
    except OSError:
        return f"{file} missing"
    return f"{file} {file_stat.st_size} {file_stat.st_mtime_ns} {file_stat.st_ctime_ns}"


def _download_data_set(config: DataConfig, download_directory: Path) -> Path:
    import pooch

    file_name, sha256 = DOWNLOADS[config.path]
    url = f"{config.mirror.rstrip('/')}/{file_name}"
    if not (download_directory / file_name).exists():
        console.print_message(f"Downloading {url}")
    try:
        return Path(pooch.retrieve(url, f"sha256:{sha256}", file_name, download_directory))
    except ValueError as error:
        raise DataError(f"{url} does not have the published checksum, and was discarded.") from error
    except OSError as error:
        raise_if_exhausted(error)
        cause = type(error).__name__
        remedy = "Download it yourself and set data.path to the file, or set data.mirror."
        raise VisiongateError(f"Cannot download {url} ({cause}).", cause=cause, remedy=remedy) from error
