"""Configures the Waitress HTTP server, so that slow or idle clients hold no threads and little memory."""

import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import waitress
from waitress import wasyncore
from waitress.channel import HTTPChannel
from waitress.server import BaseWSGIServer

from pipeline.server.app import create_app
from pipeline.server.decoder_pool import REQUEST_THREAD_COUNT, TieredDecoderPool
from pipeline.server.model_watcher import ModelWatcher

_MAX_CONNECTIONS = 500
_MAX_OPEN_FILES = 4 * _MAX_CONNECTIONS  # A connection has a socket, and a spool file for each direction.
_SPOOL_THRESHOLD_BYTES = 64 << 10
_POLL_SECONDS = 0.2
_DRAIN_TIMEOUT_SECONDS = 25  # Kubernetes kills a pod 30 s after SIGTERM.


class _LazyTaskDispatcher(ThreadPoolExecutor):
    """Starts threads on demand. Waitress's default dispatcher cycles through all threads, which slows every request."""

    def add_task(self, channel: Any) -> None:
        self.submit(channel.service)


class Listener:
    """A bound HTTP server. Creating it increases the open-file limit, and installs a handler for SIGTERM."""

    def __init__(self, model_watcher: ModelWatcher, model_name: str, host: str, port: int, max_body_bytes: int) -> None:
        self._dispatchers: dict[int, Any] = {}  # The listening sockets and the connections, by file descriptor.
        app = create_app(model_watcher, TieredDecoderPool(max_body_bytes), model_name)
        server = _create_server(app, host, port, max_body_bytes, self._dispatchers)
        self.port: int = getattr(server, "effective_port", port)
        self._stop_event = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: self._stop_event.set())

    def serve_until_terminated(self) -> None:
        """Serves until SIGTERM, then refuses new connections, and returns when the requests in progress are done."""
        while not self._stop_event.is_set():
            self._poll_sockets(_POLL_SECONDS)
        for server in self._list_dispatchers(BaseWSGIServer):
            wasyncore.dispatcher.close(server)  # The server's own method would also stop responses from being sent.
        deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
        while self._list_dispatchers(HTTPChannel) and time.monotonic() < deadline:
            self._poll_sockets(_POLL_SECONDS)
            for channel in self._list_dispatchers(HTTPChannel):
                if not (channel.request or channel.requests or channel.total_outbufs_len):
                    channel.handle_close()

    def _poll_sockets(self, timeout_seconds: float) -> None:
        # select() does not support file descriptors above 1023.
        wasyncore.loop(timeout_seconds, use_poll=True, map=self._dispatchers, count=1)

    def _list_dispatchers(self, dispatcher_type: type) -> list[Any]:
        return [dispatcher for dispatcher in self._dispatchers.values() if isinstance(dispatcher, dispatcher_type)]


def _create_server(app: Any, host: str, port: int, max_body_bytes: int, dispatchers: dict[int, Any]) -> Any:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(_MAX_OPEN_FILES, hard_limit)), hard_limit))
    return waitress.create_server(
        app,
        map=dispatchers,
        host=host,
        port=port,
        _dispatcher=_LazyTaskDispatcher(REQUEST_THREAD_COUNT),
        connection_limit=_MAX_CONNECTIONS,
        channel_timeout=30,
        cleanup_interval=5,
        max_request_header_size=32 << 10,
        max_request_body_size=max_body_bytes,
        recv_bytes=32 << 10,
        inbuf_overflow=_SPOOL_THRESHOLD_BYTES,
        outbuf_overflow=_SPOOL_THRESHOLD_BYTES,
        outbuf_high_watermark=1 << 40,  # Above this, a thread would block on a client that does not read.
    )
