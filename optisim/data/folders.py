"""Folders of pictures: one subfolder for each class, with or without train/ and test/ above them."""

from collections import Counter
from pathlib import Path

import numpy as np

from optisim.data.dataset import RawData, Split, natural_order
from optisim.data.images import SUFFIXES, fit_images, open_image, read_image
from optisim.errors import OptisimError, reading, require_memory

# Validation is drawn from the training images, so a folder's own validation images join them.
PARTS = {
    **dict.fromkeys(("train", "training", "val", "valid", "validation"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def visible(folder: Path) -> list[Path]:
    """A folder's entries in natural order, without what file managers and archivers leave behind."""
    entries = (p for p in folder.iterdir() if not p.name.startswith(".") and p.name != "__MACOSX")
    return sorted(entries, key=lambda path: (natural_order(path.name), path.name))


def files_below(folder: Path) -> list[Path]:
    return [file for entry in visible(folder) for file in (files_below(entry) if entry.is_dir() else [entry])]


def read_image_folder(folder: Path, *, colour: bool, size: tuple[int, int] | None) -> RawData:
    """Every picture, resized to `size` or else to the commonest size among them."""
    listing = _list_pictures(folder)
    if not listing:
        raise OptisimError(
            f"{folder} holds no data set: expected IDX files, CIFAR batches, or a subfolder of images for each class"
        )
    paths = [path for files in listing.values() for path, _ in files]
    shape = (*(size or _commonest_size(paths)), 3 if colour else 1)
    require_memory(20.0 * len(paths) * np.prod(shape, dtype=float), f"the data set {folder}", "set image_side")
    parts = {}
    for part, files in listing.items():
        images = np.concatenate([fit_images(read_image(path)[None], shape) for path, _ in files])
        parts[part] = Split(images, np.array([label for _, label in files]))
    if colour and not any(np.ptp(part.inputs, axis=3).any() for part in parts.values()):
        parts = {name: Split(part.inputs[..., :1], part.targets) for name, part in parts.items()}
    return RawData(str(folder), parts)


def _list_pictures(folder: Path) -> dict[str, list[tuple[Path, str]]]:
    subfolders = [entry for entry in visible(folder) if entry.is_dir()]
    roots = [(PARTS[entry.name.lower()], entry) for entry in subfolders if entry.name.lower() in PARTS]
    # A class may be called "train" too, but then it holds pictures and not subfolders.
    if not any(entry.is_dir() for _, root in roots for entry in visible(root)):
        if roots and len(roots) == len(subfolders):
            raise OptisimError(f"{roots[0][1]} needs a subfolder of images for each class")
        roots = [("train", folder)]
    _refuse_unknown_parts(folder, subfolders, [root for _, root in roots])
    listing: dict[str, list[tuple[Path, str]]] = {}
    for part, root in roots:
        for class_folder in filter(Path.is_dir, visible(root)):
            pictures = [file for file in files_below(class_folder) if file.suffix.lower() in SUFFIXES]
            if pictures:
                listing.setdefault(part, []).extend((picture, class_folder.name) for picture in pictures)
    return listing


def _refuse_unknown_parts(folder: Path, subfolders: list[Path], roots: list[Path]) -> None:
    """Folders that hold the same classes are parts of a split, and must not be dropped or read as classes."""
    inside = {sub: {entry.name.lower() for entry in visible(sub) if entry.is_dir()} for sub in subfolders}
    for sub in (sub for sub in subfolders if sub not in roots and len(inside[sub]) > 1):
        if any(other != sub and inside[other] == inside[sub] for other in subfolders):
            raise OptisimError(f"{sub} looks like one part of a split: name the parts of {folder} train and test")


def _commonest_size(paths: list[Path]) -> tuple[int, int]:
    sizes: Counter[tuple[int, int]] = Counter()
    for path in paths:
        with reading(path), open_image(path) as image:
            sizes[image.height, image.width] += 1
    return sizes.most_common(1)[0][0]
