"""Ordinary Flax networks with photonic activations, to train and then convert."""

from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
from jaxtyping import Array, Float

from optisim.layers.convolution import convolve, pooled
from optisim.physics.activations import photonic_sigmoid, sinusoidal

Architecture = Literal["mlp", "cnn", "rnn"]
Activation = Literal["sinusoidal", "sigmoid", "relu"]
# Each function, with the middle and the width of the range in which it has a gradient. Training starts there.
ACTIVATIONS: dict[str, tuple[Callable[[Array], Array], float, float]] = {
    "sinusoidal": (sinusoidal, 0.3, 0.5),
    "sigmoid": (photonic_sigmoid, 0.12, 0.1),
    "relu": (nn.relu, 0.0, 1.4),
}


class SignedNetwork(nn.Module):
    """`hidden` gives the width of each dense, convolution or recurrent layer. An RNN reads an image row by row."""

    architecture: Architecture
    activation: Activation
    hidden: tuple[int, ...]
    classes: int

    @nn.compact
    def __call__(self, images: Float[Array, "batch height width channels"]) -> Float[Array, "batch classes"]:
        activation, middle, width = ACTIVATIONS[self.activation]
        start: dict[str, Any] = {
            "kernel_init": nn.initializers.variance_scaling(width**2, "fan_in", "truncated_normal"),
            "bias_init": nn.initializers.constant(middle),
        }
        x: Any = images
        for size in self.hidden:
            if self.architecture == "mlp":
                x = activation(nn.Dense(size, **start)(x.reshape(len(x), -1)))
            elif self.architecture == "cnn":
                x = activation(pooled(nn.Conv(size, (3, 3), conv_general_dilated=convolve, **start)(x)))
            else:
                cell = nn.SimpleCell(size, activation, recurrent_kernel_init=start["kernel_init"], **start)
                x = nn.RNN(cell)(x.reshape(*x.shape[:2], -1))
        return nn.Dense(self.classes)(x[:, -1] if self.architecture == "rnn" else x.reshape(len(x), -1))
