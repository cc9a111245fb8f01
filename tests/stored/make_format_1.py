"""Writes format-1.tar.xz: a project as the release of format 1 (commit 36f69ec) left it.

    python tests/stored/make_format_1.py CHECKOUT_OF_THAT_COMMIT

It needs root and `unshare`, because it works under a made-up path and host name, which the files then hold.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

PROJECT = Path("/example/project")
CONFIG = """recipe: dense
data: images
model: {units: [24]}
preprocess: {size: 8}
train: {epochs: 1, learning_rate: 0.002, precision: float32}
"""
LONGER = "--set train.epochs=15"
COMMANDS = [
    "run config.yaml",
    f"run config.yaml {LONGER}",
    "models rollback --reason complaints",
    f"run config.yaml {LONGER}",
    f"run config.yaml {LONGER} --set name=approved --set serving_dir=prod --set gate.require_approval=true",
]


def main(checkout: str) -> None:
    sys.path.insert(0, checkout)
    from tests.helpers import VISIONGATE_EXECUTABLE, write_digit_directories

    write_digit_directories(PROJECT / "images", ["zero", "one", "two", "three", "four"], stop=1000)
    (PROJECT / "config.yaml").write_text(CONFIG)
    for command in COMMANDS:
        line = ["unshare", "--uts", "sh", "-c", f"hostname example && {VISIONGATE_EXECUTABLE} {command}"]
        subprocess.run(line, cwd=PROJECT, env=os.environ | {"PYTHONPATH": checkout}, check=True)
    (PROJECT / "workspace/visiongate.log").unlink()  # Libraries name their own files in it.
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz"), "w:xz") as archive:
        archive.add(PROJECT, "project")
    shutil.rmtree(PROJECT)


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]))
