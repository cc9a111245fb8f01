"""The error that every reader raises for data that it cannot interpret."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from trainer_module.errors import DataError


class Suggestion(NamedTuple):
    """A value for the key `data.KEY`. For the key `exclude`, it is a list of absolute paths."""

    key: str
    value: Any


class SourceError(DataError):
    """A file or directory of the data cannot be read. The message is built from the fields.

    Only `path` may be a local absolute path. An archive or a bucket is read from a copy in the workspace, and
    `with_path` replaces the copy's path with the one that the user knows.

    Attributes:
        location: The position inside the file, such as "line 2", or "".
        suggestions: Settings that may resolve the error. They are printed only after suggestions.py has tried them.
    """

    def __init__(
        self, path: Path | str, cause: str, remedy: str = "", location: str = "", suggestions: Sequence[Suggestion] = ()
    ) -> None:
        subject = f"{path}, {location}" if location else path
        super().__init__(f"Cannot read {subject}: {cause}.", path=Path(path), cause=cause, remedy=remedy)
        self.location = location
        self.suggestions = suggestions

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.cause, self.remedy, self.location)

    def with_path(self, path: str) -> Self:
        """Returns the same error for another path or URL."""
        return type(self)(path, self.cause, self.remedy, self.location)

    def describe_cause(self) -> str:
        """Returns the location, cause and remedy without the path or a final period, as `Finding.causes` has them."""
        description = f"{self.location}: {self.cause}" if self.location else self.cause
        return f"{description}. {self.remedy.removesuffix('.')}" if self.remedy else description
