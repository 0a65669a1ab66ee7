"""Finding the parts and classes in a folder of pictures."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from optisim.data.containers import open_container
from optisim.data.names import listed, natural_order, other_words, part_named, spelling_key
from optisim.data.pictures import FORMAT_1_SUFFIXES, SUFFIXES, read_picture
from optisim.data.raw import RawData, Stack
from optisim.errors import OptisimError
from optisim.text import decode_text

LEFT_BY_SYSTEMS = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")
STACK_SUFFIXES = (".npy", ".tif", ".tiff")


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file and empty folder in natural order, without what file managers and archivers leave behind."""
    if (real := folder.resolve()) in above:
        raise OptisimError(f"{folder} is a link to a folder that holds it")
    entries = [p for p in folder.iterdir() if not p.name.startswith(".") and p.name.lower() not in LEFT_BY_SYSTEMS]
    if above and not entries:
        yield folder
    for entry in sorted(entries, key=lambda path: (natural_order(path.name), path.name)):
        yield from files_below(entry, (*above, real)) if entry.is_dir() else [entry]


def is_picture(path: Path, format_1: bool = False) -> bool:
    """Whether the suffix is that of a picture or an `.npy`. Runs of format 1 have their own list of suffixes."""
    return path.suffix.lower() in (FORMAT_1_SUFFIXES if format_1 else (*SUFFIXES, ".npy"))


def picture_stack(path: Path, targets: np.ndarray, format_1: bool = False) -> Stack:
    """A picture file, or an `.npy` of one image, or of a stack of them."""

    def from_npy() -> np.ndarray:
        array = open_container(path)[""]()
        return array[None] if array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4)) else array

    load = from_npy if path.suffix.lower() == ".npy" else partial(read_picture, path, format_1=format_1)
    return Stack(str(path), load, targets, picture=True)


def read_picture_folder(folder: Path, files: Sequence[Path], format_1: bool = False) -> RawData:
    """A subfolder or a stack for each class, with or without folders for the parts above or below the classes."""
    pictures = [file for file in files if is_picture(file, format_1)]
    raw, used = RawData(str(folder), {}), set()
    for part, root, members in _parts(folder, pictures):
        for name, file in _classes(root, members, raw.notes):
            label = name if name.isprintable() else decode_text(os.fsencode(name))
            stack = picture_stack(file, np.array(label), format_1)
            if file.parent == root and file.suffix.lower() == ".npy":  # a class's images, which may be flat rows
                stack = stack._replace(load=open_container(file)[""])
            raw.parts.setdefault(part, []).append(stack)
            used.add(file)
    if not raw.parts:
        raise OptisimError(
            f"{folder} holds no data set: expected a subfolder of images for each class, or arrays with their labels"
        )
    raw.unused.extend(unused_names(folder, files, used))
    return raw


def unused_names(folder: Path, files: Sequence[Path], used: set[Path]) -> list[str]:
    """The files that are not used, or their folder where nothing in it is."""
    in_use = {parent for directory in {file.parent for file in used} for parent in (directory, *directory.parents)}
    tops = (next(p for p in (file, *file.parents) if p.parent in in_use) for file in files if file not in used)
    return [top.relative_to(folder).as_posix() + "/" * top.is_dir() for top in dict.fromkeys(tops)]


def _subfolders(root: Path, files: Sequence[Path]) -> dict[Path, list[Path]]:
    depth, groups = len(root.parts), defaultdict(list)
    for file in (file for file in files if len(file.parts) > depth + 1):
        groups[file.parts[depth]].append(file)
    return {root / name: members for name, members in groups.items()}


def _unwrapped(root: Path, files: Sequence[Path]) -> Path:
    """Below the folders that hold only one more folder of folders, as unpacked archives have."""
    while len(below := _subfolders(root, files)) == 1 and _subfolders(only := next(iter(below)), below[only]):
        if part_named(only.name) and only.name != root.name and len(_subfolders(only, below[only])) > 1:
            break
        root = only
    return root


def _parts(folder: Path, pictures: Sequence[Path]) -> list[tuple[str, Path, list[Path]]]:
    """Each part's name, the folder that holds its classes, and its pictures."""
    root = _unwrapped(folder, pictures)
    below = _subfolders(root, pictures)
    roots = {sub: _unwrapped(sub, files) for sub, files in below.items()}
    inside = {sub: {spelling_key(p.name) for p in _subfolders(roots[sub], files)} for sub, files in below.items()}
    stacked = [sub for sub, files in below.items() if not inside[sub] and _are_class_stacks(files)]
    # A class may be called "train" too, but then it holds pictures and not classes.
    parts = [
        sub for sub in below if part_named(sub.name) and (inside[sub] - {spelling_key(sub.name)} or sub in stacked)
    ]
    others = [sub for sub in below if sub not in parts]
    if parts:
        strangers = [sub for sub in others if not part_named(sub.name)]
        if strangers and len(parts) == 1:
            raise OptisimError(
                f"{parts[0]} could be one part of a split, or a class beside {listed([s.name for s in strangers], 3)}: "
                "name the parts train and test, or put the pictures of a class directly in its folder"
            )
        return [(part_named(sub.name), roots[sub], below[sub]) for sub in parts]
    if below and all(part_named(sub.name) and not other_words(sub.name) for sub in below):
        raise OptisimError(f"{next(iter(below))} needs a subfolder of images for each class")
    if below and all(names and all(map(part_named, names)) for names in inside.values()):
        by_part: dict[str, list[Path]] = defaultdict(list)
        for sub, files in below.items():
            for inner, members in _subfolders(roots[sub], files).items():
                by_part[part_named(inner.name)] += members
        return [(part, root, members) for part, members in by_part.items()]
    shared = [name for name, count in Counter(name for names in inside.values() for name in names).items() if count > 1]
    if len(shared) > 1:
        raise OptisimError(
            f"{root} has two levels of folders, and the classes could be either: {listed([s.name for s in below], 3)}, "
            f"or the {listed(sorted(shared, key=natural_order), 3)} within them. Give each class one folder, or, if "
            "each upper folder is one part of a split, name them train and test"
        )
    return [("train", root, list(pictures))]


def _are_class_stacks(files: Sequence[Path]) -> bool:
    """Whether these are stacks such as `cat.tif` and `dog.tif`, and not the pictures of one class."""
    named = all(file.suffix.lower() in STACK_SUFFIXES for file in files)
    return named and len(files) > 1 and any(map(_is_stack, files[:5]))


def _is_stack(file: Path) -> bool:
    if file.suffix.lower() != ".npy":
        return len(read_picture(file)) > 1
    shape = open_container(file)[""]().shape
    flat_rows = len(shape) == 2 and shape[0] != shape[1] and math.isqrt(shape[1]) ** 2 == shape[1]
    return flat_rows or len(shape) == 4 or (len(shape) == 3 and shape[2] > 4)


def _classes(root: Path, pictures: list[Path], notes: list[str]) -> list[tuple[str, Path]]:
    below = _subfolders(root, pictures)
    if not below:
        return [(file.stem, file) for file in pictures] if _are_class_stacks(pictures) else []
    deep = [sub.name for sub, files in below.items() if any(not part_named(s.name) for s in _subfolders(sub, files))]
    if deep:
        notes.append(f"the pictures in the subfolders of {listed(deep, 5)} count for the class above them")
    return [(sub.name, file) for sub, files in below.items() for file in files]
