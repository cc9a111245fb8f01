"""Runs the `visiongate` command in a process forked from a server that has already imported TFX.

The command has a process of its own, from `main` to its exit status, but skips about 10 s of imports. A test of
start-up, or of an environment variable that a library reads on import, needs a new interpreter instead.
"""

import functools
import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

_PRELOADED_MODULES = [
    "pipeline.cli",
    "pipeline.runners.local",
    "trainer_module.fit",
    "components.data.audit",
    "components.report.plots",
    "sklearn.metrics",
]


def run_forked_command(arguments, cwd=None):
    """Returns the CompletedProcess of `visiongate ARGUMENTS`, with its output as text."""
    server = _start_server()
    with tempfile.TemporaryDirectory() as directory:
        output_files = [f"{directory}/stdout", f"{directory}/stderr"]
        request = [arguments, os.path.abspath(cwd or "."), dict(os.environ), output_files]
        print(json.dumps(request), file=server.stdin, flush=True)
        exit_code = int(server.stdout.readline())
        return subprocess.CompletedProcess(arguments, exit_code, *(Path(file).read_text() for file in output_files))


@functools.cache
def _start_server():
    """The server exits when this process does, because its stdin closes."""
    command = [sys.executable, "-P", __file__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _serve_requests():
    inherited_variables = set(os.environ)
    gc.disable()
    for name in _PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        pid = os.fork()
        if pid == 0:
            try:
                _run_main(*json.loads(line), inherited_variables)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


def _run_main(arguments, cwd, environment, output_files, inherited_variables):
    from pipeline.cli import main
    from tests.forked_smoke_test import redirect_smoke_tests

    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, file in enumerate(output_files, start=1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), descriptor)
    for name in inherited_variables - environment.keys():
        del os.environ[name]
    os.environ.update(environment)
    if "FAKE_S3_DIRECTORY" in environment:
        from tests.stored.fake_s3 import register_file_system

        register_file_system()
    redirect_smoke_tests()
    os.chdir(cwd)
    sys.argv = ["visiongate", *arguments]
    main()


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))  # An installation that is not editable lacks `tests`.
    _serve_requests()
