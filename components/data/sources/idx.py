"""Reads MNIST's IDX format: one image file and one label file for each split, optionally gzip-compressed."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from components.data.config import DataConfig
from components.data.names import find_split_token
from components.data.sources.archives import check_expansion
from components.data.sources.errors import SourceError
from components.data.sources.records import EmbeddedImage, Source
from components.data.sources.scanner import list_entries
from components.findings import format_truncated_list

_FILE_NAME_PATTERN = re.compile(r"(?P<prefix>.*)(?P<role>images|labels)[-._]idx\d[-._]ubyte(\.gz)?", re.IGNORECASE)
_UINT8_MAGIC = b"\0\0\x08"


class _FilePair(NamedTuple):
    images_file: Path
    labels_file: Path
    split: str


def find_idx_source(path: Path, config: DataConfig) -> Source | None:
    """Returns the source for a directory of IDX files or for one file of a pair, or None for any other path."""
    files_by_prefix = _group_files_by_prefix(path)
    if not files_by_prefix:
        return None
    splits = {prefix: "test" if "t10k" in prefix else find_split_token(prefix) for prefix in files_by_prefix}
    if len(set(splits.values())) < len(splits):
        raise SourceError(
            path,
            f"it contains several IDX data sets ({format_truncated_list(list(files_by_prefix))})",
            "Move the one to use into a separate directory.",
        )
    pairs = []
    for prefix, files in files_by_prefix.items():
        if len(files) < 2:
            missing_role = "labels" if "images" in files else "images"
            raise SourceError(min(files.values()), f"its {missing_role} file is not in the same directory")
        pairs.append(_FilePair(files["images"], files["labels"], splits[prefix] if len(splits) > 1 else ""))
    return Source(
        [file for pair in pairs for file in (pair.images_file, pair.labels_file)],
        read_embedded_images=partial(_read_images, pairs),
        format_description="IDX files",
    )


def _group_files_by_prefix(path: Path) -> dict[str, dict[str, Path]]:
    """Returns the "images" and "labels" files of each prefix. If `path` is a file, only its prefix is included."""
    directory = path
    required_prefix = None
    if not path.is_dir():
        match = _FILE_NAME_PATTERN.fullmatch(path.name)
        if not match:
            return {}
        directory = path.parent
        required_prefix = match["prefix"]
    files_by_prefix: dict[str, dict[str, Path]] = {}
    for file in list_entries(directory):
        match = _FILE_NAME_PATTERN.fullmatch(file.name)
        if match and file.is_file() and required_prefix in (None, match["prefix"]):
            files_by_prefix.setdefault(match["prefix"], {}).setdefault(match["role"].lower(), file)
    return files_by_prefix


def _read_images(pairs: list[_FilePair]) -> Iterator[EmbeddedImage]:
    for images_file, labels_file, split in pairs:
        try:
            with _open_file(images_file) as image_stream, _open_file(labels_file) as label_stream:
                image_count, *image_shape = _read_shape(images_file, image_stream, 3)
                (label_count,) = _read_shape(labels_file, label_stream, 1)
                if image_count != label_count:
                    raise ValueError(
                        f"it has {image_count:,} images, and {labels_file.name} has {label_count:,} labels"
                    )
                for index in range(image_count):
                    pixels = np.frombuffer(image_stream.read(math.prod(image_shape)), np.uint8).reshape(image_shape)
                    yield EmbeddedImage(f"{images_file}#{index}", str(label_stream.read(1)[0]), split, pixels)
        except (ValueError, IndexError, EOFError, struct.error, gzip.BadGzipFile, zlib.error) as error:
            raise SourceError(images_file, f"it or {labels_file.name} is not a valid IDX file ({error})") from error


def _open_file(file: Path) -> Any:
    return gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb")


def _read_shape(file: Path, stream: IO[bytes], dimension_count: int) -> tuple[int, ...]:
    if stream.read(4) != _UINT8_MAGIC + bytes([dimension_count]):
        raise ValueError(f"{file.name} must contain unsigned bytes in {dimension_count} dimensions")
    shape = struct.unpack(f">{dimension_count}I", stream.read(4 * dimension_count))
    check_expansion(file, math.prod(shape), shape[0])
    return shape
