"""The records that every data source yields, and the file access that they need."""

import errno
import math
import os
import stat
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from components.data.images.codec import encode_image
from components.data.images.rgb_conversion import convert_to_rgb
from components.data.names import normalize_class_name
from components.data.sources.errors import SourceError
from components.findings import Finding
from trainer_module.utils.files import open_atomic

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".webp", ".tif", ".tiff", ".avif",
    ".ppm", ".pgm", ".heic", ".heif", ".dcm", ".dicom",
)  # fmt: skip
_Value = TypeVar("_Value")
NOT_A_FILE_MESSAGE = "not a regular file"
EMBEDDED_IMAGES_FILE_NAME = "embedded.images"
_RESOURCE_EXHAUSTION_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE, errno.ENFILE}
_REMEDIES_BY_ERRNO: dict[int | None, str] = {
    errno.ENOENT: "Restore it, or run again without it",
    errno.EACCES: "Let this user read it, or move it out of the data",
    errno.ELOOP: "Repair or remove the link",
}


class ImageRecord(NamedTuple):
    """The location, label and split of one image. The fields are also columns of a shard's table."""

    path: str  # The path shown to the user. A trailing slash denotes an empty class directory.
    label: str  # Empty for an unlabeled image.
    split: str  # Empty if the source defines no split.
    file: str  # The local file that contains the bytes.
    offset: int = 0
    length: int = -1  # -1 selects the entire file.
    slices: str = "{}"  # A JSON object of metadata columns.
    is_declared_image: bool = True  # If True, a decode failure is reported as an error and not as an unrelated file.
    listing_error: str = ""  # Why the file cannot be read, if the directory scan already shows that.


class EmbeddedImage(NamedTuple):
    """An image inside a container file, such as an .npz or Parquet file."""

    path: str
    label: str
    split: str
    content: bytes | np.ndarray  # An encoded image, or its pixels.
    slices: str = "{}"


class Source(NamedTuple):
    """The contents of a data path, determined without decoding any image."""

    files: Sequence[Path] = ()  # Every input but the records' files. These are part of the fingerprint.
    records: Sequence[ImageRecord] = ()
    read_embedded_images: Callable[[], Iterable[EmbeddedImage]] | None = None
    format_description: str = ""  # Completes the sentence "Read as ...".
    findings: Sequence[Finding] = ()
    has_unconfirmed_labels: bool = False  # The labels are directory names, and no label file agrees with them.
    table_errors: Mapping[Path, SourceError] = {}  # Why each of these `files` could not be read.


def read_file_range(file: str | bytes, offset: int, length: int) -> bytes:
    """Returns `length` bytes at `offset`, or the entire file if `length` is negative.

    Raises:
        OSError: `file` cannot be read, or is not a regular file.
    """
    # Without O_NONBLOCK, opening a named pipe blocks until it has a writer.
    with open(file, "rb", buffering=0, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as stream:
        if not stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
            raise OSError(errno.EINVAL, NOT_A_FILE_MESSAGE, file)
        return stream.read() if length < 0 else os.pread(stream.fileno(), length, offset)


def raise_if_exhausted(error: OSError) -> None:
    """Re-raises `error` if disk space, memory or file descriptors ran out, since the data did not cause that."""
    if error.errno in _RESOURCE_EXHAUSTION_ERRNOS:
        raise error


def describe_os_error(error: OSError) -> str:
    """Returns the cause of `error` and a remedy, without a final period. Re-raises as `raise_if_exhausted` does."""
    raise_if_exhausted(error)
    cause = error.strerror or str(error)
    remedy = _REMEDIES_BY_ERRNO.get(error.errno)
    return f"{cause}. {remedy}" if remedy else cause


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def sample_evenly(values: Sequence[_Value], max_count: int) -> Sequence[_Value]:
    """Returns at most `max_count` of `values`, at equal intervals."""
    return values[:: max(1, math.ceil(len(values) / max_count))]


def pack_embedded_images(images: Iterable[EmbeddedImage], output_directory: Path) -> list[ImageRecord]:
    """Concatenates `images` into one file in `output_directory`, and returns the byte range of each as a record."""
    output_file = output_directory / EMBEDDED_IMAGES_FILE_NAME
    records = []
    with open_atomic(output_file) as stream:
        for path, label, split, content, slices in images:
            data = content if isinstance(content, bytes) else _encode_pixels(content)
            records.append(
                ImageRecord(
                    path, normalize_class_name(label), split, str(output_file), stream.tell(), len(data), slices
                )
            )
            stream.write(data)
    return records


def _encode_pixels(pixels: np.ndarray) -> bytes:
    """Uses uncompressed formats, so that an image's bytes, id and split do not depend on a compressor's version."""
    image = Image.fromarray(pixels)
    if pixels.dtype == np.uint8:
        return encode_image(convert_to_rgb(image), "BMP")
    return encode_image(image, "TIFF")
