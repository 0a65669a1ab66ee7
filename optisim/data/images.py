"""Decoding pictures, and bringing them to a device's size and colours."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from optisim.errors import OptisimError, reading

# Pillow also opens formats such as EPS, by running another program on them.
FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "GIF", "WEBP", "PPM")
SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".gif", ".webp", ".pgm", ".ppm"}


def full_scale(peak: float, in_training: float = 0.0) -> float:
    """What stands for full intensity among numbers that do not say.

    It is the training data's scale if they fit that, else 1, 255 or 65,535 if they fill a quarter of it,
    else their peak.
    """
    if peak <= 1 and not 1 < in_training < 2:
        return 1.0
    if in_training / 64 < peak <= in_training:
        return in_training
    return next((scale for scale in (255.0, 65535.0) if scale / 4 < peak <= scale), max(1.0, float(peak)))


def open_image(path: str | Path) -> Image.Image:
    return Image.open(path, formats=FORMATS)


def read_image(path: str | Path) -> np.ndarray:
    """A picture's intensities in [0, 1], upright, of shape (height, width, 1 or 3). Transparency is dark."""
    with reading(path), open_image(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith(("I", "F")):
            grey = np.asarray(image, np.float32)[..., None]
            if not (np.isfinite(grey).all() and grey.min() >= 0):
                raise OptisimError(f"{path} holds NaN or negative intensities")
            sixteen_bit = image.mode.startswith("I;16") or (file.format == "PPM" and image.mode == "I")
            return grey / np.float32(65535 if sixteen_bit else full_scale(grey.max()))
        rgba = np.asarray(image.convert("RGBA"), np.float32) / np.float32(255)
    light = rgba[..., :3] * rgba[..., 3:]
    if not light.any() and np.ptp(rgba[..., 3]) > 0:
        raise OptisimError(f"{path} is black on transparent, and so emits no light: save it on a background")
    return light if np.ptp(light, axis=2).any() else light[..., :1]


def fit_images(images: np.ndarray, shape: tuple[int, int, int], scale: float = 1.0) -> np.ndarray:
    """A stack of (height, width, 1 or 3) images divided by `scale`, as float32 of the given shape."""
    images = images.astype(np.float32) / np.float32(scale)
    if images.shape[3] > shape[2]:
        red, green, blue = np.split(images, 3, axis=3)
        # Rec. 601 luma, arranged so that a grey pixel keeps its exact value.
        images = green + np.float32(0.299) * (red - green) + np.float32(0.114) * (blue - green)
    if images.shape[1:3] != shape[:2]:
        images = np.minimum(resized(images, shape[:2]), 1, order="C")
    return np.repeat(images, 3, axis=3) if images.shape[3] < shape[2] else images


def resized(images: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    rows, columns = (_resampling(*sizes) for sizes in zip(images.shape[1:3], size, strict=True))
    return np.einsum("yh,bhwc,xw->byxc", rows, images, columns, optimize=True)


@lru_cache(maxsize=64)
def _resampling(old: int, new: int) -> np.ndarray:
    """Each new pixel is the mean over its own area, as a source of another pitch would show the same light."""
    edges = np.linspace(0, old, new + 1)[:, None]
    overlap = np.minimum(edges[1:], np.arange(old) + 1) - np.maximum(edges[:-1], np.arange(old))
    return (np.maximum(overlap, 0) * new / old).astype(np.float32)
