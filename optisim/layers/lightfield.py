"""A network of light-field layers. One device serves them all, with other controls for each."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from optisim.errors import OptisimError
from optisim.layers.device import Device, weighted_sums
from optisim.physics.lightfield import x_activation
from optisim.physics.numerics import safe_ratio, straight_through

BOUNDED = ("controls", "input_gain", "output_gain")
OPEN, NEARLY_DARK = 0.9, 0.05  # short of the ends, where a cell has no gradient
HARD_BELOW = 0.2  # the softness below which the layout is one-hot, and only its gradient soft


class Relay(nn.Module):
    """The electronics between two layers: X-activation, neuron-wise batch normalisation, and the clamp."""

    @nn.compact
    def __call__(self, frames: Array, measure: bool) -> Array:
        normalise = nn.BatchNorm(
            use_running_average=not measure,
            axis=tuple(range(1, frames.ndim)),  # type: ignore[arg-type]
            momentum=0.0,  # the statistics are those of the last batch that was measured
            epsilon=1e-10,
            use_fast_variance=False,
            scale_init=nn.initializers.constant(0.4),
            name="norm",
        )
        return jnp.clip(normalise(x_activation(frames)), 0, 1)


class LightFieldNetwork(nn.Module):
    """Gives class scores `s / mean|s|`, or with no classes a depth map: the last frame's colours added up."""

    frame_shape: tuple[int, ...]
    control_shape: tuple[int, ...]
    layers: int = 1
    classes: int = 0
    start_spread: float = 0.2
    start_open: float = 0.0

    def setup(self) -> None:
        def start(key: Array, shape: tuple[int, ...]) -> Array:
            if self.start_open:
                return jnp.where(jax.random.uniform(key, shape) < self.start_open, OPEN, NEARLY_DARK)
            return jax.random.uniform(key, shape, minval=0.5 - self.start_spread, maxval=0.5 + self.start_spread)

        gain = nn.initializers.constant(0.8, float)
        self.controls = self.param("controls", start, (self.layers, *self.control_shape))
        self.input_gain = self.param("input_gain", gain, (self.layers, *self.frame_shape))
        self.output_gain = self.param("output_gain", gain, (self.layers, *self.frame_shape))
        self.relays = [Relay() for _ in range(self.layers - 1)]
        if self.classes:
            self.layout = self.param(
                "layout", nn.initializers.normal(0.1, float), (*self.frame_shape[:2], self.classes)
            )
        else:
            self.log_amplification = self.param("log_amplification", nn.initializers.zeros, (), float)

    def __call__(
        self, device: Device, images: Array, softness: Any = None, measure: bool = False
    ) -> tuple[Array, Array]:
        return self.last_layer(device, self.hidden_layers(device, images, measure), softness)

    def hidden_layers(self, device: Device, images: Array, measure: bool = False) -> Array:
        """The image that the last layer shows. `measure` normalises by this batch, and keeps its statistics."""
        given, frame = ([size for size in shape if size > 1] for shape in (jnp.shape(images)[1:], self.frame_shape))
        if given not in (frame, [math.prod(frame)]):
            raise OptisimError(f"images of shape {jnp.shape(images)[1:]} do not fit frames of {self.frame_shape}")
        shown = jnp.reshape(images, (len(images), *self.frame_shape))
        for i, relay in enumerate(self.relays):
            shown = relay(self.output_gain[i] * device(self.input_gain[i] * shown, self.controls[i]), measure)
        return shown

    def last_layer(self, device: Device, shown: Array, softness: Any = None) -> tuple[Array, Array]:
        """The outputs, and the camera's mean level. With no `softness`, each pixel counts for one class."""
        inputs, controls, gain = self.input_gain[-1] * shown, self.controls[-1], self.output_gain[-1]
        if not self.classes:
            frames = device(inputs, controls)
            depth = jnp.exp(self.log_amplification) * gain * frames
            return depth.reshape(*frames.shape[:3], -1).sum(axis=-1), frames.mean()

        layout = jax.nn.one_hot(self.layout.argmax(axis=-1), self.classes)
        if softness is not None:
            soft = jax.nn.softmax(self.layout / softness)
            layout = jnp.where(softness > HARD_BELOW, soft, straight_through(soft, layout))
        layout = layout.reshape(*self.frame_shape[:2], *(1,) * (gain.ndim - 2), self.classes)
        everywhere = jnp.full((*gain.shape, 1), 1 / gain.size)
        sums = weighted_sums(device, inputs, controls, jnp.concatenate([gain[..., None] * layout, everywhere], axis=-1))
        # Read noise can make a sum negative, and the plain mean as near to zero as it likes.
        return safe_ratio(sums[:, :-1], jnp.abs(sums[:, :-1]).mean(axis=1, keepdims=True)), sums[:, -1].mean()


def within_bounds(params: PyTree) -> PyTree:
    return {name: jnp.clip(value, 0, 1) if name in BOUNDED else value for name, value in params.items()}
