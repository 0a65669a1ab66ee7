"""Finding the images and labels of each part among named arrays, in one file or in several."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from optisim.data.containers import IDX_NAME, TABLE_SUFFIXES, Arrays, open_container
from optisim.data.images import checked_images
from optisim.data.names import listed, other_words, part_named, role_named
from optisim.data.raw import RawData, Stack
from optisim.data.rows import HEADER
from optisim.errors import OptisimError, reading

# EMNIST's published files hold each image transposed.
EMNIST = re.compile(r"emnist-(balanced|byclass|bymerge|digits|letters|mnist)(\.mat|.*(ubyte|\.csv))", re.IGNORECASE)


def read_array_files(
    source: str, files: Sequence[Path], folder: Path | None = None, *, depth: bool = False, format_1: bool = False
) -> RawData:
    """One file, or several in a `folder`, whose names below it then count as part of their arrays' names."""
    arrays: Arrays = {}
    home: dict[str, Path] = {}
    headers: dict[frozenset[str], tuple[Path, list[str]]] = {}
    for file in files:
        prefix = file.relative_to(folder).as_posix() if folder else ""
        found = open_container(file)
        if _is_table(file) and HEADER in found:
            columns = found.pop(HEADER)().tolist()
            other, order = headers.setdefault(frozenset(columns), (file, columns))
            if order != columns:
                raise OptisimError(f"{other} and {file} have the same columns in different orders: give them one order")
        for name, load in found.items():
            # A table's rows can only be read as images or labels, so its file name decides if they are class names.
            name = "" if name == "labels" and role_named(prefix) == "class names" else name
            key = "/".join(filter(None, (prefix, name))) or file.name
            arrays[key], home[key] = load, file
    return _read_arrays(source, arrays, home, "depths" if depth else "labels", format_1)


def _is_table(file: Path) -> bool:
    return file.suffix.lower() in TABLE_SUFFIXES


def read_memory(source: str, data: Any, *, depth: bool = False) -> RawData:
    """Arrays in memory: (x, y), ((x, y), (x_test, y_test)), those four in a row, or a dict of named arrays."""
    if not isinstance(data, Mapping):
        items = list(data) if isinstance(data, tuple | list) else []
        nested = len(items) == 2 and all(isinstance(item, tuple) and len(item) == 2 for item in items)
        if len(items := [*items[0], *items[1]] if nested else items) not in (2, 4):
            raise OptisimError("data must be a name, a path, (inputs, targets), two such pairs, or a dict of arrays")
        data = dict(zip(("x_train", "y_train", "x_test", "y_test"), items, strict=False))
    with reading(source):
        arrays: Arrays = {str(name): np.asarray(array).view for name, array in data.items()}
    return _read_arrays(source, arrays, dict.fromkeys(arrays, Path()), "depths" if depth else "labels", False)


def _read_arrays(source: str, arrays: Arrays, home: Mapping[str, Path], target: str, format_1: bool) -> RawData:
    pairs = _pairs(source, arrays, target) or _unnamed_pair(arrays)
    if not pairs:
        raise OptisimError(
            f"{source} needs images with {target}, such as x_train and y_train (and x_test and y_test), or a table "
            f"with a label column; it has {listed(list(arrays)) or 'nothing'}"
        )
    if "" in pairs and "train" in pairs:
        raise OptisimError(f"{source} has training images as both {pairs[''][0]} and {pairs['train'][0]}: keep one")

    raw = RawData(source, {}, *_class_names(arrays))
    for part, (images, targets) in pairs.items():
        transposed = bool(EMNIST.match(home[images].name)) and not format_1
        matlab = home[images].suffix.lower() == ".mat"
        where = f"{images} in {source}" if images != Path(source).name else source
        labels = arrays[targets]()
        one_too_many = _is_table(home[targets]) and (len(labels) - 1,) == arrays[images]().shape[:1]
        if one_too_many and str(labels[0]) in ("0", "0.0"):
            raw.notes.append(f"the first line of {home[targets].name} is taken for the header that pandas writes")
            labels = labels[1:]
        stack = _aligned(where, arrays[images](), labels, f"{part} images".strip(), target, matlab)
        if stack.load().ndim == 2 and matlab and not transposed:
            raw.notes.append(f"where the rows of {images} are images, they are read row by row, not as MATLAB reshapes")
        if transposed:
            stack = stack._replace(load=partial(checked_images(stack.load(), where).swapaxes, 1, 2))
            raw.notes.append(f"{images} is turned upright, since EMNIST stores its images transposed")
        raw.parts[part or "train"] = [stack]
    used = {name for pair in pairs.values() for name in pair} | set(raw.unused)
    raw.unused[:] = [name for name in arrays if name not in used]
    return raw


def _innermost(read: Callable[[str], str], name: str) -> str:
    return next(filter(None, map(read, reversed(name.split("/")))), "")


def _pairs(source: str, arrays: Arrays, target: str) -> dict[str, tuple[str, str]]:
    """The names of each part's images and targets. Images without targets are left out if others have them."""

    def find(part: str, roles: tuple[str, ...], fits: Callable[[np.ndarray], bool]) -> str | None:
        named = [n for n in arrays if _innermost(part_named, n) == part and _innermost(role_named, n) in roles]
        # `x_train` goes before `x_train_mean`, and a stack of `images` before an axis called `x`.
        for keep in (lambda name: not other_words(_without_suffix(name)), lambda name: fits(arrays[name]())):
            named = (list(filter(keep, named)) or named) if len(named) > 1 else named
        if len(named) > 1:
            raise OptisimError(f"{source} holds both {named[0]} and {named[1]} as {roles[0]}: keep one of them")
        return named[0] if named else None

    pairs = {}
    for part in ("", "train", "validation", "test"):
        images = find(part, ("images",), lambda array: array.ndim > 1)
        if images is None or (not part and "train" in map(part_named, arrays) and not _has_rows(arrays[images])):
            continue
        shape = arrays[images]().shape or (1,)

        def fits(array: np.ndarray, shape: tuple[int, ...] = shape) -> bool:
            return shape[0] in array.shape[:1] and (array.ndim > 2) == (target == "depths")

        if targets := find(part, tuple(dict.fromkeys((target, "labels"))), fits):
            pairs[part] = images, targets
    return pairs


def _has_rows(load: Callable[[], np.ndarray]) -> bool:
    try:
        return load().ndim > 1
    except OptisimError:
        return False


def _without_suffix(name: str) -> str:
    last = name.rpartition("/")[2]
    return last.removesuffix(".gz") if IDX_NAME.search(last) else Path(last).stem


def _unnamed_pair(arrays: Arrays) -> dict[str, tuple[str, str]]:
    """Two arrays, as `np.savez(file, a, b)` writes them, of which only one can be the labels."""
    if len(arrays) != 2 or any(_innermost(part_named, name) for name in arrays):
        return {}
    labels, images = sorted(arrays, key=lambda name: arrays[name]().ndim)
    first, second = arrays[labels](), arrays[images]()
    return {"": (images, labels)} if first.ndim == 1 < second.ndim and len(first) == len(second) else {}


def _class_names(arrays: Arrays) -> tuple[list[str], list[str]]:
    """The names of the classes, and the array that gave them."""
    for name in arrays:
        plain = set(other_words(_without_suffix(name))) <= {"list"}
        if _innermost(role_named, name) == "class names" and plain and "image" not in name.lower():
            return list(as_text(arrays[name]()).ravel()), [name]
    return [], []


def as_text(values: np.ndarray) -> np.ndarray:
    """Names as strings, however they were stored. MATLAB pads those of one array with spaces."""
    texts = [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values.ravel()]
    return np.array([text.strip() for text in texts]).reshape(values.shape)


def _aligned(where: str, images: np.ndarray, targets: np.ndarray, kind: str, target: str, matlab: bool) -> Stack:
    """Images and targets with the examples first. MATLAB's habit is to keep them last."""
    images, targets = np.atleast_1d(images, targets)
    first, last = len(images), images.shape[-1]
    counts = {len(targets)} | ({targets.shape[-1]} if targets.ndim > 1 else set())
    if matlab and targets.ndim == 1 and images.ndim > 1 and first == last == len(targets):
        raise OptisimError(f"{where} has shape {images.shape}, so its examples could be on the first axis or the last")
    count = max((size for size in (first, last) if size in counts), default=None)
    count = first if first == len(targets) and not matlab else count
    if count is None or (count != first and images.ndim > 2 and count <= 4):
        raise OptisimError(f"{where} has {first} {kind} but {len(targets)} {target}")
    images, targets = (array if len(array) == count else np.moveaxis(array, -1, 0) for array in (images, targets))
    return Stack(where, partial(np.asarray, images), targets)
