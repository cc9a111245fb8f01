"""Measures the memory of `serve`, and its latency for small requests, under a bounded load of worst-case requests."""

import socket
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import requests
from PIL import Image

from benchmarks.costly_requests import build_large_photo_requests, build_worst_case_requests
from benchmarks.measure import BenchmarkConfig, BenchmarkResults
from benchmarks.speed import measure_training_run
from tests.helpers import encode_test_image
from tests.pipeline.server.helpers import build_request_body, start_server

CLIENT_COUNT = 36
SLOW_CLIENT_COUNT = 200
WORST_CASE_REPEAT_COUNT = 6
REQUEST_TIMEOUT_SECONDS = 90


def measure_worst_case_load(settings: BenchmarkConfig) -> BenchmarkResults:
    """Trains a model for one epoch, and then measures a server for it under load."""
    yield measure_training_run(
        "fast, 1 epoch", settings.cifar_directory, settings.scratch_directory, "--recipe=fast", "--set=train.epochs=1"
    )
    yield from measure_server_under_load(settings.scratch_directory)


def measure_server_under_load(project_directory: Path) -> BenchmarkResults:
    """Starts a server on loopback for the model in `project_directory`, and yields one result per load scenario."""
    photo_bodies = build_large_photo_requests()
    worst_case_bodies = build_worst_case_requests()
    with start_server(project_directory) as (url, server), ExitStack() as slow_clients:
        for description, body in photo_bodies.items():
            yield _measure_scenario(f"4 at once, {description}", [body] * 4, url, server)

        server_address = ("127.0.0.1", urlsplit(url).port)
        for _ in range(SLOW_CLIENT_COUNT):
            client = slow_clients.enter_context(socket.create_connection(server_address, timeout=10))
            client.sendall(b"POST / HTTP/1.1\r\nContent-Length: 30000000\r\n\r\n" + bytes(100_000))
        bodies = list(worst_case_bodies.values()) * WORST_CASE_REPEAT_COUNT
        yield _measure_scenario("all of the worst, and slow clients", bodies, url, server)

        # The headers of these requests show no high cost, so each is decoded in every tier.
        bodies = [worst_case_bodies["repeated scans"]] * CLIENT_COUNT * 2
        yield _measure_scenario("repeated scans alone", bodies, url, server)


def _measure_scenario(name: str, bodies: list[bytes], url: str, server: psutil.Process) -> dict[str, Any]:
    """Sends `bodies` concurrently, and times sequential small requests until all of them have a response."""
    probe_body = build_request_body(encode_test_image(Image.new("RGB", (32, 32)), "JPEG"))
    peak_rss_bytes = 0
    latencies_ms = []
    start_time = time.perf_counter()
    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        futures = [executor.submit(requests.post, url, body, timeout=REQUEST_TIMEOUT_SECONDS) for body in bodies]
        while not all(future.done() for future in futures):
            probe_start_time = time.perf_counter()
            requests.post(url, probe_body, timeout=REQUEST_TIMEOUT_SECONDS).raise_for_status()
            latencies_ms.append(1000 * (time.perf_counter() - probe_start_time))
            with suppress(psutil.Error):  # A decoder process can exit during the measurement.
                processes = [server, *server.children(recursive=True)]
                peak_rss_bytes = max(peak_rss_bytes, sum(process.memory_info().rss for process in processes))
            time.sleep(0.02)
    return {
        "name": name,
        "wall_seconds": round(time.perf_counter() - start_time, 1),
        "peak_mb": peak_rss_bytes >> 20,
        "statuses": Counter(future.result().status_code for future in futures),
        "ordinary_median_ms": round(statistics.median(latencies_ms), 1),
        "ordinary_slowest_ms": round(max(latencies_ms)),
    }
