"""Layers of percolation neurons with trainable weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from optisim.physics import bitstreams
from optisim.physics.bitstreams import Stream
from optisim.physics.percolation import digital_neuron, firing_probability

# Where an infinite grid starts to span. Starting cells near it keeps every neuron off its flat ends.
THRESHOLDS = {4: 0.5927, 8: 0.4073}


class PercolationLayer(nn.Module):
    """Each cell is lit by the XNOR of an input stream and a weight stream. Outputs are inputs to the next layer.

    `weight` holds each weight stream's share of ones, w; keep it in [0, 1]. The bipolar weight is 2w − 1.
    The wiring is not trained, and lives in the "wiring" collection.
    """

    neurons: int
    grid: tuple[int, int] = (5, 5)
    connectivity: int = 8

    @nn.compact
    def __call__(
        self, key: PRNGKeyArray, inputs: Float[Array, "batch inputs"] | Stream, bits: int = 32
    ) -> Array | Stream:
        """Streams give streams, as on the device. Probabilities give differentiable rates over `bits` trials."""
        count = inputs.words.shape[1] if isinstance(inputs, Stream) else inputs.shape[1]

        def wire() -> Array:
            # A neuron hears an input twice only if it has more cells than there are inputs.
            keys = jax.random.split(self.make_rng("params"), self.neurons)
            return jax.vmap(lambda key: jnp.resize(jax.random.permutation(key, count), self.grid))(keys)

        def near_threshold(key: Array, shape: tuple[int, ...]) -> Array:
            return 1 - THRESHOLDS[self.connectivity] + jax.random.uniform(key, shape, minval=-0.25, maxval=0.25)

        wiring = self.variable("wiring", "input", wire).value
        weight = self.param("weight", near_threshold, (self.neurons, *self.grid))
        if isinstance(inputs, Stream):
            heard, weights = (
                Stream(inputs.words[:, wiring], inputs.bits),
                bitstreams.encode(key, weight, inputs.bits),
            )
            return digital_neuron(bitstreams.multiply(heard, weights, bipolar=True), connectivity=self.connectivity)
        heard_p = inputs[:, wiring]
        return firing_probability(
            key, heard_p * weight + (1 - heard_p) * (1 - weight), bits=bits, connectivity=self.connectivity
        )


class PercolationClassifier(nn.Module):
    """Stacked layers. The last has `voters` neurons for each class, and a class's score is their mean firing rate."""

    classes: int
    voters: int
    hidden: tuple[int, ...] = ()
    grid: tuple[int, int] = (5, 5)
    connectivity: int = 8

    @nn.compact
    def __call__(self, key: PRNGKeyArray, images: Array, bits: int, *, streams: bool) -> Float[Array, "batch classes"]:
        """With `streams`, the pixels become bit streams once, and only bits pass from there to the counters.

        Every image then meets the same random numbers, so its class does not depend on its place in the batch.
        """
        x = images.reshape(len(images), -1)
        signal = jax.vmap(lambda image: bitstreams.encode(key, image, bits))(x) if streams else x
        for i, neurons in enumerate((*self.hidden, self.classes * self.voters)):
            layer = PercolationLayer(neurons, self.grid, self.connectivity, name=f"layer_{i}")
            signal = layer(jax.random.fold_in(key, i + 1), signal, bits)
        rates = bitstreams.decode(signal) if isinstance(signal, Stream) else signal
        return rates.reshape(len(images), self.classes, self.voters).mean(axis=-1)
