"""Readers for data sets kept as arrays: IDX files, CIFAR batches and NumPy archives."""

import gzip
import math
import re
import tarfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from optisim.data.dataset import RawData, Split, natural_order
from optisim.errors import OptisimError, reading

IDX_NAME = re.compile(r"(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?$", re.IGNORECASE)
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
CIFAR_NAME = re.compile(r"(data_batch_\d+|test_batch)\.bin$", re.IGNORECASE)
CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
CIFAR_RECORD = 1 + 3 * 32 * 32
IMAGE_KEYS = ("x", "images", "inputs", "data")
LABEL_KEYS = ("y", "labels", "targets")


def parse_idx(content: bytes, name: str) -> np.ndarray:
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


def read_idx_files(source: str, files: list[Path]) -> RawData:
    found: dict[tuple[str, str], Path] = {}
    for file in files:
        match = IDX_NAME.search(file.name)
        assert match
        key = ("train" if match[1].lower() == "train" else "test", match[2].lower())
        # A file and its own .gz side by side are the same data.
        if key in found and found[key].name.lower().removesuffix(".gz") != file.name.lower().removesuffix(".gz"):
            raise OptisimError(f"{source} holds both {found[key].name} and {file.name}: keep one data set to a folder")
        found.setdefault(key, file)

    def read(part: str, kind: str) -> np.ndarray:
        if (part, kind) not in found:
            raise OptisimError(f"{source} has no IDX file of {part} {kind}")
        file = found[part, kind]
        with reading(file):
            content = file.read_bytes()
            return parse_idx(gzip.decompress(content) if file.suffix.lower() == ".gz" else content, str(file))

    parts = sorted({part for part, _ in found}, reverse=True)
    return RawData(source, {part: Split(read(part, "images"), read(part, "labels")) for part in parts})


def read_cifar_archive(source: str, archive: Path) -> RawData:
    with reading(archive), tarfile.open(archive) as tar:
        members = ((member.name, tar.extractfile(member)) for member in tar if CIFAR_NAME.search(member.name))
        return parse_cifar_batches(source, {name: file.read() for name, file in members if file})


def parse_cifar_batches(source: str, batches: Mapping[str, bytes]) -> RawData:
    records: dict[str, list[np.ndarray]] = {}
    for file in sorted(batches, key=natural_order):
        content = np.frombuffer(batches[file], np.uint8)
        if not content.size or content.size % CIFAR_RECORD:
            raise OptisimError(f"{file} is empty or truncated: {content.size:,} bytes is no whole number of images")
        part = "test" if file.lower().endswith("test_batch.bin") else "train"
        records.setdefault(part, []).append(content.reshape(-1, CIFAR_RECORD))
    parts = {}
    for part, blocks in records.items():
        rows = np.concatenate(blocks)
        parts[part] = Split(rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), rows[:, 0])
    return RawData(source, parts, CIFAR_CLASSES)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Every array of an `.npz`. Pickled objects are refused, so reading never runs code."""
    with reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        return {name: np.asarray(archive[name]) for name in archive.files}


def read_npz(path: Path, target_keys: tuple[str, ...] = LABEL_KEYS) -> RawData:
    arrays = {name.lower(): array for name, array in read_arrays(path).items()}
    pairs = {
        part: _find_pair(path, arrays, part, target_keys)
        for part in ("", "train", "val", "valid", "validation", "test")
    }
    test, training = pairs.pop("test"), [pair for pair in pairs.values() if pair]
    if not test and not training:
        raise OptisimError(
            f"{path} needs the arrays x_train and y_train (and x_test and y_test), or images and "
            f"{target_keys[1]}; it has {', '.join(arrays) or 'none'}"
        )
    if pairs[""] and pairs["train"]:
        raise OptisimError(f"{path} has training images under two names: keep one of them")
    with reading(path):
        parts = {"train": Split(*map(np.concatenate, zip(*training, strict=True)))} if training else {}
    names = arrays.get("class_names", np.array([])).astype(str).ravel().tolist()
    return RawData(str(path), parts | ({"test": test} if test else {}), names)


def _find_pair(path: Path, arrays: Mapping[str, np.ndarray], part: str, target_keys: tuple[str, ...]) -> Split | None:
    def find(keys: tuple[str, ...]) -> np.ndarray | None:
        spellings = [name.strip("_") for key in keys for name in (f"{key}_{part}", f"{part}_{key}")]
        return next((np.atleast_1d(arrays[name]) for name in spellings if name in arrays), None)

    images, targets = find(IMAGE_KEYS), find(target_keys)
    if images is None and targets is None:
        return None
    if images is None or targets is None:
        missing = "images" if images is None else target_keys[1]
        raise OptisimError(f"{path} has no {part} {missing}; its arrays are {', '.join(arrays)}".replace("  ", " "))
    if len(images) != len(targets):
        raise OptisimError(
            f"{path} has {len(images)} {part} images but {len(targets)} {target_keys[1]}".replace("  ", " ")
        )
    return Split(images, targets)
