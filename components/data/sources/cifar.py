"""Reads CIFAR-10 and CIFAR-100 in their published Python and binary formats."""

import codecs
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from components.data.config import DataConfig
from components.data.sources.errors import SourceError
from components.data.sources.records import EmbeddedImage, Source
from components.data.sources.scanner import list_entries

_IMAGE_BYTES = 3 * 32 * 32
# The glob patterns of the training and test batches, by the name of the file that has the class names.
_BATCH_PATTERNS = {
    "batches.meta": ("data_batch_?", "test_batch"),
    "meta": ("train", "test"),
    "batches.meta.txt": ("data_batch_?.bin", "test_batch.bin"),
    "fine_label_names.txt": ("train.bin", "test.bin"),
}


def find_cifar_source(directory: Path, config: DataConfig) -> Source | None:
    """Returns the source for a directory of CIFAR batch files, or None for any other path."""
    files = [file for file in list_entries(directory) if file.is_file()]
    for metadata_name, (train_pattern, test_pattern) in _BATCH_PATTERNS.items():
        metadata_file = directory / metadata_name
        train_files = [file for file in files if file.match(train_pattern)]
        test_files = [file for file in files if file.match(test_pattern)]
        if train_files and metadata_file in files:
            return Source(
                [metadata_file, *train_files, *test_files],
                read_embedded_images=partial(_read_images, metadata_file, {"train": train_files, "test": test_files}),
                format_description="CIFAR batch files",
            )
    return None


def _read_images(metadata_file: Path, files_by_split: dict[str, list[Path]]) -> Iterator[EmbeddedImage]:
    is_binary = metadata_file.suffix == ".txt"
    # A binary CIFAR-100 row has a coarse label before the fine one.
    label_bytes = 2 if metadata_file.name.startswith("fine") else 1
    with _translate_parse_errors(metadata_file):
        if is_binary:
            class_names = metadata_file.read_text("utf-8").split()
        else:
            class_names = _load_pickle(metadata_file)["label_names"]
    for split, files in files_by_split.items():
        for file in files:
            with _translate_parse_errors(file):
                labels, pixel_rows = _read_binary_batch(file, label_bytes) if is_binary else _read_pickled_batch(file)
                images = np.asarray(pixel_rows, np.uint8).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
                for index, (label, pixels) in enumerate(zip(labels, images, strict=True)):
                    yield EmbeddedImage(f"{file}#{index}", _decode_text(class_names[label]), split, pixels)


@contextmanager
def _translate_parse_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except (pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise SourceError(file, f"it is not a valid CIFAR file ({error})") from error


def _read_binary_batch(file: Path, label_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    rows = np.fromfile(file, np.uint8).reshape(-1, label_bytes + _IMAGE_BYTES)
    return rows[:, label_bytes - 1], rows[:, label_bytes:]


def _read_pickled_batch(file: Path) -> tuple[np.ndarray, np.ndarray]:
    batch = _load_pickle(file)
    return batch["labels"], batch["data"]


def _decode_text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _load_pickle(file: Path) -> dict[str, Any]:
    """Returns the pickled dictionary with string keys, and with CIFAR-100's `fine_` prefix removed."""
    with file.open("rb") as stream:
        fields = _RestrictedUnpickler(stream, encoding="bytes").load()
    return {_decode_text(key).removeprefix("fine_"): value for key, value in fields.items()}


class _RestrictedUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and calls nothing else, so that a pickle cannot execute code."""

    ALLOWED_GLOBALS = {
        ("numpy.core.multiarray", "_reconstruct"): lambda *_: np.empty(0, np.uint8),
        ("numpy._core.multiarray", "_reconstruct"): lambda *_: np.empty(0, np.uint8),
        # It is only an argument of `_reconstruct`. If it were callable, it could interpret any bytes as objects.
        ("numpy", "ndarray"): None,
        ("numpy", "dtype"): np.dtype,
        ("_codecs", "encode"): lambda text, _: codecs.encode(text, "latin1"),
    }

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self.ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not allowed")
        return self.ALLOWED_GLOBALS[module, name]
