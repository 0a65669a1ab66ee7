"""Files that hold named arrays: NumPy, MATLAB, HDF5, IDX, CIFAR batches, TIFF stacks and tables."""

import gzip
import math
import re
import tarfile
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from optisim.data.names import natural_order
from optisim.data.pictures import read_picture
from optisim.data.raw import RawData, Stack
from optisim.data.rows import table_arrays
from optisim.errors import OptisimError, reading
from optisim.memory import require_memory

# An array is only read if it is used, so that a file may hold anything else beside the data.
Arrays = dict[str, Callable[[], np.ndarray]]

IDX_NAME = re.compile(r"(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?$", re.IGNORECASE)
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
CIFAR_NAME = re.compile(r"(data_batch_\d+|test_batch)\.bin$", re.IGNORECASE)
CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
CIFAR_RECORD = 1 + 3 * 32 * 32
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")


def is_container(path: Path) -> bool:
    """Whether the file's name is that of a format that `open_container` reads."""
    return path.suffix.lower() in _READERS or bool(IDX_NAME.search(path.name))


def open_container(path: Path) -> Arrays:
    """A file's arrays by name. The name is empty where a file is one array."""
    with reading(path):
        arrays = _READERS.get(path.suffix.lower(), _idx)(path)

    def guarded(name: str, load: Callable[[], np.ndarray]) -> np.ndarray:
        with reading(f"{name} in {path}" if name else path):
            return np.asarray(load())

    return {name: cache(partial(guarded, name, load)) for name, load in arrays.items()}


def _npy(path: Path) -> Arrays:
    def load() -> np.ndarray:
        _require_room(path.stat().st_size, path)
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    return {"": load}


def _npz(path: Path) -> Arrays:
    def opened(file: Any) -> Any:
        return np.lib.npyio.NpzFile(file, allow_pickle=False)

    def load(name: str, size: int) -> np.ndarray:
        _require_room(size, path)
        with path.open("rb") as file, opened(file) as archive:
            return archive[name]

    with path.open("rb") as file, opened(file) as archive:
        sizes = {member.filename.removesuffix(".npy"): member.file_size for member in archive.zip.infolist()}
    return {name: partial(load, name, size) for name, size in sizes.items()}


def _hdf5(path: Path) -> Arrays:
    import h5py

    def load(name: str) -> np.ndarray:
        with h5py.File(path) as file:
            if file[name].external or file[name].is_virtual:
                raise OptisimError(f"{name} in {path} is stored in other files: save the data in one file")
            _require_room(file[name].nbytes, path)
            return file[name][()]

    names: list[str] = []
    with h5py.File(path) as file:
        file.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
    return {name: partial(load, name) for name in names}


def _matlab(path: Path) -> Arrays:
    from pymatreader import read_mat

    def fields(struct: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name, value in struct.items():
            if isinstance(value, Mapping):
                yield from fields(value, f"{prefix}{name}/")
            elif not name.startswith("__"):
                yield prefix + name, value.toarray() if hasattr(value, "toarray") else value

    _require_room(path.stat().st_size, path)
    return {name: partial(np.asarray, value) for name, value in fields(read_mat(path))}


def _table(path: Path) -> Arrays:
    return {name: partial(np.asarray, array) for name, array in table_arrays(path).items()}


def _idx(path: Path) -> Arrays:
    def load() -> np.ndarray:
        content = path.read_bytes()
        return parse_idx(gzip.decompress(content) if path.suffix.lower() == ".gz" else content, str(path))

    return {"": load}


_READERS: dict[str, Callable[[Path], Arrays]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".mat": _matlab,
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), _hdf5),
    **dict.fromkeys((".tif", ".tiff"), lambda path: {"": partial(read_picture, path)}),
    **dict.fromkeys(TABLE_SUFFIXES, _table),
}


def _require_room(size_bytes: int, path: Path) -> None:
    require_memory(3.0 * size_bytes, f"the data in {path}", "save a part of it, or smaller images")


def parse_idx(content: bytes, name: str) -> np.ndarray:
    """The array in an IDX file, which is MNIST's format."""
    if not content:
        raise OptisimError(f"{name} is empty")
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in IDX_TYPES or not 0 < content[3] <= 4:
        raise OptisimError(f"{name} is not an IDX file")
    start = 4 + 4 * content[3]
    shape = [int.from_bytes(content[i : i + 4]) for i in range(4, start, 4)]
    dtype = np.dtype(IDX_TYPES[content[2]])
    expected = start + math.prod(shape) * dtype.itemsize
    if len(content) != expected:
        fault = "is truncated" if len(content) < expected else "is longer than its header says"
        raise OptisimError(f"{name} {fault}: {len(content):,} bytes instead of {expected:,}")
    if not all(shape):
        raise OptisimError(f"{name} is empty")
    return np.frombuffer(content, dtype, offset=start).reshape(shape)


def read_cifar_archive(source: str, archive: Path) -> RawData:
    """CIFAR-10 from the tar archive of its binary version."""
    with reading(archive), tarfile.open(archive) as tar:
        members = ((member.name, tar.extractfile(member)) for member in tar if CIFAR_NAME.search(member.name))
        batches = {name: file.read() for name, file in members if file}
    if not batches:
        raise OptisimError(f"{archive} is not CIFAR-10's binary version: unpack it, and give the folder")
    return parse_cifar_batches(source, batches)


def parse_cifar_batches(source: str, batches: Mapping[str, bytes]) -> RawData:
    """CIFAR-10 from the contents of its binary batch files, by file name."""
    parts: dict[str, list[Stack]] = {}
    for file in sorted(batches, key=natural_order):
        content = np.frombuffer(batches[file], np.uint8)
        if not content.size or content.size % CIFAR_RECORD:
            raise OptisimError(f"{file} is empty or truncated: {content.size:,} bytes is no whole number of images")
        rows = content.reshape(-1, CIFAR_RECORD)
        images = rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        part = "test" if file.lower().endswith("test_batch.bin") else "train"
        parts.setdefault(part, []).append(Stack(file, partial(np.asarray, images), rows[:, 0]))
    return RawData(source, parts, CIFAR_CLASSES)
