"""The analog percolation neuron: a photoconductor that fires when its current passes a threshold.

A lit cell has resistance 1 and a dark one `contrast`. Neighbours are joined through half of each, and the
electrodes through half of each cell in the top and bottom rows. The electrodes are one volt apart.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from scipy.optimize import least_squares
from scipy.special import expit

from optisim.physics.bitstreams import Stream, pack, unpack
from optisim.physics.numerics import matmul
from optisim.physics.platforms import by_platform

TRIALS_AT_ONCE = 2**10, 2**17  # on a CPU, and on an accelerator


def grid_current(lit: ArrayLike, contrast: ArrayLike) -> Float[Array, "..."]:
    """The current through photoconductive grids at one volt, by Kirchhoff's laws, eliminating nodes a row at a time.

    Args:
      lit: booleans of shape (..., rows, columns).
      contrast: the resistance of a dark cell over that of a lit one.

    Returns:
      The current of each grid, in units of one volt over a lit cell's resistance.
    """
    resistance = jnp.where(jnp.asarray(lit), 1.0, jnp.asarray(contrast, float))
    return jnp.vectorize(_current, signature="(r,c)->()")(resistance)


def _current(resistance: Array) -> Array:
    columns = resistance.shape[1]
    sideways = np.diff(np.eye(columns), axis=0)
    framed = jnp.pad(resistance, ((1, 1), (0, 0)))
    downward = 2 / (framed[1:] + framed[:-1])

    def add_row(above: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        """`above` is the admittance that the grid so far shows to this row, with the top electrode earthed."""
        cells, below = row
        admittance = above + matmul(sideways.T * 2 / (cells[1:] + cells[:-1]), sideways)
        # In series with the links below. This form subtracts nothing, so a high contrast loses no digits.
        return below[:, None] * jnp.linalg.solve(admittance + jnp.diag(below), admittance), None

    return jax.lax.scan(add_row, jnp.diag(downward[0]), (resistance, downward[1:]))[0].sum()


def threshold_between(firing: ArrayLike, silent: ArrayLike, contrast: ArrayLike) -> Array:
    """A current threshold for `analog_neuron`: the geometric mean of the `grid_current` of two test patterns.

    Args:
      firing: booleans of shape (rows, columns), for a pattern that should just fire.
      silent: the same for a pattern that should just not.
      contrast: the resistance of a dark cell over that of a lit one.
    """
    return jnp.sqrt(grid_current(firing, contrast) * grid_current(silent, contrast))


def standard_patterns(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Two test patterns: one lit column, which spans, and everything lit but one row, which does not."""
    row, column = np.indices((rows, columns))
    return column == columns // 2, row != rows // 2


@jax.jit
def analog_neuron(cells: Stream, contrast: ArrayLike, threshold: ArrayLike) -> Stream:
    """Run analog percolation neurons on bit streams. A grid fires whenever its `grid_current` exceeds a threshold.

    Args:
      cells: a stream for each cell, in which a one is lit. Its words have the shape (..., rows, columns, words).
      contrast: the resistance of a dark cell over that of a lit one.
      threshold: in the units of `grid_current`, such as `threshold_between` gives.

    Returns:
      The output stream of each grid, with words of shape (..., words).
    """
    trials = jnp.moveaxis(unpack(cells), -1, -3)
    flat = trials.reshape(-1, *trials.shape[-2:])
    current = jax.lax.map(partial(grid_current, contrast=contrast), flat, batch_size=by_platform(*TRIALS_AT_ONCE))
    return pack(current.reshape(trials.shape[:-2]) > threshold)


def fit_sigmoid(p: ArrayLike, firing: ArrayLike) -> tuple[float, float]:
    """Fit the sigmoid 1/(1 + exp(a·p + b)) to a firing curve by least squares, on the host.

    Args:
      p: the probabilities that a cell is lit, of shape (points,).
      firing: the firing probability at each.

    Returns:
      (a, b). A rising curve has a < 0, and is halfway at p = −b/a.
    """
    x, y = np.asarray(p, float), np.asarray(firing, float)
    if x.shape != y.shape or x.size < 2 or not np.isfinite([x, y]).all() or not np.ptp(x):
        raise ValueError("a sigmoid fit needs two or more distinct points, all finite")
    slope = -8 / np.ptp(x) * (np.sign(np.cov(x, y)[0, 1]) or 1)
    start = slope, -slope * x[np.abs(y - 0.5).argmin()]
    a, b = least_squares(lambda ab: expit(-ab[0] * x - ab[1]) - y, start, xtol=1e-12, ftol=1e-12).x
    return float(a), float(b)
