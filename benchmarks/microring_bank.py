"""64 banks × 9 rings × 9 wavelengths, jitted and in float64, beside SAX."""

import argparse
import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from timing import Peer, jitted_timer, report, side_by_side

from optisim.layers.ring_chip import RingChip
from optisim.physics.microring import bank_weights


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sax-python", required=True, help="a Python that has SAX, which pins an older JAX")
    parser.add_argument("--backend", default="klu", help="SAX's solver: klu, its default, or filipsson_gunnar")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    chip, tuning = RingChip(), jnp.asarray(np.random.default_rng(0).uniform(-0.2, 0.2, (64, 9)))
    design = {
        "wavelength_um": chip.channel_um.tolist(),
        "radius_um": chip.radii_um.tolist(),
        "tuning_rad": tuning.tolist(),
    }
    peer, bank = Peer(args.sax_python, "peer_sax.py"), chip.bank()
    print(
        json.dumps(design | {"coupling": chip.coupling, "bus_um": chip.bus_um, "backend": args.backend}),
        file=peer.process.stdin,
    )
    difference = float(np.abs(bank_weights(bank, tuning) - np.array(peer.ask("weights"))).max())
    times = side_by_side(
        {
            "forward": jitted_timer(bank_weights, bank, tuning, calls=200),
            "gradient": jitted_timer(
                jax.grad(lambda b, t: jnp.sum(bank_weights(b, t) ** 2), 1), bank, tuning, calls=200
            ),
            **{f"SAX {name}": partial(peer.ask, name) for name in ("forward", "gradient")},
        }
    )
    report(
        backend=args.backend,
        largest_difference=difference,
        ms={name: round(1e3 * time, 3) for name, time in times.items()},
        times_faster={name: round(times[f"SAX {name}"] / times[name], 1) for name in ("forward", "gradient")},
    )


if __name__ == "__main__":
    main()
