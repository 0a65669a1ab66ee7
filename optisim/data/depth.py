"""Images with depth maps: the RGB-D Object Dataset's layout, pairs in an `.npz`, and synthetic scenes.

Depths keep their own unit. Zero means missing.
"""

from pathlib import Path

import numpy as np

from optisim.data.dataset import Dataset, DataSpec, Provenance, RawData, Split, checked_images, split_dataset, unseen
from optisim.data.folders import PARTS, files_below
from optisim.data.formats import read_npz
from optisim.data.images import fit_images, full_scale, open_image, read_image, resized
from optisim.data.sources import NAMES, SYNTHETIC_DEPTH, existing_path
from optisim.errors import OptisimError, reading


def load_depth_dataset(
    source: str, *, validation_fraction: float = 0.1, colour: bool = True, image_side: int = 32
) -> Dataset:
    spec = DataSpec((image_side, image_side, 3 if colour else 1), ())
    raw = _read(source, spec)
    if "train" not in raw.parts:
        raise OptisimError(f"{source} has test images but no training images")
    return split_dataset(raw.parts, spec, raw.fingerprint(), validation_fraction)


def load_depth_test_split(source: str, spec: DataSpec, trained_on: Provenance) -> Split:
    raw = _read(source, spec)
    return unseen(raw.parts["test" if "test" in raw.parts else "train"], raw, trained_on)


def _read(source: str, spec: DataSpec) -> RawData:
    if source in NAMES or source.startswith("tfds:"):
        raise OptisimError(f"{source} has no depth maps: use {SYNTHETIC_DEPTH}, an RGB-D folder or an .npz")
    if source == SYNTHETIC_DEPTH:
        parts = {"train": synthetic_scenes(5000, seed=0), "test": synthetic_scenes(500, seed=1)}
    elif (path := existing_path(source, (SYNTHETIC_DEPTH,))).is_dir():
        return RawData(source, _read_folder(path, spec))
    else:
        parts = read_npz(path, ("y", "depth", "depths", "targets")).parts
    images = {name: checked_images(part.inputs, f"{source} ({name})") for name, part in parts.items()}
    scale = full_scale(max(stack.max() for stack in images.values()))
    return RawData(
        source,
        {
            name: Split(fit_images(images[name], spec.image_shape, scale), _fit_depth(part.targets, spec, source))
            for name, part in parts.items()
        },
    )


def _fit_depth(depth: np.ndarray, spec: DataSpec, where: object) -> np.ndarray:
    """Resize by averaging the known depths alone, so that holes do not pull their neighbours nearer."""
    depth = depth[..., None] if depth.ndim == 3 else depth
    if depth.ndim != 4 or depth.shape[3] != 1 or depth.dtype.kind not in "iuf":
        raise OptisimError(f"{where}: depth maps must be numbers of shape (examples, height, width), not {depth.shape}")
    if not np.isfinite(depth).all() or depth.min() < 0:
        raise OptisimError(f"{where}: depths hold NaN or negative values; mark missing ones with zero")
    total, known = (resized(part.astype(np.float32), spec.image_shape[:2])[..., 0] for part in (depth, depth > 0))
    return np.where(known >= 0.25, total / np.maximum(known, 0.25), 0).astype(np.float32)


def _read_folder(folder: Path, spec: DataSpec) -> dict[str, Split]:
    files = {str(file).lower(): file for file in files_below(folder)}
    pairs: dict[str, list[Split]] = {}
    for name, picture in files.items():
        if not name.endswith("_crop.png"):
            continue
        if (path := files.get(name.removesuffix("_crop.png") + "_depthcrop.png")) is None:
            raise OptisimError(f"{picture} has no matching _depthcrop.png")
        with reading(path), open_image(path) as file:
            if not file.mode.startswith("I"):
                raise OptisimError(f"{path} must be a 16-bit grey PNG, not mode {file.mode}")
            depth = _fit_depth(np.asarray(file)[None], spec, path)
        part = PARTS.get(picture.relative_to(folder).parts[0].lower(), "train")
        pairs.setdefault(part, []).append(Split(fit_images(read_image(picture)[None], spec.image_shape), depth))
    if not pairs:
        raise OptisimError(f"{folder} holds no *_crop.png with *_depthcrop.png")
    return {part: Split(*map(np.concatenate, zip(*items, strict=True))) for part, items in pairs.items()}


def synthetic_scenes(count: int, seed: int, side: int = 32) -> Split:
    """A coloured ball before a tilted wall, lit from the camera, with depths in metres and 2% missing."""
    rng = np.random.default_rng(seed)

    def uniform(low: float, high: float) -> np.ndarray:
        return rng.uniform(low, high, (count, 1, 1))

    y, x = np.meshgrid(*[np.linspace(-1, 1, side)] * 2, indexing="ij")
    wall = uniform(1.2, 1.6) + uniform(-0.2, 0.2) * x + uniform(-0.2, 0.2) * y
    distance = uniform(0.6, 0.9)
    facing = np.sqrt(
        np.maximum(0, 1 - ((x - uniform(-0.5, 0.5)) ** 2 + (y - uniform(-0.5, 0.5)) ** 2) * (distance / 0.4) ** 2)
    )
    ball = facing > 0
    depth = np.where(ball, distance - 0.1 * facing, wall)
    colour = np.where(ball[..., None], rng.uniform(0.5, 1, (count, 1, 1, 3)), rng.uniform(0.4, 0.6, (count, 1, 1, 3)))
    light = np.where(ball, 0.6 + 0.4 * facing, 1) * 0.5 / depth
    images = np.clip(colour * light[..., None] + 0.005 * rng.normal(size=colour.shape), 0, 1)
    return Split(images.astype(np.float32), (depth * (rng.random(depth.shape) > 0.02)).astype(np.float32))
