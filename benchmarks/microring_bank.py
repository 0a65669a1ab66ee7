"""64 banks × 9 rings × 9 wavelengths, jitted. Beside SAX it runs in float64, as SAX does."""

import argparse
import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from timing import Peer, jitted_timer, report, side_by_side

from optisim.layers.ring_chip import RingChip
from optisim.physics.microring import bank_weights


def sax_peer(python, backend, chip, tuning):
    peer = Peer(python, "peer_sax.py")
    design = {"wavelength_um": chip.channel_um, "radius_um": chip.radii_um, "tuning_rad": tuning}
    fixed = {"coupling": chip.coupling, "bus_um": chip.bus_um, "backend": backend}
    print(json.dumps({name: values.tolist() for name, values in design.items()} | fixed), file=peer.process.stdin)
    return peer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sax-python", help="a Python that has SAX, which pins an older JAX; without it, no peer")
    parser.add_argument("--backend", default="klu", help="SAX's solver: klu, its default, or filipsson_gunnar")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", bool(args.sax_python))

    chip, tuning = RingChip(), jnp.asarray(np.random.default_rng(0).uniform(-0.2, 0.2, (64, 9)))
    bank, slope = chip.bank(), jax.grad(lambda b, t: jnp.sum(bank_weights(b, t) ** 2), 1)
    ours = {"forward": bank_weights, "gradient": slope}
    contenders = {name: jitted_timer(function, bank, tuning, calls=200) for name, function in ours.items()}
    if peer := args.sax_python and sax_peer(args.sax_python, args.backend, chip, tuning):
        contenders |= {f"SAX {name}": partial(peer.ask, name) for name in ours}
    times = side_by_side(contenders)
    figures = {"precision": str(tuning.dtype), "ms": {name: round(1e3 * time, 3) for name, time in times.items()}}
    if peer:
        figures |= {
            "backend": args.backend,
            "largest_difference": float(np.abs(bank_weights(bank, tuning) - np.array(peer.ask("weights"))).max()),
            "times_faster": {name: round(times[f"SAX {name}"] / times[name], 1) for name in ours},
        }
    report(**figures)


if __name__ == "__main__":
    main()
