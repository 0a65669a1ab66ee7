"""`fit_ring`: from a measured sweep to a ring's figures, and to a chip of such rings."""

import math
from pathlib import Path

import numpy as np

from optisim.data.ring_sweep import RingSweep, named, read_sweep
from optisim.data.series import Series
from optisim.errors import OptisimError, unknown
from optisim.physics.dips import Dips, find_dips, height_at
from optisim.physics.ring_fit import Comb, Ring, fit_comb
from optisim.systems.microring.fitted import RingFit, check_targets

GROUP_INDICES = 1.0, 8.0
LOWEST_FINESSE = 2.2  # a sine wave has 2
COUPLED = "under", "over"


def fit_ring(
    file: str | Path,
    *,
    radius_um: float,
    through: str | int,
    drop: str | int | None = None,
    to: str | Path | None = None,
    add_drop: bool = False,
    coupled: str | None = None,
    drop_gain_db: float | None = None,
    n_group: float | None = None,
    wavelength: str | int = "",
    wavelength_unit: str = "",
    power_unit: str = "",
    overwrite: bool = False,
) -> RingFit:
    """Fit a ring's couplings, loss and group index to a laser sweep.

    Args:
      file: a table with series in columns or rows, or a `.mat`, `.npz` or HDF5 file.
      radius_um: the ring's radius, or a racetrack's length over 2π.
      through, drop, wavelength: the series, each by its name or its number from 1.
      to: a `.toml` file to write for `train microring` and `spectrum`. A picture goes beside it.
      add_drop: the ring has a drop bus, though its port was not measured.
      coupled: "under" (the default) or "over", where two rings give the same sweep.
      drop_gain_db: the drop port's known efficiency over the through port's. With it the two couplers may differ.
      n_group: the group index, for a sweep with a single resonance.
      wavelength_unit, power_unit: such as "nm" and "dB" or "linear", where the file does not tell.
    """
    _check(radius_um, drop is not None, add_drop, coupled, drop_gain_db, n_group)
    if to is not None:
        check_targets(Path(to), overwrite)
    sweep, length_um = read_sweep(file, wavelength, wavelength_unit, power_unit), 2 * math.pi * radius_um
    ports = [sweep.port(through, "--through"), *([] if drop is None else [sweep.port(drop, "--drop")])]
    axis, powers = sweep.powers(*ports)
    if not (dips := find_dips(axis, powers[0])):
        raise _no_resonance(sweep, ports[0], "has no dips that stand out of its noise and are several steps wide")
    comb = fit_comb(axis, powers[:1], dips, fsr := _spacing(sweep, ports[0], axis, dips, length_um, n_group))
    if not comb or comb.finesse < LOWEST_FINESSE:
        raise _no_resonance(sweep, ports[0], "has ripple, but no dips of a resonance's shape")
    _check_comb(sweep, ports[0], comb, length_um)
    if drop is not None:
        _check_drop(sweep, ports, powers[1], dips)
        if not (comb := fit_comb(axis, powers, dips, fsr)):
            raise OptisimError(f"{ports[1]} cannot be fitted as the drop port: leave out --drop, and give --add-drop")
    rings = _rings(comb, length_um, drop is not None or add_drop, drop is not None, coupled, drop_gain_db)
    series = {"wavelength": named(sweep.wavelength)}
    for role, port in zip(("through", "drop"), ports, strict=False):
        series[role] = f"{named(port)}, {sweep.unit_of(port)}"
    fit = RingFit(Path(file).name, float(radius_um), series, 1 / axis, powers, 1 / axis[dips.index], comb, rings)
    if to is not None:
        fit.save(to, overwrite=overwrite)
    return fit


def _check(
    radius_um: float, has_drop: bool, add_drop: bool, coupled: str | None, gain_db: float | None, n_group: float | None
) -> None:
    if not 1 <= radius_um < 1e6:
        raise OptisimError(f"radius_um must be from 1 to a million, not {radius_um:g}: it is in micrometres")
    if n_group is not None and not GROUP_INDICES[0] <= n_group <= GROUP_INDICES[1]:
        raise OptisimError(f"n_group must be from {GROUP_INDICES[0]:g} to {GROUP_INDICES[1]:g}, not {n_group:g}")
    if coupled not in (None, *COUPLED):
        raise unknown("choice for coupled", str(coupled), COUPLED)
    if gain_db is not None and not (has_drop and abs(gain_db) < 200):
        raise OptisimError("--drop-gain-db is the gain of a measured drop port: give a finite one, and --drop")
    if coupled and (has_drop or add_drop) and gain_db is None:
        raise OptisimError("--coupled has no effect with equal couplers: leave it out, or give --drop-gain-db")


def _spacing(
    sweep: RingSweep, port: Series, axis: np.ndarray, dips: Dips, length_um: float, n_group: float | None
) -> float:
    """The free spectral range on the axis of 1/λ."""
    if len(dips.index) > 1:
        if n_group is not None:
            raise OptisimError(
                f"{port} has {len(dips.index)} resonances, which give the group index: leave out --n-group"
            )
        return float(np.polyfit(dips.order, axis[dips.index], 1)[0])
    if n_group is None:
        fault = f"has one dip, at {1e3 / axis[dips.index[0]]:.2f} nm, and so no free spectral range"
        raise _no_resonance(sweep, port, fault, "sweep over two resonances, or give --n-group")
    return 1 / (n_group * length_um)


def _check_comb(sweep: RingSweep, port: Series, comb: Comb, length_um: float) -> None:
    if (
        not GROUP_INDICES[0]
        <= (n_group := comb.group_length_um.value / length_um) * (1 + 1e-9)
        <= GROUP_INDICES[1] + 1e-6
    ):
        fault = f"has dips {1e3 * comb.fsr_um:.4g} nm apart, which at this radius means a group index of {n_group:.3g}"
        raise _no_resonance(sweep, port, fault, "check --radius-um, and that they are a ring's resonances")
    if (points := comb.points_per_linewidth) < 1:
        raise OptisimError(f"{port} has {points:.2g} points to a linewidth, too few to fit: sweep in finer steps")


def _no_resonance(sweep: RingSweep, port: Series, fault: str, remedy: str = "") -> OptisimError:
    """An error that names the series with the deepest comb of dips, if that is another."""
    depths = {}
    for other in sweep.others[:16]:
        try:
            axis, (power,) = sweep.powers(other)
        except OptisimError:
            continue
        if (dips := find_dips(axis, power)) and len(dips.index) > 1:
            depths[named(other)] = dips.depth * min(len(dips.index), 4)
    if depths and (best := max(depths, key=depths.__getitem__)) != named(port):
        remedy = f"the through port is probably {best}"
    return OptisimError(f"{port} {fault}" + f": {remedy}" * bool(remedy))


def _check_drop(sweep: RingSweep, ports: list[Series], power: np.ndarray, dips: Dips) -> None:
    if height_at(power, dips):
        return
    heights = {}
    for other in sweep.others[:16]:
        try:
            axis, (through, power) = sweep.powers(ports[0], other)
        except OptisimError:
            continue
        heights[named(other)] = height_at(power, found) if (found := find_dips(axis, through)) else 0.0
    best = max(heights, key=heights.__getitem__, default="")
    remedy = f"the drop port is probably {best}" if heights.get(best) else "leave out --drop"
    raise OptisimError(f"{ports[1]} has no peaks at the through port's dips: {remedy}")


def _rings(
    comb: Comb, length_um: float, add_drop: bool, has_drop: bool, coupled: str | None, gain_db: float | None
) -> dict[str, Ring]:
    """The rings that give this sweep, by what each assumes. The first is the chosen one."""
    sides = COUPLED[::-1] if coupled == "over" else COUPLED
    if not add_drop:
        return {f"all-pass, {side}-coupled": comb.all_pass(length_um, side == "over") for side in sides}
    gain = 10 ** ((gain_db or 0) / 10)
    ports = f"drop port at {gain_db:g} dB" if gain_db else "equal ports"
    unequal = {f"{ports}, {side}-coupled": comb.known_gain(length_um, side == "over", gain) for side in sides}
    # A ring cannot amplify, but noise may take a small loss just below zero.
    possible = has_drop and all(ring.loss_db_cm.value > -2 * ring.loss_db_cm.uncertainty for ring in unequal.values())
    if gain_db is None:
        return {"equal couplers": comb.equal_couplers(length_um), **(unequal if possible else {})}
    if not possible:
        raise OptisimError(f"at --drop-gain-db {gain_db:g} the ring gives out more light than it gets: check that gain")
    return unequal
