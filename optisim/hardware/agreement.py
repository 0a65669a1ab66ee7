"""How far frames are from a surrogate's predictions, or from those of an earlier time, beyond what noise explains."""

from typing import NamedTuple

import numpy as np

# The changes of pattern that count as drift, and as a bench that has been moved.
DRIFTED, MOVED = 0.1, 0.2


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

    def exceeds(self, pattern: float) -> bool:
        return self.pattern >= pattern or not 0.8 < self.brightness < 1.25

    def __str__(self) -> str:
        return f"is {self.brightness:.0%} as bright, and its pattern has changed by {self.pattern:.0%}"


def change_between(earlier: np.ndarray, later: np.ndarray, *, any_brightness: bool) -> Change:
    """`later` is two or more frames. Without `any_brightness`, a change of brightness counts in the pattern too."""
    before, after = earlier.mean(axis=0, dtype=float), later.mean(axis=0, dtype=float)
    brightness = float(after.sum() / before.sum()) if before.sum() else 1.0
    scale = brightness if any_brightness and before.size > 1 else 1.0
    earlier_noise = scale**2 * noise_variance(earlier) if len(earlier) > 1 else noise_variance(later)
    noise = earlier_noise / len(earlier) + noise_variance(later) / len(later)
    moved = np.mean((after - scale * before) ** 2)
    # With few readings, the noise itself is known only roughly.
    is_real = moved > noise * (1.5 + 12 / np.sqrt(before.size))
    spread = after.std() if before.size > 2 else np.abs(after).mean()
    return Change(brightness, float(np.sqrt(moved - noise) / (spread + 1e-30)) if is_real else 0.0)


def first_lags(repeated: np.ndarray) -> bool:
    """Whether the first of three frames of one input differs from the others, as it does before a device settles."""
    apart, noise = (np.mean((one - repeated[2]) ** 2) for one in repeated[:2])
    return bool(apart > max(noise * (4 + 60 / np.sqrt(repeated[2].size)), DRIFTED**2 * repeated[2].var()))
