"""An fsspec file system with S3's semantics, whose objects are the files under $FAKE_S3_DIRECTORY.

Unlike fsspec's memory store, it is shared with the subprocesses that run the CLI.
"""

import hashlib
import os
from datetime import UTC, datetime
from pathlib import Path

import fsspec


class FakeS3FileSystem(fsspec.AbstractFileSystem):
    protocol = "s3"

    def _get_file_path(self, key):
        return Path(os.environ["FAKE_S3_DIRECTORY"], self._strip_protocol(key))

    def info(self, path, **_):
        key = self._strip_protocol(path)
        file = self._get_file_path(key)
        if file.is_file():
            return {
                "name": key,
                "type": "file",
                "size": file.stat().st_size,
                "ETag": hashlib.md5(file.read_bytes()).hexdigest(),
                "LastModified": datetime.fromtimestamp(file.stat().st_mtime, UTC),
            }
        if any(child.is_file() for child in file.rglob("*")):  # A prefix exists only while it has an object.
            return {"name": key, "type": "directory", "size": 0}
        raise FileNotFoundError(key)

    def ls(self, path, detail=False, **_):
        entries = [self.info(path)]
        if entries[0]["type"] == "directory":
            keys = [f"{entries[0]['name']}/{name}" for name in sorted(os.listdir(self._get_file_path(path)))]
            entries = [self.info(key) for key in keys if self.exists(key)]
        return entries if detail else [entry["name"] for entry in entries]

    def find(self, path, maxdepth=None, withdirs=False, detail=False, prefix="", **_):
        start = f"{self._strip_protocol(path)}/{prefix}" if prefix else ""
        entries = super().find(path, maxdepth, withdirs, detail=True)
        entries = {key: self.info(key) for key in entries if key.startswith(start)}
        return entries if detail else list(entries)

    def _open(self, path, mode="rb", **_):
        file = self._get_file_path(path)
        if mode == "rb":
            self.info(path)  # Raises FileNotFoundError without a local path, as s3fs does.
        else:
            file.parent.mkdir(parents=True, exist_ok=True)
        return file.open(mode)

    def cp_file(self, source, destination, **_):
        self.pipe_file(destination, self.cat_file(source))

    def rm_file(self, path):
        self._get_file_path(path).unlink(missing_ok=True)


def register_file_system():
    fsspec.register_implementation("s3", FakeS3FileSystem, clobber=True)
