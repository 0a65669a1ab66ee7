"""Images with depth maps: the RGB-D Object Dataset's layout, pairs in an `.npz`, and synthetic scenes.

Depths keep their own unit. Zero means missing.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from optisim.data.dataset import Split
from optisim.data.folders import picture_stack, unused_names
from optisim.data.images import resized
from optisim.data.names import other_words, part_named
from optisim.data.pictures import read_picture
from optisim.data.raw import RawData, Stack
from optisim.errors import OptisimError

SYNTHETIC_DEPTH = "synthetic-depth"
COLOUR, DEPTH = "_crop.png", "_depthcrop.png"


def with_depths_fitted(raw: RawData, side: int) -> RawData:
    """The data with its depth maps resized to `side` pixels a side."""

    def fitted(stack: Stack) -> Stack:
        return stack._replace(targets=_fit_depth(stack.targets, side, stack.name))

    return replace(raw, parts={name: list(map(fitted, stacks)) for name, stacks in raw.parts.items()})


def _fit_depth(depth: np.ndarray, side: int, where: object) -> np.ndarray:
    """Resize by averaging the known depths alone, so that holes do not pull their neighbours nearer."""
    depth = depth[..., None] if depth.ndim == 3 else depth
    if depth.ndim != 4 or depth.shape[3] != 1 or depth.dtype.kind not in "iuf":
        raise OptisimError(f"{where}: depth maps must be numbers of shape (examples, height, width), not {depth.shape}")
    if not np.isfinite(depth).all() or depth.min() < 0:
        raise OptisimError(f"{where}: depths hold NaN or negative values; mark missing ones with zero")
    total, known = (resized(part.astype(np.float32), (side, side))[..., 0] for part in (depth, depth > 0))
    return np.where(known >= 0.25, total / np.maximum(known, 0.25), 0).astype(np.float32)


def read_depth_folder(folder: Path, files: Sequence[Path], side: int, format_1: bool) -> RawData:
    """Pairs of colour pictures and 16-bit depth maps, in the RGB-D Object Dataset's layout."""
    by_name, raw, used = {str(file).lower(): file for file in files}, RawData(str(folder), {}), set()
    for name, picture in by_name.items():
        if not name.endswith(COLOUR):
            continue
        if (path := by_name.get(name.removesuffix(COLOUR) + DEPTH)) is None:
            raise OptisimError(f"{picture} has no matching {DEPTH}")
        if (depth := read_picture(path)).dtype.itemsize == 1 or depth.shape[3] > 1:
            raise OptisimError(f"{path} must be a 16-bit grey PNG")
        top = picture.relative_to(folder).parts[0]
        part = "" if other_words(top) else part_named(top)
        stack = picture_stack(picture, _fit_depth(depth, side, path), format_1)
        raw.parts.setdefault(part or "train", []).append(stack)
        used |= {picture, path}
    raw.unused.extend(unused_names(folder, files, used))
    return raw


def read_synthetic_scenes() -> RawData:
    """The built-in depth data set: 5,000 synthetic scenes to train on and 500 to test."""
    scenes = {"train": synthetic_scenes(5000, seed=0), "test": synthetic_scenes(500, seed=1)}
    parts = {name: [Stack(SYNTHETIC_DEPTH, partial(np.asarray, x), depth)] for name, (x, depth) in scenes.items()}
    return RawData(SYNTHETIC_DEPTH, parts)


def synthetic_scenes(count: int, seed: int, side: int = 32) -> Split:
    """A coloured ball before a tilted wall, lit from the camera, with depths in metres and 2% missing."""
    rng = np.random.default_rng(seed)

    def uniform(low: float, high: float) -> np.ndarray:
        return rng.uniform(low, high, (count, 1, 1))

    y, x = np.meshgrid(*[np.linspace(-1, 1, side)] * 2, indexing="ij")
    wall = uniform(1.2, 1.6) + uniform(-0.2, 0.2) * x + uniform(-0.2, 0.2) * y
    distance = uniform(0.6, 0.9)
    from_centre_squared = (x - uniform(-0.5, 0.5)) ** 2 + (y - uniform(-0.5, 0.5)) ** 2
    facing = np.sqrt(np.maximum(0, 1 - from_centre_squared * (distance / 0.4) ** 2))
    ball = facing > 0
    depth = np.where(ball, distance - 0.1 * facing, wall)
    colour = np.where(ball[..., None], rng.uniform(0.5, 1, (count, 1, 1, 3)), rng.uniform(0.4, 0.6, (count, 1, 1, 3)))
    light = np.where(ball, 0.6 + 0.4 * facing, 1) * 0.5 / depth
    images = np.clip(colour * light[..., None] + 0.005 * rng.normal(size=colour.shape), 0, 1)
    return Split(images.astype(np.float32), (depth * (rng.random(depth.shape) > 0.02)).astype(np.float32))
