"""Ingest: decodes and measures every image of any supported data source."""

import json
from pathlib import Path

import PIL
from ml_metadata.proto.metadata_store_pb2 import Artifact, Value
from tfx.dsl.component.experimental.annotations import OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.orchestration.portable.data_types import ExecutionInfo
from tfx.proto.orchestration.driver_output_pb2 import DriverOutput

from components.data.config import DataConfig
from components.data.ingest import decode_cache
from components.data.ingest.ingest import ingest_images, list_retryable_records
from components.data.ingest.shard_writer import has_system_error
from components.data.sources.listing import SourceListing, locate_source
from components.data.sources.records import ImageRecord
from components.nodes.artifacts import Images
from components.nodes.drivers import Driver, build_driver_output, reset_output_directory
from components.registry.registry import Registry
from components.storage.buckets import normalize_location
from components.storage.checksums import compute_digest
from components.storage.code_digest import compute_code_digest
from components.storage.workspace import Workspace
from trainer_module.errors import DataError

RETRYABLE_RECORDS_FILE_NAME = "retryable-items.json"
# This file names the directory that the source was extracted to, so that cleanup keeps it.
EXTRACTION_REFERENCE_FILE_NAME = "source"
# Custom properties of an Images artifact.
FINGERPRINT_KEY = "fingerprint"
RETRY_TOKEN_KEY = "retry_token"
LISTING_CHANGED_KEY = "listing_changed"


@component
def Ingest(
    images: OutputArtifact[Images],
    data_config: Parameter[str],
    workspace_directory: Parameter[str],
    registry_directory: Parameter[str],
    short_side: Parameter[int],
    beam_args: Parameter[str],
    code_digest: Parameter[str],
    source_path: Parameter[str] = "",
    fingerprint: Parameter[str] = "",
    champion_intensity_ranges: Parameter[str] = "{}",
    retry_token: Parameter[str] = "",
) -> None:
    """Writes the images at `source_path` to `images` as shards, resized to at most `short_side` pixels.

    The driver sets the parameters that have defaults. `code_digest`, `fingerprint` and `retry_token` are cache keys.
    Raises DataError if the source has no labeled image.
    """
    config = DataConfig.model_validate_json(data_config)
    workspace = Workspace(Path(workspace_directory))
    listing = SourceListing(Path(source_path), workspace.unpacked, config)
    images.set_string_custom_property(FINGERPRINT_KEY, fingerprint)
    images.set_string_custom_property(RETRY_TOKEN_KEY, retry_token)
    # The driver made its own listing. An I/O error during only one of the two makes them differ.
    images.set_int_custom_property(LISTING_CHANGED_KEY, int(listing.compute_fingerprint() != fingerprint))
    records = listing.list_records()
    if not any(record.label and not record.path.endswith("/") for record in records):
        raise DataError(
            f"{source_path} holds no labelled images.",
            path=Path(source_path),
            remedy="Put them in one directory per class, or list them in a manifest.",
        )

    output_directory = reset_output_directory(images)
    cache_key = compute_digest(short_side, compute_code_digest(decode_cache.__name__), PIL.__version__)
    champion_ranges = {kind: (low, high) for kind, (low, high) in json.loads(champion_intensity_ranges).items()}
    intensity_ranges = ingest_images(
        records,
        output_directory,
        short_side,
        json.loads(beam_args),
        workspace.caches / f"decoded-{cache_key}",
        champion_ranges,
        config.levels,
    )
    listing.build_summary().model_copy(update={"levels": intensity_ranges}).save(output_directory)
    (output_directory / EXTRACTION_REFERENCE_FILE_NAME).write_text(listing.extraction_directory.name)
    retryable_records = list_retryable_records(records, output_directory)
    (output_directory / RETRYABLE_RECORDS_FILE_NAME).write_text(json.dumps(retryable_records))
    images.set_string_custom_property("data_path", source_path)


class IngestDriver(Driver):
    """Adds a fingerprint of the source files to Ingest's parameters, so that changed data misses TFX's cache.

    It also passes the champion's intensity ranges. The champion is not an input, or every run would miss the cache.
    """

    def run(self, execution_info: ExecutionInfo) -> DriverOutput:
        exec_properties = execution_info.exec_properties
        workspace = Workspace(Path(exec_properties["workspace_directory"]))
        config = DataConfig.model_validate_json(exec_properties["data_config"])
        source_path = locate_source(config, workspace)
        fingerprint = SourceListing(source_path, workspace.unpacked, config).compute_fingerprint()
        champion = Registry(normalize_location(exec_properties["registry_directory"])).find_champion()
        with self.metadata_handle as metadata:
            previous_outputs = metadata.store.get_artifacts_by_type(Images.TYPE_NAME)
        return build_driver_output(
            execution_info,
            {},
            source_path=str(source_path),
            fingerprint=fingerprint,
            champion_intensity_ranges=json.dumps(champion.get_intensity_ranges() if champion else {}),
            retry_token=_get_retry_token(previous_outputs, fingerprint, exec_properties["short_side"]),
        )


def _get_retry_token(outputs: list[Artifact], fingerprint: str, short_side: int) -> str:
    """Returns the part of the cache key that changes when a cached output for `fingerprint` is stale.

    A transient error changes no file's size or time, so `fingerprint` does not detect its end. Only the records that
    failed are read again, so a permanently unreadable file costs one read per run and keeps the cache valid.
    """
    matches = [output for output in outputs if _get_property(output, FINGERPRINT_KEY).string_value == fingerprint]
    if not matches:
        return ""
    latest_output = max(matches, key=lambda output: output.id)
    token = _get_property(latest_output, RETRY_TOKEN_KEY).string_value
    cached_outputs = [output for output in matches if _get_property(output, RETRY_TOKEN_KEY).string_value == token]
    if any(_is_stale(output, short_side) for output in cached_outputs):
        return str(latest_output.id)
    return token


def _is_stale(output: Artifact, short_side: int) -> bool:
    """Returns whether `output` omits images because of an error that no longer occurs."""
    if _get_property(output, LISTING_CHANGED_KEY).int_value:
        return True
    try:
        rows = json.loads(Path(output.uri, RETRYABLE_RECORDS_FILE_NAME).read_bytes())
    except (OSError, ValueError):  # The output was pruned or is corrupt, so the launcher will not reuse it.
        return False
    return not all(has_system_error(ImageRecord(*row), short_side) for row in rows)


def _get_property(output: Artifact, key: str) -> Value:
    return output.custom_properties.get(key, Value())


Ingest.DRIVER_CLASS = IngestDriver
