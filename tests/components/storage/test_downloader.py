"""The downloader with the real s3fs and obstore clients, against a mock S3 server on the loopback interface."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import certifi
import pytest

from components.storage import downloader
from components.storage.downloader import Downloader

s3fs = pytest.importorskip("s3fs")

CONTENT = b"image"


class S3Handler(BaseHTTPRequestHandler):
    """Serves CONTENT for each of `server.keys`, and records the client library of each successful GET."""

    def do_HEAD(self):
        self._send_headers(self.server.head_bucket_status if self.path == "/team" else self._get_object_status())

    def do_GET(self):
        client = "s3fs" if "botocore" in self.headers["User-Agent"] else "obstore"
        status = self.server.obstore_status if client == "obstore" else None
        status = status or self._get_object_status()
        if status == 200:
            self.server.clients.append(client)
        self._send_headers(status)
        if status == 200:
            self.wfile.write(CONTENT)

    def _get_object_status(self):
        return 200 if unquote(self.path[1:]) in self.server.keys else 404

    def _send_headers(self, status):
        self.send_response(status)
        self.send_header("Content-Length", str(len(CONTENT) if status == 200 else 0))
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.send_header("ETag", '"etag"')
        self.end_headers()


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), S3Handler) as server:
        server.keys = {"team/cat/1.png", "team/cat//2.png"}
        server.clients = []
        server.head_bucket_status = 200
        server.obstore_status = None
        for name in [name for name in os.environ if name.startswith("AWS_") or name.upper().endswith("_PROXY")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            monkeypatch.setenv(name, os.devnull)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")
        monkeypatch.setattr(downloader, "get_filesystem", lambda _: s3fs.S3FileSystem(skip_instance_cache=True))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("key", "head_bucket_status", "obstore_status", "expected_client"),
    [
        pytest.param("team/cat/1.png", 200, None, "obstore", id="small_object"),
        pytest.param("team/cat//2.png", 200, None, "s3fs", id="empty_key_part"),
        pytest.param("team/cat/1.png", 403, None, "s3fs", id="head_bucket_denied"),
        pytest.param("team/cat/1.png", 200, 403, "s3fs", id="expired_credentials"),
        pytest.param("team/cat/1.png", 200, 503, "s3fs", id="server_error"),
    ],
)
def test_download_object_uses_s3fs_only_where_obstore_fails(
    server, tmp_path, key, head_bucket_status, obstore_status, expected_client
):
    server.head_bucket_status = head_bucket_status
    server.obstore_status = obstore_status
    assert Downloader("s3", [key]).download_object(key, len(CONTENT), tmp_path / "image")
    assert (tmp_path / "image").read_bytes() == CONTENT
    assert server.clients == [expected_client]


def test_download_object_returns_false_for_a_deleted_object(server, tmp_path):
    key = "team/cat/deleted.png"
    assert not Downloader("s3", [key]).download_object(key, len(CONTENT), tmp_path / "image")


def test_download_object_uses_s3fs_with_a_custom_certificate_authority(server, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", certifi.where())
    assert Downloader("s3", ["team/cat/1.png"]).download_object("team/cat/1.png", len(CONTENT), tmp_path / "image")
    assert server.clients == ["s3fs"]


@pytest.mark.parametrize(
    ("host", "is_explicit"),
    [("s3", False), ("s3.eu-west-1", False), ("s3-fips.us-east-1", True), ("bucket.vpce-1.s3.us-east-1.vpce", True)],
)
def test_only_the_default_endpoint_is_left_to_obstore(host, is_explicit):
    url = f"https://{host}.amazonaws.com"  # Only the text is examined.
    assert downloader.select_explicit_endpoint(url) == (url if is_explicit else None)
