"""Coarse searches that put a surrogate near enough to its rig for gradient descent to finish."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import scipy  # which loads its slow signal module only when that is used
from scipy.ndimage import gaussian_filter, median_filter

ORIENTATIONS = range(8)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Mounting:
    """The orientation of the camera and of each panel. They are compiled in."""

    camera: int = 0
    panels: tuple[int, ...] = ()


def oriented(maps: Any, orientation: int) -> Any:
    """Square maps flipped in y, flipped in x and transposed, as the three bits of the orientation say."""
    maps = maps[..., ::-1, :] if orientation & 1 else maps
    maps = maps[..., ::-1] if orientation & 2 else maps
    return maps.swapaxes(-1, -2) if orientation & 4 else maps


def fine_detail(maps: np.ndarray) -> np.ndarray:
    """What differs between settings, with the broad blur of back-projection taken out."""
    varying = maps - maps.mean(axis=0)
    return varying - gaussian_filter(varying, (0, 0, 2.5, 2.5))


def best_shift(commanded: np.ndarray, seen: np.ndarray) -> tuple[float, np.ndarray]:
    """The peak of the correlation over the last two axes, and its (y, x) to a fraction of a cell."""
    reach = commanded.shape[-1] // 4
    padded = np.pad(seen, [(0, 0)] * (seen.ndim - 2) + [(reach + 1, reach + 1)] * 2)
    score = scipy.signal.correlate(padded, commanded, mode="valid", method="fft").reshape(2 * reach + 3, -1)
    y, x = np.add(np.unravel_index(score[1:-1, 1:-1].argmax(), (2 * reach + 1,) * 2), 1)
    lines = score[y - 1 : y + 2, x], score[y, x - 1 : x + 2]
    fraction = [np.clip((c - a) / (2 * (2 * b - a - c) + 1e-30), -0.5, 0.5) for a, b, c in lines]
    return float(score[y, x]), np.array([y, x]) + fraction - reach - 1


def bad_pixels(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of the camera's pixels respond at all, and the level that each stuck or hot one adds."""
    spread, darkest = frames.std(axis=0), np.quantile(frames, 0.05, axis=0)
    live = spread > 0.02 * np.median(spread)
    excess = darkest - median_filter(darkest, 5, axes=(0, 1))
    hot = np.where(live, excess * (excess > 0.3 * frames.mean()), frames.mean(axis=0))
    return live.astype(np.float32), hot.astype(np.float32)
