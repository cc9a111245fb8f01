"""Translates the exception of a failed node into an error for the user, and writes the report of refused data."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from components.findings import DataRefusedError, DataSummary, Finding
from components.registry.registry import Registry
from components.report.run_report import RunContext, write_run_report
from components.storage.workspace import Workspace
from pipeline.config.schema import Config
from trainer_module.errors import DataError, VisiongateError


@contextmanager
def translate_node_errors(config: Config, run_id: str, node_id: str, node_seconds: dict[str, float]) -> Iterator[None]:
    """Translates an exception of the block, which executes `node_id`.

    A DataError ends the run with a report, and becomes DataRefusedError. A full disk, or any failure after the run has
    published a release, becomes a VisiongateError that says so. `node_seconds` has the durations of finished nodes.
    """
    try:
        yield
    except DataError as error:
        summary = _summarize_data_error(error)
        _write_refusal_report(config, run_id, node_seconds, summary)
        raise DataRefusedError(str(error), summary) from error
    except Exception as error:
        disk_error = _translate_full_disk_error(error, Workspace(config.workspace))
        registry = Registry(config.registry)
        published_version = _find_published_version(registry, run_id)
        if published_version:
            raise VisiongateError(
                f"{config.name} version {published_version} went live in {registry.serving_dir}. "
                f"After that, {node_id} failed: {disk_error or error}"
            ) from error
        if disk_error:
            raise disk_error from error
        raise


def _summarize_data_error(error: DataError) -> DataSummary:
    if isinstance(error, DataRefusedError):
        return error.summary
    return DataSummary(findings=[Finding(kind="bad_source", message=str(error), refuses=True)])


def _write_refusal_report(config: Config, run_id: str, node_seconds: dict[str, float], summary: DataSummary) -> None:
    registry = Registry(config.registry)
    run_context = RunContext(
        workspace=Workspace(config.workspace),
        run_id=run_id,
        name=registry.name,
        serving_dir=registry.serving_dir,
        data_path=config.data.path,
        serving_version=max(registry.list_versions(), default=None),
        node_seconds=node_seconds,
    )
    write_run_report(run_context, summary)


def _find_published_version(registry: Registry, run_id: str) -> int | None:
    """Returns the version that Pusher published in the run `run_id`, if there is one and the registry is readable."""
    with suppress(OSError):
        for version, record in registry.read_records().items():
            if record.run_id == run_id and record.kind == "gate":
                return version
    return None


def _translate_full_disk_error(error: BaseException | None, workspace: Workspace) -> VisiongateError | None:
    """Returns an error with a remedy if `error` or one of its causes is ENOSPC or EDQUOT.

    TensorFlow, Arrow and Beam raise their own exception types, which keep only the system's message, and no errno.
    """
    while error and not isinstance(error, VisiongateError):
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            location = getattr(error, "filename", None) or f"{workspace.root} or the temporary directory"
            return VisiongateError(workspace.format_full_disk_message(location))
        error = error.__cause__ or error.__context__
    return None
