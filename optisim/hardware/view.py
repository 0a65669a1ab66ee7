"""Which of a whole camera's pixels make each of a model's readings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import sparse


@dataclass(frozen=True, eq=False)
class View:
    """The regions of a registered camera: readings[reading] += weight · frame[pixel], with both in row-major order.

    Attributes:
      frame_shape: of the driver's frames. A last axis of colours is not counted in `pixel`.
      output_shape: of the readings.
      found: what else registration measured, for the surrogate. "camera" holds figures for `metrics.json`.
      dark: what is then taken off each reading.
    """

    frame_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    reading: np.ndarray
    pixel: np.ndarray
    weight: np.ndarray
    colours: int
    found: Mapping[str, Any]
    dark: Any = 0.0

    @classmethod
    def of(
        cls, weights: sparse.sparray, frame_shape: Any, output_shape: Any, found: Mapping[str, Any], colours: int = 1
    ) -> "View":
        entries, shapes = sparse.coo_array(weights), (tuple(map(int, shape)) for shape in (frame_shape, output_shape))
        return cls(*shapes, entries.row, entries.col, entries.data.astype(np.float32), colours, found)  # type: ignore[call-arg, arg-type]

    def as_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def _weights(self) -> sparse.csr_array:
        shape = (math.prod(shape) // self.colours for shape in (self.output_shape, self.frame_shape))
        return sparse.csr_array((self.weight, (self.reading, self.pixel)), tuple(shape))

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        readings = [self._weights @ frame.reshape(-1, self.colours) for frame in frames]
        return np.reshape(readings, (len(frames), *self.output_shape)) - self.dark


def mean_over(points: Float[np.ndarray, "readings points 2"], shape: tuple[int, ...]) -> sparse.csr_array:
    """Weights that average the pixels under each reading's (row, column) points. Those off the camera are left out."""
    pixel = np.rint(points).astype(int)
    reading, point = np.nonzero(((pixel >= 0) & (pixel < shape[:2])).all(axis=-1))
    index = np.ravel_multi_index(tuple(pixel[reading, point].T), shape[:2])
    return sparse.csr_array((1 / np.bincount(reading)[reading], (reading, index)), (len(points), math.prod(shape[:2])))
