"""Reads TFRecord files in the TensorFlow Datasets format, with the features `image` (encoded) and `label`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from components.data.config import DataConfig
from components.data.names import find_split_token
from components.data.sources.errors import SourceError
from components.data.sources.records import EmbeddedImage, Source
from components.data.sources.scanner import list_entries

_CLASS_NAME_FILES = ("label.labels.txt", "labels.txt")
_BATCH_SIZE = 32


def find_tfrecord_source(path: Path, config: DataConfig) -> Source | None:
    """Returns the source for a TFRecord file or a directory of them, or None for any other path."""
    entries = list_entries(path) if path.is_dir() else [path]
    files = [entry for entry in entries if ".tfrec" in entry.name and entry.is_file()]
    if not files:
        return None
    class_name_files = [file for file in map(files[0].with_name, _CLASS_NAME_FILES) if file.exists()]
    return Source(
        [*files, *class_name_files],
        read_embedded_images=partial(_read_images, files, class_name_files),
        format_description="TFRecords",
    )


def read_class_names(file: Path) -> list[str]:
    """Returns the lines of `file`. Raises SourceError unless it is UTF-8."""
    try:
        return file.read_text("utf-8-sig").strip().splitlines()
    except ValueError as error:
        raise SourceError(file, f"the class names must be UTF-8 ({error})") from error


def _read_images(files: list[Path], class_name_files: list[Path]) -> Iterator[EmbeddedImage]:
    import tensorflow as tf

    class_names = read_class_names(class_name_files[0]) if class_name_files else []
    for file in files:
        file.open("rb").close()  # For a missing or forbidden file, TensorFlow would not raise an OSError.
        split = find_split_token(file.name)
        dataset = tf.data.TFRecordDataset(str(file), "GZIP" if file.suffix == ".gz" else "").batch(_BATCH_SIZE)
        try:
            for index, record in enumerate(record for batch in dataset.as_numpy_iterator() for record in batch):
                features = tf.train.Example.FromString(record).features.feature
                if not features["image"].bytes_list.value or not features["label"].WhichOneof("kind"):
                    cause = "it needs the features `image` (encoded) and `label`"
                    raise SourceError(file, cause, location=f"record {index}")
                label = _parse_label(features["label"], class_names, file, index)
                yield EmbeddedImage(f"{file}#{index}", label, split, features["image"].bytes_list.value[0])
        except tf.errors.DataLossError as error:
            raise SourceError(file, "it is corrupt or is not a TFRecord file", "Copy it again.") from error


def _parse_label(feature: Any, class_names: list[str], file: Path, record_index: int) -> str:
    if feature.bytes_list.value:
        return feature.bytes_list.value[0].decode()
    class_index = feature.int64_list.value[0]
    if class_index < 0:  # TensorFlow Datasets marks an unlabeled image with -1.
        return ""
    if not class_names:
        return str(class_index)
    if class_index >= len(class_names):
        cause = f"its label is {class_index}, but only {len(class_names)} class names are listed"
        raise SourceError(file, cause, location=f"record {record_index}")
    return class_names[class_index]
