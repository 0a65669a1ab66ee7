"""Keeping tolerance studies in a folder, so that each knows its run and its data and none is lost."""

import csv
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from optisim.devices import leads
from optisim.errors import reading
from optisim.output.files import rows_bytes
from optisim.output.ledger import Ledger
from optisim.runs.folder import RunFolder

NAME = "tolerance.csv"
Row = dict[str, Any]
# Rows of one file share their subject. Rows that share their method too are the same measurement.
SUBJECT, METHOD = ("run_sha256", "data_sha256"), ("draws", "images", "seed", "threshold")


def read_rows(path: Path) -> list[Row]:
    """The rows of a saved study."""
    with reading(path):
        return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines(keepends=True)))


def _alike(a: Row, b: Row, names: tuple[str, ...]) -> bool:
    return all(str(a.get(name, "")) == str(b.get(name, "")) for name in names)


def file_for(folder: Path, about: Row, *, is_the_runs: bool) -> Path:
    """Where a study belongs: `tolerance.csv`, unless that is for another run or other data.

    `is_the_runs` says that the folder is the run's own, and the data too.
    """
    RunFolder(folder).list_own_files()
    ledger, path = Ledger(folder), folder / NAME
    if RunFolder(folder).exists:
        other = not is_the_runs
    else:
        ledger.require_free(path)
        other = path.exists() and not _alike(read_rows(path)[0], about, SUBJECT)
    if other:
        words = re.sub(r"[^A-Za-z0-9]+", "-", Path(about["data"]).stem)[:40].strip("-")
        path = folder / f"tolerance-{words}-{about['data_sha256'][:6]}-{about['run_sha256'][:6]}.csv"
    ledger.require_free(path, path.with_suffix(".png"))
    return path


def add_rows(path: Path, rows: list[Row], draw: Callable[[list[Row]], bytes]) -> None:
    """Add to a file's sweeps. Points that a new sweep does not repeat move to a file of earlier ones."""
    if not leads():
        return
    ledger = Ledger(path.parent)
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_name(".tolerance-lock"), timeout=60):
        old = read_rows(path) if path.exists() else []
        swept = {row["imperfection"] for row in rows}
        again = ("imperfection", "value", "sizes", *METHOD)
        if earlier := [r for r in old if r["imperfection"] in swept and not any(_alike(r, new, again) for new in rows)]:
            archive = ledger.free_path(path.with_stem(f"{path.stem}-earlier"))
            ledger.write(archive, rows_bytes((read_rows(archive) if archive.exists() else []) + earlier))
        rows = [row for row in old if row["imperfection"] not in swept] + rows
        ledger.write(path, rows_bytes(rows))
        ledger.write(path.with_suffix(".png"), draw(rows))
