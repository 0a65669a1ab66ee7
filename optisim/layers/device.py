"""What a network calls to send light through its optics: a simulator, a surrogate or the hardware."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from optisim.physics.numerics import matmul
from optisim.physics.sharding import split

# (a batch of inputs, one setting of the controls) -> a batch of frames
Device = Callable[[Any, Any], Any]


def each_colour(function: Callable[..., Array], colours: int, *arrays: Any) -> Array:
    """Apply a monochrome function to each colour. Colours are the last axis; grey arrays have no such axis."""
    if colours == 1:
        return function(0, *arrays)
    return jnp.stack([function(c, *(array[..., c] for array in arrays)) for c in range(colours)], axis=-1)


@dataclass(frozen=True)
class LinearDevice:
    """Optics that are a transfer matrix for each colour, between planes of one shape."""

    transfer: Callable[[Array], Array]
    colours: int = 1

    def __call__(self, inputs: Array, controls: Array) -> Array:
        def shine(colour: int, images: Array, controls: Array) -> Array:
            # Split by source, as the matrix is, so that no device needs all of the matrix.
            return matmul(split(images.reshape(len(images), -1), 1), self.transfer(controls)).reshape(images.shape)

        return each_colour(shine, self.colours, inputs, controls)


def weighted_sums(device: Device, inputs: Array, controls: Array, weights: Array) -> Array:
    """`frames @ weights`, for weights of shape (*frame, sums). Linear optics never form the frames."""
    if not isinstance(device, LinearDevice):
        return matmul(device(inputs, controls).reshape(len(inputs), -1), weights.reshape(-1, weights.shape[-1]))

    def shine(colour: int, images: Array, controls: Array, weights: Array) -> Array:
        folded = matmul(device.transfer(controls), weights.reshape(len(weights), -1).T)
        return matmul(images.reshape(len(images), -1), folded)

    sums = each_colour(shine, device.colours, inputs, controls, jnp.moveaxis(weights, -1, 0))
    return sums if device.colours == 1 else sums.sum(axis=-1)
