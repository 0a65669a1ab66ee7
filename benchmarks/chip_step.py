"""A training step through a chip's errors beside the digital one, and calibrating a million weights."""

import resource
import sys

import flax.linen as nn
import jax
import numpy as np
import optax
from timing import jitted_timer, report, seconds, side_by_side

import optisim
from optisim.layers.microring import convert
from optisim.layers.ring_chip import RingChip

DRIFT = {"temperature_k": 0.1}
ERRORS = {
    "drift": DRIFT,
    "drift_and_converters": DRIFT | {"input_bits": 6, "output_bits": 6},
    "with_noise_too": DRIFT | {"input_bits": 6, "output_bits": 6, "symbol_photons": 1e4, "laser_noise": 0.01},
}


def step_ratios():
    """An MLP of 784, 256 and 10 neurons, at batch 100, with Adam."""
    images, labels = optisim.load_dataset().train.take(slice(100))
    model, images, adam = (
        nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(10)]),
        images.reshape(100, -1),
        optax.adam(1e-3),
    )
    variables = model.init(jax.random.key(0), images)

    def timer(apply):
        def step(variables, state, key, images):
            def loss(variables):
                return optax.softmax_cross_entropy_with_integer_labels(apply(key, variables, images), labels).mean()

            updates, state = adam.update(jax.grad(loss)(variables), state)
            return optax.apply_updates(variables, updates), state

        return jitted_timer(step, variables, adam.init(variables), jax.random.key(0), jax.device_put(images), calls=20)

    contenders = {"digital": timer(lambda key, *call: model.apply(*call))}
    for name, errors in ERRORS.items():
        converted = convert(model, variables, images, chip=RingChip(programming="ring-by-ring", **errors))
        contenders[name] = timer(lambda key, *call, on=converted: on.draw(key, fast=True).apply(*call))
    times = side_by_side(contenders)
    return {"digital_ms": round(1e3 * times["digital"], 2)} | {
        name: round(times[name] / times["digital"], 1) for name in ERRORS
    }


def million_weights():
    """`convert`, which compiles the solver, calibrates every bank, and checks each weight."""
    weights = {"w": np.random.default_rng(0).normal(size=(1000, 1000)).astype(np.float32)}
    took = seconds(lambda: convert(lambda weights, x: x @ weights["w"], weights, np.ones((1, 1000), np.float32)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return {"seconds": round(took, 1), "peak_gb": round(peak, 2)}


if __name__ == "__main__":
    report(calibration=million_weights() if "--steps" not in sys.argv else None, step_over_digital=step_ratios())
