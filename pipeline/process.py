"""Process-wide setup for commands: allocator settings, SIGINT, fast exit and output redirection."""

import ctypes
import gc
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, NoReturn, TextIO

from trainer_module.errors import VisiongateError
from trainer_module.utils import console
from trainer_module.utils.files import remove_temporary_paths

# Parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_TEMPORARY_DIRECTORY_PREFIX = "visiongate-"
_exit_stack = ExitStack()


def configure_process() -> None:
    """Configures a process that visiongate owns, and that must end with `exit_process`."""
    # Importing TFX creates millions of objects, which the default thresholds would scan repeatedly.
    gc.set_threshold(200_000, 50, 100)
    # By default, glibc returns each large tensor to the kernel and faults it in again at the next training step.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
    # Libraries delete their temporary files in `atexit`, which `exit_process` skips.
    temporary_directory = tempfile.TemporaryDirectory(prefix=_TEMPORARY_DIRECTORY_PREFIX, ignore_cleanup_errors=True)
    tempfile.tempdir = _exit_stack.enter_context(temporary_directory)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.path.append(os.getcwd())  # The config keys model.builder and extend name the user's modules.
    exit_on_interrupt("Interrupted. Run the same command to resume.", 1)


def release_memory() -> None:
    """Frees the reference cycles of models and returns the memory to the kernel. `configure_process` delays both."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def exit_on_interrupt(message: str, exit_code: int) -> None:
    """Makes SIGINT print `message` and exit immediately.

    Every node can recover from being killed, whereas Beam and TensorFlow are slow to unwind a KeyboardInterrupt.
    """

    def handle_sigint(*_: object) -> None:
        with suppress(OSError):  # The pipe may be closed.
            os.write((console.terminal or sys.stderr).fileno(), f"\n{message}\n".encode())
        _clean_up_and_exit(exit_code)

    signal.signal(signal.SIGINT, handle_sigint)


def exit_process(exit_code: int) -> NoReturn:
    """Exits without the interpreter's shutdown, which takes over a second once TensorFlow is imported."""
    sys.stdout.flush()
    sys.stderr.flush()
    _clean_up_and_exit(exit_code)


def _clean_up_and_exit(exit_code: int) -> NoReturn:
    remove_temporary_paths()
    _exit_stack.close()
    os._exit(exit_code)


def _preserve_log_file(log_path: Path) -> Path:
    """Returns `log_path`, or a copy of it if it is in the command's temporary directory, which is deleted on exit."""
    temporary_directory = Path(tempfile.gettempdir())
    is_command_directory = temporary_directory.name.startswith(_TEMPORARY_DIRECTORY_PREFIX)
    if is_command_directory and log_path.is_relative_to(temporary_directory):
        with suppress(OSError):
            return Path(shutil.copyfile(log_path, f"{temporary_directory}.log"))
    return log_path


def _flush_or_discard(stream: TextIO) -> None:
    """Discards output that a full disk rejects, so that it neither hides the real error nor reaches the terminal."""
    try:
        stream.flush()
    except OSError:
        with open(os.devnull, "w") as null_file:
            os.dup2(null_file.fileno(), stream.fileno())
        stream.flush()


class _RedirectionTarget(NamedTuple):
    log_file: TextIO
    progress_stream: TextIO


class _Redirection:
    """Shares the process's stdout and stderr among overlapping `redirect_output` calls, which may end in any order.

    The first call saves the original streams and the last restores them. Output goes to the newest open log.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._targets: list[_RedirectionTarget] = []
        self._restore_stack = ExitStack()
        self._original_stderr = sys.stderr

    def add_target(self, log_file: TextIO, show_progress: bool) -> TextIO:
        """Redirects output to `log_file`, and returns the stream for this call's progress."""
        with self._lock:
            self._flush_streams()
            if not self._targets:
                self._save_streams()
            progress_stream = self._original_stderr if show_progress else log_file
            self._targets.append(_RedirectionTarget(log_file, progress_stream))
            self._redirect_streams()
            return progress_stream

    def remove_target(self, log_file: TextIO) -> None:
        """Undoes the `add_target` call for `log_file`."""
        with self._lock:
            self._flush_streams()
            _flush_or_discard(log_file)
            self._targets = [target for target in self._targets if target.log_file is not log_file]
            if self._targets:
                self._redirect_streams()
            else:
                self._restore_stack.close()

    def _flush_streams(self) -> None:
        for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
            if self._targets:
                _flush_or_discard(stream)
            else:
                stream.flush()

    def _save_streams(self) -> None:
        self._original_stderr = console.get_unescaped_stream(sys.stderr)
        # In a notebook, sys.stderr is not descriptor 2, and needs no duplicate.
        if self._original_stderr is sys.__stderr__:
            stderr_duplicate = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
            self._original_stderr = self._restore_stack.enter_context(stderr_duplicate)
        for descriptor in (1, 2):
            saved_descriptor = os.dup(descriptor)
            self._restore_stack.callback(os.close, saved_descriptor)
            self._restore_stack.callback(os.dup2, saved_descriptor, descriptor)
        self._restore_stack.callback(setattr, sys, "stdout", sys.stdout)
        self._restore_stack.callback(setattr, sys, "stderr", sys.stderr)
        self._restore_stack.callback(setattr, console, "terminal", None)

    def _redirect_streams(self) -> None:
        log_file, progress_stream = self._targets[-1]
        for descriptor in (1, 2):
            os.dup2(log_file.fileno(), descriptor)
        sys.stdout = sys.__stdout__ or log_file
        sys.stderr = sys.__stderr__ or log_file
        console.terminal = progress_stream


_redirection = _Redirection()
_is_redirected: ContextVar[bool] = ContextVar("is_redirected", default=False)


@contextmanager
def redirect_output(log_path: Path | None, show_progress: bool) -> Iterator[None]:
    """Appends the output of Python and C++ libraries to `log_path`, or discards it. A nested call does nothing.

    Progress goes to the original stderr if `show_progress` is set, and otherwise to the log. This redirects the whole
    process, so only commands and pipeline runs use it. See `console.show_progress`.
    """
    if _is_redirected.get():
        yield
        return
    with ExitStack() as stack:
        log_file = stack.enter_context(open(log_path or os.devnull, "a", buffering=1, errors="backslashreplace"))
        progress_stream = _redirection.add_target(log_file, show_progress)
        stack.callback(_redirection.remove_target, log_file)
        stack.callback(_is_redirected.reset, _is_redirected.set(True))
        stack.enter_context(console.redirect_progress(progress_stream))
        yield


@contextmanager
def capture_command_errors(log_path: Path | None) -> Iterator[None]:
    """Redirects all output but progress to `log_path`, and raises an unexpected error as a one-line VisiongateError."""
    with redirect_output(log_path, show_progress=True):
        try:
            yield
        except VisiongateError:
            raise
        except Exception as error:
            with suppress(OSError):  # The disk may be full.
                traceback.print_exc()
            log_reference = f" Details are in {_preserve_log_file(log_path)}." if log_path else ""
            lines = str(error).strip().splitlines() or [""]
            # Beam puts a worker's whole traceback in the message.
            cause = lines[-1] if lines[0].startswith("Traceback") else lines[0]
            raise VisiongateError(f"{type(error).__name__}: {cause}.{log_reference}", cause=cause) from error
