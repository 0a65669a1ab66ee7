"""Millions of 16² grids a second (8-connected, p = 0.41), beside cc3d and SciPy on the same grids, stacked."""

from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage
from timing import jitted_timer, report, seconds, side_by_side

from optisim.physics.bitstreams import encode, unpack
from optisim.physics.percolation import digital_neuron, firing_probability

GRIDS = 2**16


def spanning(label, stacked):
    labels = label(stacked).reshape(GRIDS, 17, 16)
    touches_top = np.zeros(labels.max() + 1, bool)
    touches_top[labels[:, 0]] = True
    touches_top[0] = False
    return touches_top[labels[:, 15]].any(axis=1)


def main():
    key, p = jax.random.key(0), jnp.full((16, 16), 0.41)
    cells, neuron = encode(key, p, GRIDS), partial(digital_neuron, connectivity=8)
    # One tall image, with a dark row between the grids.
    stacked = np.pad(np.moveaxis(unpack(cells), 2, 0), ((0, 0), (0, 1), (0, 0))).reshape(-1, 16)
    peers = {"SciPy": lambda image: ndimage.label(image, np.ones((3, 3)))[0]}
    with suppress(ImportError):  # it is in the bench group
        import cc3d

        peers["cc3d"] = partial(cc3d.connected_components, connectivity=8, binary_image=True)
    for label in peers.values():
        np.testing.assert_array_equal(spanning(label, stacked), unpack(neuron(cells)))
    times = side_by_side(
        {
            "optisim": jitted_timer(neuron, cells),
            "optisim with bit generation": jitted_timer(
                partial(firing_probability, bits=GRIDS, connectivity=8), key, p
            ),
            **{name: partial(seconds, partial(spanning, label, stacked)) for name, label in peers.items()},
        }
    )
    report(
        million_grids_a_second={name: round(GRIDS / time / 1e6, 2) for name, time in times.items()},
        times_the_faster_peer=round(min(times[name] for name in peers) / times["optisim"], 1),
    )


if __name__ == "__main__":
    main()
