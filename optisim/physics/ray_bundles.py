"""The bundle of rays between a source pixel and a detector pixel, along one axis. Lengths are in cells.

A ray starts u from its source's centre and ends v from its detector's, each uniform over the pixels' width `fill`.
At the fraction t of the depth it is (1 − t)·u + t·v from the central ray, so the bundle is never wider than a cell.
"""

import itertools
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from optisim.physics.numerics import matmul, pytree, taken

# Smaller shares of a bundle are rounding errors.
NEGLIGIBLE = 1e-6


@pytree
class Bundles:
    """Each bundle as shares of a few paths. A path is one cell of each panel, and many bundles have it in common.

    A group is the bundles from one source to all detectors, or to a stretch of them.
    """

    path: Int[Array, "groups reached"]
    share: Float[Array, "groups detectors reached"]

    def mean(self, per_path: Float[Array, "paths columns"]) -> Float[Array, "pairs columns"]:
        """The mean over each bundle's rays. A group reaches few paths, so it needs only a small matrix product."""
        return matmul(self.share, taken(per_path, self.path)).reshape(-1, per_path.shape[1])


def share_below(edge: Any, depth: float, fill: float) -> Any:
    """The share of a bundle that passes below an `edge`, measured from its central ray. Its profile is a trapezoid."""
    wide, narrow = fill * max(depth, 1 - depth), fill * max(min(depth, 1 - depth), NEGLIGIBLE)

    def ramp(x: Any) -> Any:
        return (x + narrow / 2).clip(0, narrow) ** 2 / (2 * narrow) + (x - narrow / 2).clip(0)

    inside = edge.clip(-fill / 2, fill / 2)
    return (ramp(inside + wide / 2) - ramp(inside - wide / 2)) / wide


def as_interpolated(index: Any, depth: float, fill: float) -> Any:
    """The index at which linear interpolation of a panel's cells gives their mean over a bundle centred on `index`."""
    if not fill:
        return index
    low = index // 1
    return low + 1 - share_below(low + 0.5 - index, depth, fill)


def plan_bundles(
    index: Float[Array | np.ndarray, "panels pairs"], depths: np.ndarray, fill: float, side: int, stretch: int
) -> tuple[Int[Array | np.ndarray, "panels paths"], Bundles]:
    """Divide bundles into paths through panels of `side` cells. Rays that miss a panel's cells are lost.

    Args:
      index: where the central rays cross, in cells from the centre of a panel's first. If it is a JAX array, the
        shares are differentiable, and the tables have the sizes that any crossings could need.
      depths: of the panels, as fractions of the way from the sources to the detectors.
      fill: the pixels' width.
      side: the number of cells along a panel.
      stretch: the detectors in a group, which must divide `side`.

    Returns:
      Each path's cell in each panel, and the bundles.
    """
    xp: Any = np if isinstance(index, np.ndarray) else jnp
    above, low = np.array(list(itertools.product((False, True), repeat=len(depths)))).T, xp.floor(index)
    share = _areas(xp, (low + 0.5 - index) / fill, depths, above)
    cells = low.astype(int)[:, None] + above[:, :, None]
    used = (share > NEGLIGIBLE) & ((cells >= 0) & (cells < side)).all(axis=0)
    share, cells = xp.where(used, share, 0), xp.where(used, cells, 0)
    most_paths, most_reached = _most_paths(depths, side)
    size = {} if xp is np else {"size": most_paths}
    paths, path = xp.unique(cells.reshape(len(depths), -1), axis=1, return_inverse=True, **size)
    path, share = (table.reshape(-1, side**2 // stretch, stretch).transpose(1, 2, 0) for table in (path, share))
    if xp is np:
        own = [np.unique(of_group) for of_group in path]
        reached: Any = np.stack([np.pad(row, (0, max(map(len, own)) - len(row)), constant_values=-1) for row in own])
    else:
        reached = jax.vmap(partial(jnp.unique, size=most_reached, fill_value=-1))(path)
    weights = ((path[..., None] == reached[:, None, None]) * share[..., None]).sum(axis=2)
    return paths, Bundles(jnp.asarray(reached.clip(0)), jnp.asarray(weights))


def _most_paths(depths: np.ndarray, side: int) -> tuple[int, int]:
    """Bounds on the number of paths, and on those from one source, however the panels are shifted.

    The cells' edges are lines in the plane of (start, end). Each line adds a region, and so does each meeting of two.
    The rays that are lost count as one more path.
    """
    inner = max(len(depths) - 2, 0)
    last_cells = min(side, math.ceil(2 * side * (depths[-1] - depths[0])) + 2)
    edges = np.ceil(depths * (side - 1) + 1)
    # Across one source, an edge at the depth t sweeps over t'/t − 1 cells of a deeper panel.
    meetings = np.ceil((depths / depths[:, None] - 1 - NEGLIGIBLE).clip(0)).sum(axis=1)
    reached = 2 + edges @ (1 + meetings)
    return side * last_cells * (1 + inner * (inner + 1) // 2) + 1, int(reached)


def _areas(xp: Any, edge: Any, depths: np.ndarray, above: np.ndarray) -> Any:
    """The area of the unit square of (u, v) whose rays pass above or below each panel's edge, for each choice.

    Each edge is a line across the square. Between the u at which any two lines meet, the midpoint rule is exact.
    """
    slope = np.append(1 - 1 / depths, [0, 0])
    level = xp.concatenate([edge / depths[:, None], xp.zeros_like(edge[:1]) + np.array([[-0.5], [0.5]])])
    first, second = np.nonzero(slope[:, None] < slope)
    meet = (level[first] - level[second]) / (slope[second] - slope[first])[:, None]
    u = xp.sort(xp.concatenate([meet.clip(-0.5, 0.5), level[-2:]]), axis=0)
    v = (level[:-2, None] + slope[:-2, None, None] * (u[1:] + u[:-1]) / 2).clip(-0.5, 0.5)[:, None]
    floor, ceiling = xp.where(above[..., None, None], v, -0.5), xp.where(above[..., None, None], 0.5, v)
    return ((ceiling.min(axis=0) - floor.max(axis=0)).clip(0) * (u[1:] - u[:-1])).sum(axis=1)
