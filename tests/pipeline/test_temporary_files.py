"""A failed or interrupted write leaves no temporary files."""

import errno
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import encode_test_image, make_image
from trainer_module.utils.files import open_atomic

INTERRUPTED_PREDICT_SCRIPT = """
import os, signal, sys, types
from pipeline import Models, cli
from trainer_module.utils.files import open_atomic

def interrupt_prediction(release, image_records, output_file, *_):
    assert os.path.exists(next(image_records).file)
    with open_atomic(output_file):
        signal.raise_signal(signal.SIGINT)

Models._get_release = lambda *_: None
sys.modules["components.inference.batch_predict"] = types.SimpleNamespace(write_predictions=interrupt_prediction)
sys.modules["components.patches"] = types.SimpleNamespace(build_worker_beam_args=list)
cli.main()
"""


@pytest.mark.parametrize("unique_temp_name", [False, True])
def test_failed_write_keeps_only_the_old_file(tmp_path, unique_temp_name):
    output_file = tmp_path / "out.csv"
    output_file.write_text("old")
    with pytest.raises(OSError, match="No space"), open_atomic(output_file, unique_temp_name):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert list(tmp_path.iterdir()) == [output_file]
    assert output_file.read_text() == "old"


def test_interrupted_predict_removes_unpacked_images(tmp_path):
    archive_path = tmp_path / "images.zip"
    with zipfile.ZipFile(archive_path, "w") as archive:
        archive.writestr("cat/1.png", encode_test_image(make_image([0, 0, 0]), "PNG"))
    command = [
        sys.executable,
        "-c",
        INTERRUPTED_PREDICT_SCRIPT,
        "predict",
        archive_path,
        "--output",
        tmp_path / "out.csv",
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "Interrupted." in result.stderr
    assert list(tmp_path.iterdir()) == [archive_path]
