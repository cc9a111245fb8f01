"""The per-image nodes on a Dask scheduler with two worker processes: `make cluster-test`."""

import json
import subprocess
import time

import pandas as pd
import pytest

from components.beam_map import map_with_beam
from tests.e2e.test_photos import write_dinov2_weights, write_photos
from tests.helpers import DASK_EXECUTABLE, VISIONGATE_EXECUTABLE, run_cli, run_cli_json
from tests.long.servers import find_free_port, wait_for_port
from trainer_module.errors import VisiongateError

RUN_ARGUMENTS = ["run", "--data=data", "--recipe=photos", "--set=model.weights=tiny.safetensors"]
RUN_ARGUMENTS += ["--set=preprocess.size=42"]
LOOPBACK_OPTIONS = ("--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0")


@pytest.fixture
def scheduler_address(start):
    port = find_free_port()
    start(DASK_EXECUTABLE, "scheduler", f"--port={port}", *LOOPBACK_OPTIONS)
    wait_for_port(port)
    return f"127.0.0.1:{port}"


def test_dask_results_match_local_results_when_worker_is_killed(tmp_path, start, scheduler_address):
    write_dinov2_weights(tmp_path / "tiny.safetensors")
    write_photos(tmp_path / "data", range(1000))
    worker_options = ("--nthreads=1", "--no-nanny", "--memory-limit=0", *LOOPBACK_OPTIONS)
    workers = [start(DASK_EXECUTABLE, "worker", f"tcp://{scheduler_address}", *worker_options) for _ in range(2)]
    dask_option = f"--set=beam_args=[--runner=DaskRunner, --dask_client_address={scheduler_address}]"

    command = [VISIONGATE_EXECUTABLE, *RUN_ARGUMENTS, dask_option, "--workspace=dask", "--json"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        while len(list(tmp_path.glob("dask/artifacts/Ingest/images/*/*.table"))) < 8 and process.poll() is None:
            time.sleep(0.01)
        workers[0].kill()
        dask_result = json.load(process.stdout)
    local_result = run_cli_json(*RUN_ARGUMENTS, "--workspace=local", cwd=tmp_path)
    for key in ("status", "counts", "test_accuracy", "reasons"):
        assert dask_result[key] == local_result[key]

    tables = []
    for workspace, options in (("dask", [dask_option]), ("local", [])):
        run_cli("predict", "data", f"--output={workspace}.parquet", f"--workspace={workspace}", *options, cwd=tmp_path)
        tables.append(pd.read_parquet(tmp_path / f"{workspace}.parquet"))
    pd.testing.assert_frame_equal(*tables, rtol=0, atol=1e-6)
    # A second directory would mean that training did not use the workers' features.
    assert len(list(tmp_path.glob("dask/caches/features-*"))) == 1


def test_map_with_beam_times_out_without_workers(scheduler_address, monkeypatch):
    monkeypatch.setattr("components.beam_map.WORKER_STARTUP_TIMEOUT_SECONDS", 1)
    with pytest.raises(VisiongateError, match="No Dask worker"):
        map_with_beam(print, [1], ["--runner=DaskRunner", f"--dask_client_address={scheduler_address}"])
