"""How far frames are from a surrogate's predictions, or from those of an earlier time, beyond what noise explains."""

from typing import NamedTuple

import numpy as np


def noise_variance(repeated: np.ndarray) -> float:
    """The variance of a reading, from frames of one input."""
    return float(np.var(repeated, axis=0, ddof=1).mean())


def noise_at(frames: np.ndarray, dark: np.ndarray, lit: np.ndarray) -> float:
    """The variance of readings at the level of `frames`, between those of repeated `dark` and `lit` ones."""
    share = np.abs(frames - dark[0]).mean() / (np.abs(lit - dark[0]).mean() + 1e-30)
    return float(np.interp(share, [0, 1], [noise_variance(dark), noise_variance(lit)]))


def gain_onto(frames: np.ndarray, target: np.ndarray) -> float:
    """The factor that brings frames nearest a target."""
    return float(np.vdot(frames, target) / (np.vdot(frames, frames) + 1e-30))


def unexplained(predicted: np.ndarray, frames: np.ndarray, noise: float, *, any_brightness: bool) -> float:
    """The rms error over the rms variation between the frames: 0 is exact, and 1 no better than their mean.

    The variance `noise` is taken out of both. With `any_brightness`, a frame's overall level counts in neither.
    """
    predicted, frames = (np.reshape(array, (len(array), -1)).astype(float) for array in (predicted, frames))
    usual = np.broadcast_to(frames.mean(axis=0), frames.shape)
    if any_brightness and frames.shape[1] > 1:
        predicted, usual = (
            np.stack([gain_onto(one, frame) * one for one, frame in zip(array, frames, strict=True)])
            for array in (predicted, usual)
        )
    error, variation = (np.mean((array - frames) ** 2) - noise for array in (predicted, usual))
    return float(np.sqrt(max(error, 0) / max(variation, noise / 4, 1e-30)))


class Change(NamedTuple):
    """Between two captures of one repeated input.

    Attributes:
      brightness: the later one's over the earlier one's.
      pattern: the rms of what else changed, over the frame's own spread. It is 0 if noise could explain it.
    """

    brightness: float
    pattern: float


def change_between(earlier: np.ndarray, later: np.ndarray, *, any_brightness: bool) -> Change:
    """Each is two or more frames. Without `any_brightness`, a change of brightness counts in the pattern too."""
    before, after = earlier.mean(axis=0, dtype=float), later.mean(axis=0, dtype=float)
    brightness = float(after.sum() / before.sum()) if before.sum() else 1.0
    scale = brightness if any_brightness and before.size > 1 else 1.0
    noise = scale**2 * noise_variance(earlier) / len(earlier) + noise_variance(later) / len(later)
    moved = np.mean((after - scale * before) ** 2)
    # With few readings, the noise itself is known only roughly.
    is_real = moved > noise * (1.5 + 12 / np.sqrt(before.size))
    spread = after.std() if before.size > 2 else np.abs(after).mean()
    return Change(brightness, float(np.sqrt(moved - noise) / (spread + 1e-30)) if is_real else 0.0)
