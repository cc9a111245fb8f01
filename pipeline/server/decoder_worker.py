"""The worker process that parses a request body and downscales its images. Does not import TensorFlow.

An image's header does not bound its decoding cost: metadata, scans and tiles can each take gigabytes or minutes.
The kernel therefore enforces this process's memory and CPU limits, and the server replaces a worker that dies.
"""

import importlib
import os
import re
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NamedTuple

import pillow_heif
from PIL import AvifImagePlugin, Image

from components.data.images.codec import (
    ImageTooLargeError,
    NotAnImageError,
    UnreadableImageError,
    estimate_decode_memory,
    read_upright_size,
    to_downscaled_bmp,
)
from components.data.images.intensity import IntensityRanges
from pipeline.server.open_inference import parse_infer_request
from pipeline.server.request_body import MAX_HEATMAP_IMAGES, InvalidRequestError, ResponseOptions, parse_predict_request

CHUNK_BYTES = 1 << 18
# A request's images are decoded sequentially, so their total memory may exceed the limit by this factor.
_MAX_TOTAL_MEMORY_RATIO = 8
_MAX_JPEG_SCANS = 1000  # Each scan is a pass over the entire image. A progressive JPEG normally has about ten.
_JPEG_SIGNATURE = b"\xff\xd8"
_JPEG_SCAN_PATTERN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")

Image.init()  # Loads the format plugins once, before the workers are forked.
AvifImagePlugin.DEFAULT_MAX_THREADS = 1  # Each thread's stack would count against the memory limit.
pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=0)


@dataclass(frozen=True)
class RequestLimits:
    """The maximum resources for one request, and the scheduling priority of the worker that decodes it."""

    body_bytes: int
    image_count: int
    memory_bytes: int
    cpu_seconds: float
    niceness: int = 0


class DecodeOptions(NamedTuple):
    """The input that the model requires, and the format of the request's body."""

    short_side: int  # In pixels.
    intensity_ranges: IntensityRanges | None = None  # For high-bit-depth images.
    body_format: Literal["predict", "infer", "image"] = "predict"
    json_length: int | None = None  # For an "infer" body that ends in binary data.
    has_heatmaps: bool = False


class DecodedChunk(NamedTuple):
    """Consecutive images of one request, downscaled and encoded for the model."""

    response_options: ResponseOptions
    images: list[bytes]
    is_last: bool


class ResourceLimitError(Exception):
    """The request may succeed with higher limits. After the last tier, the client receives the message."""


def run_worker(connection: Connection, limits: RequestLimits, max_image_memory_bytes: int) -> None:
    """Decodes requests from `connection` until it closes.

    A request is a (body size, DecodeOptions) tuple followed by the body's bytes. The reply is a sequence of
    DecodedChunk, which an exception can end early. An image that needs more than `max_image_memory_bytes` is invalid
    in every tier.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # The CPU timer then terminates the process, even during a C call.
    os.nice(limits.niceness)
    _set_memory_limit(limits.memory_bytes)
    with suppress(EOFError, ConnectionError, MemoryError):
        while True:
            connection.send(_process_request(connection, limits, max_image_memory_bytes))


def _set_memory_limit(additional_bytes: int | None) -> None:
    """Limits the address space to its current size plus `additional_bytes`, or with None, to the hard limit."""
    current_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    soft_limit = hard_limit if additional_bytes is None else current_bytes + additional_bytes
    with suppress(ValueError):  # The hard limit is already lower.
        resource.setrlimit(resource.RLIMIT_AS, (soft_limit, hard_limit))


def _process_request(
    connection: Connection, limits: RequestLimits, max_image_memory_bytes: int
) -> DecodedChunk | Exception:
    """Decodes one request, sends all chunks but the last, and returns the last chunk or the error."""
    body_size, options = connection.recv()
    if options.intensity_ranges and "cv2" not in sys.modules:
        # Only high-bit-depth images need OpenCV. Importing it must not count against a request's limits.
        _set_memory_limit(None)
        importlib.import_module("cv2").setNumThreads(0)
        _set_memory_limit(limits.memory_bytes)
    signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds)
    try:
        response_options, encoded_images = _parse_body(_receive_body(connection, body_size), options)
        _check_estimated_cost(encoded_images, options, limits, max_image_memory_bytes)
        if options.has_heatmaps or "heatmap" in response_options.output_names:
            response_options = response_options._replace(image_sizes=tuple(_read_image_sizes(encoded_images, options)))
        chunk_images: list[bytes] = []
        for image_index, encoded_image in enumerate(encoded_images):
            if sum(map(len, chunk_images)) >= CHUNK_BYTES:
                connection.send(DecodedChunk(response_options, chunk_images, is_last=False))
                chunk_images = []
            with _translate_decode_errors(image_index):
                chunk_images.append(to_downscaled_bmp(encoded_image, options.short_side, options.intensity_ranges))
        return DecodedChunk(response_options, chunk_images, is_last=True)
    except (InvalidRequestError, ResourceLimitError) as error:
        return type(error)(*error.args)  # A copy has no traceback, whose frames reference the pixels.
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _receive_body(connection: Connection, body_size: int) -> bytearray:
    body = bytearray(body_size)
    offset = 0
    while offset < body_size:
        offset += connection.recv_bytes_into(body, offset)
    return body


def _parse_body(body: bytearray, options: DecodeOptions) -> tuple[ResponseOptions, list[bytes]]:
    if options.body_format == "image":
        return ResponseOptions(), [bytes(body)]
    if options.body_format == "infer":
        return parse_infer_request(body, options.json_length)
    return parse_predict_request(body)


def _read_image_sizes(encoded_images: list[bytes], options: DecodeOptions) -> Iterator[tuple[int, int]]:
    if len(encoded_images) > MAX_HEATMAP_IMAGES:
        raise InvalidRequestError(f"Send at most {MAX_HEATMAP_IMAGES} images in a request for heatmaps.")
    for image_index, encoded_image in enumerate(encoded_images):
        with _translate_decode_errors(image_index):
            yield read_upright_size(encoded_image, options.intensity_ranges)


def _check_estimated_cost(
    encoded_images: list[bytes], options: DecodeOptions, limits: RequestLimits, max_image_memory_bytes: int
) -> None:
    """Raises InvalidRequestError or ResourceLimitError, without decoding, if the headers show an exceeded limit."""
    if len(encoded_images) > limits.image_count:
        raise ResourceLimitError(f"Send at most {limits.image_count} images.")
    total_bytes = 0
    peak_bytes = 0
    for image_index, encoded_image in enumerate(encoded_images):
        with _translate_decode_errors(image_index):
            required_bytes = estimate_decode_memory(encoded_image, options.short_side, options.intensity_ranges)
        if required_bytes > max_image_memory_bytes:
            raise InvalidRequestError(
                f"Image {image_index} is too large: decoding it takes {required_bytes >> 20} MB, "
                f"and the limit is {max_image_memory_bytes >> 20} MB."
            )
        is_jpeg = encoded_image.startswith(_JPEG_SIGNATURE)
        if is_jpeg and len(_JPEG_SCAN_PATTERN.findall(encoded_image)) > _MAX_JPEG_SCANS:
            raise InvalidRequestError(f"Image {image_index} is a JPEG of more than {_MAX_JPEG_SCANS:,} scans.")
        total_bytes += required_bytes
        peak_bytes = max(peak_bytes, required_bytes)
    if max(peak_bytes, total_bytes / _MAX_TOTAL_MEMORY_RATIO) > limits.memory_bytes:
        raise ResourceLimitError("The images are too large together. Send fewer in each request.")


@contextmanager
def _translate_decode_errors(image_index: int) -> Iterator[None]:
    try:
        yield
    except UnreadableImageError as error:
        message = f"Image {image_index} cannot be read: {error}."
        if isinstance(error, NotAnImageError | ImageTooLargeError):
            raise InvalidRequestError(message) from error
        # Some decoders report a failed allocation as corrupt data, so the next tier must retry.
        raise ResourceLimitError(message) from error
