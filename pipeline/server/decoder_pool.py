"""Pools of decoder processes, which bound the work in flight and keep cheap requests from queuing behind costly ones.

A request starts in the first tier that accepts its body size, and restarts in the next tier if it exceeds a limit.
It holds its decoder until the response is built, so the decoder count also bounds the concurrency of inference.
"""

import multiprocessing
import os
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, TypeVar

from werkzeug.exceptions import BadRequest, ServiceUnavailable

from pipeline.server import decoder_worker
from pipeline.server.decoder_worker import (
    CHUNK_BYTES,
    DecodedChunk,
    DecodeOptions,
    RequestLimits,
    ResourceLimitError,
    run_worker,
)
from pipeline.server.request_body import MAX_IMAGES, InvalidRequestError, ResponseOptions

MEGABYTE = 1 << 20
QUEUE_TIMEOUT_SECONDS = 20
# This exceeds the pending requests of the later tiers, so the first tier has threads even when they are full.
REQUEST_THREAD_COUNT = 96

_WORKER_DIED_MESSAGE = "The request takes too much time or memory to decode. Send fewer or smaller images."
_BUSY_MESSAGE = "The server is busy with other large requests. Try again shortly."
_WORKER_ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",  # The fork server must not import from the working directory.
    "OPENBLAS_NUM_THREADS": "1",
    # malloc returns large freed blocks to the kernel, so they do not count against the next request's memory limit.
    "MALLOC_MMAP_THRESHOLD_": str(4 * MEGABYTE),
    "MALLOC_TRIM_THRESHOLD_": str(8 * MEGABYTE),
}

# The fork server is a small process, so replacing a worker takes milliseconds.
_process_context = multiprocessing.get_context("forkserver")
_process_context.set_forkserver_preload([decoder_worker.__name__, "pipeline.cli"])

ResponseT = TypeVar("ResponseT")


class Decoder:
    """The server's handle on one worker process. It restarts a worker that has died or has an unfinished request.

    `limits` and `max_image_memory_bytes` are the arguments of `run_worker`.
    """

    def __init__(self, limits: RequestLimits, max_image_memory_bytes: int) -> None:
        self._limits = limits
        self._max_image_memory_bytes = max_image_memory_bytes
        self._is_idle = False
        self._start_worker()

    def decode_request(
        self, body: IO[bytes], body_size: int, options: DecodeOptions
    ) -> tuple[ResponseOptions, Iterator[bytes]]:
        """Returns what the request asks for, and a lazy iterator over its downscaled images.

        This method and the iterator raise InvalidRequestError and ResourceLimitError.
        """
        if not self._is_idle:
            self._stop_worker()
            self._start_worker()
        self._is_idle = False
        body.seek(0)
        try:
            self._connection.send((body_size, options))
            for offset in range(0, body_size, CHUNK_BYTES):
                self._connection.send_bytes(body.read(min(CHUNK_BYTES, body_size - offset)))
        except ConnectionError as error:
            raise ResourceLimitError(_WORKER_DIED_MESSAGE) from error
        first_chunk = self._receive_chunk()
        return first_chunk.response_options, self._iterate_images(first_chunk)

    def _start_worker(self) -> None:
        os.environ.update(_WORKER_ENVIRONMENT)
        self._connection, worker_connection = _process_context.Pipe()
        with worker_connection:
            self._process = _process_context.Process(
                target=run_worker, args=(worker_connection, self._limits, self._max_image_memory_bytes), daemon=True
            )
            self._process.start()
        self._is_idle = True

    def _stop_worker(self) -> None:
        self._connection.close()
        if self._process.is_alive():
            self._process.kill()

    def _iterate_images(self, chunk: DecodedChunk) -> Iterator[bytes]:
        yield from chunk.images
        while not chunk.is_last:
            chunk = self._receive_chunk()
            yield from chunk.images

    def _receive_chunk(self) -> DecodedChunk:
        try:
            message = self._connection.recv()
        except (EOFError, OSError) as error:
            raise ResourceLimitError(_WORKER_DIED_MESSAGE) from error
        if isinstance(message, Exception):
            self._is_idle = True
            raise message
        self._is_idle = message.is_last
        return message


class DecoderPool:
    """Decoders with the same limits. `max_pending_requests` counts both running and queued requests."""

    def __init__(
        self, limits: RequestLimits, max_image_memory_bytes: int, decoder_count: int, max_pending_requests: int
    ) -> None:
        self.limits = limits
        self._request_slots = threading.Semaphore(max_pending_requests)
        self._idle_decoders: queue.LifoQueue[Decoder] = queue.LifoQueue()  # The most recently used is the fastest.
        for _ in range(decoder_count):
            self._idle_decoders.put(Decoder(limits, max_image_memory_bytes))

    @contextmanager
    def acquire_decoder(self) -> Iterator[Decoder]:
        """Yields an idle decoder. Raises ServiceUnavailable if the queue is full, or after QUEUE_TIMEOUT_SECONDS."""
        if not self._request_slots.acquire(blocking=False):
            raise ServiceUnavailable(_BUSY_MESSAGE)
        try:
            decoder = self._idle_decoders.get(timeout=QUEUE_TIMEOUT_SECONDS)
            try:
                yield decoder
            finally:
                self._idle_decoders.put(decoder)
        except queue.Empty:
            raise ServiceUnavailable(_BUSY_MESSAGE) from None
        finally:
            self._request_slots.release()


class TieredDecoderPool:
    """Three decoder pools with increasing limits. The last accepts a body of `max_body_bytes`."""

    def __init__(self, max_body_bytes: int) -> None:
        # Enough for two copies of a 48-megapixel image, or for the copies of a body that parsing makes.
        max_memory_bytes = max(432 * MEGABYTE, 6 * max_body_bytes)
        small_limits = RequestLimits(body_bytes=MEGABYTE, image_count=4, memory_bytes=32 * MEGABYTE, cpu_seconds=0.02)
        medium_limits = RequestLimits(
            body_bytes=10 * MEGABYTE, image_count=128, memory_bytes=64 * MEGABYTE, cpu_seconds=0.4, niceness=5
        )
        large_limits = RequestLimits(
            body_bytes=max_body_bytes, image_count=MAX_IMAGES, memory_bytes=max_memory_bytes, cpu_seconds=15, niceness=5
        )
        self.tiers = [
            DecoderPool(small_limits, max_memory_bytes, decoder_count=2, max_pending_requests=REQUEST_THREAD_COUNT),
            DecoderPool(medium_limits, max_memory_bytes, decoder_count=2, max_pending_requests=32),
            DecoderPool(large_limits, max_memory_bytes, decoder_count=1, max_pending_requests=12),
        ]

    def process_request(
        self,
        body: IO[bytes],
        body_size: int,
        options: DecodeOptions,
        build_response: Callable[[ResponseOptions, Iterator[bytes]], ResponseT],
    ) -> ResponseT:
        """Decodes the seekable `body`, and returns `build_response(response_options, images)`.

        Raises:
            BadRequest: The request is invalid, or exceeds the limits of every tier.
            ServiceUnavailable: The tier that the request needs has no capacity.
        """
        error_message = "The request is too large."
        for tier in self.tiers:
            if body_size > tier.limits.body_bytes:
                continue
            try:
                with tier.acquire_decoder() as decoder:
                    return build_response(*decoder.decode_request(body, body_size, options))
            except ResourceLimitError as error:
                error_message = str(error)
            except InvalidRequestError as error:
                raise BadRequest(str(error)) from None
        raise BadRequest(error_message)
