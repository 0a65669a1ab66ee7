"""Downloads, from a server on loopback that misbehaves on request."""

import hashlib
import http.server
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from optisim import OptisimError
from optisim.data import download as downloads
from optisim.data.download import DOWNLOADS, Download, download

CONTENT = bytes(range(256)) * 100


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "stall":
            time.sleep(1)
        elif isinstance(fault, int):
            self.send_error(fault)
        elif fault != "hang up":
            self.send_response(200)
            self.send_header("Content-Length", "many" if fault == "bad header" else str(len(CONTENT)))
            self.end_headers()
            self.wfile.write({"cut short": CONTENT[:100], "damaged": CONTENT[::-1]}.get(fault, CONTENT))

    def log_message(self, *args):
        pass


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTISIM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tiny"


@pytest.fixture
def site(cache, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "RETRY_PAUSES_S", (0, 0, 0))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.requests = [], 0
        published = Download(f"http://127.0.0.1:{server.server_port}/", {"a.gz": hashlib.sha256(CONTENT).hexdigest()})
        monkeypatch.setitem(DOWNLOADS, "tiny", published)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_file_is_downloaded_once_and_again_if_the_copy_is_damaged(site, cache):
    assert download("tiny") == download("tiny") == [cache / "a.gz"]
    assert site.requests == 1
    (cache / "a.gz").write_bytes(b"damaged")
    assert download("tiny")[0].read_bytes() == CONTENT


@pytest.mark.parametrize("faults", [[503, 429, 500], ["hang up"], ["cut short"], ["stall"], ["damaged"]], ids=str)
def test_a_passing_failure_is_retried(site, cache, faults, monkeypatch):
    if "stall" in faults:
        monkeypatch.setattr(downloads, "TIMEOUT_S", 0.5)
    site.faults += faults
    assert download("tiny")[0].read_bytes() == CONTENT
    assert site.requests == len(faults) + 1
    assert list(cache.iterdir()) == [cache / "a.gz"]


@pytest.mark.parametrize(
    ("fault", "tries", "message"),
    [
        (503, 4, "cannot download .*HTTP 503"),
        (404, 1, "cannot download .*HTTP 404"),
        ("cut short", 4, "cannot download"),
        ("bad header", 1, "cannot download .*many"),
        ("damaged", 2, "failed its SHA-256 checksum"),
    ],
)
def test_a_lasting_failure_is_named_and_leaves_nothing(site, cache, fault, tries, message):
    site.faults += [fault] * 10
    with pytest.raises(OptisimError, match=message):
        download("tiny")
    assert site.requests == tries
    assert not list(cache.iterdir())


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_network(site, cache):
    cache.parent.write_text("a file in the way")
    with pytest.raises(OptisimError, match=r"cannot write .*OPTISIM_CACHE"):
        download("tiny")
    assert site.requests == 0


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no umask")
@pytest.mark.parametrize("umask", [0o002, 0o022, 0o077], ids=oct)
def test_the_cache_follows_the_umask(site, cache, umask):
    before = os.umask(umask)
    try:
        (file,) = download("tiny")
    finally:
        os.umask(before)
    assert (file.stat().st_mode & 0o777, cache.stat().st_mode & 0o777) == (0o666 & ~umask, 0o777 & ~umask)


def test_several_can_download_at_once(site, cache):
    with ThreadPoolExecutor(4) as pool:
        assert all(file.read_bytes() == CONTENT for (file,) in pool.map(download, ["tiny"] * 4))
    assert list(cache.iterdir()) == [cache / "a.gz"]
