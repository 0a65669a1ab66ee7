"""Which number stands for full light, and whether a background is dark or lit."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from optisim.errors import OptisimError

# Values that are this many times apart are taken not to share a scale.
APART = 8
FEWEST_TO_JUDGE = 20


class Levels(NamedTuple):
    """How bright each image of a stack is, in the numbers that it was saved in."""

    name: str
    number_type: str
    peak: np.ndarray
    paired_peak: np.ndarray  # the highest value that two neighbouring pixels both reach, which no hot pixel raises

    @classmethod
    def of(cls, name: str, images: np.ndarray) -> "Levels":
        light, size = images[..., :3], images.dtype.itemsize
        pairs = np.minimum(light[:, 1:], light[:, :-1]), np.minimum(light[:, :, 1:], light[:, :, :-1])
        peak, down, across = (part.max(axis=(1, 2, 3), initial=0).astype(float) for part in (light, *pairs))
        number_type = f"{8 * size}-bit" if images.dtype.kind == "u" and size <= 2 else "other"
        return cls(name, number_type, peak, np.maximum(down, across))


def usual_scale(peak: float) -> float:
    """1, 255 or 65,535 if the peak fills a quarter of that range, or else the peak itself."""
    return next((scale for scale in (1.0, 255.0, 65535.0) if scale / 4 < peak <= scale), peak or 1.0)


def training_scales(parts: Mapping[str, Sequence[Levels]], source: str) -> dict[str, float]:
    """One scale for each number type in a data set. Numbers that cannot share one are refused."""
    scales = {}
    for number_type in dict.fromkeys(stack.number_type for stacks in parts.values() for stack in stacks):
        alike = {name: [s for s in stacks if s.number_type == number_type] for name, stacks in parts.items()}
        stacks = [stack for stacks in alike.values() for stack in stacks]
        _refuse_outliers(stacks)
        peaks = {name: _highest(stacks)[0] for name, stacks in alike.items() if stacks}
        if max(peaks.values()) > APART * min(peaks.values()):
            found = ", and ".join(f"the {name} images reach {peak:g}" for name, peak in peaks.items())
            raise OptisimError(
                f"{source}: its parts are on different scales: {found}. Save them on one scale, or set full_scale"
            )
        scales[number_type] = usual_scale(max(peaks.values()))
    return scales


def _highest(stacks: Sequence[Levels]) -> tuple[float, float]:
    """The highest peak, and the highest paired peak."""
    return max(float(s.peak.max()) for s in stacks), max(float(s.paired_peak.max()) for s in stacks)


def _refuse_outliers(stacks: Sequence[Levels]) -> None:
    """Refuse a hot pixel, or a few frames on another scale, which would set the scale and make the rest dim."""
    peak, paired_peak = _highest(stacks)
    brightest = max(stacks, key=lambda stack: stack.peak.max())
    where = brightest.name + (f", image {brightest.peak.argmax() + 1:,}," if len(brightest.peak) > 1 else "")
    peaks = np.sort(np.concatenate([stack.peak for stack in stacks]))
    usual_peak = peaks[-2 - len(peaks) // 100] if len(peaks) >= FEWEST_TO_JUDGE else peak
    for rest, fault in ((paired_peak, "a hot pixel of"), (usual_peak, "outlying values up to")):
        if 0 < APART * rest < peak:
            raise OptisimError(
                f"{where} has {fault} {peak:g}, where the rest of the data reaches {rest:g}. Set full_scale to the "
                f"value that means full light: {usual_scale(rest):g} clips the outliers, and {peak:g} keeps them"
            )


def later_scale(stacks: Sequence[Levels], scales: Mapping[str, float], fixed: bool = False) -> float:
    """The scale of new images of one number type, for a device that was trained with `scales`.

    They keep the training's if they fit it, or if it was `fixed` by the user. Values up to 1 are intensities already.
    """
    (peak, paired_peak), number_type = _highest(stacks), stacks[0].number_type
    scale = scales.get(number_type) or next(iter(scales.values()))
    if peak <= 1 and (scale >= 2 or scale == 1):
        return 1.0
    peak = paired_peak if 0 < APART * paired_peak < peak else peak
    if number_type in scales and (fixed or peak <= 1.05 * scale):
        return scale
    if number_type == "8-bit" and not peak <= scale <= 255:
        return 255.0
    return scale if scale / 64 < peak <= scale else usual_scale(peak)


def backgrounds(images: np.ndarray) -> np.ndarray:
    """For each image, "dark" or "light" if its border is clearly at that end of its own range, or else nothing."""
    grey = images.mean(axis=3)
    border = np.concatenate([grey[:, 0], grey[:, -1], grey[:, :, 0], grey[:, :, -1]], axis=1)
    low, high = grey.min(axis=(1, 2)), grey.max(axis=(1, 2))
    dim, bright = (np.quantile(border, [0.75, 0.25], axis=1) - low) / np.maximum(high - low, 1e-30)
    return np.where(high - low <= 0.1 * high, "", np.where(dim < 0.25, "dark", np.where(bright > 0.6, "light", "")))


def common_background(images: np.ndarray) -> str:
    """The background of most of the images, if next to none has the other."""
    found = backgrounds(images[:: max(1, len(images) // 2000)])
    for usual, other in (("dark", "light"), ("light", "dark")):
        if np.mean(found == usual) > 0.7 and np.mean(found == other) <= 0.002:
            return usual
    return ""


def as_trained(images: np.ndarray, background: str, invert: bool | None, where: str) -> np.ndarray:
    """The images, inverted if asked. If nothing is asked, negatives of the training images are refused."""
    if invert is None and background:
        other = "light" if background == "dark" else "dark"
        if np.mean(backgrounds(images[:: max(1, len(images) // 2000)]) == other) > 0.5:
            raise OptisimError(
                f"{where} is {background} on a {other} background, and this run was trained on {other} on "
                f"{background}: pass --invert, or --no-invert to take it as it is"
            )
    return 1 - images if invert else images
