"""Parses delimited text and `path label` lists, and finds the header of those and of a worksheet."""

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from components.data.sources.errors import SourceError
from components.data.sources.records import IMAGE_SUFFIXES, has_image_suffix
from components.data.sources.tables.table import NumberedRow, Table, build_table

LIST_SUFFIXES = (".txt", ".lst", ".list")
HeaderTest = Callable[[list[str]], bool]
_DELIMITERS = ",;\t|"
_MAX_HEADER_SEARCH_ROWS = 20
_BOX_COLUMN_COUNT = 4
_NUMBER_PATTERN = re.compile(r"-?[\d.]+")
_PATH_END_PATTERN = re.compile(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\"?(?=\s|$)", re.IGNORECASE)
# A path may contain spaces, so only a number or a checksum before it is another column.
_LEADING_CELL_PATTERN = re.compile(r"(\d+|[0-9a-f]{32,})\s+\*?")


def parse_text_table(file: Path, text: str, is_header: HeaderTest) -> Table:
    """Returns the table of a file's `text`. The delimiter is the one that gives a known header, or the widest row."""
    candidates = [
        (delimiter, row)
        for delimiter in _DELIMITERS
        for row in itertools.islice(_iterate_csv_rows(text, delimiter), _MAX_HEADER_SEARCH_ROWS)
    ]
    if not candidates:
        raise SourceError(file, "it is empty")
    delimiter, header = max(candidates, key=lambda candidate: _rank_as_header(candidate[1], is_header))
    has_spaced_columns = len(header.cells) == 1 and any(re.search(r"\.\w+\s", row.cells[0]) for _, row in candidates)
    if file.suffix.lower() not in LIST_SUFFIXES and not has_spaced_columns:
        return build_table_with_header(file, list(_iterate_csv_rows(text, delimiter)), is_header)
    text = re.sub(r"(?m)^#.*", lambda match: match[0] if _PATH_END_PATTERN.search(match[0]) else "", text)
    rows = list(_iterate_csv_rows(text, delimiter)) if text.count(delimiter) >= text.strip().count("\n") / 2 else []
    if sum(len(row.cells) > 1 for row in rows) <= len(rows) / 2:
        rows = _split_list_rows(text)
    if not rows:
        raise SourceError(file, "it is empty")
    has_paths = any(has_image_suffix(cell) for row in rows[:_MAX_HEADER_SEARCH_ROWS] for cell in row.cells)
    if has_paths or any(is_header(row.cells) for row in rows[:_MAX_HEADER_SEARCH_ROWS]):
        return build_table_with_header(file, rows, is_header)
    return _build_headerless_table(file, rows, "line")


def build_table_with_header(
    file: Path, rows: list[NumberedRow], is_header: HeaderTest, row_unit: str = "line"
) -> Table:
    """Skips any title above the header. There is no header if the best candidate names an image."""
    header = max(rows[:_MAX_HEADER_SEARCH_ROWS], key=lambda row: _rank_as_header(row, is_header))
    if any(map(has_image_suffix, header.cells)):
        data_rows = itertools.dropwhile(lambda row: not any(map(has_image_suffix, row.cells)), rows)
        return _build_headerless_table(file, list(data_rows), row_unit)
    data_rows_below = [row for row in rows if row.number > header.number and row.cells != header.cells]
    return build_table(file, header.cells, data_rows_below, row_unit)


def _rank_as_header(row: NumberedRow, is_header: HeaderTest) -> tuple[bool, int]:
    return (True, 0) if is_header(row.cells) else (False, len(row.cells))


def _iterate_csv_rows(text: str, delimiter: str) -> Iterator[NumberedRow]:
    """Yields the rows that are not blank, with whitespace stripped from each cell."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for raw_cells in reader:
        cells = [cell.strip() for cell in raw_cells]
        if any(cells):
            yield NumberedRow(reader.line_num, cells)


def _split_list_rows(text: str) -> list[NumberedRow]:
    """Splits at whitespace, except inside a path, and inside labels that vary in their number of words."""
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    path_ends = [_PATH_END_PATTERN.search(line) for _, line in lines]
    leading_cells = [_LEADING_CELL_PATTERN.match(line) for (_, line), end in zip(lines, path_ends, strict=True) if end]
    has_leading_cell = all(leading_cells)
    heads = []
    tails = []
    for (_, line), path_end in zip(lines, path_ends, strict=True):
        head = line[: path_end.end()] if path_end else line.split()[0]
        tails.append(line[len(head) :].split())
        heads.append([cell.strip('"*') for cell in (head.split(None, 1) if has_leading_cell else [head])])
    data_tails = [tail for tail, path_end in zip(tails, path_ends, strict=True) if path_end or not leading_cells]
    if len(set(map(len, data_tails)) - {0}) > 1:
        tails = [[" ".join(tail)] for tail in tails]
    return [NumberedRow(number, head + tail) for (number, _), head, tail in zip(lines, heads, tails, strict=True)]


def _build_headerless_table(file: Path, rows: list[NumberedRow], row_unit: str) -> Table:
    """Names the columns `path` and `label` where their position shows them, and the others by number."""
    width = max(len(row.cells) for row in rows)
    header = [""] * width
    path_index = next((index for index, cell in enumerate(rows[0].cells) if has_image_suffix(cell)), None)
    if path_index is not None:
        header[path_index] = "path"
    label_index = (path_index or 0) + 1
    if label_index < width and _starts_with_label([row.cells[label_index:] for row in rows]):
        header = [*header[:label_index], "label"]
        rows = [NumberedRow(row.number, row.cells[: label_index + 1]) for row in rows]
    return dataclasses.replace(build_table(file, header, rows, row_unit), has_header=False)


def _starts_with_label(rows: list[list[str]]) -> bool:
    """Returns whether the first cell is a label, followed at most by a box or by numbers that it determines."""
    distinct_rows = set(map(tuple, filter(None, rows)))
    labels = {row[0] for row in distinct_rows}
    if len(labels) == len(rows) > 2 or not all(
        _NUMBER_PATTERN.fullmatch(cell) for row in distinct_rows for cell in row[1:]
    ):
        return False
    has_boxes = {len(row) - 1 for row in distinct_rows} == {_BOX_COLUMN_COUNT}
    has_text_labels = not all(map(_NUMBER_PATTERN.fullmatch, labels))
    return (has_boxes and has_text_labels) or len(distinct_rows) == len(labels)
