"""Writing files so that a kill at any moment leaves the old file or the new one, never a part."""

import csv
import io
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from optisim.devices import leads
from optisim.errors import OptisimError, reading


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    if not leads():  # every process has the same to write
        yield io.BytesIO()
        return
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OptisimError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if partial.exists():
            partial.unlink()


def check_target(path: Path, suffixes: Collection[str], overwrite: bool) -> str:
    """The suffix of a file that a user asked for, if it is one of these and the name is free."""
    if path.suffix.lower() not in suffixes:
        raise OptisimError(f"cannot write '{path.name}': the suffix must be {' or '.join(suffixes)}")
    if path.exists() and not overwrite:
        raise OptisimError(f"{path} exists: choose another name, or pass --overwrite")
    return path.suffix.lower()


def write_csv(path: Path, columns: Mapping[str, Iterable[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else value

    text = io.StringIO()
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in rows)
    write_text(path, text.getvalue())


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """A CSV file with a column for each key that any row has."""
    names = dict.fromkeys(name for row in rows for name in row)
    write_csv(path, {name: [row.get(name, "") for row in rows] for name in names})


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(json.loads(path.read_bytes()))


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic_file(path) as file:
        np.savez(file, **{name: np.asarray(array) for name, array in arrays.items()})  # type: ignore[arg-type]
