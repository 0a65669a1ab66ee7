"""What every reader produces, and how it becomes checked training, validation and test splits."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optisim.data.images import fit_images, full_scale
from optisim.errors import OptisimError, require_memory

TEST_SHARE = 0.2


class Split(NamedTuple):
    """Intensities in [0, 1] of shape (examples, height, width, channels), and class indices or depth maps."""

    inputs: Any
    targets: Any

    @property
    def size(self) -> int:
        return len(self.inputs)

    def take(self, index: Any) -> "Split":
        return Split(self.inputs[index], self.targets[index])


@dataclass(frozen=True)
class DataSpec:
    """What a device must know about its data. Depth maps have no class names."""

    image_shape: tuple[int, int, int]
    class_names: tuple[str, ...]
    full_scale: float = field(default=1.0, compare=False)  # the value in the training arrays that meant full light


class Provenance(NamedTuple):
    """The data that a run was trained on."""

    source: str
    fingerprint: str


@dataclass(frozen=True)
class Dataset:
    train: Split
    validation: Split
    test: Split
    spec: DataSpec
    fingerprint: str


@dataclass(frozen=True)
class RawData:
    """Images and labels as a reader found them, under "train", "test" or both."""

    source: str
    parts: dict[str, Split]
    class_names: Sequence[str] = ()  # what whole-number labels stand for, where the source says

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(self.parts):
            for array in self.parts[name]:
                digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts "2" before "10", whatever the letter case."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name.casefold()))]


def to_dataset(raw: RawData, *, validation_fraction: float, colour: bool, image_side: int) -> Dataset:
    if "train" not in raw.parts:
        raise OptisimError(f"{raw.source} has test images but no training images")
    parts = _checked_parts(raw)
    height, width, channels = parts["train"].inputs.shape[1:]
    if "test" in parts and parts["test"].inputs.shape[1:3] != (height, width) and not image_side:
        sizes = " and ".join("{}×{}".format(*part.inputs.shape[1:3]) for part in parts.values())
        raise OptisimError(f"{raw.source}: training and test images differ in size ({sizes}); set image_side")
    names = tuple(sorted(map(str, np.unique(parts["train"].targets)), key=natural_order))
    if len(names) < 2:
        raise OptisimError(f"{raw.source} has only one class, '{names[0]}'; a classifier needs two or more")
    spec = DataSpec(
        (image_side or height, image_side or width, 3 if colour and channels == 3 else 1),
        names,
        full_scale(max(part.inputs.max() for part in parts.values())),
    )
    return split_dataset(_conformed(raw.source, parts, spec), spec, raw.fingerprint(), validation_fraction)


def split_dataset(parts: dict[str, Split], spec: DataSpec, fingerprint: str, validation_fraction: float) -> Dataset:
    train, test = (parts["train"], parts["test"]) if "test" in parts else hold_out(parts["train"], TEST_SHARE)
    train, validation = hold_out(train, validation_fraction)
    return Dataset(train, validation, test, spec, fingerprint)


def to_test_split(raw: RawData, spec: DataSpec, trained_on: Provenance) -> Split:
    """The test images as a trained device sees them."""
    name = "test" if "test" in raw.parts else "train"
    return unseen(_conformed(raw.source, {name: _checked_parts(raw)[name]}, spec)[name], raw, trained_on)


def unseen(split: Split, raw: RawData, trained_on: Provenance) -> Split:
    """Of data that sets no test part apart: what the run held out of its own, or all of any other."""
    if "test" in raw.parts:
        return split
    if raw.fingerprint() == trained_on.fingerprint:
        return hold_out(split, TEST_SHARE)[1]
    if Path(raw.source).resolve() == Path(trained_on.source).resolve():
        raise OptisimError(
            f"the data in {raw.source} has changed since training, so its test images can no longer be told from "
            "its training images: give other images as --data"
        )
    return split


def _checked_parts(raw: RawData) -> dict[str, Split]:
    """Images with a channel axis, and labels as text."""
    checked = {}
    for name, (images, labels) in raw.parts.items():
        where = f"{raw.source} ({name})"
        checked[name] = Split(checked_images(images, where), _label_names(labels, raw.class_names, where))
        if len(images) != len(labels):
            raise OptisimError(f"{where} has {len(images)} images but {len(labels)} labels")
    return checked


def checked_images(images: np.ndarray, where: str) -> np.ndarray:
    if images.dtype.kind not in "biuf":
        raise OptisimError(f"{where}: intensities must be real numbers, not {images.dtype}")
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[3] > 4 and images.shape[1] in (1, 3):
        images = np.moveaxis(images, 1, 3)
    if images.ndim != 4 or images.shape[3] not in (1, 3, 4):
        raise OptisimError(
            f"{where}: images must have shape (examples, height, width), with 1, 3 or 4 channels "
            f"after it if any, not {images.shape}"
        )
    if not images.size:
        raise OptisimError(f"{where} holds no images")
    if not np.isfinite(images.max()) or not np.isfinite(images.min()):
        raise OptisimError(f"{where}: the images hold NaN or infinite intensities")
    if images.min() < 0:
        raise OptisimError(f"{where}: the images hold negative intensities (down to {images.min():g})")
    if images.shape[3] == 4:
        opacity = images[..., 3:].astype(np.float32) / full_scale(images[..., 3].max())
        images = images[..., :3] * opacity
    return images


def _label_names(labels: np.ndarray, names: Sequence[str], where: str) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise OptisimError(f"{where}: labels must be one class for each image, not shape {labels.shape}")
    if labels.dtype.kind in "US":
        return labels if labels.dtype.kind == "U" else np.char.decode(labels, "utf-8")
    if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all() or (labels != np.rint(labels)).any():
        raise OptisimError(f"{where}: labels must be whole numbers or text, with no NaN")
    labels = labels.astype(np.int64)
    if not len(names):
        return labels.astype(str)
    if ((labels < 0) | (labels >= len(names))).any():
        raise OptisimError(f"{where}: labels run from {labels.min()} to {labels.max()}, for {len(names)} classes")
    return np.asarray(names)[labels]


def _conformed(source: str, parts: dict[str, Split], spec: DataSpec) -> dict[str, Split]:
    """Intensities in [0, 1] at the device's size, and labels as indices into its classes."""
    values = sum(part.size for part in parts.values()) * np.prod(spec.image_shape, dtype=float)
    require_memory(16 * values, f"the data set {source}", "set a smaller image_side")
    scale = full_scale(max(part.inputs.max() for part in parts.values()), spec.full_scale)
    index = {name.casefold(): i for i, name in enumerate(spec.class_names)}
    index |= {name: i for i, name in enumerate(spec.class_names)}
    conformed = {}
    for name, (images, labels) in parts.items():
        present, position = np.unique(labels, return_inverse=True)
        classes = [index.get(label, index.get(label.casefold())) for label in present]
        if None in classes:
            stranger = present[classes.index(None)]
            raise OptisimError(f"{source} ({name}) has the label '{stranger}', which no training image has")
        conformed[name] = Split(fit_images(images, spec.image_shape, scale), np.int32(classes)[position])  # type: ignore[arg-type,index]
    return conformed


def hold_out(split: Split, share: float) -> tuple[Split, Split]:
    """Set a share of every class aside. The choice ignores the run's seed, so that runs can be compared."""
    classes = split.targets if split.targets.ndim == 1 else np.zeros(split.size, int)
    shuffled = np.random.default_rng(0).permutation(split.size)
    order = shuffled[np.argsort(classes[shuffled], kind="stable")]
    _, first = np.unique(classes[order], return_index=True)
    spare = np.delete(order, first)  # every class keeps an example to train on
    if not len(spare):
        raise OptisimError("too few images: some must be left over for validation and testing")
    count = min(len(spare), max(1, round(share * split.size)))
    held = np.zeros(split.size, bool)
    held[spare[((np.arange(count) + 0.5) * len(spare) / count).astype(int)]] = True
    return split.take(~held), split.take(held)
