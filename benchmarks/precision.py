"""Each system's optics and their gradient in float32 on the default device, against float64 on the CPU."""

import sys
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from timing import report

import optisim
from optisim.layers.ring_chip import RingChip
from optisim.learning.nonnegative import convert
from optisim.physics import diffraction, lightfield, microring, resistor_grid
from optisim.physics.activations import sinusoidal
from optisim.physics.grids import grid_points
from optisim.systems.metasurface.layout import detector_pattern

# Of the largest value. TF32 or bf16 products would give 1e-3 or worse.
LIMIT = 2e-4


def metasurface(rng):
    """In float64 it takes the dense sum, which shares no table with the fast one."""
    points = grid_points((28, 28), 40.0, -100.0), grid_points((112, 112), 10.0), detector_pattern(10, 280.0, 1300.0)
    geometry = diffraction.plan_geometry(*points, 10.0, method="dense" if jax.config.jax_enable_x64 else "auto")
    return diffraction.transfer_matrix, geometry, rng.uniform(0, 2 * np.pi, 112**2)


def light_field(rng):
    return lightfield.transfer_matrix, lightfield.plan_panels(lightfield.Bench(), 2), rng.random((2, 32, 32))


def ring_banks(rng):
    return microring.bank_weights, RingChip().bank(), rng.uniform(-0.2, 0.2, (64, 9))


def two_rails(rng):
    """In float64 it is the signed network that the rails stand for."""
    model, images = nn.Sequential([nn.Dense(256), sinusoidal, nn.Dense(10)]), optisim.load_dataset().test.inputs
    # Inputs at a bound have half the gradient through the modulator's clip, so they are kept off it.
    images, shapes = 0.01 + 0.98 * images[:100].reshape(100, -1), {"layers_0": (784, 256), "layers_2": (256, 10)}
    layers = {
        name: {"kernel": np.float32(rng.normal(0, shape[0] ** -0.5, shape)), "bias": np.full(shape[1], 0.5, np.float32)}
        for name, shape in shapes.items()
    }
    if jax.config.jax_enable_x64:
        return model.apply, {"params": layers}, images
    network, params, _ = convert(model, {"params": layers}, images)
    return partial(network.apply, warn=False), params, images


def analog_percolation(rng):
    """The digital neuron is whole-number arithmetic, which percolation_rate.py checks bit for bit."""
    return resistor_grid.grid_current, rng.random((256, 8, 8)) < 0.5, np.array(14.0)


def value_and_gradient(system):
    function, tables, point = system(np.random.default_rng(0))
    point = jnp.asarray(np.float32(point), float)

    @jax.jit
    def both(tables, point):
        value, pull_back = jax.vjp(partial(function, tables), point)
        return value, pull_back(jnp.asarray(np.random.default_rng(1).normal(size=value.shape), value.dtype))[0]

    return jax.device_get(both(tables, point))


def main():
    errors = {}
    for system in (metasurface, light_field, ring_banks, two_rails, analog_percolation):
        single = value_and_gradient(system)
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            double = value_and_gradient(system)
        errors[system.__name__] = {
            name: float(f"{np.abs(ours - exact).max() / np.abs(exact).max():.2g}")
            for name, ours, exact in zip(("value", "gradient"), single, double, strict=True)
        }
    passed = all(error < LIMIT for system in errors.values() for error in system.values())
    report(relative_error=errors, limit=LIMIT, passed=passed)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
