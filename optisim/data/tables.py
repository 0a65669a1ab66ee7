"""Tables as people and instruments save them: any separator, decimal commas, title lines and footers."""

import csv
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from optisim.errors import OptisimError, reading, unknown
from optisim.memory import require_memory
from optisim.text import decode_text

SEPARATORS = ("\t", ";", "|", ",", " ")  # the first wins a tie
SAMPLE_LINES = 40
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*|,\d+)?|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_CELL_OF_SEVERAL_LINES = re.compile(r'"(?<![^\t;|,\r\n]")[^"\r\n]*[\r\n][^"]{0,200}"(?![^\t;|,\r\n])')
_RULE = re.compile(r"[\s#%|+;,]*[-=_]{3}[-=_\s|+;,]*")
_UNIT = re.compile(r"[nuµμ]m|dBm?|rad|deg|°|%|a\.u\.")
SUMMARIES = {"total", "totals", "sum", "mean", "average", "median", "std", "stdev", "min", "max", "count"}


@dataclass(frozen=True)
class Table:
    """Rows of equal length. Columns count from 0 here, and from 1 in messages."""

    path: Path
    names: tuple[str, ...]  # empty if there is no header
    units: tuple[str, ...]  # empty if no row of units is under it
    title: tuple[str, ...]  # the other lines above the rows
    values: np.ndarray  # (rows, columns), NaN where a cell is no number
    words: dict[int, dict[int, str]]  # the cells that are no numbers, by column and then by line
    lines: np.ndarray  # the line of the file that each row is on
    skipped: tuple[int, ...]  # the title and footer lines, and rows that are commented out
    saved: list[str]  # each row as it is in the file
    separator: str

    def column(self, name: str | int) -> int:
        """The column with this name, in any letter case, or with this number from 1."""
        names = [known.casefold() for known in self.names]
        if names.count(str(name).casefold()) > 1:
            raise OptisimError(f"{self.path} has several columns called '{name}': give a number")
        if isinstance(name, str) and name.casefold() in names:
            return names.index(name.casefold())
        if str(name).isdecimal() and 1 <= int(name) <= self.values.shape[1]:
            return int(name) - 1
        raise unknown(f"column of {self.path}", str(name), self.names or [f"1 to {self.values.shape[1]}"])

    def numbers(self, columns: Sequence[int]) -> np.ndarray:
        """These columns as (rows, columns). A cell that is no number is an error."""
        for column in (column for column in columns if self.words.get(column)):
            line, cell = next(iter(self.words[column].items()))
            name = f" ({self.names[column]})" if self.names else ""
            fault = f"'{cell[:40]}' is not a number" if cell else "the cell is empty"
            raise OptisimError(f"{self.path}, line {line}, column {column + 1}{name}: {fault}")
        return self.values[:, list(columns)]

    def texts(self, column: int) -> list[str]:
        """A column's cells as they were written."""
        return [_cells(line, self.separator)[column].strip() for line in self.saved]

    def first_row(self) -> list[str]:
        line = int(self.lines[0])
        return [self.words.get(i, {}).get(line, f"{value:.15g}") for i, value in enumerate(self.values[0])]

    def with_header(self) -> "Table":
        """The table with its first row as the header, for a caller that knows one that looks like data."""
        words = {i: {n: cell for n, cell in cells.items() if n != self.lines[0]} for i, cells in self.words.items()}
        rest = {name: getattr(self, name)[1:] for name in ("values", "lines", "saved")}
        return replace(self, names=tuple(self.first_row()), words=words, **rest)


def read_table(path: str | Path) -> Table:
    """The one table in a text file.

    Its rows run from the first line that has the usual cells to the last. The line above is the header if it has as
    many cells. Empty lines, a row of units, rows of totals, and `#` comments that are no header, are passed over.
    """
    path = Path(path)
    with reading(path):
        require_memory(10.0 * path.stat().st_size, f"the table {path}", "save it as .npz")
        return parse_table(path, decode_text(path.read_bytes()))


def parse_table(path: Path, text: str) -> Table:
    """The same for text from that file."""
    with reading(path):
        text = _CELL_OF_SEVERAL_LINES.sub(lambda cell: " ".join(cell[0].split()), text)
        numbered = [(n, line) for n, line in enumerate(re.split(r"\r\n|\r|\n", text), 1) if line.strip('\t;|, "')]
        plain = [line for _, line in numbered if not line.lstrip().startswith("#")]
        # Under a header alone, the rows must be those that start like `#1`.
        plain = plain if len(plain) > 1 else [line for _, line in numbered if not re.match(r"\s*#(\W|$)", line)]
        if not plain:
            raise OptisimError(f"{path} holds no table")
        layout = _Layout.of(plain)
        if not (content := [(n, line) for n, line in numbered if not layout.is_comment(line)]):
            raise OptisimError(f"{path} holds no table")
        first, last = layout.first_and_last_row(content)
        rows, above = content[first : last + 1], [(n, line) for n, line in numbered if n < content[first][0]]
        header, names, units = layout.header_among([(n, line) for n, line in above if not _RULE.fullmatch(line)])
        title = tuple(line for n, line in above if n != header)
        used = {header, *(n for n, _ in rows)}
        skipped = tuple(
            n
            for n, line in numbered
            if n not in used and (n < rows[0][0] or not layout.is_comment(line) or layout.header(line))
        )
        lines, saved = np.array([n for n, _ in rows]), [line for _, line in rows]
        return Table(path, names, units, title, *layout.parse(path, rows), lines, skipped, saved, layout.separator)


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip().replace("−", "-")))


@dataclass(frozen=True)
class _Layout:
    separator: str
    numeric: tuple[bool, ...]  # for each column of the usual row

    @classmethod
    def of(cls, lines: list[str]) -> "_Layout":
        """The separator that yields most numbers, and the pattern of cells that holds most of them."""
        sample = lines[:: -max(1, len(lines) // SAMPLE_LINES)]

        def patterns(separator: str) -> list[tuple[bool, ...]]:
            return [tuple(map(_is_number, _cells(line.rstrip(separator), separator))) for line in sample]

        def merit(separator: str) -> tuple[int, float, bool]:
            found = patterns(separator)
            if separator == " ":  # names such as "class 1" hold spaces too
                found = [pattern for pattern in found if sum(pattern) > max(1, len(pattern) / 2)] or [()]
            numbers = sum(map(sum, found))
            return numbers, numbers / max(1, sum(map(len, found))), all(len(pattern) > 1 for pattern in found)

        separator = max(SEPARATORS, key=merit)
        counts = Counter(patterns(separator))
        return cls(separator, max(counts, key=lambda pattern: (counts[pattern] * sum(pattern), counts[pattern])))

    def row(self, line: str) -> list[str]:
        """A line's cells, without the empty ones that a spreadsheet pads it with."""
        cells, width = _cells(line, self.separator), len(self.numeric)
        return cells if any(cell.strip() for cell in cells[width:]) else cells[:width]

    def is_comment(self, line: str) -> bool:
        """A line that starts with `#`, unless that begins the text in a whole row's first cell."""
        if not line.lstrip().startswith("#"):
            return False
        return not re.match(r"\s*#\S", line) or tuple(map(_is_number, self.row(line))) != self.numeric

    def first_and_last_row(self, content: list[tuple[int, str]]) -> tuple[int, int]:
        def is_row(index: int) -> bool:
            """A damaged row counts too, so that it is reported and not taken for a title."""
            cells = self.row(content[index][1])
            numbers = list(map(_is_number, cells))
            if len(cells) != len(self.numeric):
                return len(self.numeric) > 2 and sum(numbers) > max(1, len(cells) / 2) and index > 0
            wrong = [cell for cell, number, usual in zip(cells, numbers, self.numeric, strict=True) if usual > number]
            return not wrong or (sum(numbers) > 0 if not "".join(wrong).strip() else sum(numbers) > len(wrong))

        rows = (next(filter(is_row, order)) for order in (range(len(content)), reversed(range(len(content)))))
        first, last = next(rows), next(rows)
        while last > first and (word := content[last][1].lstrip('\t;|, "')[:8].partition(self.separator)[0]):
            # A class of that name has other rows too.
            if word.strip('": ').casefold() not in SUMMARIES or any(word in line for _, line in content[first:last]):
                break
            last -= 1
        return first, last

    def header_among(self, above: list[tuple[int, str]]) -> tuple[int, tuple[str, ...], tuple[str, ...]]:
        """The header's line, names and units. It is the last line above the rows, or the one before a row of units."""
        found = [(n, names) if (names := self.header(line)) else (0, ()) for n, line in above[-2:]] or [(0, ())]
        last = list(filter(None, found[-1][1]))
        units = len(set(last)) < len(last) / 2 or all(name[0] in "([-" for name in last)
        units = units or 2 * sum(bool(_UNIT.fullmatch(name)) for name in last) >= len(last)
        return (*found[0], found[1][1]) if last and units and len(found) > 1 and found[0][1] else (*found[-1], ())

    def header(self, line: str) -> tuple[str, ...]:
        line, width = re.sub(r"^[# ]*(% )?", "", line), len(self.numeric)
        names = [cell.strip() for cell in self.row(line)]
        if self.separator == " " and len(names) != width:  # names with spaces lie further apart, or end in their units
            splits = (re.split(apart, line.strip()) for apart in (r"\s{2,}|\t", r"\s+(?![\s(\[])"))
            names = next((split for split in splits if len(split) == width), names)
        if len(names) == width - 1 > 2:  # R leaves out the cell above its row names, and a row of units may stop early
            names = [*names, ""] if all(name.startswith(("(", "[")) for name in names) else ["", *names]
        return tuple(names) if len(names) == len(self.numeric) and 2 * sum(map(bool, names)) >= len(names) else ()

    def parse(self, path: Path, rows: list[tuple[int, str]]) -> tuple[np.ndarray, dict[int, dict[int, str]]]:
        values = np.empty((len(rows), len(self.numeric)))
        words: dict[int, dict[int, str]] = {}
        marks = _DecimalMarks()
        for row, (number, line) in zip(values, rows, strict=True):
            cells = self.row(line)
            if len(cells) != len(row):
                raise OptisimError(f"{path}, line {number}: {len(cells):,} cells, where other rows have {len(row):,}")
            if "." in line or ("," in line and (self.separator != "," or '"' in line)):
                cells = marks.with_points(cells, number)
            for column in (column for column, usual in enumerate(self.numeric) if not usual):
                if not _is_number(cells[column]):
                    words.setdefault(column, {})[number], cells[column] = cells[column].strip(), "nan"
            try:
                row[:] = cells
            except ValueError:
                for column, cell in enumerate(cells):
                    row[column] = float(cell.replace("−", "-")) if _is_number(cell) else math.nan
                    if not _is_number(cell):
                        words.setdefault(column, {})[number] = cell.strip()
        marks.check(path, values, self.separator)
        return values, words


class _DecimalMarks:
    """Turns decimal commas into points, and keeps the evidence that they were not thousands marks."""

    def __init__(self) -> None:
        self.comma = self.point = ""
        self.all_like_thousands, self.commas = True, 0
        self.grouping_points: Counter[int] | None = Counter()  # by column, while every point could mark thousands

    def with_points(self, cells: list[str], line: int) -> list[str]:
        self.point = self.point or next((f"{c} on line {line}" for c in cells if "." in c and _is_number(c)), "")
        if self.grouping_points is not None:
            pointed = [i for i, cell in enumerate(cells) if "." in cell and _is_number(cell)]
            self.grouping_points.update(pointed)
            if not all(_GROUPED.fullmatch(cells[i].strip()) for i in pointed):
                self.grouping_points = None
        if "," not in "".join(cells):
            return cells
        for i, cell in enumerate(cells):
            if "," in cell and _is_number(cell):
                self.comma, self.commas = self.comma or f"{cell} on line {line}", self.commas + 1
                self.all_like_thousands = self.all_like_thousands and bool(_GROUPED.fullmatch(cell.strip()))
                cells[i] = cell.replace(",", ".")
        return cells

    def check(self, path: Path, values: np.ndarray, separator: str) -> None:
        remedy = "save it with one decimal mark and no thousands marks"
        if self.comma and self.point:
            raise OptisimError(f"{path} has numbers with commas ({self.comma}) and points ({self.point}): {remedy}")
        if self.comma and self.all_like_thousands and self.commas < np.isfinite(values).sum():
            raise OptisimError(f"{path}: the comma of {self.comma} could mark decimals or thousands: {remedy}")
        points = (self.grouping_points or {}).items() if separator != "," else ()
        if any(count < np.isfinite(values[:, column]).sum() for column, count in points):
            raise OptisimError(f"{path}: the point of {self.point} could mark decimals or thousands: {remedy}")
