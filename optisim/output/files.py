"""Atomic file writes: a kill at any moment leaves a file either as it was or complete."""

import csv
import io
import json
import os
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from optisim.devices import leads
from optisim.errors import OptisimError, reading


def write_bytes(path: Path, content: bytes, *, overwrite: bool = True) -> None:
    """Write a file atomically, and make its folder. In a job of several processes, only the first writes."""
    if not leads():  # every process has the same to write
        return
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        _refuse_existing(path, overwrite)  # again, since the content may have taken minutes to make
        partial.replace(path)
    except OSError as error:
        raise OptisimError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def check_target(path: Path, suffixes: Collection[str], overwrite: bool) -> str:
    """The suffix of a file that a user asked for, if it is one of these and the name is free."""
    if path.suffix.lower() not in suffixes:
        raise OptisimError(f"cannot write '{path.name}': the suffix must be {' or '.join(suffixes)}")
    _refuse_existing(path, overwrite)
    return path.suffix.lower()


def _refuse_existing(path: Path, overwrite: bool) -> None:
    if not overwrite and os.path.lexists(path):
        raise OptisimError(f"{path} exists: choose another name, or pass --overwrite")


def csv_bytes(columns: Mapping[str, Iterable[Any]]) -> bytes:
    """A CSV file of named columns. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else value

    text = io.StringIO()
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def rows_bytes(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """A CSV file with a column for each key that any row has."""
    names = dict.fromkeys(name for row in rows for name in row)
    return csv_bytes({name: [row.get(name, "") for row in rows] for name in names})


def arrays_bytes(arrays: Mapping[str, Any], *, compress: bool = False) -> bytes:
    """An `.npz` file of named arrays. NumPy's own compression takes several times as long, for a tenth less."""
    file = io.BytesIO()
    with zipfile.ZipFile(
        file, "w", zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED, compresslevel=1
    ) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.asarray(array), allow_pickle=False)
    return file.getvalue()


def tree_bytes(tree: Any) -> bytes:
    """An `.npz` file of nested dicts, lists and tuples. Arrays are named by their paths, and the rest is JSON."""
    arrays: dict[str, Any] = {}

    def described(node: Any, path: str) -> Any:
        if type(node) is dict and all(isinstance(name, str) for name in node):
            return {"dict": {name: described(child, f"{path}/{name}") for name, child in node.items()}}
        if type(node) in (list, tuple):
            return {type(node).__name__: [described(child, f"{path}/{i}") for i, child in enumerate(node)]}
        if hasattr(node, "__array__"):
            arrays[path[1:]] = node
            return {"array": path[1:]}
        if node is None or isinstance(node, str | int | float):
            return {"value": node}
        raise TypeError(f"{path[1:]} is a {type(node).__name__}, and not an array or a dict, list or tuple of them")

    structure = json.dumps(described(tree, ""))
    return arrays_bytes(arrays | {"structure": structure}, compress=True)


def write_csv(path: Path, columns: Mapping[str, Iterable[Any]]) -> None:
    """Write named columns to a CSV file, atomically."""
    write_bytes(path, csv_bytes(columns))


def write_text(path: Path, text: str) -> None:
    """Write text as UTF-8, atomically."""
    write_bytes(path, text.encode())


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write indented JSON, atomically."""
    write_text(path, json.dumps(content, indent=2) + "\n")


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write named arrays to an `.npz` file, atomically."""
    write_bytes(path, arrays_bytes(arrays))


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file. A damaged file raises an error that names it."""
    with reading(path):
        return dict(json.loads(path.read_bytes()))


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Every array of an `.npz`. Pickled objects are refused, so reading never runs code."""
    with reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        return {name: np.asarray(archive[name]) for name in archive.files}


def read_tree(path: Path) -> Any:
    """What `tree_bytes` was given."""
    arrays = read_arrays(path)

    def built(node: dict[str, Any]) -> Any:
        ((kind, content),) = node.items()
        if kind == "dict":
            return {name: built(child) for name, child in content.items()}
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(built, content))
        return arrays[content] if kind == "array" else content

    with reading(path):
        return built(json.loads(str(arrays["structure"])))
