"""Reads a spreadsheet's worksheets as one table."""

import zipfile
from pathlib import Path
from typing import Any

from components.data.names import parse_split_name
from components.data.sources.archives import check_expansion
from components.data.sources.errors import SourceError
from components.data.sources.records import has_image_suffix
from components.data.sources.tables.table import NumberedRow, Table, build_record_table, format_cell
from components.data.sources.tables.text_tables import HeaderTest, build_table_with_header
from components.findings import format_truncated_list

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


def read_workbook(file: Path, is_header: HeaderTest) -> Table:
    """Returns the worksheet that lists images, or several if their names are splits. Raises SourceError otherwise."""
    tables = {
        name: build_table_with_header(file, rows, is_header, "row") for name, rows in _read_sheets(file).items() if rows
    }
    tables = {
        name: table for name, table in tables.items() if parse_split_name(name) or _lists_images(table, is_header)
    } or tables
    if len(tables) == 1:
        return tables.popitem()[1]
    if not tables:
        raise SourceError(file, "it is empty")
    if not all(map(parse_split_name, tables)):
        cause = f"several worksheets could have the labels: {format_truncated_list(list(tables))}"
        raise SourceError(file, cause, "Save one as a CSV file, or name them `train` and `test`.")
    if len({frozenset(table.columns) for table in tables.values()}) > 1:
        cause = f"its worksheets have different columns: {format_truncated_list(list(tables))}"
        raise SourceError(file, cause, "Give them the same header row.")
    headers = next(iter(tables.values())).headers
    return build_record_table(
        file,
        (
            {"split": name} | dict(zip(map(headers.__getitem__, table.columns), cells, strict=True))
            for name, table in tables.items()
            for cells in zip(*table.columns.values(), strict=True)
        ),
    )


def _lists_images(table: Table, is_header: HeaderTest) -> bool:
    return is_header(list(table.columns)) or any(
        has_image_suffix(cells[0]) for cells in table.columns.values() if cells
    )


def _read_sheets(file: Path) -> dict[str, list[NumberedRow]]:
    from python_calamine import CalamineError, CalamineWorkbook

    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            check_expansion(file, sum(member.file_size for member in archive.infolist()), 1)
    try:
        with file.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as workbook:
            sheets = {name: workbook.get_sheet_by_name(name) for name in workbook.sheet_names}
            return {name: _list_rows(sheet) for name, sheet in sheets.items()}
    except CalamineError as error:
        raise SourceError(file, f"it is not a readable workbook ({error})", "Save it as a CSV file.") from error


def _list_rows(sheet: Any) -> list[NumberedRow]:
    """Returns the rows that are not blank, without their trailing empty cells. A whole number has no decimal point."""
    rows = []
    for number, values in enumerate(sheet.to_python(skip_empty_area=False), 1):
        cells = [
            format_cell(int(value) if isinstance(value, float) and value.is_integer() else value) for value in values
        ]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(NumberedRow(number, cells))
    return rows
