"""A ring's couplings, loss and group index, from the resonances of a sweep. In NumPy and float64."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import stats
from scipy.ndimage import uniform_filter1d

from optisim.physics.dips import Dips
from optisim.physics.lineshape import Resonance, amplitudes, fit_resonance, ripple_near

MOST_RESONANCES = 16
FAINTEST = 0.1  # of the brightest resonance's envelope; the noise floor fills fainter dips


class Estimate(NamedTuple):
    """A value and its standard uncertainty. Twice that covers the truth about 95 times in 100."""

    value: float
    uncertainty: float


class Ring(NamedTuple):
    """One ring that would give the sweep: its power couplings, and its propagation loss."""

    coupling_in: Estimate
    coupling_drop: Estimate
    loss_db_cm: Estimate


@dataclass(frozen=True)
class Comb:
    """What a sweep tells without assumptions, at the resonance in the middle of its bright part."""

    resonances: list[Resonance]
    center_wavelength_um: float
    group_length_um: Estimate  # the circumference times the group index
    shape: Float[np.ndarray, " 3"]  # as a `Resonance` has it
    uncertainty: Float[np.ndarray, " 3"]

    @property
    def fsr_um(self) -> float:
        return self.center_wavelength_um**2 / self.group_length_um.value

    @property
    def finesse(self) -> float:
        x = np.exp(-np.exp(self.shape[0]))
        return float(np.pi * np.sqrt(x) / (1 - x))

    @property
    def points_per_linewidth(self) -> float:
        step = np.median([np.diff(each.axis)[np.abs(each.axis[1:] - each.centre).argmin()] for each in self.resonances])
        return float(1 / (self.group_length_um.value * self.finesse * step))

    def all_pass(self, length_um: float, over: bool) -> Ring:
        """The ring with one bus, whose coupling is below its loss or `over` it."""
        return self._ring(length_um, over, lambda r, a, _: (0.0, a))

    def equal_couplers(self, length_um: float) -> Ring:
        """The add-drop ring whose two couplers are the same. There is only one, since then a = rα is below r."""
        return self._ring(length_um, False, lambda r, a, _: (1 - r**2, a / r))

    def known_gain(self, length_um: float, over: bool, gain: float) -> Ring:
        """The add-drop ring whose drop port was measured with `gain` times the through port's efficiency."""

        def rest(r: float, a: float, peak: float) -> tuple[float, float]:
            # The peak is K₁K₂α / (1 − x)², and K₂α = α − a²/α.
            dropped = peak / gain * (1 - r * a) ** 2 / (1 - r**2)
            alpha = (dropped + np.sqrt(dropped**2 + 4 * a**2)) / 2
            return 1 - (a / alpha) ** 2, alpha

        return self._ring(length_um, over, rest)

    def drop_gain(self, ring: Ring, length_um: float) -> float:
        """The drop port's efficiency over the through port's, if this is the ring."""
        alpha, x = 10 ** (-ring.loss_db_cm.value * length_um * 1e-4 / 20), np.exp(-np.exp(self.shape[0]))
        return float(np.exp(self.shape[2]) * (1 - x) ** 2 / (ring.coupling_in.value * ring.coupling_drop.value * alpha))

    def _ring(self, length_um: float, over: bool, rest: Callable[..., tuple[float, float]]) -> Ring:
        """`rest` gives the drop coupling and α from r, a and the drop port's peak."""

        def values(shape: np.ndarray) -> np.ndarray:
            r, a = amplitudes(np.exp(-np.exp(shape[0])), np.sqrt(np.clip(shape[1], 0, 1)) * (-1 if over else 1))
            coupling_drop, alpha = rest(r, a, np.exp(shape[2]))
            return np.array([1 - r**2, coupling_drop, -20 * np.log10(alpha) / (length_um * 1e-4)])

        # Steps of two uncertainties each way, since a dip's depth is far from linear near critical coupling.
        middle, steps = values(self.shape), 2 * np.diag(self.uncertainty)
        moved = np.abs([[values(self.shape + side * step) - middle for side in (-1, 1)] for step in steps])
        uncertainty = np.linalg.norm(moved.max(axis=1), axis=0) / 2
        return Ring(*map(Estimate, middle.tolist(), uncertainty.tolist()))


def fit_comb(
    axis: Float[np.ndarray, " points"], powers: Float[np.ndarray, "ports points"], dips: Dips, fsr: float
) -> Comb | None:
    """Fit the bright resonances one by one, and pool them. None if none can be fitted.

    Args:
      axis: 1/λ in inverse micrometres, rising.
      powers: the linear power at the through port, and at the drop port if it was measured.
      dips: from `find_dips`.
      fsr: about their spacing on the axis. For a lone dip it is taken as exact.
    """
    bright = np.flatnonzero(dips.level >= min(FAINTEST * dips.level.max(), np.sort(dips.level)[-2:][0]))
    bright = bright[np.unique(np.linspace(0, len(bright) - 1, MOST_RESONANCES).round().astype(int))]
    found: dict[int, Resonance] = {}
    for index, order in zip(dips.index[bright], dips.order[bright], strict=True):
        width = min(fsr / 3, np.ptp(axis.take([index - dips.samples, index + dips.samples], mode="clip")))
        if resonance := _refined(axis, powers, axis[index], width, fsr):
            found[order] = resonance
    if not found:
        return None
    # Another mode or a glitch can spoil one resonance.
    misfit = {order: np.std(each.measured[0] - each.fitted[0]) for order, each in found.items()}
    worst = max(0.01, 4 * np.median(list(misfit.values())))
    found = {order: each for order, each in found.items() if misfit[order] <= worst}
    order, resonances = np.array(list(found)), list(found.values())
    level, centre, centre_variance, shape, variance = (
        np.array([getattr(each, name) for each in resonances])
        for name in ("level", "centre", "centre_variance", "shape", "variance")
    )
    order = order - order[np.abs(order - np.average(order, weights=level)).argmin()]
    position, spacing = Estimate(centre[0], 0.0), Estimate(fsr, 0.0)
    if len(order) > 1:
        position, spacing, *_ = _pooled(centre, centre_variance, [order, *[order**2] * (len(order) > 4)])
    elif len(dips.index) > 1:
        spacing = Estimate(fsr, width / np.ptp(dips.order))
    shape[:, 0] += np.log(fsr / spacing.value)  # the widths were fitted as shares of the rough spacing
    # Couplings change with wavelength, and a noise floor fills a dip in inverse proportion to its envelope.
    trend = [order] * (len(order) > 3)
    pooled = [_pooled(shape[:, i], variance[:, i], trend)[0] for i in range(3)]
    if len(order) > 4 and level.max() > 2 * level.min():
        dark, *_, floor = _pooled(shape[:, 1], variance[:, 1], [*trend, level.max() / level])
        highest_floor = 3 * uniform_filter1d(powers[0], 5).min() / level.max()  # no reading is far below it
        pooled[1] = dark if 2 * floor.uncertainty < floor.value < highest_floor else pooled[1]
    length = Estimate(1 / spacing.value, spacing.uncertainty / spacing.value**2)
    return Comb(resonances, 1 / position.value, length, *np.transpose(pooled))


def _refined(axis: np.ndarray, powers: np.ndarray, centre: float, width: float, fsr: float) -> Resonance | None:
    """A first fit finds the linewidth. That sets the window of the second, which is made without the ripple."""
    if not (first := fit_resonance(axis, powers, centre, width, fsr)):
        return None
    ripple = ripple_near(axis, powers[0], first, fsr)
    width = min(fsr / 3, first.width_rad / (2 * np.pi) * fsr)
    second = fit_resonance(axis, np.vstack([powers[0] / ripple, powers[1:]]), first.centre, width, fsr)
    if not second or not second.axis[0] < second.centre < second.axis[-1]:
        return None
    return replace(second, envelope=second.envelope * np.interp(second.axis, axis, ripple))


def _pooled(values: np.ndarray, variance: np.ndarray, terms: list[np.ndarray]) -> list[Estimate]:
    """A constant and the terms' coefficients, by weighted least squares.

    Resonances differ by more than their own errors, through ripple and back-scatter. That excess is added to each one's
    variance (DerSimonian and Laird), and Student's t widens an uncertainty that rests on few of them.
    """
    design = np.column_stack([np.ones(len(values)), *terms])
    spare = len(values) - design.shape[1]

    def solved(variance: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        influence = np.linalg.pinv(design / np.sqrt(variance)[:, None]) / np.sqrt(variance)
        return influence @ values, influence, np.sum((values - design @ influence @ values) ** 2 / variance)

    variance = np.maximum(variance, np.median(variance) / 2)  # no resonance decides alone by a lucky small error
    coefficients, influence, misfit = solved(variance)
    excess = 0.0
    if misfit > spare > 0:
        excess = (misfit - spare) / np.sum((1 - np.diag(design @ influence)) / variance)
        coefficients, influence, _ = solved(variance + excess)
    widened = (stats.t.ppf(0.975, max(spare, 2)) / 2) ** 2
    uncertainty = np.sqrt(influence**2 @ (variance + excess * widened))
    return list(map(Estimate, coefficients.tolist(), uncertainty.tolist()))
