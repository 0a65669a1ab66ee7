"""Arithmetic that every physics module needs to get right."""

import dataclasses
import math
from functools import partial
from types import EllipsisType
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from optisim.physics.platforms import on_cpu

T = TypeVar("T")
# They add up to π, and the first two multiply by a whole number without rounding (Cody and Waite).
PI_PARTS = 3.140625, 2029 / 2**21, np.pi - 3.140625 - 2029 / 2**21

# The default precision is TF32 on GPUs and bf16 on TPUs, which ruins the difference of two close rails.
einsum = partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)
matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


def static(**options: Any) -> Any:
    """A pytree field that is part of the compiled program instead of an argument to it."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make a frozen dataclass that passes through JAX transformations."""
    fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in fixed]

    def flatten(value: T) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(value, name) for name in leaves], tuple(getattr(value, name) for name in fixed)

    def flatten_with_names(value: T) -> tuple[list[Any], tuple[Any, ...]]:
        children, constants = flatten(value)
        return list(zip(map(jax.tree_util.GetAttrKey, leaves), children, strict=True)), constants

    def unflatten(constants: tuple[Any, ...], children: Any) -> T:
        # Transformations add and remove axes, so the shapes that __init__ declares do not hold here.
        value = object.__new__(cls)
        vars(value).update(zip(leaves + fixed, (*children, *constants), strict=True))
        return value

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_names, unflatten, flatten)
    return cls


def require_shape(name: str, array: Any, *shape: int | EllipsisType) -> None:
    """Refuse an array that broadcasting or clamped indices would let through. A first `...` is any leading axes."""
    given, sizes = np.shape(array), tuple(size for size in shape if size is not ...)
    if (given[-len(sizes) :] if ... in shape else given) != sizes:
        raise ValueError(f"{name} must have the shape {str(shape).replace('Ellipsis', '...')}, not {given}")


def taken(values: Array, index: Array) -> Array:
    """`values[index]`, without the checks for an index that is negative or too large."""
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def power(field: Array) -> Array:
    """|field|², with a finite gradient at zero."""
    return field.real**2 + field.imag**2


def stored(arrays: T) -> T:
    """On a CPU, have XLA write these arrays out. It would compute them again inside each use, which can be far slower.

    JAX 0.10 ignores the barrier there, but it never repeats a division.
    """
    if not on_cpu():
        return arrays

    def over_one(array: Array) -> Array:
        one = (array | 1) & 1 if jnp.issubdtype(array.dtype, np.integer) else 1 + 0 * array
        return jax.lax.div(array, jax.lax.stop_gradient(one))

    return jax.lax.optimization_barrier(jax.tree.map(over_one, arrays))


@jax.custom_jvp
def phasor(phase_rad: Array) -> tuple[Array, Array]:
    """The cosine and the sine, computed once however often they are used."""
    if on_cpu() and phase_rad.dtype == np.float32:
        return stored(_by_series(phase_rad))
    return stored((jnp.cos(phase_rad), jnp.sin(phase_rad)))


@phasor.defjvp
def _phasor_gradient(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    cos, sin = phasor(*primals)
    return (cos, sin), (-sin * tangents[0], cos * tangents[0])


def _by_series(phase_rad: Array) -> tuple[Array, Array]:
    """Within 2e-7. On a CPU, XLA takes its own sines one at a time, and these eight or sixteen at once."""
    half_turns = jnp.round(phase_rad * (1 / np.pi))
    rest = phase_rad
    for part in PI_PARTS:
        rest = rest - half_turns * part
    rest, sign = jnp.clip(rest, -2, 2), 1 - 2 * jnp.abs(half_turns - 2 * jnp.round(half_turns / 2))
    cos = sinc = jnp.zeros_like(rest)
    for order in range(12, -1, -2):
        cos, sinc = 1 / math.factorial(order) - rest**2 * cos, 1 / math.factorial(order + 1) - rest**2 * sinc
    return sign * cos, sign * rest * sinc


def safe_sqrt(value: ArrayLike) -> Array:
    """The square root, with a gradient of zero instead of infinity at zero."""
    positive = jnp.asarray(value) > 0
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, value, 1)), 0)


def safe_ratio(numerator: ArrayLike, denominator: ArrayLike) -> Array:
    """numerator / denominator, and zero with a zero gradient where the denominator is not positive."""
    dark = jnp.asarray(denominator) <= 0
    # The gradient squares the denominator, which underflows for faint light unless it is rescaled first.
    scale = jax.lax.stop_gradient(jnp.where(dark, 1, denominator))
    return jnp.where(dark, 0, (numerator / scale) / jnp.where(dark, 1, denominator / scale))


def straight_through(ideal: Array, actual: Array) -> Array:
    """The straight-through estimator: the value of `actual` with the gradient of `ideal`."""
    return jax.lax.stop_gradient(actual) + (ideal - jax.lax.stop_gradient(ideal))


def rounded(value: ArrayLike, step: ArrayLike) -> Array:
    """The nearest multiple of `step`, with a straight-through estimator for its gradient."""
    return straight_through(jnp.asarray(value), jnp.round(value / step) * step)


def is_on(size: Any) -> bool:
    """Whether an imperfection must be computed. A plain zero switches it off; a traced size never does."""
    return isinstance(size, jax.Array) or bool(np.any(size))


def salted(key: Array, data: Array) -> Array:
    """A key that also depends on the data, so that each batch or time step gets noise of its own.

    The checksum adds whole numbers, so it does not depend on how the data is split between compute devices.
    """
    words = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(data).astype(jnp.float32), jnp.uint32)
    return jax.random.fold_in(key, jnp.sum(words ^ words >> 15, dtype=jnp.uint32))


def stuck(key: Array, cells: Array, share: Any, low: Any, high: Any, shape: tuple[int, ...] | None = None) -> Array:
    """Stuck-at faults: a random share of the cells is held at `low` or `high`, half at each.

    The faults are drawn in `shape`, if given, which broadcasts to the cells'.
    """
    if not is_on(share):
        return cells
    luck = jax.random.uniform(key, shape or cells.shape)
    return jnp.where(luck < share / 2, low, jnp.where(luck > 1 - share / 2, high, cells))
