import csv
import io

import pandas as pd

from components.scoring.csv_writer import write_csv


def test_write_csv_quotes_line_breaks_in_cells():
    paths = ["x\r=1+1.png", 'a"\r\nb.png', "c\n.png", "plain.png"]
    file = io.BytesIO()
    write_csv([pd.DataFrame({"path": paths, "probability_a\rb": 1})], file)
    rows = list(csv.reader(io.StringIO(file.getvalue().decode(), newline="")))
    assert rows == [["path", "probability_a\rb"], *([path, "1"] for path in paths)]
    assert file.getvalue().endswith(b",1\nplain.png,1\n")


def test_write_csv_escapes_formulas_and_writes_one_header():
    file = io.BytesIO()
    write_csv([pd.DataFrame({"label": [label], "score": [-1]}) for label in ("=1+1", "cat")], file)
    assert file.getvalue() == b"label,score\n'=1+1,-1\ncat,-1\n"
