"""Laying out points in a plane, and recognising the regular grid that given points lie on."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np


def centred(count: int, pitch: float = 1.0) -> np.ndarray:
    """Evenly spaced coordinates, symmetric about zero for odd and even counts."""
    return (np.arange(count) - (count - 1) / 2) * pitch


def grid_points(shape: tuple[int, int], pitch_um: float, z_um: float = 0.0) -> np.ndarray:
    """The points of a square-pitched grid, centred on the optical axis.

    Args:
      shape: (rows, columns).
      pitch_um: the distance between neighbours, in micrometres.
      z_um: the plane's position along the axis, in micrometres.

    Returns:
      (x, y, z) of shape (rows · columns, 3), in row-major order: x grows along a row and y down a column.
    """
    x, y = np.meshgrid(centred(shape[1], pitch_um), centred(shape[0], pitch_um))
    return np.stack([x.ravel(), y.ravel(), np.full(x.size, float(z_um))], axis=1)


def square_side(count: int) -> int:
    """The side of the smallest square grid with room for `count` points."""
    return math.isqrt(count - 1) + 1


def filled_square(count: int, pitch_um: float) -> np.ndarray:
    """Any number of points on the smallest centred square grid that holds them, at z = 0.

    Returns:
      (x, y, z) in micrometres, of shape (count, 3) and in row-major order. The outermost sites are left empty.
    """
    side = square_side(count)
    points = grid_points((side, side), pitch_um)
    return points[np.sort(np.argsort(np.hypot(points[:, 0], points[:, 1]), kind="stable")[:count])]


@dataclass(frozen=True)
class Axis:
    """Evenly spaced sites along one direction, and the site of each point."""

    start: float
    pitch: float
    count: int
    site: np.ndarray

    @property
    def coordinates(self) -> np.ndarray:
        return self.start + self.pitch * np.arange(self.count)


@dataclass(frozen=True)
class Grid:
    """A rectangular grid in a plane of constant z. Not every site need hold a point."""

    y: Axis
    x: Axis
    z: float

    def occupants(self, rows: int, columns: int) -> np.ndarray:
        """The index of the point at each site, on a grid padded to the given size; -1 where there is none."""
        index = np.full((rows, columns), -1, np.int32)
        index[self.y.site, self.x.site] = np.arange(len(self.y.site))
        return index


def find_grid(points_um: np.ndarray, tolerance_um: float) -> Grid | None:
    """The grid that holds these points one to a site and at least half full, if there is one."""
    y, x = (_find_axis(points_um[:, axis], tolerance_um) for axis in (1, 0))
    if y is None or x is None or np.ptp(points_um[:, 2]) > tolerance_um:
        return None
    if y.count * x.count > 2 * len(points_um) or np.bincount(y.site * x.count + x.site).max() > 1:
        return None
    return Grid(y, x, float(points_um[0, 2]))


def _find_axis(values: np.ndarray, tolerance: float) -> Axis | None:
    distinct = np.unique(values)
    count = 1 + int(np.sum(np.diff(distinct) > tolerance))
    if count < 2:
        return None
    pitch = float(np.ptp(distinct)) / (count - 1)
    site = np.rint((values - distinct[0]) / pitch).astype(int)
    if np.abs(distinct[0] + site * pitch - values).max() > tolerance:
        return None
    return Axis(float(distinct[0]), pitch, count, site)


def common_period(a: Axis, b: Axis, tolerance: float) -> tuple[int, int] | None:
    """How many sites of each axis span the same length, if both repeat together within their extent."""
    ratio = Fraction(b.pitch / a.pitch).limit_denominator(b.count)
    in_a, in_b = ratio.numerator, ratio.denominator
    drift = abs(in_a * a.pitch - in_b * b.pitch) * max(b.count / in_b, a.count / max(in_a, 1))
    return (in_a, in_b) if 0 < in_a <= a.count and drift <= tolerance else None
