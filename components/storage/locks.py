"""File locks that coordinate the processes in one workspace.

Runs hold a shared workspace lock, and cleanup holds it exclusively. Each model has a lock for one run at a time. The
step lock serializes the nodes of concurrent runs, since they share SQLite and the artifacts. A run suspends it while it
trains or waits for a deployment.
"""

import fcntl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from trainer_module.errors import VisiongateError
from trainer_module.utils import console

_WAIT_MESSAGE_DELAY_SECONDS = 5
_STEP_LOCK_FILE_NAME = ".turn"  # Earlier releases lock the same file.
_step_lock_files: list[IO[bytes]] = []


class WorkspaceLockedError(VisiongateError):
    """Another process holds a lock that the caller chose not to wait for."""


@contextmanager
def acquire_file_lock(path: Path, wait: bool, shared: bool = False) -> Iterator[IO[bytes]]:
    """Holds a `flock` on `path` for the block. Unless `wait` is set, raises WorkspaceLockedError if it would block."""
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    if not wait:
        operation |= fcntl.LOCK_NB
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as lock_file:
        message_timer = threading.Timer(
            _WAIT_MESSAGE_DELAY_SECONDS, console.print_message, ["  Waiting for another run in this workspace."]
        )
        message_timer.start()
        try:
            fcntl.flock(lock_file, operation)
        except BlockingIOError as error:
            raise WorkspaceLockedError(
                f"Another run is using the workspace {path.parent}.",
                remedy="Wait for it, or choose another with --workspace.",
            ) from error
        finally:
            message_timer.cancel()
        yield lock_file


@contextmanager
def acquire_step_lock(workspace_root: Path) -> Iterator[None]:
    """Waits until no other run in the workspace is executing a node, and excludes them for the block."""
    with acquire_file_lock(workspace_root / _STEP_LOCK_FILE_NAME, wait=True) as lock_file:
        _step_lock_files.append(lock_file)
        try:
            yield
        finally:
            _step_lock_files.remove(lock_file)


@contextmanager
def suspend_step_lock() -> Iterator[None]:
    """Releases this process's step locks for the block, which must use no directory that other runs share."""
    for lock_file in _step_lock_files:
        fcntl.flock(lock_file, fcntl.LOCK_UN)
    try:
        yield
    finally:
        for lock_file in _step_lock_files:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
