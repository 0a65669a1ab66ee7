"""Fitting one resonance of a ring, together with the envelope around it. In NumPy and float64.

With r the input coupler's pass amplitude and a all else that a round trip keeps, the through port is

    T = (dark·(1 − x)² + s) / ((1 − x)² + s)      s = 4x·sin²(φ/2)      x = r·a      dark = ((r − a) / (1 − x))²

and the drop port is proportional to 1 / ((1 − x)² + s). Both stay the same when r and a change places.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.ndimage import uniform_filter1d
from scipy.optimize import OptimizeResult, least_squares, minimize_scalar

MOST_POINTS = 1500
DARKEST = 0.02  # no point is trusted more than one at this share of the peak
# A resonance counts as split if that leaves under this share of the squared error. Halves that are under RESOLVED
# linewidths apart need stronger evidence, since ripple can mimic them.
SPLIT_GAIN, UNRESOLVED_GAIN, RESOLVED = 0.4, 0.15, 0.7
# The parameters: the centre and the splitting in guessed linewidths, log(−log x), `dark`, and then the envelopes.
CENTRE, WIDTH, DARK, SPLIT, DROP = 0, 1, 2, 3, 7


@dataclass(frozen=True)
class Resonance:
    """One fitted resonance. Powers are shares of the envelope, with a row for the through port and any drop port."""

    centre: float  # on the axis of 1/λ
    centre_variance: float
    shape: Float[np.ndarray, " 3"]  # log(−log x), `dark`, and the log of the drop port's peak
    variance: Float[np.ndarray, " 3"]
    split: float  # the distance between its halves, in linewidths; 0 if it has one dip
    sign: float  # of r − a, which only a split resonance tells; otherwise 0
    level: float  # the envelope at its centre
    axis: Float[np.ndarray, " points"]
    envelope: Float[np.ndarray, " points"]
    measured: Float[np.ndarray, "ports points"]
    fitted: Float[np.ndarray, "ports points"]

    @property
    def width_rad(self) -> float:
        """Its full width as a round-trip phase, over both halves if it is split."""
        return 2 * np.exp(self.shape[0]) * (1 + self.split)


def amplitudes(x: float, contrast: float) -> tuple[float, float]:
    """The r and a that have the product x and the signed `contrast` (r − a) / (1 − x)."""
    difference = contrast * (1 - x)
    total = np.sqrt(difference**2 + 4 * x)
    return (total + difference) / 2, (total - difference) / 2


def _ports(phase: np.ndarray, x: float, dark: float, split_rad: float, sign: float) -> tuple[np.ndarray, np.ndarray]:
    """The through power, and the drop power over its peak. Back-scatter gives two standing waves, whose fields add."""
    if not sign:
        s = 4 * x * np.sin(phase / 2) ** 2
        return (dark * (1 - x) ** 2 + s) / ((1 - x) ** 2 + s), (1 - x) ** 2 / ((1 - x) ** 2 + s)
    r, a = amplitudes(x, sign * np.sqrt(abs(dark)))
    half = np.exp(0.5j * (phase + np.array([[-0.5], [0.5]]) * split_rad))
    fields = np.array([r - a * half**2, (1 - x) * half]) / (1 - x * half**2)
    through, drop = np.abs(fields.mean(axis=1)) ** 2
    return through, drop


def fit_resonance(
    axis: Float[np.ndarray, " points"],
    powers: Float[np.ndarray, "ports points"],
    centre: float,
    width: float,
    fsr: float,
) -> Resonance | None:
    """Fit the resonance near `centre`, of about this full width. None if there are too few points on it.

    All three are on the rising `axis` of 1/λ. `powers` are linear, of the through port and perhaps the drop port.
    """
    reach = float(np.clip(4 * width, min(8 * width, fsr / 2), fsr))
    reach = max(reach, np.sort(np.abs(axis - centre))[:30][-1])
    near = np.flatnonzero(np.abs(axis - centre) <= reach)
    group = -(-len(near) // MOST_POINTS)
    axis, powers = _averaged(axis[near], group), _averaged(powers[:, near], group)
    scale = np.array([np.quantile(powers[0], 0.8), *powers[1:].max(axis=1)])[:, None]
    if len(axis) < 15 or scale.min() <= 0:
        return None
    window = _Window((axis - centre) / width, powers / scale, 2 * np.pi * width / fsr)
    best, sign = window.solve()
    p, (envelope, fitted) = best.x, window.model(best.x, sign)
    # Neighbouring windows share points where the finesse is low.
    variance = _variances(best, len(powers)) * max(1, 2 * reach / fsr)
    drop = (p[DROP] + np.log(scale[1, 0] / scale[0, 0]), variance[DROP]) if len(powers) > 1 else (0.0, 1.0)
    return Resonance(
        centre=centre + width * p[CENTRE],
        centre_variance=width**2 * variance[CENTRE],
        shape=np.array([p[WIDTH], abs(p[DARK]) if sign else p[DARK], drop[0]]),
        variance=np.array([variance[WIDTH], variance[DARK], drop[1]]),
        split=window.split(p) if sign else 0.0,
        sign=sign,
        level=scale[0, 0] * np.exp(p[4]),
        axis=axis,
        envelope=scale[0, 0] * envelope,
        measured=powers / (scale[0, 0] * envelope),
        fitted=fitted * scale / (scale[0, 0] * envelope),
    )


@dataclass(frozen=True)
class _Window:
    offset: np.ndarray  # from the guessed centre, in guessed linewidths
    powers: np.ndarray  # each port's, scaled to about 1
    width_rad: float  # the guessed linewidth as a round-trip phase

    def model(self, p: np.ndarray, sign: float) -> tuple[np.ndarray, np.ndarray]:
        """The envelope, a parabola in dB, and the ports. The drop port has its own gain, tilt and noise floor."""
        along, phase = self.offset / np.abs(self.offset).max(), (self.offset - p[CENTRE]) * self.width_rad
        through, drop = _ports(phase, np.exp(-np.exp(p[WIDTH])), p[DARK], p[SPLIT] * self.width_rad, sign)
        envelope = np.exp(p[4] + p[5] * along + p[6] * along**2)
        if len(self.powers) == 1:
            return envelope, envelope * through[None]
        return envelope, np.array([envelope * through, envelope * np.exp(p[DROP] + p[8] * along) * drop + p[9]])

    def split(self, p: np.ndarray) -> float:
        """In the fitted linewidths."""
        return p[SPLIT] * self.width_rad / (2 * np.exp(p[WIDTH]))

    def fit(self, start: np.ndarray, sign: float, weights: np.ndarray) -> OptimizeResult:
        low = np.array([-12, -14, -0.2, 0, -5, -8, -8, -8, -3, -1.0])[: len(start)]
        high = np.array([12, 1, 1, 16, 5, 8, 8, 8, 3, 1.0])[: len(start)]

        def residuals(p: np.ndarray) -> np.ndarray:
            return (weights * (self.model(p, sign)[1] - self.powers)).ravel()

        start = np.clip(start, low + 1e-6, high - 1e-6)
        return least_squares(residuals, start, bounds=(low, high), ftol=1e-6, xtol=1e-7, max_nfev=40)

    def weights(self, p: np.ndarray, sign: float) -> np.ndarray:
        """One over each point's error: ripple and noise in proportion to the power, above the detector's own noise.

        The depth of a dip is in its few darkest points, which even weights would all but ignore.
        """
        rows = []
        for measured, fitted in zip(self.powers, self.model(p, sign)[1], strict=True):
            bright = fitted >= np.median(fitted[fitted >= fitted.max() / 4])
            relative = np.sqrt(np.mean((measured[bright] / fitted[bright] - 1) ** 2)) + 1e-9
            shape = np.hypot(fitted, max(DARKEST, _detector_noise(measured, fitted) / relative))
            rows.append(1 / (shape * (np.sqrt(np.mean(((measured - fitted) / shape) ** 2)) + 1e-9)))
        return np.array(rows)

    def split_guesses(self, single: OptimizeResult) -> tuple[np.ndarray, np.ndarray]:
        """A single dip may have covered both halves, or have taken one and left the other in its residuals."""
        both, one = single.x.copy(), single.x.copy()
        both[[WIDTH, DARK, SPLIT]] = both[WIDTH] - 0.5, 0.1, 1.2 * np.exp(both[WIDTH]) / self.width_rad
        other = self.offset[uniform_filter1d(single.fun[: len(self.offset)], 3).argmax()]
        one[[CENTRE, DARK, SPLIT]] = (one[CENTRE] + other) / 2, 0.1, abs(one[CENTRE] - other)
        return both, one

    def solve(self) -> tuple[OptimizeResult, float]:
        """The best fit, and the sign of r − a if the resonance is split, or else 0."""
        dark = np.clip(self.powers[0, np.abs(self.offset).argmin()], 0.01, 0.9)
        start = np.array([0, np.log(self.width_rad / 2), dark, 1, 0, 0, 0, *[0, 0, 0] * (len(self.powers) - 1)])
        even = np.ones_like(self.powers)
        best = single = self.fit(start, 0.0, even)
        chosen = 0.0
        # A misfit that is no larger than the noise from point to point leaves nothing for a second dip to explain.
        if np.mean(np.diff(single.fun) ** 2) / 2 < SPLIT_GAIN * np.mean(single.fun**2):
            for guess, sign in itertools.product(self.split_guesses(single), (1.0, -1.0)):
                found = self.fit(guess, sign, even)
                gain = SPLIT_GAIN if self.split(found.x) > RESOLVED else UNRESOLVED_GAIN
                if found.cost < min(best.cost, gain * single.cost):
                    best, chosen = found, sign
        for _ in range(2):
            best = self.fit(best.x, chosen, self.weights(best.x, chosen))
        return best, chosen


def ripple_near(
    axis: Float[np.ndarray, " points"], power: Float[np.ndarray, " points"], resonance: Resonance, fsr: float
) -> Float[np.ndarray, " points"]:
    """The factor by which reflections ripple the through port: the strongest sine wave on both sides of a resonance.

    It is 1 where there is no clear one, or where the resonances leave too little room between them to tell.
    """
    x, distance = np.exp(-np.exp(resonance.shape[0])), np.abs(axis - resonance.centre)
    width = resonance.width_rad / (2 * np.pi) * fsr
    reach = min(fsr - 2 * width, 60 * width)
    beside = (distance > 1.5 * width) & (distance < reach) & (power > 0)
    if fsr < 12 * width or beside.sum() < 40:
        return np.ones_like(axis)
    along = (axis[beside] - resonance.centre) / reach
    split_rad = -2 * np.log(x) * resonance.split
    ring = _ports(2 * np.pi * along * reach / fsr, x, max(0, resonance.shape[1]), split_rad, resonance.sign)[0]
    group = -(-len(along) // MOST_POINTS)
    along, logs = _averaged(along, group), _averaged(np.log(power[beside] / ring), group)
    # A smooth envelope, and the resonance's own tails in case its first fit was off.
    smooth = np.linalg.qr(np.column_stack([np.polynomial.legendre.legvander(along, 4), along**-2.0]))[0]
    rest = logs - smooth @ (smooth.T @ logs)

    def fitted(rate: float) -> tuple[float, np.ndarray]:
        waves = np.column_stack([np.cos(rate * along), np.sin(rate * along)])
        waves -= smooth @ (smooth.T @ waves)
        sizes = np.linalg.lstsq(waves, rest)[0]
        return np.sum((rest - waves @ sizes) ** 2), sizes

    # Faster ripple than this averages out over a linewidth, and slower is part of the envelope.
    rates = np.arange(2.5 * np.pi, min(4 * np.pi * reach / width, len(along) / 2), 1.0)
    strongest = rates[np.abs(np.exp(1j * np.outer(rates, along)) @ rest).argmax()]
    rate = minimize_scalar(lambda rate: fitted(rate)[0], bounds=(strongest - 1, strongest + 1)).x
    left_over, (cosine, sine) = fitted(rate)
    if left_over >= max(0.7, 1 - 100 / len(rest)) * np.sum(rest**2) or np.hypot(cosine, sine) > 0.5:
        return np.ones_like(axis)
    turn = rate * (axis - resonance.centre) / reach
    return np.exp(cosine * np.cos(turn) + sine * np.sin(turn))


def _averaged(values: np.ndarray, group: int) -> np.ndarray:
    """The means of so many neighbours at a time, along the last axis."""
    whole = values.shape[-1] // group * group
    return values[..., :whole].reshape(*values.shape[:-1], -1, group).mean(axis=-1)


def _detector_noise(measured: np.ndarray, fitted: np.ndarray) -> float:
    """The part of the noise from point to point that does not grow with the power, by maximum likelihood."""
    jitter, power = np.diff(measured - fitted, 2) ** 2 / 6, np.convolve(fitted**2, [1 / 6, 4 / 6, 1 / 6], "valid")
    knees = np.logspace(-2, 1, 13)
    shapes = power + knees[:, None] ** 2
    scales = np.mean(jitter / shapes, axis=1) + 1e-30
    best = np.argmin(np.log(scales) + np.log(shapes).mean(axis=1))
    # A laser's jitter adds noise on the flanks alone. The detector's is everywhere, so the quietest part bounds it.
    quietest = min(part.mean() for part in np.array_split(jitter, max(1, min(8, len(jitter) // 20))))
    return float(np.sqrt(min(scales[best] * knees[best] ** 2, quietest)))


def _variances(fit: OptimizeResult, ports: int) -> np.ndarray:
    """How much each parameter would move if the residuals were shifted along the window. That counts ripple too."""
    influence = np.linalg.pinv(fit.jac, rcond=1e-10).reshape(len(fit.x), ports, -1)
    residuals = fit.fun.reshape(ports, -1)
    moved = np.fft.irfft(np.fft.rfft(influence).conj() * np.fft.rfft(residuals), residuals.shape[1]).sum(axis=1)
    return np.mean(moved**2, axis=1) * len(fit.fun) / (len(fit.fun) - len(fit.x)) + 1e-18
