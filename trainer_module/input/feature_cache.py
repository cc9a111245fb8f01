"""A disk cache of one array per image, keyed by the hash of the encoded image."""

import hashlib
import io
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from trainer_module.utils.files import open_atomic

_KEY_BYTES = 16


class FeatureCache:
    """Caches the results of one function. The name of `directory` must cover all of its inputs except the image.

    Files are only added, never modified, so several processes may share a directory. Each file is named by its
    checksum. A file that is corrupt or cannot be written is a cache miss, not an error.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._location_by_key: dict[bytes, tuple[Path, int]] = {}  # The file and the row index.
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            directory.touch()  # Cleanup takes the modification time as the time of last use.
        for path in directory.glob("*.npy"):
            with suppress(OSError):
                content = path.read_bytes()
                if content and path.name == _compute_file_name(content):
                    self._index_rows(path, np.load(io.BytesIO(content)))

    def get_or_compute(self, images: list[bytes], compute: Callable[[list[bytes]], np.ndarray]) -> np.ndarray:
        """Returns a row per image. `compute` receives the distinct uncached images, and returns a row for each."""
        keys = [hashlib.sha256(image).digest()[:_KEY_BYTES] for image in images]
        value_by_key = self._read_values(keys)
        uncached_images = {key: image for key, image in zip(keys, images, strict=True) if key not in value_by_key}
        if uncached_images:
            new_values = compute(list(uncached_images.values()))
            value_by_key.update(zip(uncached_images, new_values, strict=True))
            self._write_values(list(uncached_images), new_values)
        return np.stack([value_by_key[key] for key in keys])

    def _read_values(self, keys: list[bytes]) -> dict[bytes, np.ndarray]:
        row_indices_by_path: dict[Path, dict[bytes, int]] = defaultdict(dict)
        for key in keys & self._location_by_key.keys():
            path, row_index = self._location_by_key[key]
            row_indices_by_path[path][key] = row_index
        value_by_key: dict[bytes, np.ndarray] = {}
        for path, row_index_by_key in row_indices_by_path.items():
            with suppress(OSError):
                values = np.load(path, mmap_mode="r")["value"][list(row_index_by_key.values())]
                value_by_key.update(zip(row_index_by_key, values, strict=True))
        return value_by_key

    def _write_values(self, keys: list[bytes], values: np.ndarray) -> None:
        rows = np.empty(len(keys), [("key", f"V{_KEY_BYTES}"), ("value", values.dtype, values.shape[1:])])
        rows["key"] = keys
        rows["value"] = values
        buffer = io.BytesIO()
        np.save(buffer, rows)
        content = buffer.getvalue()
        path = self.directory / _compute_file_name(content)
        with suppress(OSError):
            with open_atomic(path, unique_temp_name=True) as file:
                file.write(content)
            self._index_rows(path, rows)

    def _index_rows(self, path: Path, rows: np.ndarray) -> None:
        self._location_by_key |= {key: (path, row_index) for row_index, key in enumerate(rows["key"].tolist())}


def _compute_file_name(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.npy"
