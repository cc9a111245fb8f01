"""Finds the files that name a source's images, in any format, by searching their bytes."""

import gzip
import os
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress

from components.data.sources.archives import ARCHIVE_SUFFIXES
from components.data.sources.records import sample_evenly

_SAMPLE_SIZE = 100
_MIN_NAMED_IMAGES = 3
_MIN_NAMED_FRACTION = 0.05
_MAX_SEARCHED_BYTES = 32 << 20
_MAX_SEARCHED_FILES_PER_SUFFIX = 100
_MATLAB_HEADER_BYTES = 136
# These mention files without labeling them.
_IRRELEVANT_SUFFIXES = (
    *ARCHIVE_SUFFIXES, ".7z", ".rar", ".md", ".rst", ".html", ".pdf", ".docx", ".pptx", ".tex", ".cff", ".toml",
    ".ipynb", ".py", ".pyc", ".m", ".r", ".sh", ".js", ".log", ".md5", ".sha1", ".sha256", ".dvc", ".cache",
    ".xmp", ".aae", ".mp4", ".mov", ".avi", ".dng", ".cr2", ".cr3", ".nef", ".arw",
)  # fmt: skip
_DOCUMENT_NAME_PATTERN = re.compile(
    r"^_config|readme|licen[cs]e|copying|citation|attribution|credits|requirements|checksum|(md5|sha\d+)sum"
)
_LABEL_FILE_PATTERN = re.compile(
    r"(image|train|test)?[-_]?(labels|annotations|targets|ground_?truth|gt)", re.IGNORECASE
)
_SIDECAR_SUFFIXES = (".txt", ".json", ".xml", ".cls", ".csv", ".yaml", ".yml")
# Any table of numbers contains these, so they identify an image only with its extension or directory.
_COMMON_STEM_PATTERN = re.compile(r"[1-9]\d{0,3}|.{0,3}")


def is_documentation(file: str) -> bool:
    """Returns whether `file` is of a kind that never has labels, such as a README, a script or a checksum list."""
    name = os.path.basename(file).lower()
    return name.endswith(_IRRELEVANT_SUFFIXES) or bool(_DOCUMENT_NAME_PATTERN.search(name))


def find_referring_files(files: Sequence[str], image_files: Sequence[str]) -> list[str]:
    """Returns those of `files` that name images, if together they name a considerable part of `image_files`.

    A file names an image by containing its name, or by having its stem.
    """
    files_by_suffix = defaultdict(list)
    for file in files:
        if not is_documentation(file):
            files_by_suffix[os.path.splitext(file)[1].lower()].append(file)
    sample = sample_evenly(image_files, _SAMPLE_SIZE)
    named_images_by_file = defaultdict(set)
    sidecars = {_get_stem(file): file for suffix in _SIDECAR_SUFFIXES for file in files_by_suffix.get(suffix, ())}
    for image_file in sample:
        sidecar = sidecars.get(_get_stem(image_file)) or sidecars.get(os.path.basename(image_file))
        if sidecar:
            named_images_by_file[sidecar].add(image_file)
    for similar_files in files_by_suffix.values():
        for file in sorted(similar_files, key=lambda file: file.count("/"))[:_MAX_SEARCHED_FILES_PER_SUFFIX]:
            text = _read_searchable_bytes(file)
            named_images_by_file[file].update(image_file for image_file in sample if _contains_name(text, image_file))
    if len(set().union(*named_images_by_file.values())) < max(_MIN_NAMED_IMAGES, _MIN_NAMED_FRACTION * len(sample)):
        return []
    referring_files = [file for file, named_images in named_images_by_file.items() if named_images]
    return sorted(referring_files, key=lambda file: (-len(named_images_by_file[file]), file))


def find_foreign_label_files(files: Sequence[str], class_names: Collection[str]) -> list[str]:
    """Returns the files that are named like `labels.pkl`, and do not mention every one of `class_names`.

    Such a file may refer to the images by their order or number, which no search for their names can show.
    """
    sample = [os.fsencode(name).lower() for name in sample_evenly(sorted(class_names), _SAMPLE_SIZE)]
    label_files = [
        file for file in files if _LABEL_FILE_PATTERN.fullmatch(_get_stem(file)) and not is_documentation(file)
    ]
    return [
        file
        for file in label_files[:_MAX_SEARCHED_FILES_PER_SUFFIX]
        if not all(map(_read_searchable_bytes(file).__contains__, sample))
    ]


def _get_stem(file: str) -> str:
    return os.path.splitext(os.path.basename(file))[0]


def _contains_name(text: bytes, image_file: str) -> bool:
    stem = _get_stem(image_file)
    names = [stem]
    if _COMMON_STEM_PATTERN.fullmatch(stem):
        names = [os.path.basename(image_file), f"{os.path.basename(os.path.dirname(image_file))}/{stem}"]
    # A serializer may put a length byte before a name, so only digits count as a continuation of it.
    return any(
        name in text and re.search(rb"%b(?<![\d.]%b)(?!\d)" % (re.escape(name), re.escape(name)), text)
        for name in (os.fsencode(name).lower() for name in names)
    )


def _read_searchable_bytes(file: str) -> bytes:
    """Returns the start of the decompressed content, in lowercase. Without NUL bytes, UTF-16 reads as ASCII does."""
    content = b""
    with suppress(OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile), open(file, "rb") as stream:
        content = stream.read(_MAX_SEARCHED_BYTES)
        if content.startswith(b"MATLAB"):
            content = zlib.decompressobj().decompress(content[_MATLAB_HEADER_BYTES:], _MAX_SEARCHED_BYTES)
        elif content.startswith(b"\x1f\x8b"):
            with gzip.open(file) as decompressed_stream:
                content = decompressed_stream.read(_MAX_SEARCHED_BYTES)
        elif content.startswith(b"PK"):
            with zipfile.ZipFile(stream) as archive:
                content = b""
                for member in archive.infolist():
                    content += archive.open(member).read(_MAX_SEARCHED_BYTES - len(content))
    return content.replace(b"\0", b"").lower()
