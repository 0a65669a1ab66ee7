"""Finding a ring's resonances in a sweep: the dips that form an even comb, under any envelope. In NumPy."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy.ndimage import median_filter, uniform_filter1d
from scipy.signal import find_peaks

SIGNIFICANT = 6.0  # standard deviations of the noise
OFF_THE_COMB = 0.08  # of the spacing
MOST_MISSING = 2  # in a row


@dataclass(frozen=True)
class Dips:
    """Resonances along an axis of 1/λ, in which they are evenly spaced."""

    index: Int[np.ndarray, " dips"]  # of the sample at each one
    order: Int[np.ndarray, " dips"]  # which rises by 1 from one resonance to the next
    level: Float[np.ndarray, " dips"]  # the power beside each
    depth: float  # the typical share of that power which is missing
    samples: int  # about half their width


def find_dips(axis: Float[np.ndarray, " points"], power: Float[np.ndarray, " points"]) -> Dips | None:
    """The deepest comb of dips of any width, or a lone dip, in linear powers along a rising axis."""
    noise, combs = _noise(power), []
    power = median_filter(power, 3, mode="mirror")  # a single low reading is a glitch
    for samples in (2**k for k in range(int(np.log2(max(1, len(power) / 8))) + 1)):
        smooth = uniform_filter1d(power, samples, mode="nearest")
        index, depth, level = _candidates(smooth, noise / np.sqrt(samples), samples)
        if not len(index):
            continue
        members, order = _comb(axis[index], depth)
        if _are_dips(smooth, index[members], order, 8 * samples):
            combs.append(Dips(index[members], order, level[members], float(np.median(depth[members])), samples))
    # A valley of the envelope may be deep too, but it is alone.
    return max(combs, key=lambda dips: dips.depth * min(len(dips.index), 4), default=None)


def height_at(power: Float[np.ndarray, " points"], dips: Dips) -> float:
    """How far another port's power rises at the dips. It is 0 unless that is clear of its noise."""
    smooth, reach = uniform_filter1d(power, dips.samples, mode="nearest"), 2 * dips.samples
    index = dips.index[np.argsort(dips.level)[-3:]]
    rise = smooth[index] - (smooth.take(index - reach, mode="clip") + smooth.take(index + reach, mode="clip")) / 2
    clear = (rise > 3 * _noise(power)[index] / np.sqrt(dips.samples)) & (rise > 0.1 * smooth[index])
    return float(np.median(rise * clear))


def _noise(power: np.ndarray) -> np.ndarray:
    """The standard deviation of each sample, from the second differences near it."""
    second = np.abs(np.pad(np.diff(power, 2), 1, "edge")) / np.sqrt(6)
    typical = uniform_filter1d(second, 5)  # a median alone is 0 where readings come in coarse steps
    return 1.25 * median_filter(typical, min(201, len(power)), mode="mirror") + 1e-9 * np.abs(power).max()


def _candidates(smooth: np.ndarray, noise: np.ndarray, samples: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The index, depth and level of the places that are clearly below both their sides, without the shallow ones."""
    reach = 2 * samples
    left, middle, right = (
        np.maximum(part, 0) for part in (smooth[: -2 * reach], smooth[reach:-reach], smooth[2 * reach :])
    )
    level, noise = np.sqrt(left * right), noise[reach:-reach]
    depth = 1 - middle / np.maximum(level, 1e-300)
    clear = (level - middle > 1.25 * SIGNIFICANT * noise) & (np.minimum(left, right) > middle + 3 * noise)
    index = find_peaks(np.where(clear, depth, 0), distance=reach + 1)[0]
    if len(index):
        index = index[depth[index] > 0.4 * np.median(np.sort(depth[index])[-3:])]
    return index + reach, depth[index], level[index]


def _comb(position: np.ndarray, depth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which positions form the longest even comb through one of the deepest, and their orders."""
    anchors = np.argsort(-depth)[:3].tolist()
    combs = [
        (_walk(position, anchor, abs(position[other] - position[anchor])), abs(position[other] - position[anchor]))
        for anchor in anchors
        for other in range(max(0, anchor - 3), min(len(position), anchor + 4))
        if other != anchor
    ]

    def merit(comb: tuple[dict[int, int], float]) -> tuple[float, float]:
        members, spacing = comb  # a tie goes to the wider spacing, since the halves of a split resonance are close
        return len(members) - 0.6 * (max(members) - min(members) + 1 - len(members)), spacing

    members = max(combs, key=merit)[0] if combs else {0: anchors[0]}
    return np.array([members[order] for order in sorted(members)]), np.array(sorted(members))


def _walk(position: np.ndarray, anchor: int, spacing: float) -> dict[int, int]:
    """The index of the position at each order, going both ways from the anchor. The spacing follows dispersion."""
    members = {0: anchor}
    for direction in (1, -1):
        last, order, step = 0, direction, spacing
        while abs(order - last) <= MOST_MISSING + 1:
            miss = np.abs(position - position[members[last]] - (order - last) * step)
            if miss[nearest := int(miss.argmin())] < OFF_THE_COMB * step:
                step += 0.3 * ((position[nearest] - position[members[last]]) / (order - last) - step)
                members[order], last = nearest, order
            order += direction
    return members


def _are_dips(smooth: np.ndarray, index: np.ndarray, order: np.ndarray, reach: int) -> bool:
    """Whether the power is mostly high within `reach` of each. Between a drop port's peaks it is mostly low."""
    if len(index) > 1:
        reach = min(reach, max(2, int(np.median(np.diff(index) / np.diff(order))) // 2))
    shares = []
    for at in index:
        away = np.arange(1, 1 + min(reach, at, len(smooth) - 1 - at))
        sides = np.sqrt(np.abs(smooth[at - away] * smooth[at + away]))  # in which the envelope's slope cancels
        shares.append((np.median(sides) - smooth[at]) / (sides.max() - smooth[at] + 1e-300))
    return bool(np.median(shares) > 0.4)
