"""Extracts the stored projects."""

import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

from tests.stored.make_format_1 import PROJECT


def extract_project(archive_name, directory):
    """Extracts a stored project into `directory`, rewrites the paths in its metadata, and returns its root."""
    with tarfile.open(Path(__file__).with_name(archive_name)) as archive:
        archive.extractall(directory, filter="data")
    root = directory / "project"
    for file in root.glob("workspace/runs/*/*.json"):
        file.write_text(file.read_text().replace(str(PROJECT), str(root)))
    with closing(sqlite3.connect(root / "workspace/metadata.db")) as database, database:
        for table, column in (("Artifact", "uri"), ("ExecutionProperty", "string_value")):
            database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (str(PROJECT), str(root)))
    return root
