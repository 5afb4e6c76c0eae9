"""Downloads from loopback servers with scripted failures."""

import contextlib
import email.utils
import hashlib
import http.server
import socket
import threading
import time
from types import SimpleNamespace

import pytest

from maha_jax import InputError
from maha_jax.base.paths import parse_path
from maha_jax.data.sources.tfds import downloads
from maha_jax.data.sources.tfds.catalogue import Download
from maha_jax.data.sources.tfds.downloads import fetch_file

CONTENT = b"".join(hashlib.sha256(bytes([index])).digest() for index in range(125))  # 4,000 bytes
CHECKSUM = f"sha256:{hashlib.sha256(CONTENT).hexdigest()}"


def make_file_response(*, content=CONTENT, max_bytes=None, stall=False, supports_ranges=True):
    """Send `content`, but after `max_bytes` close the connection or, with `stall`, leave it open and silent."""

    def send_response(handler, offset):
        offset = offset if supports_ranges else 0
        if offset >= len(content):
            make_status_response(416)(handler, offset)
            return
        handler.send_response(206 if offset else 200)
        handler.send_header("Content-Length", len(content) - offset)
        handler.end_headers()
        handler.wfile.write(content[offset:][:max_bytes])
        if stall:
            handler.rfile.read(1)  # blocks until the client disconnects

    return send_response


def make_status_response(status_code, **headers):
    """Send no body. `Retry_After` stands for the header Retry-After."""

    def send_response(handler, offset):
        handler.send_response(status_code)
        for name, value in headers.items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()

    return send_response


COMPLETE_FILE = make_file_response()
DROP_AFTER_1000_BYTES = make_file_response(max_bytes=1000)
ERROR_PAGE = make_file_response(content=b"\n<!DOCTYPE html><p>Too much traffic", supports_ranges=False)
NOT_FOUND = make_status_response(404)


@pytest.fixture
def server_factory():
    """A function that starts a server, which sends `responses` in order and then repeats the last one."""
    exit_stack = contextlib.ExitStack()

    def start_server(*responses):
        requested_offsets = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                offset = int(self.headers.get("Range", "0").removeprefix("bytes=").rstrip("-"))
                send_response = responses[min(len(requested_offsets), len(responses) - 1)]
                requested_offsets.append(offset)
                with contextlib.suppress(ConnectionError):
                    send_response(self, offset)

        http_server = exit_stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        exit_stack.callback(http_server.shutdown)
        base_url = f"http://127.0.0.1:{http_server.server_port}"
        return SimpleNamespace(base_url=base_url, url=f"{base_url}/a.tar", requested_offsets=requested_offsets)

    with exit_stack:
        yield start_server


@pytest.fixture(autouse=True)
def retry_delays(monkeypatch):
    """The arguments of the downloader's calls to `time.sleep`, which is stubbed out."""
    delays = []
    monkeypatch.setattr(downloads, "time", SimpleNamespace(sleep=delays.append))
    return delays


@pytest.fixture
def downloader(tmp_path):
    """A function that downloads from the given servers, and asserts that it gets CONTENT and leaves no partial file."""

    def download_and_check(primary_server, *fallback_servers, directory=tmp_path / "manual", mirror=""):
        fallback_urls = tuple(fallback_server.url for fallback_server in fallback_servers)
        path = fetch_file(Download(primary_server.url, CHECKSUM, fallback_urls), directory, mirror)
        assert path.read_bytes() == CONTENT
        assert not list(tmp_path.rglob("*.part"))

    return download_and_check


def test_download_resumes_after_every_dropped_connection(server_factory, downloader):
    server = server_factory(make_file_response(max_bytes=200))
    downloader(server)
    assert server.requested_offsets == list(range(0, 4000, 200))


def test_download_resumes_after_read_timeout(server_factory, downloader, monkeypatch):
    monkeypatch.setattr(downloads, "_TIMEOUT_SECONDS", 0.3)
    server = server_factory(make_file_response(max_bytes=1500, stall=True), COMPLETE_FILE)
    downloader(server)
    assert server.requested_offsets[:2] == [0, 1500]


def test_download_backs_off_during_outage_and_next_call_resumes(server_factory, downloader, retry_delays, tmp_path):
    server = server_factory(DROP_AFTER_1000_BYTES, *[make_status_response(503)] * 7, COMPLETE_FILE)
    with pytest.raises(InputError, match=r"503.*again to resume"):
        downloader(server)
    assert retry_delays == [0, 1, 2, 4, 8, 16, 32]
    assert not (tmp_path / "manual" / "a.tar").exists()
    downloader(server)
    assert server.requested_offsets[-1] == 1000


def test_download_to_bucket_resumes_after_keyboard_interrupt(server_factory, downloader, bucket, monkeypatch):
    def raise_keyboard_interrupt(seconds):
        raise KeyboardInterrupt

    server = server_factory(DROP_AFTER_1000_BYTES, COMPLETE_FILE)
    directory = parse_path("gs://b/manual")
    monkeypatch.setattr(downloads.time, "sleep", raise_keyboard_interrupt)
    with pytest.raises(KeyboardInterrupt):
        downloader(server, directory=directory)
    downloader(server, directory=directory)
    assert server.requested_offsets == [0, 1000]


def test_download_restarts_if_server_ignores_range(server_factory, downloader):
    downloader(server_factory(DROP_AFTER_1000_BYTES, make_file_response(supports_ranges=False)))


def test_download_fails_if_retries_make_no_progress(server_factory, downloader):
    with pytest.raises(InputError, match="dropped"):
        downloader(server_factory(make_file_response(max_bytes=1000, supports_ranges=False)))


def test_download_keeps_partial_file_after_error_page(server_factory, downloader):
    server = server_factory(DROP_AFTER_1000_BYTES, ERROR_PAGE, COMPLETE_FILE)
    downloader(server)
    assert server.requested_offsets == [0, 1000, 1000]


@pytest.mark.parametrize(
    ("partial_content", "expected_offsets"),
    [(CONTENT, [4000]), (bytes(1000), [1000, 0]), (bytes(5000), [5000, 0])],
    ids=["complete", "corrupt", "oversized"],
)
def test_download_reuses_complete_partial_file_and_replaces_corrupt_one(
    server_factory, downloader, tmp_path, partial_content, expected_offsets
):
    server = server_factory(make_file_response(max_bytes=1), NOT_FOUND, COMPLETE_FILE)
    with pytest.raises(InputError):
        downloader(server)
    next(tmp_path.rglob("*.part")).write_bytes(partial_content)
    downloader(server)
    assert server.requested_offsets[2:] == expected_offsets


@pytest.mark.parametrize("status_code", [429, 503])
def test_download_honours_retry_after_in_seconds_and_as_date(server_factory, downloader, retry_delays, status_code):
    date = email.utils.formatdate(time.time() + 100, usegmt=True)
    responses = [make_status_response(status_code, Retry_After=value) for value in ("7", date, "soon", "30")]
    downloader(server_factory(*responses, COMPLETE_FILE))
    assert retry_delays == [7, pytest.approx(100, abs=10), 2, 30]


@pytest.mark.parametrize(
    ("response", "expected_reason", "expected_total_delay"),
    [
        (NOT_FOUND, "404", 0),
        (make_status_response(503), "503", 1),
        (make_status_response(429, Retry_After="3600"), "60 minutes", 0),
        (ERROR_PAGE, "error page", 1),
        (make_file_response(content=CONTENT[::-1]), "wrong checksum", 0),
    ],
)
def test_download_reports_failed_url_or_uses_fallback(
    server_factory, downloader, retry_delays, tmp_path, response, expected_reason, expected_total_delay
):
    with pytest.raises(InputError, match=f"{expected_reason}.*manually"):
        downloader(server_factory(response))
    assert sum(retry_delays) == expected_total_delay
    assert not list((tmp_path / "manual").iterdir())
    downloader(server_factory(response), server_factory(COMPLETE_FILE))


def test_download_error_lists_every_unreachable_url(downloader, retry_delays):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        port = non_listening_socket.getsockname()[1]
        servers = [SimpleNamespace(url=f"http://127.0.0.1:{port}/{index}/a.tar") for index in (1, 2)]
        with pytest.raises(InputError, match=r"1/a.tar \(connection failed\) or .*2/a.tar \(connection failed\)"):
            downloader(*servers)
    assert sum(retry_delays) == 2


def test_download_uses_one_partial_file_per_url(server_factory, downloader):
    primary_server = server_factory(make_file_response(content=CONTENT[::-1], max_bytes=1000), NOT_FOUND)
    fallback_server = server_factory(COMPLETE_FILE)
    downloader(primary_server, fallback_server)
    assert fallback_server.requested_offsets == [0]


def test_download_follows_redirects_except_from_mirror(server_factory, downloader):
    public_server = server_factory(COMPLETE_FILE)
    redirecting_server = server_factory(make_status_response(302, Location=public_server.url))
    for mirror_server, expected_reason in [
        (server_factory(NOT_FOUND), "404"),
        (redirecting_server, "may not redirect"),
    ]:
        with pytest.raises(InputError, match=expected_reason):
            downloader(public_server, public_server, mirror=mirror_server.base_url)
    assert not public_server.requested_offsets
    downloader(redirecting_server)


def test_download_rejects_file_above_size_limit(server_factory, downloader, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_ARCHIVE_BYTES", 1000)
    with pytest.raises(InputError, match="larger than"):
        downloader(server_factory(COMPLETE_FILE))
    assert not list((tmp_path / "manual").iterdir())
