"""Reads a label file in any supported format as a table of strings."""

import csv
import json
import re
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from components.data.sources.errors import SourceError
from components.data.sources.tables.annotations import list_cvat_records, list_json_records
from components.data.sources.tables.table import NumberedRow, Table, build_record_table, build_table, format_cell
from components.data.sources.tables.text_tables import LIST_SUFFIXES, HeaderTest, parse_text_table
from components.data.sources.tables.workbooks import WORKBOOK_SUFFIXES, read_workbook

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", *WORKBOOK_SUFFIXES, *LIST_SUFFIXES, ".xml")


def read_table(file: Path, is_header: HeaderTest) -> Table:
    """Reads `file` in the format of its suffix.

    Args:
        file: A file with one of TABLE_SUFFIXES.
        is_header: Distinguishes a header row from any lines of text above it.

    Raises:
        SourceError: The file is not a valid table.
    """
    try:
        match file.suffix.lower():
            case ".parquet":
                return read_parquet_table(file)
            case ".jsonl":
                lines = _read_text(file).split("\n")
                return build_record_table(file, (json.loads(line) for line in lines if line.strip()))
            case ".json":
                return build_record_table(file, list_json_records(file, json.loads(_read_text(file))))
            case ".xml":
                return build_record_table(file, list_cvat_records(file))
            case suffix if suffix in WORKBOOK_SUFFIXES:
                return read_workbook(file, is_header)
        if file.name == "train_test_split.txt" and file.with_name("images.txt").exists():
            return _read_numbered_split_list(file)
        return parse_text_table(file, _read_text(file), is_header)
    except UnicodeDecodeError as error:
        raise SourceError(file, "it is not UTF-8 text", 'Save it as "CSV UTF-8".') from error
    except csv.Error as error:
        raise SourceError(file, f"it is not a CSV file ({error})") from error
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError, ParseError) as error:
        raise SourceError(file, f"it is not a table with one record per image ({error})") from error


def _read_text(file: Path) -> str:
    return file.read_bytes().decode("utf-8-sig")


def _read_numbered_split_list(file: Path) -> Table:
    """CUB and NABirds number their images in images.txt, and flag the numbers of the training images."""
    paths_by_id, flags_by_id = (
        dict(line.strip().split(None, 1) for line in _read_text(list_file).splitlines() if line.strip())
        for list_file in (file.with_name("images.txt"), file)
    )
    records = ({"path": paths_by_id[image_id], "is_train": flag} for image_id, flag in flags_by_id.items())
    return build_record_table(file, records)


def read_parquet_table(file: Path, excluded_column: str | None = None, max_rows: int | None = None) -> Table:
    """Reads the scalar and list columns but `excluded_column`, and maps Hugging Face class indices to class names."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with file.open("rb") as stream:
        parquet_file = pq.ParquetFile(stream)
        schema = parquet_file.schema_arrow
        column_names = [
            field.name
            for field in schema
            if field.name != excluded_column
            and not re.search("binary|struct|list<.*(float|double)", str(field.type))
            and not field.name.startswith("__index")
        ]
        columns: dict[str, list[Any]] = parquet_file.read(column_names).slice(0, max_rows).to_pydict()
        row_count = min(parquet_file.metadata.num_rows, max_rows or parquet_file.metadata.num_rows)
    features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    for name in column_names:
        if pa.types.is_integer(schema.field(name).type):
            columns[name] = _decode_class_indices(name, columns[name], features.get(name))
    rows = [
        NumberedRow(index, [format_cell(columns[name][index]) for name in column_names]) for index in range(row_count)
    ]
    return build_table(file, column_names, rows, row_unit="row")


def _decode_class_indices(column_name: str, values: list[int | None], feature: Any) -> list[Any]:
    """Applies the class names of a Hugging Face `feature`. A label of -1 marks an unlabeled image, and becomes None."""
    class_names = feature.get("names") if isinstance(feature, dict) else None
    if class_names:
        return [class_names[value] if value is not None and value >= 0 else None for value in values]
    if "label" in column_name.lower():
        return [None if value == -1 else value for value in values]
    return values
