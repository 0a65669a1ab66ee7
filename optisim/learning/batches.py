"""Drawing, augmenting and computing batches."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from optisim.learning.loop import Step, shuffled_batches
from optisim.physics.numerics import einsum


def drawn_batches(size: int, batch_size: int, steps: int, *seed: int) -> Int[np.ndarray, "steps batch"]:
    """A fixed number of batches of indices, from as many shuffled passes as that takes."""
    batch_size = min(batch_size, size)
    passes = [shuffled_batches(size, batch_size, *seed, i) for i in range(-(-steps // (size // batch_size)))]
    return np.concatenate(passes)[:steps]


def random_shift(
    step: Step, images: Float[Array, "batch height width channels"], pixels: float
) -> Float[Array, "batch height width channels"]:
    """Augment images by random translations of up to `pixels` on each axis, shrinking linearly to 0 over training."""
    if not pixels:
        return images

    def weights(offset: Array, size: int) -> Array:
        return jnp.maximum(0, 1 - jnp.abs(jnp.arange(size)[:, None] - jnp.arange(size) - offset[:, None, None]))

    down, right = pixels * (1 - step.progress) * jax.random.uniform(step.key, (2, len(images)), minval=-1)
    moved = einsum("byh,bhwc->bywc", weights(down, images.shape[1]), images)
    return einsum("bxw,bywc->byxc", weights(right, images.shape[2]), moved)


def equal_batches(inputs: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """Batches of one shape, so that a jitted function compiles once. The last repeats its last input to fill it."""
    size = -(-len(inputs) // -(-len(inputs) // most))
    for start in range(0, len(inputs), size):
        yield np.take(inputs, np.arange(start, start + size), axis=0, mode="clip")


def in_batches(function: Callable[[Any], Any], inputs: np.ndarray, batch_size: int = 1000) -> np.ndarray:
    """`function` over all inputs, in `equal_batches`."""
    return np.concatenate([np.asarray(function(batch)) for batch in equal_batches(inputs, batch_size)])[: len(inputs)]
