"""A modulator's calibration: the phase or the transmission that each grey level gives."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage
from scipy.optimize import isotonic_regression

from optisim.data.series import PHASES, Series, chosen, listed, named_wavelength_um, phases_rad, powers, read_series
from optisim.errors import OptisimError, reading
from optisim.measurement import Measurement
from optisim.output.figures import curves, plain

MOST_BITS = 16
PHASE_WORDS, LIGHT_WORDS = (
    "phase|phi|φ|retard(ance|ation)|delay",
    "transmi[a-z]+|intensity|power|luminance|od|absorbance",
)
# Measured values that stray from the monotone curve by more than this share of its range, rms, are refused.
MOST_SCATTER = 0.08
COLUMN_HELP = "the name or number of the measured column, if there are several"


@dataclass(frozen=True, repr=False)
class Lut(Measurement):
    """A look-up table: the file's `grey` and `measured`, and the monotone curve `used` at `used_grey`."""

    quantity: ClassVar[str]

    grey: tuple[float, ...] = ()
    measured: tuple[float, ...] = ()
    used_grey: tuple[float, ...] = ()
    used: tuple[float, ...] = ()

    @property
    def bits(self) -> int:
        """8 or more. A table that ends at 256 is still one of 8 bits."""
        return max(8, math.ceil(math.log2(self.grey[-1])))

    @property
    def levels(self) -> tuple[np.ndarray, np.ndarray]:
        """Every whole grey level along the curve, and its value."""
        grey = np.arange(round(self.used_grey[0]), min(round(self.used_grey[-1]) + 1, 2**self.bits))
        return grey, np.interp(grey, self.used_grey, self.used)

    def summary(self) -> str:
        grey, values = self.levels
        greys = f"grey levels {grey[0]} to {grey[-1]} of {self.bits} bits"
        return f"{self.quantity} from {values[0]:.3g} to {values[-1]:.3g} over {greys}"

    def picture(self) -> Figure:
        named = {"measured": (self.grey, self.measured), "used": self.levels}
        figure = curves(named, xlabel="grey level", ylabel=self.quantity)
        figure.axes[0].lines[0].set(linestyle="", marker=".", markersize=4)
        figure.axes[0].set_title(plain(f"{self.file}\n{self.summary()}"), size=8)
        return figure


@dataclass(frozen=True, repr=False)
class PhaseLut(Lut):
    """A phase modulator's delay in radians. `wavelength_um` holds the one it was measured at, if that is known."""

    quantity = "phase (rad)"
    options = {
        "unit": "of the measured values, if the header has none: rad, pi, waves or deg",
        "column": COLUMN_HELP,
        "wavelength_um": "at which the phases were measured, if not at the design's",
    }

    wavelength_um: tuple[float, ...] = ()

    @classmethod
    def read(cls, path: str, settings: Any = None, unit: str = "", column: str = "", wavelength_um: str = "") -> Self:
        grey, series = _columns(path, column, PHASE_WORDS)
        if not unit and series.says(LIGHT_WORDS) and not series.says(PHASE_WORDS):
            raise OptisimError(f"{series} is light, and a phase modulator's table needs the phase of each grey level")
        order = np.argsort(grey, kind="stable")
        phase = phases_rad(series, unit, "--lut-unit")[order]
        # A wrapped curve falls back by nearly a turn. A smaller step is one between sparse grey levels.
        phase = np.unwrap(phase, discont=1.4 * np.pi) if np.ptp(phase) < 2.05 * np.pi and len(phase) > 4 else phase
        with reading(f"lut_wavelength_um = {wavelength_um}"):
            at_um = [float(wavelength_um)] if wavelength_um else _stated_wavelength_um(series)
        if at_um and not 0.1 <= at_um[0] < 100:
            raise OptisimError(f"lut_wavelength_um is in micrometres, from 0.1 to 100, not {at_um[0]:g}")
        return cls(Path(path).name, *_monotone(path, grey[order], phase), at_um)  # type: ignore[arg-type,call-arg]

    def summary(self) -> str:
        at = "".join(f" at {um:g} µm" for um in self.wavelength_um) or " at the design's wavelength"
        return f"{super().summary()}: a range of {np.ptp(self.used) / np.pi:.2f} π{at}"


@dataclass(frozen=True, repr=False)
class TransmissionLut(Lut):
    """A panel's transmission between its polarisers, over that of its clearest grey level."""

    quantity = "transmission"
    options = {"unit": "of the measured values: dB or linear", "column": COLUMN_HELP}

    @classmethod
    def read(cls, path: str, settings: Any = None, unit: str = "", column: str = "") -> Self:
        grey, series = _columns(path, column, LIGHT_WORDS)
        if not unit and not series.says(LIGHT_WORDS) and (series.says(PHASE_WORDS) or series.unit(PHASES)):
            raise OptisimError(f"{series} is a phase, and a panel's table needs the transmission of each grey level")
        order, light = np.argsort(grey, kind="stable"), powers(series, unit)
        if light.min() < -0.05 * light.max() or light.max() <= 0:
            raise OptisimError(f"{series} goes down to {light.min():g}, and a transmission is not negative")
        grey, light, used_grey, used = _monotone(path, grey[order], light[order])
        peak = used.max()
        return cls(Path(path).name, grey, light / peak, used_grey, np.maximum(used, 0) / peak)  # type: ignore[arg-type]


def _stated_wavelength_um(series: Series) -> list[float]:
    """The one in the column's name, or in a line above such as "calibrated at 1550 nm"."""
    about = r"(?i)(?:wavelength|lambda|λ|\bat|@)\W{0,3}(\d+(?:[.,]\d+)? ?(?:nm|[uµμ]m))"
    names = (name for line in series.title for name in re.findall(about, line))
    found = named_wavelength_um(series) or {um for n in names for um in named_wavelength_um(replace(series, name=n))}
    if len(found) > 1:
        raise OptisimError(f"{series.path} names several wavelengths: give --lut-wavelength-um")
    return list(found)


def _columns(path: str, column: str, words: str) -> tuple[np.ndarray, Series]:
    """The grey levels, and the series that was measured."""
    series = read_series(path)
    if len(series) < 2:
        raise OptisimError(f"{path} needs two columns: the grey level, and what was measured at it")
    named = [each for each in series if each.says("gr[ae]y[a-z]*|gl|levels?") and not each.says(words)]
    whole = (each for each in series if not np.any(each.values % 1) and np.ptp(each.values) > 1)
    levels = named[0] if named else next(whole, series[0])
    grey = levels.values
    if (
        levels.says("m?v|volt[a-z]*")
        or np.any(np.abs(grey - grey.round()) > 1e-6)
        or grey.min() < 0
        or not 1 < grey.max() <= 2**MOST_BITS
    ):
        raise OptisimError(f"{levels} must hold grey levels: whole numbers from 0 to at most {2**MOST_BITS - 1:,}")
    others = [each for each in series if each is not levels]
    others = [each for each in others if each.says(words) and not each.says("std|err[a-z]*|sigma")] or others
    if not column and len(others) > 1:
        raise OptisimError(f"{path} has several measured columns: choose one of {listed(others)} with --lut-column")
    return grey.round(), chosen(series, column) if column else others[0]


def _monotone(path: str, grey: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
    """The mean at each grey level, and the monotone curve that is nearest to them between their two extremes."""
    grey, place = np.unique(grey, return_inverse=True)
    values = np.bincount(place, values) / np.bincount(place)
    steady = ndimage.median_filter(values, 1 + 2 * (len(values) > 20), mode="nearest")
    # A curve may reach an extreme more than once, as sin² does. The first full swing is taken.
    near = 0.02 * np.ptp(steady)
    low, high = (np.flatnonzero(np.abs(steady - end) <= near) for end in (steady.min(), steady.max()))
    if not near:
        raise OptisimError(f"{path} has the same value at every grey level")
    rises = bool(low[0] < high[0])
    start, end = (low, high) if rises else (high, low)
    back = start[start > end[0]]
    swing = steady[: back[0] if len(back) else None] * (1 if rises else -1)
    first, last = np.argmin(swing[: end[0]]), len(swing) - 1 - np.argmax(swing[::-1])
    part = slice(first, last + 1)
    fit = isotonic_regression(values[part], increasing=rises)
    if np.std(fit.x - values[part]) > MOST_SCATTER * np.ptp(fit.x):
        raise OptisimError(f"{path} neither rises nor falls with the grey level: check its columns and their units")
    # Readings that run backwards are pooled at their mean, and the curve is straight between the pools.
    centres = np.add.reduceat(grey[part], fit.blocks[:-1]) / np.diff(fit.blocks)
    return grey, values, centres, fit.x[fit.blocks[:-1]]
