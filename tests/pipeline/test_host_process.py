"""The Python API leaves the state of the host application's process unchanged."""

import io
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from PIL import Image

from components.data.images import codec
from components.data.images.codec import FORMATS, ImageTooLargeError, decode_image
from pipeline import Models, api, load_config, process
from tests.helpers import encode_test_image
from trainer_module.utils import console


def test_load_config_keeps_host_output_and_discards_progress(capfd, monkeypatch):
    def resolve_with_host_output(overrides):
        console.print_message("progress")
        with ThreadPoolExecutor() as pool:
            pool.submit(os.write, 1, b"host stdout\n")
            pool.submit(console.print_message, "other thread")

    monkeypatch.setattr(api, "resolve_config", resolve_with_host_output)
    load_config()
    assert capfd.readouterr() == ("host stdout\n", "other thread\n")


@pytest.mark.parametrize("verbose", [False, True])
def test_models_keeps_host_output(capfd, monkeypatch, verbose):
    def predict_with_host_output(*_):
        console.print_message("progress")
        os.write(1, b"host stdout\n")
        return ["prediction"]

    monkeypatch.setattr(Models, "_get_release", lambda *_: Mock())
    monkeypatch.setattr("components.inference.predict.predict_images", predict_with_host_output)
    Models(verbose=verbose).predict([])
    assert capfd.readouterr() == ("host stdout\n", "progress\n" if verbose else "")


def test_overlapping_redirections_restore_streams_when_the_first_ends_first(capfd, tmp_path):
    second_started = threading.Event()
    first_ended = threading.Event()
    original_streams = (sys.stdout, sys.stderr)

    def run_second_call():
        with process.redirect_output(tmp_path / "second.log", False):
            second_started.set()
            assert first_ended.wait(30)
            os.write(1, b"second library\n")

    with ThreadPoolExecutor() as pool:
        with process.redirect_output(tmp_path / "first.log", False):
            second_call = pool.submit(run_second_call)
            assert second_started.wait(30)
            console.print_message("first progress")
        first_ended.set()
        second_call.result()
    os.write(1, b"host stdout\n")
    assert capfd.readouterr() == ("host stdout\n", "")
    assert (sys.stdout, sys.stderr) == original_streams
    assert (tmp_path / "first.log").read_text() == "first progress\n"
    assert (tmp_path / "second.log").read_text() == "second library\n"


def test_imports_keep_library_settings():
    script = """
import matplotlib, pillow_heif
from PIL import Image
def get_settings():
    spines = dict(matplotlib.rcParams.find_all("spines"))
    return Image.MAX_IMAGE_PIXELS, spines, pillow_heif.options.THUMBNAILS, pillow_heif.options.DECODE_THREADS
expected = get_settings()
import components.data.images.codec, components.report.plots
assert get_settings() == expected, get_settings()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("image_format", FORMATS)
def test_pixel_limits_of_host_and_decoder_are_independent(monkeypatch, image_format):
    content = encode_test_image(Image.new("RGB", (64, 64)), image_format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert decode_image(content).size == (64, 64)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(content))
    monkeypatch.setattr(codec, "MAX_PIXELS", 1000)
    with pytest.raises(ImageTooLargeError):
        decode_image(content)
