"""Rectangles in a plane: the pixels that emit light, and the detectors that collect it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from optisim.physics.grids import grid_points


class Intervals(NamedTuple):
    """The distinct stretches of one axis that some rectangles cover, and which of them each rectangle has."""

    centre_um: np.ndarray
    width_um: np.ndarray
    index: np.ndarray  # type: ignore[assignment]

    @property
    def span_um(self) -> tuple[float, float]:
        return float(np.min(self.centre_um - self.width_um / 2)), float(np.max(self.centre_um + self.width_um / 2))


@dataclass(frozen=True, eq=False)
class Regions:
    """Rectangles with sides along x and y. A width of 0 is a point. `rectangles` and `pixels` make them."""

    y: Intervals
    x: Intervals

    def __len__(self) -> int:
        return len(self.y.index)

    @property
    def axes(self) -> tuple[Intervals, Intervals]:
        return self.y, self.x

    @property
    def centre_um(self) -> np.ndarray:
        """(x, y) of each."""
        return np.stack([axis.centre_um[axis.index] for axis in (self.x, self.y)], axis=1)

    @property
    def width_um(self) -> np.ndarray:
        """The sides of each along x and y."""
        return np.stack([axis.width_um[axis.index] for axis in (self.x, self.y)], axis=1)

    def deepest_overlap(self) -> int:
        """The most rectangles that cover one spot."""
        count = np.zeros((len(self.y.centre_um), len(self.x.centre_um)))
        np.add.at(count, (self.y.index, self.x.index), 1)
        # The deepest spot lies just inside some rectangle's lower edge, on each axis.
        covers_y, covers_x = (
            np.abs((centre - 0.499999 * width)[:, None] - centre) <= width / 2 for centre, width, _ in self.axes
        )
        return int((covers_y @ count @ covers_x.T).max())


def rectangles(centre_um: Any, width_um: Any) -> Regions:
    """Rectangles anywhere in a plane.

    Args:
      centre_um: (x, y) in micrometres, of shape (rectangles, 2). A third column is ignored.
      width_um: the side of squares, or the sides along x and y, for all or for each.
    """
    centre = np.asarray(centre_um, np.float64)
    if centre.ndim != 2 or centre.shape[1] < 2 or not centre.size or not np.isfinite(centre).all():
        raise ValueError("centres must be finite, and of shape (rectangles, 2)")
    width = np.broadcast_to(np.asarray(width_um, np.float64), (len(centre), 2))
    if not np.all(np.isfinite(width) & (width >= 0)):
        raise ValueError("widths must be finite, and 0 or more")

    def along(axis: int) -> Intervals:
        distinct, index = np.unique(np.stack([centre[:, axis], width[:, axis]], axis=1), axis=0, return_inverse=True)
        return Intervals(distinct[:, 0], distinct[:, 1], index.ravel())

    return Regions(along(1), along(0))


def pixels(shape: tuple[int, int], pitch_um: float, width_um: float | None = None) -> Regions:
    """The square pixels of an image or a camera, centred on the axis and in row-major order. Gapless by default."""
    return rectangles(grid_points(shape, pitch_um), pitch_um if width_um is None else width_um)
