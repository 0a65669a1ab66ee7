"""Measured series by name, from a table's columns or rows or from a file of arrays, and the units in their names."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from optisim.console import say
from optisim.data.containers import open_container
from optisim.data.tables import Table, read_table
from optisim.errors import OptisimError, unknown

ARRAY_SUFFIXES = (".mat", ".npz", ".npy", ".h5", ".hdf5")
# The ways to write each unit, in lower case, and its size in micrometres or radians.
LENGTHS = {
    "nm": ("nm|nanomet(er|re)s?", 1e-3),
    "um": ("[uµμ]m|microns?|micromet(er|re)s?", 1.0),
    "mm": ("mm", 1e3),
    "m": ("m|met(er|re)s?", 1e6),
    "angstrom": ("å|angstroms?", 1e-4),
}
PHASES = {
    "waves": (r"2 ?\*? ?(pi|π)|waves?|cycles?|lambda|λ", 2 * np.pi),
    "pi": ("pi|π", np.pi),
    "deg": ("deg|degs|degrees?|°", np.pi / 180),
    "rad": ("rad|rads|radians?", 1.0),
}
Units = Mapping[str, tuple[str, float]]


@dataclass(frozen=True)
class Series:
    """One quantity of a file."""

    path: Path
    number: int  # from 1
    name: str  # with its unit if the file has one, or empty
    load: Callable[[], np.ndarray]
    title: tuple[str, ...] = ()  # the lines above its table

    @property
    def values(self) -> np.ndarray:
        """A cell that is not a finite number is an error."""
        values = np.asarray(self.load(), float)
        if not np.isfinite(values).all():
            raise OptisimError(f"{self}: value {np.argmin(np.isfinite(values)) + 1} is not a finite number")
        return values

    def says(self, words: str) -> bool:
        """Whether its name holds any of these words, which are a regular expression in lower case."""
        spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", self.name).casefold()
        return bool(re.search(rf"(?<![a-zµμ])({words})(?![a-z])", spaced))

    def unit(self, units: Units, given: str = "") -> float | None:
        """The size of the `given` unit, or else of the one in its name. None if there is neither."""
        if given:
            return unit_size(given, units)
        return next((size for words, size in units.values() if self.says(words)), None)

    def __str__(self) -> str:
        return f"{self.path}, column {self.number}" + f" ({self.name[:40]})" * bool(self.name)


def unit_size(name: str, units: Units) -> float:
    """The size of a unit that the user typed."""
    for words, size in units.values():
        if re.fullmatch(words, name.strip().casefold()):
            return size
    raise unknown("unit", name, units)


def read_series(path: str | Path) -> list[Series]:
    """The numeric series of a file, which are all as long as each other.

    They are a table's columns or, if its rows are named or longer than its columns, its rows. In a file of arrays, they
    are the longest vectors, and the rows or columns of that length in any matrix.
    """
    path = Path(path)
    return _of_arrays(path) if path.suffix.lower() in ARRAY_SUFFIXES else series_of(read_table(path))


def series_of(table: Table) -> list[Series]:
    """The same for a table that has been read."""
    path, (rows, columns) = table.path, table.values.shape
    texts = [column for column in range(columns) if np.isnan(table.values[:, column]).all()]
    numeric = [column for column in range(columns) if column not in texts]
    if any(re.match(r"\d+[;\t|]-?\d", cell) for column in texts for cell in table.words.get(column, {}).values()):
        raise OptisimError(f"{path} has two kinds of separator: save it with one decimal mark and no thousands marks")
    if not numeric:
        raise OptisimError(f"{path} holds no series of numbers")
    if len(numeric) > rows and (not table.names or texts == [0]):
        named = zip(*map(table.texts, texts), strict=True) if texts else [()] * rows
        values = table.numbers(numeric)
        return [Series(path, i + 1, " ".join(name).strip(), values[i].copy) for i, name in enumerate(named)]

    has_header_above = table.title and table.title[-1].count(table.separator) == columns - 1
    if has_header_above and any(re.fullmatch(r"[-+]?\d[\d.,]*", name) for name in table.names):
        raise OptisimError(f"{path}, line {table.lines[0] - 1}: a cell is not a number")

    def column(index: int) -> Series:
        name = " ".join(names[index] for names in (table.names, table.units) if names).strip()
        return Series(path, index + 1, name, lambda: table.numbers([index])[:, 0], table.title)

    return list(map(column, numeric))


def _of_arrays(path: Path) -> list[Series]:
    arrays = {name: np.squeeze(load()) for name, load in open_container(path).items()}
    arrays = {name: array for name, array in arrays.items() if array.dtype.kind in "iuf" and array.ndim in (1, 2)}
    if not arrays:
        raise OptisimError(f"{path} holds no series of numbers")
    length, found = max(max(array.shape) for array in arrays.values()), list[Series]()
    for name, array in ((name, array) for name, array in arrays.items() if length in array.shape):
        parts = np.atleast_2d(array if array.shape[-1] == length else array.T)
        for i, part in enumerate(parts, 1):
            found.append(Series(path, len(found) + 1, f"{name}_{i}" if name and len(parts) > 1 else name, part.copy))
    return found


def chosen(series: Sequence[Series], column: str | int) -> Series:
    """The series with this name, in any letter case and with or without its unit, or with this number from 1."""
    wanted = str(column).strip().casefold()
    for key in (
        lambda each: each.name.casefold(),
        lambda each: str(each.number),
        lambda each: re.split(r"\s*[(\[（]", each.name)[0].casefold(),
        lambda each: each.name.rpartition("/")[2].casefold(),
    ):
        if len(found := [each for each in series if key(each) == wanted]) == 1:
            return found[0]
        if found:
            raise OptisimError(f"{series[0].path} has several columns called '{column}': give a number")
    raise OptisimError(f"{series[0].path} has no column '{column}': choose from {listed(series)}")


def listed(series: Sequence[Series]) -> str:
    """Their numbers and names, for a message."""
    shown = [str(each.number) + f" ({each.name[:40]})" * bool(each.name) for each in series[:12]]
    return ", ".join(shown) + ", …" * (len(series) > 12)


def wavelength_axis(series: Sequence[Series]) -> Series:
    """The series that is named as the wavelength, or else the first that only rises or falls and is no row count."""
    for each in (each for each in series if each.says("wave ?lengths?|wave|wl|wvl|lambda|lam|λ")):
        return each
    for each in series:
        values = each.values
        is_count = values[0] in (0, 1) and np.all(np.diff(values) == 1)
        if not is_count and np.ptp(values) and (np.all(np.diff(values) >= 0) or np.all(np.diff(values) <= 0)):
            return each
    raise OptisimError(f"{series[0].path} has no column of wavelengths: none is called so, or only rises or falls")


def wavelengths_um(series: Series, unit: str, flag: str) -> np.ndarray:
    """Wavelengths in the given unit or the header's, or else in the one of m, µm and nm that makes 0.1 to 100 µm."""
    if not series.name:  # a unit may have a line to itself
        series = replace(series, name=" ".join(line.strip() for line in series.title if len(line.split()) == 1))
    values, size = series.values, series.unit(LENGTHS, unit)
    if size is None and series.says("[gt]?hz|ev|freq|frequency|wavenumbers?|cm|pixels?"):
        raise OptisimError(f"{series} is no wavelength: convert it to nm or µm")
    if values.min() <= 0:
        raise OptisimError(f"{series} has a wavelength of {values.min():g}, which is not positive")
    sizes = [size] if size else [s for s in (1e6, 1.0, 1e-3) if 0.1 <= s * np.median(values) < 100]
    if not sizes:
        raise OptisimError(f"{series} runs from {values.min():g} to {values.max():g} in no stated unit: give {flag}")
    return np.round(values * sizes[0], 12)


def named_wavelength_um(series: Series) -> list[float]:
    """The wavelength in a name such as "phase 532 nm" or "T_1.55um", if there is one."""
    found = re.search(r"(?<![a-z\d.,])(\d+(?:[.,]\d+)?)[ _]?(nm|[uµμ]m)?(?![a-z\d.,])", series.name.casefold())
    value = float(found[1].replace(",", ".")) if found else 0
    if not found or not (found[2] or value >= 100 or value % 1):
        return []
    return [round(value * (unit_size(found[2], LENGTHS) if found[2] else 1e-3 if value >= 100 else 1), 9)]


def phases_rad(series: Series, unit: str, flag: str) -> np.ndarray:
    """Phases in the given unit or the header's. Without either, only a span of about a turn tells the unit."""
    values, span = series.values, np.ptp(series.values)
    if (size := series.unit(PHASES, unit)) is not None:
        return values * size
    if series.unit(LENGTHS) and not named_wavelength_um(series):
        raise OptisimError(f"{series} is a length: multiply it by 2π over the wavelength, for a phase in radians")
    if not (guess := "deg" if span > 100 else "rad" if 4.5 < span < 25 else ""):
        raise OptisimError(
            f"{series} spans {span:.3g} in no stated unit, which could be radians, π, waves or degrees: "
            f"give {flag} {'|'.join(reversed(PHASES))}"
        )
    say(f"{series} has no unit, and is taken to be in {guess}")
    return values * PHASES[guess][1]


def powers(series: Series, unit: str = "") -> np.ndarray:
    """Linear powers, also from an optical density or a loss.

    They are in dB if `unit` or the header says so or, without either, if most lie further below zero than noise does.
    """
    values, given = series.values, unit.strip().casefold()
    if given not in ("", "db", "dbm", "linear"):
        raise unknown("unit", unit, ["dB", "linear"])
    if not given and series.says("od|optical density|absorbance"):
        return 10**-values
    is_negative = np.median(values) < -5 * np.median(np.abs(np.diff(values, prepend=0))) or values.max() < 0
    if not (given != "linear" if given else series.says("dbm?") or is_negative):
        return values
    return 10 ** ((-1 if series.says("loss|il|attenuation") and np.median(values) > 0 else 1) * values / 10)
