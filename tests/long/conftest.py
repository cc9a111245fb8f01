import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest


@pytest.fixture
def start(tmp_path):
    """Starts a program in the background, until the test ends."""
    with ExitStack() as stack:

        def background(*command):
            log = stack.enter_context((tmp_path / f"{Path(command[0]).name}.log").open("a"))
            process = stack.enter_context(subprocess.Popen([str(part) for part in command], stdout=log, stderr=log))
            stack.callback(process.kill)
            return process

        yield background
