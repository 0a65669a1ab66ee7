"""The plain CNN that is pruned and then put onto rings."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float


class ConvNet(nn.Module):
    """Convolution, 2 × 2 maximum and ReLU for each entry of `kernels`, then one dense layer."""

    kernels: tuple[int, ...]
    classes: int
    kernel_size: int = 3

    @nn.compact
    def __call__(
        self, images: Float[Array, "batch height width channels"], gates: Sequence[Array] | None = None
    ) -> Float[Array, "batch classes"]:
        """`gates` multiply each layer's feature maps, by example and kernel; pruning differentiates by them."""
        x = images
        for i, count in enumerate(self.kernels):
            x = nn.relu(pooled(nn.Conv(count, (self.kernel_size,) * 2, name=f"Conv_{i}")(x)))
            x = x if gates is None else x * gates[i][:, None, None]
        return nn.Dense(self.classes, name="Dense_0")(x.reshape(len(x), -1))


def pooled(maps: Float[Array, "batch height width channels"]) -> Float[Array, "batch _ _ channels"]:
    """`nn.max_pool` by 2, whose gradient is many times slower on a CPU."""
    batch, height, width, channels = maps.shape
    blocks = maps[:, : height // 2 * 2, : width // 2 * 2].reshape(batch, height // 2, 2, width // 2, 2, channels)
    rows = jnp.where(blocks[:, :, 0] >= blocks[:, :, 1], blocks[:, :, 0], blocks[:, :, 1])
    return jnp.where(rows[:, :, :, 0] >= rows[:, :, :, 1], rows[:, :, :, 0], rows[:, :, :, 1])
