"""A table of meta-atoms: the phase and transmission of each size of pillar, at one or several wavelengths."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any, Self

import numpy as np
from matplotlib.figure import Figure

from optisim.console import say
from optisim.data.series import LENGTHS, Series, listed, named_wavelength_um, phases_rad, read_series, wavelengths_um
from optisim.errors import OptisimError, reading, unknown
from optisim.measurement import Measurement
from optisim.output.figures import draw_curves, panels, plain

EXAMPLE = "tio2-pillars"
MOST_SIZES = 4096
# A solver's error may put a transmission this far above 1.
MOST_TRANSMISSION = 1.1
# What a column holds, by the words in its name. The first that fits counts.
ROLES = {
    "reflection": "refl[a-z]*|s11",
    "phase": "phase|phi|φ|angle|arg",
    "real": "re|real",
    "imaginary": "im|imag|imaginary",
    "amplitude": r"amp|amplitude|mag|magnitude|abs|s21|\|t\|",
    "power": "t[xy]*|trans|transmi[a-z]+|efficiency|power|intensity",
    "period": "period|pitch|lattice",
    "wavelength": "wave ?lengths?|wl|wvl|lambda|λ|freq|frequency",
    "height": "height|h|thickness",
    "size": "size|radius|radii|r|diameter|diam|d|width|w|side|length",
}
SHAPES = ("round", "square")


@dataclass(frozen=True, repr=False)
class Atoms(Measurement):
    """Pillars, with their unwrapped delay and their share of the power, by wavelength and then by size.

    Attributes:
      size_um: a round pillar's diameter, or a square one's side. 0 is no pillar.
      wavelength_um, period_um: empty where the file has none. They are then the design's wavelength and pitch.
    """

    options = {
        "unit": "of the sizes, if the header has none: nm, um, mm or m",
        "phase_unit": "if the header has none: rad, pi, waves or deg",
        "sign": "for phases that fall with size: flip, for pillars from a solver with exp(+iωt), or keep, for holes",
        "shape": "round or square, if the header does not say",
        "period_um": "of the pillars' lattice, if the table has none and an aperture holds several",
        "sizes_um": "SMALLEST,LARGEST: leave out the sizes that cannot be made",
    }

    shape: str = ""
    size_um: tuple[float, ...] = ()
    wavelength_um: tuple[float, ...] = ()
    period_um: tuple[float, ...] = ()
    phase_rad: tuple[float, ...] = ()
    transmission: tuple[float, ...] = ()

    @classmethod
    def read(cls, path: str, settings: Any = None, **options: str) -> Self:
        is_example = path == EXAMPLE and not Path(path).exists()
        file = str(resources.files("optisim.data") / "tio2_pillars.csv") if is_example else path
        columns = _by_role(file, read_series(file))
        (sizes,), unit = columns["size"], options.get("unit", "")
        shape = options.get("shape") or SHAPES[sizes.says("width|w|side|length")]
        if shape not in SHAPES:
            raise unknown("atoms_shape", shape, SHAPES)
        size_um = _lengths_um(sizes, unit) * (1 + sizes.says("radius|radii|r"))
        with reading("atoms_period_um and atoms_sizes_um, which take one number and two"):
            period_um = [float(options["period_um"])] if "period_um" in options else []
            smallest, largest = map(float, options.get("sizes_um", "0,inf").strip("()[]").split(","))
        for name in ("period", "height"):
            for each in (each for each in columns[name] if np.ptp(each.values)):
                raise OptisimError(f"{each} has several values, and a surface has one {name}: keep the rows of one")
        period_um = period_um or [_lengths_um(each, unit)[0] for each in columns["period"]]
        if period_um and not period_um[0] > 0:
            raise OptisimError(f"the atoms' period must be positive, not {period_um[0]:g}")

        wavelength_um, field = _fields(file, columns, options.get("phase_unit", ""))
        wavelength_um, size_um, field = _on_grid(file, wavelength_um, np.resize(size_um, len(field)), field)
        phase = _unwrapped(file, wavelength_um, field, options.get("sign", ""))
        kept = (size_um >= smallest - 1e-9) & (size_um <= largest + 1e-9)
        if not 2 <= kept.sum() <= MOST_SIZES:
            raise OptisimError(f"{path} leaves {kept.sum():,} sizes to choose from: it takes 2 to {MOST_SIZES:,}")
        tables = (np.round(table[:, kept], 6) for table in (phase, np.minimum(np.abs(field) ** 2, 1)))
        return cls(Path(path).name, shape, size_um[kept], wavelength_um[wavelength_um > 0], period_um, *tables)  # type: ignore[arg-type]

    @property
    def tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The phases and the transmissions, by (wavelength, size)."""
        phase, transmission = np.reshape((self.phase_rad, self.transmission), (2, -1, len(self.size_um)))
        return phase, transmission

    def summary(self) -> str:
        phase, transmission = self.tables

        def span(values: Any) -> str:
            return " to ".join(dict.fromkeys(f"{end:.3g}" for end in (min(values), max(values))))

        return (
            f"{len(self.size_um)} {self.shape} pillars {span(self.size_um)} µm wide"
            + ("".join(f", {um:g} µm apart" for um in self.period_um) or ", one in each aperture")
            + (f", at {span(self.wavelength_um)} µm" if self.wavelength_um else "")
            + f"; a range of {span(np.ptp(phase, axis=1) / np.pi)} π; {span(transmission.ravel())} of the power passes"
        )

    def picture(self) -> Figure:
        figure, axes = panels(2, size=(5.2, 4.2))
        names = [f"{um:g} µm" for um in self.wavelength_um] or [""]
        phase, transmission = self.tables
        shown = {"delay beyond the smallest pillar's (rad)": phase - phase[:, :1], "transmitted power": transmission}
        for ax, (label, table) in zip(axes, shown.items(), strict=True):
            named = {name: (self.size_um, row) for name, row in zip(names, table, strict=True)}
            draw_curves(ax, named, xlabel=f"{'diameter' if self.shape == 'round' else 'side'} (µm)", ylabel=label)
        figure.suptitle(plain(f"{self.file}\n{self.summary()}"), size=8)
        return figure


def _by_role(path: str, series: list[Series]) -> dict[str, list[Series]]:
    """Without a header, the columns are the size, the phase and, if there is a third, the transmitted power."""
    columns = defaultdict[str, list[Series]](list)
    for each in series:
        role = next((role for role, words in ROLES.items() if each.says(words)), "")
        if re.fullmatch("t[xy]*", each.name):
            raise OptisimError(f"{each} could be the field or the power: call it amplitude or transmittance")
        columns["power" if role == "amplitude" and re.search(r"(\^|\*\*) ?2|²", each.name) else role].append(each)
    if not any(each.name for each in series) and len(series) <= 3:
        if replace(series[0], name=" ".join(series[0].title)).says("radius|radii|width|amplitude"):
            raise OptisimError(f"{path} has a header that does not fit its columns: give each one name, between commas")
        say(f"{path} has no header, and is taken as diameter, phase{' and power' * (len(series) == 3)}")
        columns |= {role: [each] for role, each in zip(("size", "phase", "power"), series, strict=False)}
    elif not (columns["power"] or columns["amplitude"] or columns["real"]):  # it might be under another name
        for each in (each for each in columns[""] if each.name and not each.says("index|no|id")):
            raise OptisimError(f"{each} is not understood: call it phase, transmittance or amplitude, or remove it")
    if len(columns["size"]) > 1:  # R is also a reflectance
        columns["size"] = [each for each in columns["size"] if not each.says("r")] or columns["size"]
    if len(columns["size"]) > 1:
        raise OptisimError(
            f"{path} has several sizes ({listed(columns['size'])}), and a round or square pillar has one"
        )
    if not columns["size"] or not (columns["phase"] or (columns["real"] and columns["imaginary"])):
        raise OptisimError(
            f"{path} needs one column called radius, diameter or width, and one called phase, or re and im. "
            f"Its columns of real numbers are {listed(series)}"
        )
    return columns


def _lengths_um(series: Series, unit: str) -> np.ndarray:
    """Without a unit, they are in whichever of m, µm and nm makes the largest 0.02 to 20 µm."""
    values = series.values
    size = series.unit(LENGTHS, unit) or (1e6 if values.max() < 0.02 else 1.0 if values.max() < 20 else 1e-3)
    if values.min() < 0:
        raise OptisimError(f"{series} has a negative length, {values.min():g}")
    return np.round(values * size, 9)


def _fields(path: str, columns: dict[str, list[Series]], unit: str) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's wavelength, or 0, and its complex transmission. Wavelengths are a column, or in the header."""
    named = {role: {(*named_wavelength_um(each), 0.0)[0]: each for each in found} for role, found in columns.items()}
    parts = ("phase", "real", "imaginary", "amplitude", "power")
    for role in (role for role in parts if len(named.get(role, ())) < len(columns[role])):
        raise OptisimError(
            f"{path} has several columns of {role} ({listed(columns[role])}): keep one, or name each one's wavelength"
        )
    wavelengths, fields = [], []
    for um in named.get("phase") or named["real"]:
        own = {role: next((named[role][key] for key in (um, 0) if key in named.get(role, ())), None) for role in parts}
        phase, real, imaginary, amplitude, power = own.values()
        if (size := power or amplitude) and phase:
            share = size.values / (100 if size.says("percent") or "%" in size.name else 1)
            share = 10 ** (share / 10) if size.says("db") else share if size is power else share * np.abs(share)
            share = share / 100 if size is power and 5 < share.max() <= 100 * MOST_TRANSMISSION else share
        elif real and imaginary:
            share = real.values**2 + imaginary.values**2
        elif phase and not (columns["power"] or columns["amplitude"]):
            share = np.ones_like(phase.values)
        else:
            raise OptisimError(f"{path} lacks a part of the transmission at {um:g} µm")
        if not (share.min() >= 0 and 0 < share.max() <= MOST_TRANSMISSION):
            raise OptisimError(f"{size or real} passes {share.min():.3g} to {share.max():.3g} of the power, not 0 to 1")
        angle = phases_rad(phase, unit, "--atoms-phase-unit") if phase else np.arctan2(imaginary.values, real.values)  # type: ignore[union-attr]
        fields.append(np.sqrt(np.maximum(share, 1e-12)) * np.exp(1j * angle))
        listing = [wavelengths_um(each, "", "the unit in its header") for each in columns["wavelength"]]
        wavelengths.append(listing[0] if listing else np.full(len(share), um))
    return np.concatenate(wavelengths), np.concatenate(fields)


def _on_grid(path: str, wavelength_um: np.ndarray, size_um: np.ndarray, field: np.ndarray) -> tuple[np.ndarray, ...]:
    (wavelengths, row), (sizes, column) = (np.unique(each, return_inverse=True) for each in (wavelength_um, size_um))
    if len(wavelengths) * len(sizes) > 100 * len(field):
        raise OptisimError(f"{path} needs the same sizes at each wavelength")
    table = np.full((len(wavelengths), len(sizes)), np.nan, complex)
    table[row, column] = field
    for i in np.flatnonzero(np.abs(table[row, column] - field) > 1e-3):
        raise OptisimError(f"{path} has two different rows for the size {size_um[i]:g} µm at one wavelength")
    for i, j in np.argwhere(np.isnan(table)):
        raise OptisimError(f"{path} has no row for the size {sizes[j]:g} µm at a wavelength of {wavelengths[i]:g} µm")
    return wavelengths, sizes, table


def _unwrapped(path: str, wavelength_um: np.ndarray, field: np.ndarray, sign: str) -> np.ndarray:
    """Delays that are continuous in size and wavelength, and so the same whether or not the file's were wrapped."""
    if sign not in ("", "flip", "keep"):
        raise unknown("atoms_sign", sign, ("flip", "keep"))
    field = field.conj() if sign == "flip" else field
    steps = np.angle(field[:, 1:] * field[:, :-1].conj())
    if not sign and np.sum(steps < -1e-6) > np.sum(steps > 1e-6):
        raise OptisimError(
            f"the phase in {path} falls as the size grows, and a larger pillar delays light more. If its solver counts "
            "a delay as negative, give --atoms-sign flip. If the atoms are holes, give --atoms-sign keep"
        )
    beyond = np.cumsum(np.pad(steps, ((0, 0), (1, 0))), axis=1)
    for i in range(1, len(beyond)):  # a resonance can add a turn at one wavelength and not at the next
        expected = beyond[i - 1] * wavelength_um[i - 1] / wavelength_um[i]
        beyond[i] += 2 * np.pi * np.rint((expected - beyond[i]) / (2 * np.pi))
    return beyond + np.unwrap(np.angle(field[:, 0]))[:, None]
