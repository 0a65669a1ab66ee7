"""Published data sets, downloaded once and checked against their SHA-256."""

import os
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import pooch
import requests

from optisim.console import say
from optisim.errors import OptisimError, reading

RETRY_PAUSES_S = (1, 3, 9)
TIMEOUT_S = 30


@dataclass(frozen=True)
class Download:
    """A data set's base URL, and the SHA-256 of each of its files by name."""

    url: str
    sha256: dict[str, str]


def _idx_files(*hashes: str) -> dict[str, str]:
    names = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
    return dict(zip(names, hashes, strict=True))


DOWNLOADS = {
    "mnist": Download(
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        _idx_files(
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
    ),
    "fashion-mnist": Download(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        _idx_files(
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
    ),
    "cifar10": Download(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
    ),
}


def download(name: str) -> list[Path]:
    """The data set's files, in `$OPTISIM_CACHE` or else the user's cache folder."""
    published = DOWNLOADS[name]
    folder = Path(os.environ.get("OPTISIM_CACHE") or pooch.os_cache("optisim")).expanduser().absolute() / name
    for file, sha256 in published.sha256.items():
        with reading(folder / file):
            cached = (folder / file).exists() and pooch.file_hash(str(folder / file)) == sha256
        if not cached:
            _store(published.url + file, folder / file, sha256)
    return [folder / file for file in published.sha256]


def _store(url: str, path: Path, sha256: str) -> None:
    # Not pooch's own fetch, whose temporary file, and so the cached one, only its owner can read.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    say(f"downloading {url}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            for _ in range(2):  # damage in transit is unlikely to happen twice
                _fetch(url, partial)
                if pooch.file_hash(str(partial)) == sha256:
                    partial.replace(path)
                    return
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OptisimError(f"cannot write {path} ({error.strerror}): set OPTISIM_CACHE to another folder") from error
    raise OptisimError(f"{url} failed its SHA-256 checksum and was discarded")


def _fetch(url: str, path: Path) -> None:
    """Download to `path`, trying again after a failure that may pass."""
    downloader = pooch.HTTPDownloader(timeout=TIMEOUT_S, chunk_size=2**16)
    for pause_s in (*RETRY_PAUSES_S, None):
        try:
            downloader(url, str(path), None)
            return
        except (requests.RequestException, ValueError) as error:
            cause, may_pass = _diagnose(error)
            if pause_s is None or not may_pass:
                remedy = "give the path of a copy as the data source"
                raise OptisimError(f"cannot download {url} ({cause}): {remedy}") from error
            say(f"the download failed ({cause}); trying again in {pause_s} s")
            time.sleep(pause_s)


def _diagnose(error: Exception) -> tuple[str, bool]:
    """A failure's cause in a few words, and whether another try could succeed."""
    if isinstance(error, requests.HTTPError) and error.response is not None:
        status = error.response.status_code
        return f"HTTP {status} {error.response.reason}", status >= 500 or status in (408, 429)
    if isinstance(error, ValueError):  # a malformed address, proxy setting or reply
        return str(error), False
    return type(error).__name__, True
