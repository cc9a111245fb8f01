"""Runs each release's smoke test in a process forked from a server that has imported only TensorFlow.

That skips about 3 s of imports for each candidate. A test that starts the installed command uses a new interpreter.
"""

import contextlib
import io
import json
import os
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from types import SimpleNamespace

_SOCKET_VARIABLE = "TEST_SMOKE_SOCKET"


@contextlib.contextmanager
def run_server():
    """Serves this process and its children until the block exits."""
    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as listener:
        os.environ[_SOCKET_VARIABLE] = f"{directory}/socket"
        listener.bind(os.environ[_SOCKET_VARIABLE])
        listener.listen()
        command = [sys.executable, "-P", __file__, str(listener.fileno())]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=environment) as server:
            listener.close()
            try:
                yield
            finally:
                server.kill()


def redirect_smoke_tests():
    """Makes this process send its smoke tests to the server."""
    from components.registry import smoke_test

    smoke_test.subprocess = SimpleNamespace(Popen=_ForkedProcess, PIPE=subprocess.PIPE)


class _ForkedProcess(contextlib.AbstractContextManager):
    """The part of `subprocess.Popen` that the smoke test uses. It runs only when its output is requested."""

    def __init__(self, command, **options):
        self._paths = [os.path.abspath(path) for path in command[command.index("-m") + 2 :]]
        self.returncode = None

    def communicate(self):
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rw") as stream:
            connection.connect(os.environ[_SOCKET_VARIABLE])
            print(json.dumps(self._paths), file=stream, flush=True)
            self.returncode, stdout, stderr = json.load(stream)
        return stdout, stderr

    def kill(self):
        pass

    def __exit__(self, *exception_info):
        pass


class _RequestHandler(socketserver.StreamRequestHandler):
    def handle(self):
        from trainer_module.export.inference import _print_probabilities

        model_directory, *image_paths = map(Path, json.loads(self.rfile.readline()))
        try:
            with contextlib.redirect_stdout(io.StringIO()) as stdout:
                _print_probabilities(model_directory, image_paths)
            response = [0, stdout.getvalue(), ""]
        except Exception:
            response = [1, "", traceback.format_exc()]
        self.wfile.write(json.dumps(response).encode())


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    pass


def _exit_with_parent():
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    from trainer_module.export.inference import import_tensorflow

    import_tensorflow()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    server = _Server("", _RequestHandler, bind_and_activate=False)
    server.socket = socket.socket(fileno=int(sys.argv[1]))
    server.serve_forever()
