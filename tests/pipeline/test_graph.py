from pathlib import Path

from components.storage.code_digest import compute_code_digest
from pipeline.graph import DATA_MODULES
from tests.helpers import ROOT


def test_data_cache_key_covers_every_module_that_shapes_the_splits(monkeypatch):
    hashed_files = set()
    read_bytes = Path.read_bytes

    def record_read(path):
        hashed_files.add(path.resolve())
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", record_read)
    compute_code_digest(*DATA_MODULES)
    for package in ("sources", "ingest", "duplicates", "splitting"):
        assert set((ROOT.resolve() / "components/data" / package).rglob("*.py")) - hashed_files == set()
