"""Downloads a bucket's objects. A data set is mostly small objects, so the CPU cost per request sets the speed."""

import importlib.util
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from components.storage.buckets import get_filesystem

_MAX_IN_MEMORY_BYTES = 8 << 20
# obstore derives only these from the region. Amazon's VPC, FIPS and dual-stack endpoints must be passed to it.
_DEFAULT_ENDPOINT_PATTERN = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com")


class Downloader:
    """Downloads small S3 objects with obstore, which takes a tenth of the CPU time of s3fs, and the rest with fsspec.

    fsspec resolves the endpoint and the credentials, and repeats any request that fails in obstore. So all retries and
    all errors that a caller sees are fsspec's.
    """

    def __init__(self, protocol: str, keys: Iterable[str]) -> None:
        """Prepares a client for each bucket of `keys`, which have the form BUCKET/NAME."""
        self._filesystem = get_filesystem(f"{protocol}://any")
        self._stores_by_bucket: dict[str, Any] = {}
        is_s3fs = hasattr(self._filesystem, "call_s3")
        if is_s3fs and importlib.util.find_spec("obstore"):
            for bucket in {key.partition("/")[0] for key in keys}:
                self._stores_by_bucket[bucket] = _create_s3_store(self._filesystem, bucket)

    def download_object(self, key: str, size: int, output_file: Path) -> bool:
        """Writes the object `key`, listed with `size` bytes, to `output_file`. Returns False if it has been deleted."""
        content = self._read_with_obstore(key) if size <= _MAX_IN_MEMORY_BYTES else None
        if content is not None and len(content) == size:
            output_file.write_bytes(content)
            return True
        try:
            self._filesystem.get_file(key, str(output_file))
        except FileNotFoundError as error:
            if error.filename == str(output_file):
                raise
            return False
        return True

    def _read_with_obstore(self, key: str) -> Any:
        """Returns the content of the object `key` as a buffer, or None if fsspec must download it."""
        bucket, _, name = key.partition("/")
        store = self._stores_by_bucket.get(bucket)
        if store is None:
            return None
        from obstore.exceptions import BaseError

        try:
            return store.get(name).bytes()
        except (
            ValueError,  # obstore rejects a key with an empty part, a ".." part or a control character.
            FileNotFoundError,  # The object was deleted, or obstore stripped a leading slash from its key.
            BaseError,  # The request failed, and fsspec retries it with refreshed credentials.
        ):
            return None


def select_explicit_endpoint(endpoint_url: str) -> str | None:
    """Returns the endpoint to configure in obstore, or None for Amazon's default one."""
    return None if _DEFAULT_ENDPOINT_PATTERN.fullmatch(endpoint_url) else endpoint_url


def _create_s3_store(filesystem: Any, bucket: str) -> Any:
    """Returns an obstore S3Store with the endpoint and credentials of the s3fs `filesystem`, or None if it cannot."""
    from fsspec.asyn import sync
    from obstore.store import S3Store

    if filesystem.anon:
        return None
    try:
        response = filesystem.call_s3("head_bucket", Bucket=bucket)
    except OSError:  # A policy that is limited to a prefix denies HeadBucket, so the region is unknown.
        return None
    if filesystem.session.get_config_variable("ca_bundle"):  # obstore would ignore it.
        return None
    credentials = sync(filesystem.loop, filesystem.session.get_credentials)
    if credentials is None:  # They were given in fsspec's own configuration.
        return None
    frozen_credentials = sync(filesystem.loop, credentials.get_frozen_credentials)
    client_metadata = filesystem.s3.meta
    settings = {
        "access_key_id": frozen_credentials.access_key,
        "secret_access_key": frozen_credentials.secret_key,
        "session_token": frozen_credentials.token,
        "region": response["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or client_metadata.region_name,
        "endpoint": select_explicit_endpoint(client_metadata.endpoint_url),
    }
    config: Any = {name: value for name, value in settings.items() if value}
    return S3Store(bucket, config=config, client_options={"allow_http": True}, retry_config={"max_retries": 0})
