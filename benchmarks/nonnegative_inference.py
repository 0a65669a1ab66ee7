"""Inference through converted networks beside the signed ones that they came from, at batch 500."""

import jax
import jax.numpy as jnp
from timing import jitted_timer, report, side_by_side

import optisim
from optisim.learning.nonnegative import convert
from optisim.systems.nonnegative.signed import SignedNetwork


def main():
    images, results = jnp.asarray(optisim.load_dataset().train.inputs[:500]), {}
    for architecture in ("mlp", "cnn", "rnn"):
        model = SignedNetwork(
            architecture, "sinusoidal", optisim.NonNegativeConfig(architecture=architecture).widths, 10
        )
        variables = model.init(jax.random.key(0), images)
        network, params, _ = convert(model, variables, images)
        signed, converted = (jitted_timer(model.apply, variables, images), jitted_timer(network.apply, params, images))
        times = side_by_side({"signed_ms": signed, "converted_ms": converted})
        results[architecture] = {name: round(1e3 * time, 2) for name, time in times.items()}
        results[architecture]["ratio"] = round(times["converted_ms"] / times["signed_ms"], 2)
    report(**results)


if __name__ == "__main__":
    main()
