"""Reads Parquet files with a column of encoded images, as in Hugging Face data sets."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from components.data.config import ColumnsConfig, DataConfig
from components.data.names import find_split_token, parse_split_name
from components.data.sources.errors import SourceError, Suggestion
from components.data.sources.layout import list_shard_files
from components.data.sources.records import EmbeddedImage, Source
from components.data.sources.scanner import list_subdirectories
from components.data.sources.tables.columns import infer_column_mapping, normalize_header
from components.data.sources.tables.readers import read_parquet_table
from components.data.sources.tables.rows import Row, parse_rows
from components.data.sources.tables.table import NoLabelColumnError
from components.findings import format_count, format_truncated_list

_BUFFER_BYTES = 1 << 20
_BATCH_SIZE = 64
_PROBED_ROWS = 2000


def find_parquet_source(path: Path, config: DataConfig) -> Source | None:
    """Returns the source for the Parquet files at `path` that embed images, or None if there are none."""
    image_columns = _find_image_columns(path, config.columns)
    if not image_columns:
        _reject_several_configs(path, config.columns)
        return None
    # An ambiguous column is reported now, when its suggestions can be tried.
    first_file = min(image_columns, key=lambda file: find_split_token(file.stem) != "train")
    with suppress(NoLabelColumnError, ValueError, IndexError):  # Reading the images reports these.
        infer_column_mapping(
            read_parquet_table(first_file, image_columns[first_file], _PROBED_ROWS), config.columns, None
        )
    file_count = format_count(len(image_columns), "Parquet file")
    first_column = next(iter(image_columns.values()))
    return Source(
        list(image_columns),
        read_embedded_images=partial(_read_images, image_columns, config.columns),
        format_description=f"{file_count}, with images in the column {first_column!r}",
    )


def _find_image_columns(path: Path, columns_config: ColumnsConfig) -> dict[Path, str]:
    columns = {file: _find_image_column(file, columns_config) for file in list_shard_files(path, (".parquet",))}
    return {file: column for file, column in columns.items() if column}


def _reject_several_configs(path: Path, columns_config: ColumnsConfig) -> None:
    """A Hugging Face data set has a directory for each of its configs, which are variants and not classes."""
    subdirectories = list_subdirectories(path) if path.is_dir() else []
    directories = [entry.path for entry in subdirectories if _find_image_columns(Path(entry.path), columns_config)]
    if len(directories) > 1:
        names = format_truncated_list([Path(directory).name for directory in directories])
        other_paths = [entry.path for entry in subdirectories]
        suggestions = [Suggestion("exclude", sorted(set(other_paths) - {directory})) for directory in directories]
        cause = f"it has several data sets of Parquet files: {names}"
        raise SourceError(path, cause, "data.path may also name one of them.", suggestions=suggestions)


def _open_parquet_file(stream: BinaryIO) -> Any:
    import pyarrow.parquet as pq

    try:
        return pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except ValueError as error:
        raise SourceError(stream.name, "it is corrupt or is not a Parquet file", "Copy it again.") from error


def _find_image_column(file: Path, columns_config: ColumnsConfig) -> str | None:
    with file.open("rb") as stream:
        schema = _open_parquet_file(stream).schema_arrow
    binary_columns = [field.name for field in schema if "binary" in str(field.type)]
    expected_names = [normalize_header(columns_config.path)] if columns_config.path else ["image", "img"]
    candidates = [name for name in binary_columns if normalize_header(name) in expected_names] or binary_columns
    if len(candidates) > 1:
        suggestions = [Suggestion("columns.path", name) for name in candidates]
        cause = f"several columns contain images: {format_truncated_list(candidates)}"
        raise SourceError(file, cause, "data.columns.path selects one.", suggestions=suggestions)
    return candidates[0] if candidates else None


def _read_images(image_columns: dict[Path, str], columns_config: ColumnsConfig) -> Iterator[EmbeddedImage]:
    for file, image_column in image_columns.items():
        file_split = ""
        if len(image_columns) > 1:
            file_split = find_split_token(file.stem) or parse_split_name(file.parent.name)
        try:
            rows = _read_rows(file, image_column, columns_config, file_split)
            for index, (row, content) in enumerate(zip(rows, _read_image_bytes(file, image_column), strict=True)):
                yield EmbeddedImage(f"{file}#{index}", row.label, row.split or file_split, content, row.slices)
        except (ValueError, IndexError) as error:
            raise SourceError(file, str(error)) from error


def _read_rows(file: Path, image_column: str, columns_config: ColumnsConfig, file_split: str) -> list[Row]:
    table = read_parquet_table(file, excluded_column=image_column)
    try:
        column_mapping = infer_column_mapping(table, columns_config, None)
    except NoLabelColumnError:
        if file_split != "test":  # Only a test split is commonly published without labels.
            raise
        return [Row("", file_split, "{}")] * table.row_count
    return parse_rows(table, column_mapping, is_label_configured=columns_config.label is not None)


def _read_image_bytes(file: Path, image_column: str) -> Iterator[bytes]:
    with file.open("rb") as stream:
        for batch in _open_parquet_file(stream).iter_batches(_BATCH_SIZE, columns=[image_column], use_threads=False):
            for value in batch[0].to_pylist():
                yield (value.get("bytes") if isinstance(value, dict) else value) or b""
