"""Maps a function over work items on Beam, as a Create followed by a Map, which every runner supports."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from trainer_module.errors import VisiongateError
from trainer_module.utils import console

WORKER_STARTUP_TIMEOUT_SECONDS = 300


def uses_dask_runner(beam_args: list[str]) -> bool:
    return "daskrunner" in " ".join(beam_args).lower()


def map_with_beam(function: Callable[[Any], object], work_items: Sequence[Any], beam_args: list[str]) -> None:
    """Calls `function` on each of `work_items`, on the runner that `beam_args` selects, and discards the results.

    A worker may die or repeat an item, so `function` must be idempotent and write its files atomically. An OSError on
    a worker is raised as an OSError with the same errno.
    """
    import apache_beam as beam

    import components.patches  # noqa: F401

    pipeline_args = list(beam_args)
    if uses_dask_runner(beam_args):
        # Beam resolves this runner only by its full name, and by default assigns 128 items to one task.
        pipeline_args.append("--runner=apache_beam.runners.dask.dask_runner.DaskRunner")
        if not any(argument.startswith(("--dask_partition_size", "--dask_npartitions")) for argument in beam_args):
            pipeline_args.append("--dask_partition_size=1")
        _wait_for_dask_worker(beam_args)

    pipeline = beam.Pipeline(argv=pipeline_args)
    try:
        with pipeline:
            collection = pipeline | beam.Create(work_items, reshuffle=bool(beam_args))
            _ = collection | "Work" >> beam.Map(_apply_function, function)
    except Exception as error:
        # Beam relays only the text of a remote worker's exception, so there is no errno attribute to read.
        errno_match = re.search(r"\[Errno (\d+)\]", str(error))
        if errno_match:
            error_code = int(errno_match[1])
            raise OSError(error_code, os.strerror(error_code)) from error
        raise
    if uses_dask_runner(beam_args):
        pipeline.result.client.close()  # The runner leaves its connection open.


def _wait_for_dask_worker(beam_args: list[str]) -> None:
    """Raises VisiongateError if no worker joins in time. Dask itself would wait silently and indefinitely."""
    from distributed import Client

    address_match = re.search(r"--dask_client_address[= ](\S+)", " ".join(beam_args))
    if not address_match:
        return
    scheduler_address = address_match[1]
    try:
        with Client(scheduler_address, set_as_default=False) as client:
            if not client.nthreads():
                console.print_message(f"  Waiting for a Dask worker to join {scheduler_address}.")
                client.wait_for_workers(1, timeout=WORKER_STARTUP_TIMEOUT_SECONDS)
    except OSError as error:  # This includes TimeoutError.
        raise VisiongateError(
            f"No Dask worker is reachable through --dask_client_address={scheduler_address}.",
            remedy="Start the scheduler and its workers, or remove the runner from beam_args.",
        ) from error


def _apply_function(work_item: Any, function: Callable[[Any], object]) -> None:
    function(work_item)
