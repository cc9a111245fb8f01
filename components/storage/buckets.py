"""Bucket URLs, their fsspec file systems and their errors. Credentials come from each cloud's default sources.

A `StoragePath` only names a location in a bucket. All I/O uses `get_filesystem`, with object keys as strings.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import PlainSerializer, SerializationInfo, ValidatorFunctionWrapHandler, WrapValidator

from trainer_module.errors import ConfigError, VisiongateError

# It also matches /s3:/name/key, which earlier versions stored, and s3:/name/key, which pathlib makes of a URL.
_BUCKET_URL_PATTERN = re.compile(r"/?(s3|gs)://?(.+)", re.DOTALL)
# In legacy mode, six retries take 30 s on average, which outlasts a server's restart. gcsfs does so by default.
_FILESYSTEM_OPTIONS = {"s3": {"config_kwargs": {"retries": {"mode": "legacy", "max_attempts": 6}}}}
_REMEDIES_BY_ERROR_TYPE: dict[type, str] = {
    PermissionError: "Check the credentials, and that they may use this bucket.",
    FileNotFoundError: "Check the bucket's name and the path.",
}
_DEFAULT_REMEDY = "Check the credentials, the endpoint and the network, and run again."


def _validate_storage_path(value: Any, validate_local_path: ValidatorFunctionWrapHandler) -> "StoragePath":
    return normalize_location(value) if is_bucket(value) else validate_local_path(value)


def _serialize_storage_path(path: Any, info: SerializationInfo) -> Any:
    return str(path) if info.mode_is_json() else path


# A Path on disk, or a UPath in a bucket. In a pydantic model, its JSON form is the path or the URL.
if TYPE_CHECKING:
    from upath import UPath

    StoragePath = Path | UPath
else:  # The runtime alias does not name UPath, so that a command without a bucket imports neither upath nor fsspec.
    StoragePath = Annotated[Path, WrapValidator(_validate_storage_path), PlainSerializer(_serialize_storage_path)]


def is_bucket(location: StoragePath | str) -> bool:
    """Returns whether `location` is an s3:// or gs:// URL."""
    return bool(_BUCKET_URL_PATTERN.fullmatch(str(location)))


def parse_bucket_url(url: StoragePath | str) -> tuple[str, str]:
    """Returns ("s3", "name/key") for s3://name/key. Raises ValueError if `url` is a local path."""
    match = _BUCKET_URL_PATTERN.fullmatch(str(url))
    if not match:
        raise ValueError(f"{url} is not an s3:// or gs:// URL.")
    return match[1], match[2].rstrip("/")


def normalize_location(location: StoragePath | str) -> StoragePath:
    """Returns a UPath if `location` is a bucket URL, and otherwise a Path. It sends no request.

    Empty and `.` parts are dropped from both, so that one serving directory has one prefix.
    """
    if not is_bucket(location):
        return Path(str(location))
    from components.storage.bucket_path import BucketPath

    protocol, key = parse_bucket_url(location)
    return BucketPath(str(PurePosixPath(key)), protocol=protocol)


def require_local_path(location: StoragePath | str) -> Path:
    """Returns `location` as a Path. Raises ConfigError if it is in a bucket."""
    if is_bucket(location):
        raise ConfigError(
            "Only data and the serving directory may be in a bucket.",
            remedy=f"Give a path on disk for {normalize_location(location)}.",
        )
    return Path(str(location))


def validate_output_file(path: Path | str) -> Path:
    """Returns `path` as a Path. Raises ConfigError if it is in a bucket, names a directory or lies under a file."""
    output_file = require_local_path(path)
    if os.path.isdir(output_file) or str(path).endswith(os.sep):
        raise ConfigError(f"The output path {path} names a directory. Give the path of a file.")
    for parent in output_file.parents:
        if os.path.isfile(parent):
            raise ConfigError(f"Cannot write to {path}, because {parent} is a file and not a directory.")
    return output_file


def get_filesystem(url: StoragePath | str) -> Any:
    """Returns the fsspec file system of `url`, without a listings cache. Raises ConfigError if it is not installed."""
    import fsspec

    protocol, _ = parse_bucket_url(url)
    try:
        return fsspec.filesystem(protocol, use_listings_cache=False, **_FILESYSTEM_OPTIONS.get(protocol, {}))
    except ImportError as error:
        raise ConfigError("Buckets need visiongate[buckets], which `make setup` installs.") from error


def get_s3_error_code(error: BaseException) -> str | None:
    """Returns the code in S3's response, which s3fs keeps only in the cause of the exception that it raises."""
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


@contextmanager
def translate_bucket_errors(url: StoragePath | str) -> Iterator[None]:
    """Raises a bucket client's error as a VisiongateError that names `url` and the error's type.

    The client's message is dropped, because it can contain an access key id or a request signature.
    """
    try:
        yield
    except VisiongateError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename and Path(error.filename).is_absolute():
            raise  # The local disk failed, not the bucket.
        cause = type(error).__name__
        remedy = _REMEDIES_BY_ERROR_TYPE.get(type(error), _DEFAULT_REMEDY)
        if get_s3_error_code(error) == "InvalidObjectState":  # s3fs reports it as a PermissionError.
            cause = "InvalidObjectState"
            remedy = "An object is in an archive storage class. Restore it, or move it out of this prefix."
        raise VisiongateError(f"Cannot use {url} ({cause}).", cause=cause, remedy=remedy) from None
