"""The UPath of an s3:// or gs:// URL. Importing upath is slow, so only `buckets.normalize_location` imports this."""

from typing import Any, Self

from upath._chain import ChainSegment, FSSpecChainParser
from upath.implementations.cloud import CloudPath


class _LiteralKeyParser(FSSpecChainParser):
    """Parses a URL as one bucket and key.

    The default parser splits a key at "::", and derives storage options from "?" and "#", which then affect equality.
    """

    def unchain(self, path: str, *_: Any, protocol: str | None = None, **__: Any) -> list[ChainSegment]:
        return [ChainSegment(path.removeprefix(f"{protocol}://").rstrip("/"), protocol or "", {})]


_PARSER = _LiteralKeyParser()


class BucketPath(CloudPath):
    """A UPath that preserves its key exactly. It has no storage options, so do I/O with `buckets.get_filesystem`."""

    __slots__ = ()

    def __new__(cls, *_: Any, **__: Any) -> Self:
        return object.__new__(cls)  # UPath would dispatch to the class that is registered for the protocol.

    def __init__(self, *segments: Any, protocol: str) -> None:
        # UPath does not pass `chain_parser` on to a derived path, such as `parent`, so each instance sets it.
        super().__init__(*segments, protocol=protocol, chain_parser=_PARSER)
