"""Published data sets, downloaded once and checked against their SHA-256."""

from dataclasses import dataclass
from pathlib import Path

import pooch

from optisim.console import say
from optisim.errors import OptisimError


@dataclass(frozen=True)
class Download:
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
    cache = pooch.create(
        pooch.os_cache("optisim"),
        published.url,
        env="OPTISIM_CACHE",
        registry={f"{name}/{file}": sha256 for file, sha256 in published.sha256.items()},
        urls={f"{name}/{file}": published.url + file for file in published.sha256},
    )
    pooch.get_logger().setLevel("WARNING")
    files = []
    for file in cache.registry:
        if not (cache.abspath / file).exists():
            say(f"downloading {cache.get_url(file)}")
        try:
            files.append(Path(cache.fetch(file)))
        except ValueError as error:
            raise OptisimError(f"{cache.get_url(file)} failed its SHA-256 checksum and was discarded") from error
        except OSError as error:
            raise OptisimError(
                f"cannot download {cache.get_url(file)} ({type(error).__name__}): "
                "give the path of a copy as the data source"
            ) from error
    return files
