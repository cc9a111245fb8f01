"""Reads images from NumPy arrays: .npz files, and scikit-learn's digits data set."""

import math
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib import format as npy_format

from components.data.config import DataConfig
from components.data.names import find_split_token
from components.data.sources.archives import check_expansion
from components.data.sources.errors import SourceError
from components.data.sources.records import EmbeddedImage, Source
from components.data.sources.scanner import list_entries

_BLOCK_BYTES = 1 << 22
_MAX_UNIT_RANGE_VALUE = 1.25  # Resampling can push values that range over [0, 1] slightly above 1.
_MIN_8_BIT_MAXIMUM = 64  # Values are assumed to range over [0, 255] if their maximum is at least this.
_CLASS_NAME_KEYS = ("class_names", "classes", "label_names")
# The word that names the labels, for each word that names the images. `x_train` is paired with `y_train`.
_LABEL_WORDS = {"x": "y", "X": "y", "images": "labels", "image": "label", "data": "labels"}
_IMAGE_WORD_PATTERN = re.compile(rf"(?<![^_])({'|'.join(_LABEL_WORDS)})(?![^_])")


@dataclass(frozen=True)
class _LazyImageArray:
    """An array of images that is read in blocks, so that it need not fit in memory."""

    image_count: int
    read_blocks: Callable[[], Iterable[np.ndarray]]


def load_digits_source() -> Source:
    """Returns scikit-learn's 8x8 handwritten digits."""
    return Source(read_embedded_images=_read_digits, format_description="the built-in digits")


def find_array_source(path: Path, config: DataConfig) -> Source | None:
    """Returns the source for an .npz file, or for a directory that has such files and no subdirectories."""
    entries = list_entries(path) if path.is_dir() else [path]
    files = [entry for entry in entries if entry.suffix.lower() == ".npz"]
    if not files or any(entry.is_dir() for entry in entries):
        return None
    return Source(files, read_embedded_images=partial(_read_npz_files, files), format_description="NumPy arrays")


def _read_digits() -> Iterator[EmbeddedImage]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    image_array = _LazyImageArray(len(digits.images), lambda: [digits.images / 16])
    return _read_labeled_arrays({"y": digits.target}, {"x": image_array}, Path("digits"))


def _read_npz_files(files: list[Path]) -> Iterator[EmbeddedImage]:
    for file in files:
        try:
            with zipfile.ZipFile(file) as zip_file, np.load(file, allow_pickle=False) as arrays:
                check_expansion(file, sum(member.file_size for member in zip_file.infolist()), 1)
                image_keys = filter(_IMAGE_WORD_PATTERN.search, arrays)
                image_arrays = {key: _open_image_array(zip_file, key) for key in image_keys}
                yield from _read_labeled_arrays(arrays, image_arrays, file)
        except (zipfile.BadZipFile, zlib.error, ValueError, IndexError) as error:
            raise SourceError(file, str(error)) from error


def _open_image_array(zip_file: zipfile.ZipFile, key: str) -> _LazyImageArray:
    member_name = f"{key}.npy"
    with zip_file.open(member_name) as stream:
        is_version_1 = npy_format.read_magic(stream) == (1, 0)
        read_header = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(stream)
        header_bytes = stream.tell()
    if len(shape) not in (3, 4) or dtype.kind not in "buif":
        raise ValueError(
            f"{key} must be numeric with shape [images, height, width] and optionally 1, 3 or 4 channels, "
            f"but it has dtype {dtype} and shape {shape}"
        )
    image_bytes = math.prod(shape[1:]) * dtype.itemsize
    block_size = _BLOCK_BYTES // max(image_bytes, 1) + 1

    def read_c_order_blocks() -> Iterator[np.ndarray]:
        with zip_file.open(member_name) as stream:
            stream.read(header_bytes)
            while block := stream.read(block_size * image_bytes):
                yield np.frombuffer(block, dtype).reshape(-1, *shape[1:])

    def read_fortran_order_blocks() -> Iterator[np.ndarray]:
        # Each image is interleaved with all the others, so the array is extracted and memory-mapped.
        with tempfile.TemporaryDirectory() as directory:
            array = np.load(zip_file.extract(member_name, directory), mmap_mode="r")
            for start in range(0, shape[0], block_size):
                yield np.ascontiguousarray(array[start : start + block_size])

    return _LazyImageArray(shape[0], read_fortran_order_blocks if is_fortran_order else read_c_order_blocks)


def _read_labeled_arrays(
    arrays: Mapping[str, np.ndarray], image_arrays: dict[str, _LazyImageArray], file: Path
) -> Iterator[EmbeddedImage]:
    """Pairs each of `image_arrays` with its labels in `arrays`."""
    class_names = next((arrays[key].astype(str) for key in _CLASS_NAME_KEYS if key in arrays), None)
    label_keys = {key: _IMAGE_WORD_PATTERN.sub(lambda match: _LABEL_WORDS[match[0]], key) for key in image_arrays}
    if not label_keys or not set(label_keys.values()) <= set(arrays):
        raise ValueError(
            f"it needs arrays such as x and y, images and labels, or x_train and y_train, but has {list(arrays)}"
        )
    # All splits are scaled by the same factor.
    value_ranges = [_compute_array_range(image_array) for image_array in image_arrays.values()]
    minimum = min(value_range[0] for value_range in value_ranges)
    maximum = max(value_range[1] for value_range in value_ranges)
    for image_key, label_key in label_keys.items():
        labels = _parse_labels(arrays[label_key], class_names)
        image_array = image_arrays[image_key]
        if image_array.image_count != len(labels):
            raise ValueError(
                f"{image_key} has {image_array.image_count} images but {label_key} has {len(labels)} labels"
            )
        split = find_split_token(image_key) or find_split_token(file.stem)
        images = (
            pixels
            for block in image_array.read_blocks()
            for pixels in _normalize_pixels(block, image_key, minimum, maximum)
        )
        for index, (pixels, label) in enumerate(zip(images, labels, strict=True)):
            yield EmbeddedImage(f"{file}#{image_key}[{index}]", label, split, pixels)


def _compute_array_range(image_array: _LazyImageArray) -> tuple[float, float]:
    block_ranges = []
    for block in image_array.read_blocks():
        if block.dtype == np.uint8:  # It needs no scaling, and must not affect the scale of other arrays.
            break
        block_ranges.append((block.min(), block.max()))
    return (float(np.min(block_ranges)), float(np.max(block_ranges))) if block_ranges else (0, 0)


def _normalize_pixels(images: np.ndarray, key: str, minimum: float, maximum: float) -> np.ndarray:
    """Returns channels-last uint8 images, or 32-bit grayscale ones that Ingest rescales as high-bit-depth images."""
    if images.ndim == 4 and images.shape[3] not in (1, 3, 4):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim == 4 and images.shape[3] == 1:
        images = images[..., 0]
    is_grayscale = images.ndim == 3
    if not is_grayscale and images.shape[3] not in (3, 4):
        raise ValueError(f"{key} must have shape [images, height, width] and optionally 1, 3 or 4 channels")
    if images.dtype == np.uint8:
        return images
    # Dim grayscale values would lose precision in 8 bits, so they are treated as high-bit-depth.
    min_unit_range_maximum = _MIN_8_BIT_MAXIMUM / 255 if is_grayscale else 0
    if minimum >= 0 and min_unit_range_maximum <= maximum <= 1:
        return np.round(images * 255).astype(np.uint8)
    if minimum >= 0 and _MIN_8_BIT_MAXIMUM <= maximum <= 255:
        return np.round(images).astype(np.uint8)
    if is_grayscale:
        return images.astype(np.float32 if images.dtype.kind == "f" else np.int32)
    if minimum >= 0 and maximum <= _MAX_UNIT_RANGE_VALUE:
        return np.round(images.clip(0, 1) * 255).astype(np.uint8)
    raise ValueError(f"{key} must have color values from 0 to 1 or from 0 to 255, not {minimum:g} to {maximum:g}")


def _parse_labels(labels: np.ndarray, class_names: np.ndarray | None) -> list[str]:
    """Accepts class names, class indices or one-hot rows."""
    if labels.ndim == 2 and labels.shape[1] > 1:
        if not ((labels == 1).sum(1) == 1).all():
            raise ValueError("each image needs exactly one label")
        labels = labels.argmax(1)
    labels = labels.ravel()
    if labels.dtype.kind in "SU":
        return labels.astype(str).tolist()
    if (labels % 1).any() or (class_names is not None and labels.min() < 0):
        raise ValueError("labels must be class names, or integer class indices that start at 0")
    class_indices = labels.astype(int)
    return (class_indices.astype(str) if class_names is None else class_names[class_indices]).tolist()
