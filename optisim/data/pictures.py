"""Decoding picture files into the numbers that they hold."""

import warnings
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps, ImageSequence

from optisim.errors import OptisimError, reading
from optisim.memory import require_memory

# Pillow also opens formats such as EPS, by running another program on them.
FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "GIF", "WEBP", "PPM", "AVIF")
FORMAT_1_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".gif", ".webp", ".pgm", ".ppm"}
SUFFIXES = FORMAT_1_SUFFIXES | {".jfif", ".jpe", ".pjpeg", ".avif", ".pbm", ".pnm", ".dib"}
# A JPEG of more pixels is decoded at an eighth of its size.
LARGE_JPEG = 2**25
# For each EXIF orientation: whether rows and columns swap, and the axes of (pages, rows, columns) that then flip.
UPRIGHT = {2: (0, (2,)), 3: (0, (1, 2)), 4: (0, (1,)), 5: (1, ()), 6: (1, (2,)), 7: (1, (1, 2)), 8: (1, (1,))}


def read_picture(path: str | Path, *, format_1: bool = False) -> np.ndarray:
    """A file's pages as (pages, height, width, channels), upright and in its own number type.

    There are 1 or 3 channels, or 4 with opacity. With `format_1` the file is read as runs of that format had it read:
    its first page, by Pillow alone.
    """
    with reading(path), Path(path).open("rb") as file:
        start = file.read(25)
        file.seek(0)
        if start[:2] in (b"II", b"MM") and not format_1:
            pages = _tiff_pages(Path(path))
        elif start.startswith(b"\x89PNG") and start[24:] == b"\x10" and not format_1:
            pages = np.atleast_3d(imagecodecs.png_decode(file.read()))[None]  # Pillow drops 16-bit colour to 8 bits
        else:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                pages = _pillow_pages(Image.open(file, formats=FORMATS), format_1)
    return _plainest(pages, path)


def _pillow_pages(image: Image.Image, first_only: bool) -> np.ndarray:
    if (image.format, image.mode) == ("PPM", "RGB") and not first_only and _ppm_maximum(image) > 255:
        raise ValueError("a colour PPM of over 8 bits would lose the rest: save it as PNG or TIFF")
    if image.width * image.height > LARGE_JPEG:
        image.draft(None, (image.width // 8, image.height // 8))
    # A camera's JPEG can carry previews as further frames.
    frames = [image] if first_only or image.format == "MPO" else ImageSequence.Iterator(image)
    pages = []
    for frame in frames:
        frame = ImageOps.exif_transpose(frame) if ExifTags.Base.Orientation in frame.getexif() else frame
        if not frame.mode.startswith(("I", "F")) and (frame.has_transparency_data or frame.mode not in ("L", "RGB")):
            frame = frame.convert("RGBA")
        dtype = np.uint16 if (image.format, frame.mode) == ("PPM", "I") else None
        pages.append(np.atleast_3d(np.asarray(frame, dtype)))
    channels = max(page.shape[2] for page in pages)  # an animation's first frame can differ from the rest
    return pages[0][None] if len(pages) == 1 else np.stack([_with_channels(page, channels) for page in pages])


def _ppm_maximum(image: Any) -> int:
    codec, _, _, arguments = image.tile[0]
    return arguments[-1] if codec.startswith("ppm") else 255


def _with_channels(page: np.ndarray, channels: int) -> np.ndarray:
    if page.shape[2] == channels:
        return page
    return np.asarray(Image.fromarray(page.squeeze()).convert("RGB" if channels == 3 else "RGBA"))


def _tiff_pages(path: Path) -> np.ndarray:
    with tifffile.TiffFile(path) as file:
        first = file.series[0].keyframe
        kind = tifffile.PHOTOMETRIC(first.photometric).name
        # ImageJ's palette only colours the display of its counts.
        if kind in ("SEPARATED", "CIELAB") or (kind == "PALETTE" and not file.is_imagej):
            return _pillow_pages(Image.open(path, formats=["TIFF"]), False)
        series = [one for one in file.series if not one.keyframe.is_reduced] or file.series
        if len({(one.keyframe.shape, one.dtype) for one in series}) > 1:
            raise OptisimError(f"{path} has pages of different sizes or types: save them as separate files")
        require_memory(3.0 * sum(one.nbytes for one in series), f"the picture {path}", "save smaller stacks")
        stacks = [_with_samples_last(one.asarray(), one.axes) for one in series]
        pages = stacks[0] if len(stacks) == 1 else np.concatenate(stacks)
        if kind == "MINISWHITE":
            if pages.dtype.kind not in "bu":
                raise OptisimError(f"{path} has white as zero and no value for black: save it with black as zero")
            pages = ~pages if pages.dtype == bool else 2**first.bitspersample - 1 - pages
        swap, flips = UPRIGHT.get(first.tags.valueof("Orientation"), (0, ()))
    pages = pages * np.uint8(255) if pages.dtype == bool else pages
    return np.flip(pages.swapaxes(1, 2) if swap else pages, flips)


def _with_samples_last(values: np.ndarray, axes: str) -> np.ndarray:
    if "S" not in axes:
        values, axes = values[..., None], axes + "S"
    values = np.moveaxis(values, [axes.index(axis) for axis in "YXS"], (-3, -2, -1))
    return values.reshape(-1, *values.shape[-3:])


def _plainest(pages: np.ndarray, path: str | Path) -> np.ndarray:
    """Without an opacity that hides nothing, and without colours that are all grey."""
    if pages.shape[3] == 2:
        pages = pages[..., [0, 0, 0, 1]]
    if pages.shape[3] == 4 and pages.dtype.kind == "u":
        opacity = pages[..., 3]
        if opacity.min() == np.iinfo(pages.dtype).max:
            pages = pages[..., :3]
        elif np.ptp(opacity) > 0 and not pages[..., :3].any(where=opacity[..., None] > 0):
            raise OptisimError(f"{path} is black on transparent, and so emits no light: save it on a background")
    grey = pages.shape[3] == 3 and all(np.array_equal(pages[..., 0], pages[..., c]) for c in (1, 2))
    return pages[..., :1] if grey else pages
