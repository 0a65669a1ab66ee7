"""A metasurface's training step in plain JAX, as a careful user would write it. It does not import optisim.

A `case` is a dict of arrays: the phases, images and labels, and what `rivals.py` tabulates of the bench.
"""

import jax
import jax.numpy as jnp
import optax
from timing import seconds

HIGHEST = jax.lax.Precision.HIGHEST


def folded_fft(phase, case):
    """The paper's bench: transform the 224² grid, fold the spectrum to 56², and transform back."""
    spectrum = jnp.fft.fft2(case["outgoing"] * jnp.exp(1j * phase), (224, 224)) * case["kernel"]
    field = jnp.fft.ifft2(spectrum.reshape(10, 4, 56, 4, 56).sum((1, 3)))[:, :28, :28].reshape(10, -1)
    return (field.real**2 + field.imag**2).T


def through_boxes(spread, case, together=False):
    """A modulator's transfer matrix, from the function that gives its point spread at a wavelength."""

    def at(each):
        wavelength_um, in_y, in_x = each
        return jnp.matmul(jnp.matmul(in_y, spread(wavelength_um), precision=HIGHEST), in_x.T, precision=HIGHEST)

    each = case["wavelength_um"], case["in_y"], case["in_x"]
    pairs = (jax.vmap(at)(each) if together else jax.lax.map(at, each)).sum(axis=0)
    return pairs[case["row"], case["column"]]


def padded_fft(phase, case, together=False):
    """The modulator's bench: a transform for each wavelength, padded to twice the size."""

    def spread(wavelength_um):
        field = jnp.fft.fft2(jnp.exp(1j * phase * (case["design_um"] / wavelength_um)), [2 * n for n in phase.shape])
        return field.real**2 + field.imag**2

    return through_boxes(spread, case, together)


def step_timer(transfer, case):
    """Seconds for a step on each of the case's batches: forward, gradient and Adam."""
    adam, case = optax.adam(0.1), jax.device_put(dict(case))

    def loss(phase, case, images, labels):
        light = jnp.matmul(images, transfer(phase, case), precision=HIGHEST)
        plus, minus = light[:, :10], light[:, 10:]
        scores = (plus - minus) / (plus + minus) if minus.size else plus / plus.max(axis=1, keepdims=True)
        return optax.softmax_cross_entropy_with_integer_labels(40 * scores, labels).mean()

    @jax.jit
    def steps(case):
        def step(carry, batch):
            update, state = adam.update(jax.grad(loss)(carry[0], case, *batch), carry[1])
            return (carry[0] + update, state), None

        return jax.lax.scan(step, (case["phase"], adam.init(case["phase"])), (case["images"], case["labels"]))[0][0]

    return lambda: seconds(lambda: steps(case).block_until_ready()) / len(case["images"])
