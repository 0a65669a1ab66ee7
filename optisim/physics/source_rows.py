"""Products with a light field's transfer matrix, one row of sources at a time where the whole matrix is large.

The matrix has side⁴ entries. A row's share of it stays in a processor's cache, and the gradient computes it again.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from optisim.physics.lightfield import NeuronArray, Panels, transfer_matrix
from optisim.physics.numerics import matmul, require_shape, stored
from optisim.physics.platforms import by_platform
from optisim.physics.sharding import device_count, in_parts, split

# The widest panels whose matrix is formed whole, on a CPU and on an accelerator.
WIDEST_WHOLE = 48, 128


def is_by_rows(side: int) -> bool:
    """Whether regular panels of this side are taken a row at a time."""
    return side > by_platform(*WIDEST_WHOLE)


def frames(
    array: NeuronArray, controls: Array, images: Float[Array, "batch sources"]
) -> Float[Array, "batch detectors"]:
    """`images @ transfer_matrix(array, controls)`."""
    if not isinstance(array, Panels) or not is_by_rows(side := array.control_shape[-1]):
        # Sharded by source, as the matrix is, so that no compute device holds the whole matrix.
        return matmul(split(images, 1), transfer_matrix(array, controls))

    def summed(rows: Array, lit: Array, shared: tuple) -> Array:
        light = jax.checkpoint(lambda row, lit: matmul(lit, _of_row(row, *shared)))
        empty = jnp.zeros((lit.shape[1], side**2), jnp.result_type(lit, controls, float))
        return jax.lax.scan(lambda total, each: (total + light(*each), None), empty, (rows, lit))[0][None]

    # Dark rows make the number divide between the compute devices.
    lit = jnp.pad(images.reshape(-1, side, side).swapaxes(0, 1), ((0, -side % device_count()), (0, 0), (0, 0)))
    by_column = _on_devices(summed, np.minimum(np.arange(len(lit)), side - 1), lit, array, controls).sum(axis=0)
    return by_column.reshape(-1, side, side).mT.reshape(-1, side**2)


def weighted_sums(
    array: NeuronArray, controls: Array, weights: Float[Array, "detectors sums"]
) -> Float[Array, "sources sums"]:
    """`transfer_matrix(array, controls) @ weights`: what each source adds to some weighted sums of the detectors."""
    if not isinstance(array, Panels) or not is_by_rows(side := array.control_shape[-1]):
        return matmul(transfer_matrix(array, controls), weights)

    def each(rows: Array, _: None, shared: tuple) -> Array:
        return jax.lax.map(jax.checkpoint(lambda row: matmul(_of_row(row, *shared[:-1]), shared[-1])), rows)

    by_column = weights.reshape(side, side, -1).swapaxes(0, 1).reshape(weights.shape)
    return _on_devices(each, np.arange(side), None, array, controls, by_column)[:side].reshape(weights.shape)


def _on_devices(function: Callable, rows: np.ndarray, per_row: Array | None, array: Panels, *more: Any) -> Array:
    shared = array, array.in_x.argmax(axis=-1), *more
    axes = 0, jax.tree.map(lambda _: 0, per_row), jax.tree.map(lambda _: None, shared)
    return in_parts(function, (jnp.asarray(rows), per_row, shared), axes, 0)


def _of_row(row: Array, array: Panels, cell_x: Array, controls: Array) -> Float[Array, "side detectors"]:
    """The matrix of one row of sources, with the detectors column by column. `cell_x` is for bundles."""
    require_shape("controls", controls, *array.control_shape)
    side = array.control_shape[-1]
    if array.bundles is None:
        rays = array.along_paths(controls.mT, array.in_x, jax.lax.dynamic_slice_in_dim(array.in_y, row * side, side, 1))
    else:
        y, x = array.bundles
        rays = x.mean(matmul(array.along_paths(controls.mT, cell_x, array.in_y[:, y.path[row]]), y.share[row].T))
    return stored(rays * jax.lax.dynamic_slice_in_dim(array.gain_by_offset, side - 1 - row, side, 1)).reshape(side, -1)
