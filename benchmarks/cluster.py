"""Data in a bucket compared with data on disk, and the per-image nodes on one and two Dask workers."""

import os
import shutil

from benchmarks.measure import BenchmarkConfig, BenchmarkResults, measure_visiongate
from benchmarks.speed import SHORT_TRAINING_OPTIONS, measure_training_run


def measure_bucket_ingest(config: BenchmarkConfig) -> BenchmarkResults:
    """Runs on `--bucket`, a copy of CIFAR-10. Ingest's time includes listing and downloading."""
    if not config.bucket_url:
        return
    for storage_name, dataset in (("disk", config.cifar_directory), ("bucket", config.bucket_url)):
        directory = config.scratch_directory / storage_name
        for run_name in ("first night", "unchanged"):
            measurement = measure_visiongate("run", "--data", dataset, *SHORT_TRAINING_OPTIONS, cwd=directory)
            yield measurement.build_result(
                f"{storage_name}, {run_name}", ingest=measurement.json_output["seconds"]["Ingest"]
            )


def measure_dask_scaling(config: BenchmarkConfig) -> BenchmarkResults:
    """Pins each worker to one core, to simulate separate machines."""
    from distributed import Client

    for worker_count in (1, 2):
        directory = config.scratch_directory / str(worker_count)
        with Client(n_workers=worker_count, threads_per_worker=1, memory_limit=0, dashboard_address=None) as client:
            for core, worker in zip(sorted(os.sched_getaffinity(0)), client.nthreads(), strict=False):
                client.run(os.sched_setaffinity, 0, {core}, workers=[worker])
            dask_option = f"--set=beam_args=[--runner=DaskRunner, '--dask_client_address={client.scheduler.address}']"
            yield measure_training_run(f"{worker_count} workers", config.photos_directory, directory, dask_option)
            measurement = measure_visiongate(
                "predict", config.photos_directory, "--output=out.csv", dask_option, cwd=directory
            )
            yield measurement.build_result(f"predict, {worker_count} workers")
            shutil.rmtree(directory)
