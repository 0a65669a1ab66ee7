"""From labels as they were saved to class names and indices, or to the numbers of a regression."""

from collections.abc import Sequence

import numpy as np

from optisim.data.arrays import as_text
from optisim.data.names import natural_order, spelling_key
from optisim.errors import OptisimError


def label_texts(labels: np.ndarray, names: Sequence[str], where: str) -> np.ndarray:
    """Each label as text. `names` are what whole numbers stand for, if the source says."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise OptisimError(f"{where}: labels must be one class for each image, not shape {labels.shape}")
    if labels.dtype.kind in "USO":
        return np.char.strip(labels) if labels.dtype.kind == "U" else as_text(labels)
    if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all() or (labels != np.rint(labels)).any():
        raise OptisimError(f"{where}: labels must be whole numbers or text, with no NaN, unless the task is Regress")
    labels = labels.astype(np.int64)
    if not len(names):
        return labels.astype(str)
    if ((labels < 0) | (labels >= len(names))).any():
        span = f"labels run from {labels.min()} to {labels.max()}, for {len(names)} classes"
        raise OptisimError(f"{where}: {span}, whose names count from 0")
    return np.asarray(names)[labels]


def class_names(labels: np.ndarray, source: str) -> tuple[str, ...]:
    """The classes among the training labels. Single letters may differ in case alone, as an alphabet's do."""
    names = tuple(sorted(map(str, np.unique(labels)), key=natural_order))
    if len(names) < 2:
        raise OptisimError(f"{source} has only one class, '{names[0]}'; a classifier needs two or more")
    spellings: dict[str, str] = {}
    for name in (name for name in names if len(name) > 1):
        if (other := spellings.setdefault(spelling_key(name), name)) != name:
            raise OptisimError(f"{source} has both '{other}' and '{name}', which could be one class or two: rename one")
    return names


def class_indices(labels: np.ndarray, names: Sequence[str], where: str) -> np.ndarray:
    """Labels are matched to classes by name, and failing that in any letter case."""
    index = {spelling_key(name): i for i, name in enumerate(names)}
    exact = {name: i for i, name in enumerate(names)}
    present, position = np.unique(labels, return_inverse=True)
    classes = [exact.get(label, index.get(spelling_key(label))) for label in present]
    if None in classes:
        raise OptisimError(f"{where} has the label '{present[classes.index(None)]}', which no training image has")
    return np.array(classes, np.int32)[position]


def target_values(parts: Sequence[np.ndarray], shape: tuple[int, ...], source: str, training: bool) -> np.ndarray:
    """Targets as 32-bit numbers, of one shape: `shape`, if that is known. Folders named for numbers count too."""
    try:
        saved = np.concatenate(parts)
        values = saved.astype(np.int32 if saved.dtype.kind in "iu" and np.abs(saved).max() < 2**31 else np.float32)
    except ValueError as error:
        raise OptisimError(f"{source}: the targets must be numbers of one shape ({error})") from error
    if not np.isfinite(values).all() or any(part.dtype.kind == "c" for part in parts):
        raise OptisimError(f"{source}: the targets must be real numbers, with no NaN or infinity")
    if shape and values.shape[1:] != shape:
        raise OptisimError(f"{source} has targets of shape {values.shape[1:]}, not {shape}")
    if training and values.ndim < 3:
        columns = saved.astype(float).reshape(len(saved), -1)
        for column in columns.T[np.ptp(columns, axis=0) > 0]:
            if np.spacing(np.abs(column).max().astype(np.float32)) > 0.01 * column.std():
                raise OptisimError(
                    f"{source}: targets near {column.mean():.6g} vary by {column.std():.2g}, "
                    "which is too fine for 32-bit numbers: subtract a constant from them"
                )
    return values
