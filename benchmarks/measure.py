"""Times a command, and samples the memory of all its processes."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

VISIONGATE_EXECUTABLE = Path(sys.executable).with_name("visiongate")
BenchmarkResults = Iterator[dict[str, Any]]  # What a suite yields. Each item is printed as one JSON line.

_SAMPLE_INTERVAL_SECONDS = 0.1
_NODE_FINISHED_PATTERN = re.compile(r"(\w+) +[\d.]+ s")
_EPOCH_SECONDS_PATTERN = re.compile(r"^  Epoch .* ([\d.]+) s$", re.MULTILINE)


@dataclass(frozen=True)
class BenchmarkConfig:
    """The inputs that `python -m benchmarks --help` describes, and an empty directory for the suite's files."""

    cifar_directory: Path
    photos_directory: Path
    baselines_directory: Path
    scratch_directory: Path
    duplicates_file: Path | None = None
    noisy_manifest: Path | None = None
    ood_directory: Path | None = None
    bucket_url: str | None = None
    fashion_directory: Path | None = None


@dataclass(frozen=True)
class Measurement:
    """The stdout, wall time and peak resident memory of one command."""

    stdout: str
    seconds: float
    peak_mb: int
    peak_mb_by_node: dict[str, int]
    epoch_seconds: float  # The total time of the training epochs.

    @property
    def json_output(self) -> Any:
        return json.loads(self.stdout)

    def build_result(self, name: str, **extra_fields: Any) -> dict[str, Any]:
        """Returns a result with the wall time, the peak memory and `extra_fields`."""
        return {"name": name, "wall_seconds": self.seconds, "peak_mb": self.peak_mb} | extra_fields


def measure_command(*command: object, cwd: Path) -> Measurement:
    """Runs `command`, and raises RuntimeError if it fails. Per-node figures come from visiongate's progress lines."""
    start_time = time.perf_counter()
    rss_samples_mb = [0]
    stop_event = threading.Event()

    def sample_memory(root_process: psutil.Process) -> None:
        while not stop_event.wait(_SAMPLE_INTERVAL_SECONDS):
            with suppress(psutil.Error):
                processes = [root_process, *root_process.children(recursive=True)]
                rss_samples_mb.append(sum(process.memory_info().rss for process in processes) >> 20)

    stderr = ""
    peak_mb_by_node = {}
    node_start_index = 0
    with tempfile.TemporaryFile("w+") as stdout_file:
        with subprocess.Popen(list(map(str, command)), cwd=cwd, stdout=stdout_file, stderr=subprocess.PIPE) as process:
            threading.Thread(target=sample_memory, args=[psutil.Process(process.pid)], daemon=True).start()
            for line in map(os.fsdecode, process.stderr or []):
                stderr += line
                match = _NODE_FINISHED_PATTERN.match(line)
                if match:
                    peak_mb_by_node[match[1]] = max(rss_samples_mb[node_start_index:])
                    node_start_index = len(rss_samples_mb) - 1
        stop_event.set()
        if process.returncode:
            raise RuntimeError(f"{command} exited with {process.returncode}:\n{stderr[-2000:]}")
        wall_seconds = round(time.perf_counter() - start_time, 2)
        epoch_seconds = round(sum(map(float, _EPOCH_SECONDS_PATTERN.findall(stderr))), 1)
        stdout_file.seek(0)
        return Measurement(stdout_file.read(), wall_seconds, max(rss_samples_mb), peak_mb_by_node, epoch_seconds)


def measure_visiongate(*arguments: object, cwd: Path) -> Measurement:
    """Measures `visiongate ARGUMENTS --json` in `cwd`, which it creates if needed."""
    cwd.mkdir(exist_ok=True)
    return measure_command(VISIONGATE_EXECUTABLE, *arguments, "--json", cwd=cwd)
