"""A learned correction to a surrogate's frames, after the functional neural network of Huo et al. (2023)."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

SMALLEST_PICTURE = 8


class ResidualCnn(nn.Module):
    """3 × 3 convolutions with ReLUs between them. It starts at zero."""

    depth: int
    width: int

    @nn.compact
    def __call__(self, frames: Float[Array, "batch rows columns channels"]) -> Array:
        features = frames
        for _ in range(self.depth - 1):
            features = nn.relu(nn.Conv(self.width, (3, 3))(features))
        return nn.Conv(frames.shape[-1], (3, 3), kernel_init=nn.initializers.zeros)(features) / self.width


class Residual(nn.Module):
    """What to add to predicted frames, both in units of their level. It starts at zero.

    A CNN corrects pictures locally. A narrow dense network, which also sees the inputs, adds light that comes from
    anywhere, such as ghosts.
    """

    @nn.compact
    def __call__(self, inputs: Array, frames: Array) -> Array:
        both = jnp.concatenate([array.reshape(len(array), -1) for array in (inputs, frames)], axis=1)
        linear, bent = jnp.split(nn.Dense(64)(both / 4), [48], axis=1)
        hidden = jnp.concatenate([linear, nn.gelu(bent)], axis=1)
        added = nn.Dense(frames[0].size, kernel_init=nn.initializers.zeros)(hidden / 8).reshape(frames.shape)
        if frames.ndim in (3, 4) and min(frames.shape[1:3]) >= SMALLEST_PICTURE:
            added += ResidualCnn(2, 8)(frames.reshape(*frames.shape[:3], -1)).reshape(frames.shape)
        return added
