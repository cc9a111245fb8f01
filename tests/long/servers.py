"""Real servers on loopback, for the tests that need them."""

import socket
import subprocess
import sys
import time
from pathlib import Path


def run_command(*command, **options):
    process = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert process.returncode == 0, (process.stdout + process.stderr)[-4000:]
    return process.stdout


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(*command):
    for _ in range(120):
        if subprocess.run([str(part) for part in command], capture_output=True).returncode == 0:
            return
        time.sleep(0.5)
    run_command(*command)


def wait_for_port(port):
    wait_until("bash", "-c", f"echo > /dev/tcp/127.0.0.1/{port}")


def create_interpreter(directory, *packages):
    """Returns the Python of a new environment in `directory` with `packages`, to avoid version conflicts."""
    uv = Path(sys.executable).with_name("uv")
    run_command(uv, "venv", "-q", "--allow-existing", "--python", sys.executable, directory)
    run_command(uv, "pip", "install", "-q", "--compile-bytecode", "-p", directory, *packages)
    return directory / "bin/python"
