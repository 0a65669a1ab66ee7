"""Sharding: which axis of a computation to split between compute devices. Outside optisim's mesh it does nothing."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, PyTree

AXIS = "optisim"


def device_count() -> int:
    """The number of compute devices that the function being traced may split its work between."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[AXIS] if AXIS in mesh.auto_axes else 1


def along(axis: int | None, dimensions: int) -> PartitionSpec:
    """The `PartitionSpec` that splits an array along `axis`, or with None replicates it."""
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * (axis % dimensions), AXIS)


def split(arrays: PyTree, axis: int | None = 0) -> PyTree:
    """Have the compiler split the arrays along `axis`, evenly or not; with None, keep them whole on every device."""
    if device_count() == 1:
        return arrays
    return jax.tree.map(lambda array: jax.lax.with_sharding_constraint(array, along(axis, array.ndim)), arrays)


def filled(array: Any, axis: int | None, parts: int) -> Any:
    """The array with its last slice repeated until `axis` divides into equal parts."""
    if axis is None or (size := array.shape[axis]) % parts == 0:
        return array
    return array[(slice(None),) * (axis % array.ndim) + (np.minimum(np.arange(size + -size % parts), size - 1),)]


def in_parts(function: Callable, arguments: tuple, axes: tuple, out_axis: int) -> Any:
    """Run `function` on each device's part of the arguments, and join the results along `out_axis`.

    `axes` has an axis, or None, for each array of `arguments`. The results include those of the padding.
    """
    if (parts := device_count()) == 1:
        return function(*arguments)
    even = jax.tree.map(lambda array, axis: filled(array, axis, parts), arguments, axes)
    specs = jax.tree.map(lambda array, axis: along(axis, array.ndim), arguments, axes)
    return jax.shard_map(function, in_specs=specs, out_specs=along(out_axis, out_axis + 1), check_vma=False)(*even)


def split_map(function: Callable, items: PyTree) -> PyTree:
    """`lax.map`, with each device taking its share of the items, and every device given all the results."""
    count = len(jax.tree.leaves(items)[0])

    def mapped(share: PyTree) -> PyTree:
        return jax.lax.map(function, share)

    def without_filling(results: Array) -> Array:
        return results[:count]

    results = in_parts(mapped, (split(items, None),), (jax.tree.map(lambda _: 0, items),), 0)
    return jax.tree.map(without_filling, split(results, None))
