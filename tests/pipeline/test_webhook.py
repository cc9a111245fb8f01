"""The webhook, against a mock server on the loopback interface."""

import json
import logging
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from components.storage.buckets import normalize_location
from pipeline import webhook
from pipeline.webhook import WebhookNotifier
from trainer_module.errors import CorruptDataError


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.payloads.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        with suppress(ConnectionError):  # The client may have timed out.
            for byte in b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n":
                self.wfile.write(bytes([byte]))
                time.sleep(self.server.seconds_per_byte)


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        server.payloads = []
        server.seconds_per_byte = 0
        server.notifier = WebhookNotifier(f"http://127.0.0.1:{server.server_port}/secret-token", "model")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_slow_response_is_abandoned_at_the_deadline(server, monkeypatch, capsys):
    server.notifier.send_failure(ValueError("imports requests"))
    monkeypatch.setattr(webhook, "_TIMEOUT_SECONDS", 0.5)
    server.seconds_per_byte = 0.1
    start_time = time.monotonic()
    server.notifier.send_failure(ValueError("cause"))
    assert time.monotonic() - start_time < 2.5
    assert "timed out after 0.5 seconds" in capsys.readouterr().err


def test_url_is_not_logged_and_host_logging_is_unchanged(server, caplog):
    caplog.set_level(logging.DEBUG, "urllib3")
    server.notifier.send_failure(ValueError("cause"))
    logging.getLogger("urllib3.connectionpool").debug("host request")
    assert len(server.payloads) == 1
    assert caplog.messages == ["host request"]


def test_errors_and_payloads_show_bucket_urls(server):
    path = normalize_location("s3://team/model")
    assert str(CorruptDataError(f"{path} is damaged")) == "s3://team/model is damaged"
    server.notifier.send_failure(OSError(f"{path} is missing"))
    assert server.payloads[0]["reasons"] == ["s3://team/model is missing"]
    assert server.payloads[0]["text"] == "model: failed. s3://team/model is missing"


def test_send_failure_escapes_slack_markup_and_hides_the_url(server):
    server.notifier.send_failure(OSError(f"<cat> & http://127.0.0.1:{server.server_port}/secret-token"))
    assert server.payloads[0]["text"] == "model: failed. &lt;cat&gt; &amp; the webhook"
