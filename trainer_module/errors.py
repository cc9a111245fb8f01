"""Exceptions for failures that a user can fix. The CLI prints each as one message, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from upath import UPath

_MAX_CAUSE_LENGTH = 200


def summarize_exception(error: BaseException) -> str:
    """Returns the first line of a library exception's message, or its type name if the message is empty."""
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0].rstrip(".")


class VisiongateError(Exception):
    """An expected failure. `str(error)` is `message` followed by `remedy`.

    Attributes:
        message: What failed and why, as complete sentences.
        path: The file or directory that caused the failure, if there is one.
        cause: The underlying reason, as a phrase that a caller can insert into another message.
        remedy: What the user can do, as complete sentences.
        exit_code: The exit status of a command that fails with this error.
    """

    exit_code = 1

    def __init__(
        self, message: object = "", *, path: "Path | UPath | None" = None, cause: str = "", remedy: str = ""
    ) -> None:
        self.message = str(message)
        self.path = path
        self.cause = cause
        self.remedy = remedy
        super().__init__(f"{self.message} {self.remedy}" if remedy else self.message)


class ConfigError(VisiongateError):
    """A config key or a command-line option is invalid."""

    exit_code = 2


class DataError(VisiongateError):
    """The input data is unreadable, or fails validation."""

    exit_code = 3


class TrainingDivergedError(VisiongateError):
    """The training loss has diverged."""


class CorruptDataError(VisiongateError):
    """A file that visiongate stored is missing or can no longer be parsed."""


@contextmanager
def translate_read_errors(path: "Path | UPath", remedy: str) -> Iterator[None]:
    """Converts any failure to read or parse the stored `path` to a CorruptDataError with `remedy`."""
    try:
        yield
    except (VisiongateError, MemoryError):
        raise
    except Exception as error:  # The parsers' exceptions have no narrower common base class.
        cause = getattr(error, "strerror", None) or summarize_exception(error)
        cause = cause[:_MAX_CAUSE_LENGTH].rstrip(".")
        message = f"{path} is damaged or missing ({cause})."
        raise CorruptDataError(message, path=path, cause=cause, remedy=remedy) from error
