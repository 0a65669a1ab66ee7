"""A laser sweep of a ring: the wavelengths, and the power at each port."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from jaxtyping import Float

from optisim.data.series import Series, chosen, powers, read_series, wavelength_axis, wavelengths_um
from optisim.errors import OptisimError, as_bad_input
from optisim.physics.microring import check_wavelengths
from optisim.text import one_line

FEWEST_POINTS = 30
LINEAR = "[mnuµμp]?[wav]|watts?|volts?|linear|counts"


@dataclass(frozen=True)
class RingSweep:
    """The series of a file, and how to read them as powers."""

    wavelength: Series
    wavelength_um: Float[np.ndarray, " points"]
    others: list[Series]
    power_unit: str

    def port(self, column: str | int, flag: str) -> Series:
        found = chosen([self.wavelength, *self.others], column)
        if found is self.wavelength:
            raise OptisimError(
                f"{flag} {column} is the wavelength: choose from {', '.join(map(named, self.others[:8]))}"
            )
        return found

    def unit_of(self, port: Series) -> str:
        """Whether it is in dB or linear. Where that is not stated, only dB go far below zero."""
        if self.power_unit or port.says("dbm?") or port.says(LINEAR):
            return self.power_unit or ("dB" if port.says("dbm?") else "linear")
        values = np.asarray(port.load(), float)
        low, high = np.percentile(values[np.isfinite(values)], [0, 100]) if np.isfinite(values).any() else (0, 0)
        if -0.5 * high < low < -0.1 * high:
            raise OptisimError(
                f"{port} runs from {low:.3g} to {high:.3g} in no stated unit: give --power-unit dB|linear"
            )
        return "dB" if low < -0.1 * high else "linear"

    def powers(self, *ports: Series) -> tuple[Float[np.ndarray, " points"], Float[np.ndarray, "ports points"]]:
        """1/λ in rising order, and the ports' linear powers.

        Points at which a port has no reading are left out, and those that share a wavelength are averaged.
        """
        values = np.array([port.load() for port in ports], float)
        read = np.isfinite(values).all(axis=0)
        axis, place, count = np.unique(1 / self.wavelength_um[read], return_inverse=True, return_counts=True)
        if len(axis) < FEWEST_POINTS:
            raise OptisimError(f"{ports[-1]} has readings at {len(axis)} wavelengths, too few for a sweep")
        rows = []
        for port, row in zip(ports, values[:, read], strict=True):
            unit = self.unit_of(port)
            if unit.casefold() == "linear" and row.max() <= 0:
                raise OptisimError(f"{port} is negative, which no power is: change its sign, or give --power-unit dB")
            with np.errstate(over="ignore"):
                rows.append(np.bincount(place, powers(replace(port, load=row.copy), unit)) / count)
            if rows[-1].max() > 1e30:
                raise OptisimError(f"{port} reaches {row.max():.3g}, which cannot be dB: give --power-unit linear")
        return axis, np.array(rows)


def named(series: Series) -> str:
    """Its number and name, for a message."""
    return str(series.number) + f" ({one_line(series.name[:40])})" * bool(series.name)


def read_sweep(
    path: str | Path, wavelength: str | int = "", wavelength_unit: str = "", power_unit: str = ""
) -> RingSweep:
    """A sweep in a table's columns or rows, or in a file of arrays. `wavelength` names its column."""
    series = read_series(path)
    axis = chosen(series, wavelength) if wavelength != "" else wavelength_axis(series)
    wavelength_um = wavelengths_um(axis, wavelength_unit, "--wavelength-unit")
    with as_bad_input():
        check_wavelengths(f"{axis}, once in µm,", wavelength_um)
    return RingSweep(axis, wavelength_um, [each for each in series if each is not axis], power_unit)
