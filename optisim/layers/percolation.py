"""Layers of percolation neurons with trainable weights."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from optisim.errors import OptisimError
from optisim.physics import bitstreams
from optisim.physics.bitstreams import ONES, Stream
from optisim.physics.numerics import is_on, stored, straight_through, stuck
from optisim.physics.percolation import digital_neuron, firing_probability
from optisim.physics.platforms import on_cpu
from optisim.physics.resistor_grid import analog_neuron, standard_patterns, threshold_between

# Site percolation thresholds, by connectivity. Cells start near them, where the firing curve is steepest.
THRESHOLDS = {4: 0.5927, 8: 0.4073}


class Faults(NamedTuple):
    """The imperfections of a percolation layer. Either may be traced, and 0 is off."""

    stuck_fraction: Any = 0.0  # of cells that are always dark or always lit
    contrast: Any = 0.0  # makes the neurons analog, with this ratio of dark to lit resistance


NO_FAULTS = Faults()


class PercolationLayer(nn.Module):
    """A layer of percolation neurons with trainable weights, as a Flax module.

    Each cell is lit by the XNOR of an input stream and a weight stream, so with probability xw + (1 − x)(1 − w). The
    parameter `weight` holds w; keep it in [0, 1]. The bipolar weight is 2w − 1. Which input feeds which cell is random
    and not trained, and is kept in the "wiring" collection.

    Attributes:
      neurons: the number of grids, and so of outputs.
      grid: each neuron's (rows, columns) of cells.
      connectivity: 4 for neighbours along rows and columns, or 8 for diagonal ones too.
    """

    neurons: int
    grid: tuple[int, int] = (5, 5)
    connectivity: int = 8

    @nn.compact
    def __call__(
        self,
        key: PRNGKeyArray,
        inputs: Float[Array, "batch inputs"] | Stream,
        bits: int = 32,
        faults: Faults = NO_FAULTS,
    ) -> Array | Stream:
        """Fire the neurons.

        Args:
          key: a JAX random key for the streams and the faults.
          inputs: probabilities x in [0, 1], or a `Stream` with words of shape (batch, inputs, words).
          bits: the number of trials, if the inputs are probabilities.
          faults: stuck cells, and the contrast of analog neurons.

        Returns:
          Differentiable firing rates of shape (batch, neurons) or, for streams, a stream for each as on the device.
        """
        count = inputs.words.shape[1] if isinstance(inputs, Stream) else inputs.shape[1]

        def wire() -> Array:
            # A neuron is wired to an input twice only if it has more cells than there are inputs.
            keys = jax.random.split(self.make_rng("params"), self.neurons)
            return jax.vmap(lambda key: jnp.resize(jax.random.permutation(key, count), self.grid))(keys)

        def near_threshold(key: Array, shape: tuple[int, ...]) -> Array:
            return 1 - THRESHOLDS[self.connectivity] + jax.random.uniform(key, shape, minval=-0.25, maxval=0.25)

        wiring = self.variable("wiring", "input", wire).value
        # JAX would read the last input in place of those that are missing.
        if not isinstance(wiring, jax.core.Tracer) and (highest := np.asarray(wiring).max()) >= count:
            raise OptisimError(f"the layer is wired to input {highest}, but was given only {count} inputs")
        weight = self.param("weight", near_threshold, (self.neurons, *self.grid))
        sticking = jax.random.fold_in(key, 1)
        if isinstance(inputs, Stream):
            held = stuck(sticking, jnp.zeros(weight.shape, int), faults.stuck_fraction, -1, 1)
            weights = bitstreams.encode(key, weight, inputs.bits)
            return self._fire_on_streams(inputs, wiring, weights, held, faults.contrast)
        p = stuck(sticking, lit_probability(inputs[:, wiring], weight), faults.stuck_fraction, 0, 1, weight.shape)
        rates = firing_probability(key, p, bits=bits, connectivity=self.connectivity)
        if not is_on(faults.contrast):
            return rates
        # A straight-through estimator with the digital grid's gradient: an analog grid has no pivotal cells.
        return straight_through(rates, bitstreams.decode(self._fire(bitstreams.encode(key, p, bits), faults.contrast)))

    def _fire_on_streams(self, inputs: Stream, wiring: Array, weights: Stream, held: Array, contrast: Any) -> Stream:
        """`held` is −1 for a cell that is stuck dark, and 1 for one that is stuck lit."""
        by_input = stored(inputs.words.swapaxes(0, 1))

        def fired(neuron: tuple[Array, Array, Array]) -> Array:
            heard, own = Stream(by_input[neuron[0]], inputs.bits), Stream(neuron[1][:, :, None], inputs.bits)
            lit, held = bitstreams.multiply(heard, own, bipolar=True).words, neuron[2][:, :, None, None]
            lit = stored(jnp.where(held == 0, lit, jnp.where(held > 0, ONES, ~ONES)))
            return self._fire(bitstreams.trimmed(jnp.moveaxis(lit, 2, 0), inputs.bits), contrast).words

        # One neuron's cells stay in a CPU's cache.
        neurons = jnp.asarray(wiring), weights.words, held
        words = jax.lax.map(fired, neurons) if on_cpu() else jax.vmap(fired)(neurons)
        return Stream(words.swapaxes(0, 1), inputs.bits)

    def _fire(self, cells: Stream, contrast: Any) -> Stream:
        if not is_on(contrast):
            return digital_neuron(cells, connectivity=self.connectivity)
        return analog_neuron(cells, contrast, threshold_between(*standard_patterns(*self.grid), contrast))


def lit_probability(heard: Array, weight: Array) -> Array:
    """The chance that the XNOR of two independent streams is one."""
    return heard * weight + (1 - heard) * (1 - weight)


class PercolationClassifier(nn.Module):
    """A classifier of `PercolationLayer`s in sequence. A class's score is the mean firing rate of its output neurons.

    Attributes:
      classes: the number of classes.
      voters: the number of output neurons for each class.
      hidden: the number of neurons in each hidden layer.
      grid, connectivity: as for `PercolationLayer`.
    """

    classes: int
    voters: int
    hidden: tuple[int, ...] = ()
    grid: tuple[int, int] = (5, 5)
    connectivity: int = 8

    @nn.compact
    def __call__(
        self, key: PRNGKeyArray, images: Array, bits: int, *, streams: bool, faults: Faults = NO_FAULTS
    ) -> Float[Array, "batch classes"]:
        """Class scores in [0, 1] for images in [0, 1], from bit streams that are `bits` long.

        Without `streams`, layers pass on firing rates, which have a gradient. With it, the pixels become bit streams
        once, and only bits pass from there to the counters. Every image then meets the same random numbers, so its
        class does not depend on its place in the batch.
        """
        x = images.reshape(len(images), -1)
        signal = jax.vmap(lambda image: bitstreams.encode(key, image, bits))(x) if streams else x
        for i, neurons in enumerate((*self.hidden, self.classes * self.voters)):
            layer = PercolationLayer(neurons, self.grid, self.connectivity, name=f"layer_{i}")
            signal = layer(jax.random.fold_in(key, i + 1), signal, bits, faults)
        rates = bitstreams.decode(signal) if isinstance(signal, Stream) else signal
        return rates.reshape(len(images), self.classes, self.voters).mean(axis=-1)
