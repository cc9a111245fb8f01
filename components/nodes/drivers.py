"""The base class of the nodes' drivers, and helpers for content-addressed outputs.

A driver runs before TFX's cache lookup. That cache is keyed on the identity of a node's input artifacts, so a promotion
or a changed modification time would cause retraining. The expensive nodes therefore have drivers that name each output
directory by a digest of what determines its content, and their executors skip an output that is already complete.
"""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path

from tfx.dsl.components.base.base_driver import BaseDriver
from tfx.orchestration.metadata import Metadata
from tfx.orchestration.portable.data_types import ExecutionInfo
from tfx.proto.orchestration.driver_output_pb2 import DriverOutput
from tfx.types import Artifact

from components.storage.checksums import JOURNAL_FILE_NAME, is_output_complete, write_completion_marker
from components.storage.ownership import delete_recorded_entries, quarantine_path, record_entries

# The directory name of an output that has no content, such as the champion before the first release.
EMPTY_OUTPUT_NAME = "none"


class Driver(BaseDriver):
    """A driver for TFX's portable launcher, which calls `run` but requires a subclass of the legacy BaseDriver."""

    def __init__(self, metadata_handle: Metadata) -> None:
        self.metadata_handle = metadata_handle

    @abstractmethod
    def run(self, execution_info: ExecutionInfo) -> DriverOutput:
        """Returns the output URIs and execution properties that replace the node's defaults."""


class RunIdDriver(Driver):
    """Names output directories by run id, because TFX's execution ids repeat if the metadata store is recreated."""

    def run(self, execution_info: ExecutionInfo) -> DriverOutput:
        run_id = execution_info.exec_properties["run_id"]
        return build_driver_output(execution_info, dict.fromkeys(execution_info.output_dict, run_id))


def build_driver_output(
    execution_info: ExecutionInfo, output_directories: dict[str, str], **exec_properties: str
) -> DriverOutput:
    """Returns a DriverOutput that relocates outputs and sets `exec_properties`.

    `output_directories` maps an output's key to a directory name, which replaces the last component of its default
    URI, or to an absolute path.
    """
    driver_output = DriverOutput(
        exec_properties={name: {"string_value": value} for name, value in exec_properties.items()}
    )
    for output_key, directory in output_directories.items():
        (artifact,) = execution_info.output_dict[output_key]
        artifact.uri = str(Path(artifact.uri).parent / directory)
        driver_output.output_artifacts[output_key].artifacts.append(artifact.mlmd_artifact)
    return driver_output


def reset_output_directory(artifact: Artifact) -> Path:
    """Empties the artifact's directory, starts its journal, and returns its path.

    If the directory contains files that the journal does not list, it is renamed and they are preserved.
    """
    directory = Path(artifact.uri)
    delete_recorded_entries(directory)
    quarantine_path(directory)
    directory.mkdir()
    record_entries(directory, [JOURNAL_FILE_NAME])
    return directory


def build_if_missing(artifacts: list[Artifact], build_outputs: Callable[[], object]) -> None:
    """Calls `build_outputs` unless all the content-addressed `artifacts` are complete. Sets their `reused` property."""
    is_reused = all(is_output_complete(Path(artifact.uri)) for artifact in artifacts)
    if not is_reused:
        for artifact in artifacts:
            reset_output_directory(artifact)
        build_outputs()
        for artifact in artifacts:
            write_completion_marker(Path(artifact.uri))
    for artifact in artifacts:
        artifact.set_int_custom_property("reused", int(is_reused))
