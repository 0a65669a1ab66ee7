"""Fabrication files."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np


class Writer(NamedTuple):
    """A format: (a design's arrays, its levels or 0) -> the file's bytes, and its levels if none are asked for."""

    encode: Callable[[Mapping[str, np.ndarray], int], bytes]
    default_levels: int = 0


def long_table(layers: Mapping[str, Mapping[str, np.ndarray]], *axes: str) -> dict[str, np.ndarray]:
    """Columns with a row for each element of each layer's arrays, which share a shape with the given axes."""
    parts = []
    for name, arrays in layers.items():
        index = np.indices(next(iter(arrays.values())).shape).reshape(len(axes), -1)
        values = {column: np.ravel(array) for column, array in arrays.items()}
        parts.append({"layer": np.full(index.shape[1], name), **dict(zip(axes, index, strict=True)), **values})
    return {column: np.concatenate([part[column] for part in parts]) for column in parts[0]}
