"""The table of strings that every label file is converted to."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from components.data.sources.errors import SourceError, Suggestion

# Label Studio's exports have this column, and a row for each annotation of an image.
ANNOTATION_ID_COLUMN = "annotation_id"
# These describe the annotation, and not the image.
_LABEL_STUDIO_COLUMNS = {ANNOTATION_ID_COLUMN, "created_at", "updated_at", "lead_time", "agreement", "history", "id"}


class NoImageColumnError(SourceError):
    """No column refers to existing images, so the table may be unrelated to the data."""


class NoLabelColumnError(SourceError):
    """No column contains labels, as in the table of an unlabeled test split."""


@dataclass(frozen=True)
class Table:
    """The cells of a table by column, and the position of each row for error messages."""

    file: Path
    columns: dict[str, list[str]]  # By lowercase name.
    row_numbers: list[int]  # The position of each row in the file, in `row_unit`s.
    headers: dict[str, str]  # The original spelling of each lowercase name.
    row_unit: str = "line"
    has_row_per_annotation: bool = False
    has_header: bool = True

    @property
    def row_count(self) -> int:
        return len(self.row_numbers)

    def format_location(self, row_index: int) -> str:
        """Returns the position of a row in the file, such as "line 2"."""
        return f"{self.row_unit} {self.row_numbers[row_index]}"

    def create_row_error(self, row_index: int, cause: str, remedy: str, *suggestions: Suggestion) -> SourceError:
        return SourceError(self.file, cause, remedy, self.format_location(row_index), suggestions)


class NumberedRow(NamedTuple):
    number: int
    cells: list[str]


def build_table(file: Path, header: list[str], rows: list[NumberedRow], row_unit: str = "line") -> Table:
    """Pads short rows, and names any unnamed or repeated column by its position. Raises SourceError for a long row."""
    for row_number, cells in rows:
        if any(cells[len(header) :]):
            remedy = "Quote any cell that contains the delimiter."
            raise SourceError(file, "more cells than the header has", remedy, f"{row_unit} {row_number}")
        cells.extend([""] * (len(header) - len(cells)))
    lowercase_names = [name.lower() for name in header]
    unique_names = [
        name if name and name not in lowercase_names[:index] else f"column {index + 1}"
        for index, name in enumerate(lowercase_names)
    ]
    columns = {name: [row.cells[index] for row in rows] for index, name in enumerate(unique_names)}
    has_row_per_annotation = ANNOTATION_ID_COLUMN in columns
    if has_row_per_annotation:
        columns = {name: cells for name, cells in columns.items() if name not in _LABEL_STUDIO_COLUMNS}
    headers = {name: spelling or name for name, spelling in zip(unique_names, header, strict=True)}
    return Table(file, columns, [row.number for row in rows], headers, row_unit, has_row_per_annotation)


def build_record_table(file: Path, records: Iterable[dict[str, Any]]) -> Table:
    """Returns a table with a row for each of `records`, and a column for each key."""
    records = list(records)
    header = list(dict.fromkeys(key for record in records for key in record))
    rows = [
        NumberedRow(number, [format_cell(record.get(key)) for key in header])
        for number, record in enumerate(records, 1)
    ]
    return build_table(file, header, rows, row_unit="record")


def format_cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))
    return "" if is_missing else str(value).strip()
