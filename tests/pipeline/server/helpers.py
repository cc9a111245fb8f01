"""Starts `visiongate serve`, and builds predict requests that are small but expensive to decode."""

import base64
import json
import re
import signal
import struct
import subprocess
import zlib
from contextlib import contextmanager

import psutil
from PIL import Image, PngImagePlugin

from tests.helpers import VISIONGATE_EXECUTABLE, encode_test_image


@contextmanager
def start_server(project_directory):
    """Runs a server on a free loopback port, and yields its predict URL and its psutil.Process."""
    command = [VISIONGATE_EXECUTABLE, "serve", "--port=0"]
    with subprocess.Popen(command, cwd=project_directory, stderr=subprocess.PIPE, text=True) as server:
        try:
            model_url = re.findall(r"http://127\.0\.0\.1\S+", server.stderr.readline())[0]
            yield f"{model_url}:predict", psutil.Process(server.pid)
        finally:
            server.send_signal(signal.SIGINT)
            server.wait()  # The server prints a message on exit, so the pipe must stay open until then.


def build_request_body(*encoded_images):
    instances = [{"b64": base64.b64encode(encoded_image).decode()} for encoded_image in encoded_images]
    return json.dumps({"instances": instances}).encode()


def make_transparent_png(width, height):
    """Returns a 1-bit PNG, which is built without allocating the decoded image."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 1, 3, 0, 0, 0),
        b"PLTE": bytes(3),
        b"tRNS": bytes(1),
        b"IDAT": zlib.compress(bytes(height * (1 + (width + 7) // 8))),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))
        for chunk_type, data in chunks.items()
    )


def make_png_with_compressed_text(megabytes):
    """Returns an 8x8 PNG whose text chunks decompress to `megabytes`."""
    metadata = PngImagePlugin.PngInfo()
    for index in range(megabytes):
        metadata.add_text(f"comment {index}", "a" * 1_000_000, zip=True)
    return encode_test_image(Image.new("RGB", (8, 8)), "PNG", pnginfo=metadata)


def make_jpeg_with_repeated_scans(image_size, scan_count):
    """Returns a progressive JPEG whose last scan is repeated. Each scan is a pass over the entire image."""
    jpeg = encode_test_image(Image.new("L", (image_size, image_size)), "JPEG", progressive=True)
    last_scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    return jpeg[:-2] + last_scan * scan_count + jpeg[-2:]
