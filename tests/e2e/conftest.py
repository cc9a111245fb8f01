import shutil
from types import SimpleNamespace

import pytest

from tests.helpers import run_cli_json, write_digit_directories

# A weak first model, so that a longer training is clearly better.
CONFIG = """
recipe: dense
data: data.csv
preprocess: {size: 8}
train: {epochs: 1, learning_rate: 0.0003}
"""
NAMES = ["<script>alert(1)</script>", "café", "two words", "007", "NA", "five", "six", "seven"]


@pytest.fixture(scope="session")
def first_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("first")
    write_digit_directories(root / "images", [f"digit{index}" for index in range(len(NAMES))])
    rows = [
        f"images/{file.parent.name}/{file.name},{NAMES[int(file.parent.name[-1])]},{'ab'[int(file.stem) % 2]}"
        for file in sorted(root.glob("images/*/*"))
    ]
    (root / "data.csv").write_text("\n".join(["path,label,site", *rows]))
    (root / "config.yaml").write_text(CONFIG)
    return SimpleNamespace(root=root, result=run_cli_json("run", "config.yaml", cwd=root))


@pytest.fixture
def project(first_run, tmp_path):
    """A copy of a directory with data, a config and a workspace whose first model is serving."""
    return shutil.copytree(first_run.root, tmp_path / "project")
