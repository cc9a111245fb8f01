"""Reads WebDataset shards: tar files in which consecutive members, such as KEY.jpg and KEY.cls, form a sample."""

import gzip
import itertools
import json
import tarfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from components.data.config import DataConfig
from components.data.names import find_split_token, parse_split_name
from components.data.sources.errors import SourceError
from components.data.sources.layout import list_shard_files
from components.data.sources.records import EmbeddedImage, Source, has_image_suffix
from components.data.sources.tfrecords import read_class_names
from components.findings import format_count

_CLASS_NAME_FILES = ("classnames.txt", "classes.txt")
_SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_PROBED_SAMPLE_COUNT = 3


def find_webdataset_source(path: Path, config: DataConfig) -> Source | None:
    """Returns the source for a shard or a directory of shards, or None for any other path."""
    files = list_shard_files(path, _SHARD_SUFFIXES)
    if not any(map(is_webdataset_shard, files)):
        return None
    directory = path if path.is_dir() else path.parent
    class_name_files = [file for file in map(directory.joinpath, _CLASS_NAME_FILES) if file.exists()][:1]
    return Source(
        [*files, *class_name_files],
        read_embedded_images=partial(_read_images, files, class_name_files),
        format_description=format_count(len(files), "WebDataset shard"),
    )


def is_webdataset_shard(file: Path) -> bool:
    """Returns whether `file` is a tar file, one of whose first samples has an image and a label."""
    try:
        samples = itertools.islice(_iterate_samples(file), _PROBED_SAMPLE_COUNT)
        return any(content and label for _, content, label in samples)
    except SourceError:
        return False


def _read_images(files: list[Path], class_name_files: list[Path]) -> Iterator[EmbeddedImage]:
    class_names = read_class_names(class_name_files[0]) if class_name_files else []
    names_by_index = {str(index): name for index, name in enumerate(class_names)}
    for file in files:
        split = (find_split_token(file.stem) or parse_split_name(file.parent.name)) if len(files) > 1 else ""
        for key, content, label in _iterate_samples(file):
            if class_names and label.isdecimal() and label not in names_by_index:
                cause = f"its label is {label}, but {class_name_files[0].name} has only {len(class_names)} names"
                raise SourceError(file, cause, location=f"sample {key}")
            yield EmbeddedImage(f"{file}#{key}", names_by_index.get(label, label), split, content)


def _iterate_samples(file: Path) -> Iterator[tuple[str, bytes, str]]:
    """Yields each sample's key, image and label. A missing part is empty."""
    try:
        with tarfile.open(file, "r:*") as archive:
            members = (member for member in archive if member.isfile() and "/." not in f"/{member.name.lstrip('./')}")
            for key, sample_members in itertools.groupby(members, _get_sample_key):
                contents = {
                    member.name.removeprefix(key).lower(): archive.extractfile(member).read()  # type: ignore[union-attr]
                    for member in sample_members
                    if has_image_suffix(member.name) or member.name.endswith((".cls", ".json"))
                }
                # A second image, such as KEY.seg.png, has a longer extension.
                image_suffix = min(filter(has_image_suffix, contents), key=len, default="")
                yield key, contents.get(image_suffix, b""), _parse_label(contents, key)
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, AttributeError) as error:
        raise SourceError(file, f"it is not a valid WebDataset shard ({error})", "Copy it again.") from error


def _get_sample_key(member: tarfile.TarInfo) -> str:
    directory, separator, name = member.name.rpartition("/")
    return directory + separator + name.partition(".")[0]


def _parse_label(contents: dict[str, bytes], key: str) -> str:
    """A JSON file in a directory may be an image's metadata in an ordinary archive, and is not used."""
    label = contents[".cls"].decode() if ".cls" in contents else None
    if label is None and ".json" in contents and "/" not in key.removeprefix("./"):
        label = json.loads(contents[".json"]).get("label")
    return "" if label is None or str(label).strip() == "-1" else str(label).strip()
