"""An in-memory substitute for an S3 bucket."""

import fsspec
from fsspec.implementations.memory import MemoryFileSystem


class MemoryBucket(MemoryFileSystem):
    """Like S3, it returns keys without a leading slash, and an ETag for each object."""

    def find(self, path, detail=False, **options):
        listing = super().find(f"/{path}", detail=True, **options)
        objects = {key[1:]: info | {"ETag": self._compute_etag(key)} for key, info in listing.items()}
        return objects if detail else list(objects)

    def ls(self, path, detail=True, **options):
        if path.startswith("/"):  # The base class's `find` is walking the store.
            return super().ls(path, detail, **options)
        listing = super().ls(f"/{path}", detail=True)
        etags = {info["name"]: self._compute_etag(info["name"]) for info in listing if info["type"] == "file"}
        return [info | {"name": info["name"][1:], "ETag": etags.get(info["name"])} for info in listing]

    def _compute_etag(self, key):
        return str(hash(self.cat_file(key)))


def install_memory_bucket(monkeypatch):
    """Routes every bucket URL to an empty MemoryBucket until the test ends, and returns that file system."""
    monkeypatch.setattr(MemoryBucket, "store", {})
    monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: MemoryBucket())
    return MemoryBucket()


def make_s3_error(code):
    """Returns the exception that s3fs raises for a response with the error `code`."""
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    return translate_boto_error(ClientError({"Error": {"Code": code}}, "Operation"))
