"""The plain CNN that is pruned and then put onto rings."""

from collections.abc import Sequence

import flax.linen as nn
from jaxtyping import Array, Float

from optisim.layers.convolution import convolve, convolve_and_pool, pooled


class ConvNet(nn.Module):
    """Convolution, 2 × 2 maximum and ReLU for each entry of `kernels`, then one dense layer."""

    kernels: tuple[int, ...]
    classes: int
    kernel_size: int = 3
    fused: bool = False  # several times faster, but its layers then pool too, and cannot be converted

    @nn.compact
    def __call__(
        self, images: Float[Array, "batch height width channels"], gates: Sequence[Array] | None = None
    ) -> Float[Array, "batch classes"]:
        """`gates` multiply each layer's feature maps, by example and kernel; pruning differentiates by them."""
        x, product = images, convolve_and_pool if self.fused else convolve
        for i, count in enumerate(self.kernels):
            x = nn.Conv(count, (self.kernel_size,) * 2, conv_general_dilated=product, name=f"Conv_{i}")(x)
            x = nn.relu(x if self.fused else pooled(x))
            x = x if gates is None else x * gates[i][:, None, None]
        return nn.Dense(self.classes, name="Dense_0")(x.reshape(len(x), -1))
