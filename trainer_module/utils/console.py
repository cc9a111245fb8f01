"""Prints progress messages. The CLI sends them to the terminal while library output goes to the log file."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TextIO

# C0 and C1 controls other than tab and newline, and Unicode's bidirectional overrides.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

terminal: TextIO | None = None  # The process-wide progress stream, for threads that do not redirect their progress.
_context_stream: ContextVar[TextIO | None] = ContextVar("progress_stream", default=None)


def escape_control_characters(text: str) -> str:
    """Returns `text` with each character that a terminal would interpret replaced by its backslash escape."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class EscapingStream(io.TextIOBase):
    """A text stream that escapes control characters and writes the result to `unescaped`."""

    def __init__(self, unescaped: TextIO) -> None:
        self.unescaped = unescaped
        self.buffer = _EscapingBuffer(unescaped)  # click writes shell completions as bytes.

    def write(self, text: str) -> int:
        self.unescaped.write(escape_control_characters(text))
        return len(text)

    def flush(self) -> None:
        self.unescaped.flush()

    def fileno(self) -> int:
        return self.unescaped.fileno()

    def isatty(self) -> bool:
        return self.unescaped.isatty()

    @property
    def encoding(self) -> Any:  # type: ignore[override]
        return self.unescaped.encoding


class _EscapingBuffer(io.RawIOBase):
    """The binary layer of an EscapingStream, for UTF-8 text.

    It must escape too, because click sends all text through the binary layer of a stream whose encoding is ASCII.
    """

    def __init__(self, unescaped: TextIO) -> None:
        self._unescaped = unescaped

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        text = escape_control_characters(str(data, "utf-8", "replace"))
        self._unescaped.flush()
        self._unescaped.buffer.write(text.encode())
        self._unescaped.buffer.flush()
        return len(data)


class _NullStream(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


def get_unescaped_stream(output_stream: TextIO) -> TextIO:
    """Returns the stream underlying `output_stream`, which accepts color and cursor escape sequences."""
    return getattr(output_stream, "unescaped", output_stream)


def get_stream() -> TextIO:
    """Returns the calling thread's progress stream."""
    return _context_stream.get() or terminal or get_unescaped_stream(sys.stderr)


@contextmanager
def redirect_progress(stream: TextIO) -> Iterator[None]:
    """Sends the calling thread's progress to `stream`. Other threads are unaffected."""
    token = _context_stream.set(stream)
    try:
        yield
    finally:
        _context_stream.reset(token)


@contextmanager
def show_progress(enabled: bool) -> Iterator[None]:
    """Discards the calling thread's progress unless `enabled`. It changes no process-wide state."""
    if enabled:
        yield
        return
    with redirect_progress(_NullStream()):
        yield


def print_message(message: str) -> None:
    """Prints `message` to the progress stream, with control characters escaped."""
    print(escape_control_characters(str(message)), file=get_stream(), flush=True)


def print_step_start(step_name: str) -> None:
    """If the progress stream is a terminal, shows `step_name` until the next line overwrites it."""
    stream = get_stream()
    if stream.isatty():
        print(f"{escape_control_characters(step_name)} ...", end="\r", file=stream, flush=True)
