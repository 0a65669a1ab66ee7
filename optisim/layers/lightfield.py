"""A network of light-field layers. One optical device serves them all, with different controls for each."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from optisim.errors import OptisimError
from optisim.layers.conditions import StandIn
from optisim.physics.lightfield import x_activation
from optisim.physics.numerics import matmul, safe_ratio, straight_through

BOUNDED = ("controls", "input_gain", "output_gain")
OPEN, NEARLY_DARK = 0.9, 0.05  # not 1 and 0, where the gradient of Malus's law vanishes
HARD_BELOW = 0.2  # below this softmax temperature the layout is one-hot, by a straight-through estimator


def each_colour(function: Callable[..., Array], colours: int, *arrays: Any) -> Array:
    """Apply a monochrome function to each colour channel. They are the last axis, which grey arrays lack."""
    if colours == 1:
        return function(0, *arrays)
    return jnp.stack([function(c, *(array[..., c] for array in arrays)) for c in range(colours)], axis=-1)


def starting_controls(key: Array, shape: tuple[int, ...], spread: float, open_share: float) -> Array:
    """Initial controls: uniform within `spread` of 0.5 or, with an `open_share`, that share open and the rest dark."""
    if open_share:
        return jnp.where(jax.random.uniform(key, shape) < open_share, OPEN, NEARLY_DARK)
    return jax.random.uniform(key, shape, minval=0.5 - spread, maxval=0.5 + spread)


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
    """Light-field layers in sequence, with electronics between them, for classification or depth estimation.

    Call it with `(device, images)`, where `device(inputs, controls)` gives the frames of simulated or real optics. It
    returns the outputs and the camera's mean level. The outputs are class scores s / mean|s|, where s sums the pixels
    that a trained layout assigns to each class, or else a depth map: the last frame, summed over its colour channels.

    Attributes:
      frame_shape: (rows, columns) or (rows, columns, channels), of an image and of a camera frame alike.
      control_shape: of one layer's controls, which run from 0 to 1.
      layers: the number of passes through the device, each with its own controls.
      classes: the number of classes, or 0 for a depth map.
      start_spread: the controls start within this of 0.5.
      start_open: if not 0, this fraction of the cells starts open, as pinholes, and the rest nearly dark.
    """

    frame_shape: tuple[int, ...]
    control_shape: tuple[int, ...]
    layers: int = 1
    classes: int = 0
    start_spread: float = 0.2
    start_open: float = 0.0

    def setup(self) -> None:
        start = partial(starting_controls, spread=self.start_spread, open_share=self.start_open)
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
        self, device: StandIn, images: Array, softness: Any = None, measure: bool = False
    ) -> tuple[Array, Array]:
        return self.last_layer(device, self.hidden_layers(device, images, measure), softness)

    def hidden_layers(self, device: StandIn, images: Array, measure: bool = False) -> Array:
        """The image that the last layer shows. `measure` normalises by this batch, and keeps its statistics."""
        given, frame = ([size for size in shape if size > 1] for shape in (jnp.shape(images)[1:], self.frame_shape))
        if given not in (frame, [math.prod(frame)]):
            raise OptisimError(f"images of shape {jnp.shape(images)[1:]} do not fit frames of {self.frame_shape}")
        shown = jnp.reshape(images, (len(images), *self.frame_shape))
        for i, relay in enumerate(self.relays):
            shown = relay(self.output_gain[i] * device(self.input_gain[i] * shown, self.controls[i]), measure)
        return shown

    def last_layer(self, device: StandIn, shown: Array, softness: Any = None) -> tuple[Array, Array]:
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
        weights = jnp.concatenate([gain[..., None] * layout, everywhere], axis=-1)
        if (shortcut := getattr(device, "weighted_sums", None)) is None or (
            sums := shortcut(inputs, controls, weights)
        ) is None:
            sums = matmul(device(inputs, controls).reshape(len(inputs), -1), weights.reshape(gain.size, -1))
        # Read noise can make a sum negative, and the plain mean as near to zero as it likes.
        return safe_ratio(sums[:, :-1], jnp.abs(sums[:, :-1]).mean(axis=1, keepdims=True)), sums[:, -1].mean()


def within_bounds(params: PyTree) -> PyTree:
    """The parameters with the controls and gains clipped to [0, 1]."""
    return {name: jnp.clip(value, 0, 1) if name in BOUNDED else value for name, value in params.items()}
