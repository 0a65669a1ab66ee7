"""Three small digital networks for 28² images, to put on a chip."""

from typing import Any

import flax.linen as nn
from jaxtyping import Array

from optisim.layers.convolution import convolve


class Transformer(nn.Module):
    """Two blocks of attention over 16 patches."""

    width: int = 32

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = nn.Conv(self.width, (7, 7), strides=7, conv_general_dilated=convolve, name="patches")(images)
        x = x.reshape(len(x), -1, self.width)
        x += self.param("position", nn.initializers.normal(0.1), x.shape[1:])
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
            hidden = nn.gelu(nn.Dense(2 * self.width)(nn.LayerNorm()(x)))
            x += nn.Dense(self.width)(hidden)
        return nn.Dense(10)(nn.LayerNorm()(x).mean(axis=1))


class ResidualCNN(nn.Module):
    """Two strided convolutions, and a residual block."""

    width: int = 24

    @nn.compact
    def __call__(self, images: Array) -> Array:
        def conv(features: int, stride: int = 1) -> nn.Conv:
            return nn.Conv(features, (3, 3), stride, conv_general_dilated=convolve)

        x = nn.relu(conv(self.width // 2, 2)(images))
        x = nn.relu(conv(self.width, 2)(x))
        hidden = nn.relu(conv(self.width)(x))
        x = nn.relu(x + conv(self.width)(hidden))
        return nn.Dense(10)(x.reshape(len(x), -1))


class LSTM(nn.Module):
    """It reads two rows at a time."""

    width: int = 48

    @nn.compact
    def __call__(self, images: Array) -> Array:
        states: Any = nn.RNN(nn.OptimizedLSTMCell(self.width, name="cell"))(images.reshape(len(images), 14, -1))
        return nn.Dense(10)(states[:, -1])
