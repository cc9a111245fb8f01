"""Writes CSV files that are safe to open in a spreadsheet."""

import re
from collections.abc import Iterable
from typing import BinaryIO

import pandas as pd

_FORMULA_START = r"^(?=\s*[=+\-@]|[\t\r])"
_QUOTED_TEXT_OR_ROW_END = re.compile(r'("[^"]*")|\r\n')


def write_csv(blocks: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    """Writes `blocks` as one UTF-8 table, with one header and LF line endings.

    To prevent CSV injection, a string that a spreadsheet would evaluate as a formula is prefixed with an apostrophe.
    """
    for block_index, block in enumerate(blocks):
        escaped_columns = {
            column: block[column].str.replace(_FORMULA_START, "'", regex=True)
            for column in block
            if pd.api.types.infer_dtype(block[column]) == "string"
        }
        # Before Python 3.13, csv quotes a carriage return only if `lineterminator` contains one.
        text = block.assign(**escaped_columns).to_csv(
            header=block_index == 0, index=False, float_format="%.6g", lineterminator="\r\n"
        )
        file.write(_QUOTED_TEXT_OR_ROW_END.sub(lambda match: match[1] or "\n", text).encode())
