"""Checking stacks of images, and bringing them to a device's size and colours."""

import math
from functools import lru_cache

import numpy as np

from optisim.data.scale import usual_scale
from optisim.errors import OptisimError, ShapeError

# Large stacks and pictures are converted in pieces of about this many values.
PIECE = 2**23


def checked_images(images: np.ndarray, where: str) -> np.ndarray:
    """Images as (examples, height, width, channels). Flat rows are square images, row by row."""
    if images.dtype.kind not in "biuf":
        raise OptisimError(f"{where}: intensities must be real numbers, not {images.dtype}")
    if images.ndim == 2:
        if (side := math.isqrt(images.shape[1])) ** 2 != images.shape[1]:
            raise ShapeError(
                f"{where}: rows of {images.shape[1]:,} values are no square grey images, so their shape is not known: "
                "save them as (examples, height, width)"
            )
        images = images.reshape(len(images), side, side)
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[3] > 4 and images.shape[1] in (1, 3):
        images = np.moveaxis(images, 1, 3)
    if images.ndim != 4 or images.shape[3] not in (1, 3, 4):
        raise ShapeError(
            f"{where}: images must have shape (examples, height, width), with 1, 3 or 4 channels "
            f"after it if any, not {images.shape}"
        )
    if not images.size:
        raise OptisimError(f"{where} holds no images")
    if images.dtype.kind in "if":
        lowest = images.min()
        if not np.isfinite(images.max()) or not np.isfinite(lowest):
            raise OptisimError(f"{where}: the images hold NaN or infinite intensities")
        if lowest < 0:
            raise ShapeError(f"{where}: the images hold negative intensities (down to {lowest:g})")
    return images


def checked_vectors(inputs: np.ndarray, where: str) -> np.ndarray:
    """Inputs that are no images, as (examples, ...)."""
    if inputs.dtype.kind not in "biuf" or not inputs.size or not np.isfinite(inputs).all():
        raise OptisimError(f"{where}: the inputs must be real numbers, with no NaN or infinity")
    return inputs[:, None] if inputs.ndim == 1 else inputs


def fit_images(images: np.ndarray, shape: tuple[int, int, int], scale: float = 1.0, piece: int = PIECE) -> np.ndarray:
    """Checked images divided by `scale` and held to 1, as float32 of the given shape. Transparency is dark."""
    (count, height, width, channels), size = images.shape, shape[:2]
    opaque = 1.0
    if channels == 4:
        top = float(images[..., 3].max())
        opaque = 255.0 if images.dtype == np.uint8 and top > 1 else max(1.0, usual_scale(top))

    def light(values: np.ndarray) -> np.ndarray:
        lit = np.minimum(values[..., :3].astype(np.float32) / np.float32(scale), 1)
        if channels == 4:
            lit *= values[..., 3:].astype(np.float32) / np.float32(opaque)
        if lit.shape[3] <= shape[2]:
            return lit
        red, green, blue = np.split(lit, 3, axis=3)
        # Rec. 601 luma, arranged so that a grey pixel keeps its exact value.
        return green + np.float32(0.299) * (red - green) + np.float32(0.114) * (blue - green)

    def fitted(some: np.ndarray) -> np.ndarray:
        if (height, width) == size:
            return light(some)
        rows = max(1, piece // some[:, 0].size)
        strips = (resized(light(some[:, top : top + rows]), size, top, height) for top in range(0, height, rows))
        return np.minimum(sum(strips), 1)

    result, step = np.empty((count, *shape), np.float32), max(1, piece // images[0].size)
    for start in range(0, count, step):
        result[start : start + step] = fitted(images[start : start + step])
    return result


def resized(images: np.ndarray, size: tuple[int, int], top: int = 0, height: int = 0) -> np.ndarray:
    """The images at another size. If they are the rows from `top` of taller ones, their share of the result."""
    rows = _resampling(height or images.shape[1], size[0])[:, top : top + images.shape[1]]
    return np.einsum("yh,bhwc,xw->byxc", rows, images, _resampling(images.shape[2], size[1]), optimize=True)


@lru_cache(maxsize=64)
def _resampling(old: int, new: int) -> np.ndarray:
    """Each new pixel is the mean over its own area, as a source of another pitch would show the same light."""
    edges = np.linspace(0, old, new + 1)[:, None]
    overlap = np.minimum(edges[1:], np.arange(old) + 1) - np.maximum(edges[:-1], np.arange(old))
    return (np.maximum(overlap, 0) * new / old).astype(np.float32)
