"""The banks of microring_bank.py as a SAX circuit, in float64. Run by that script, in SAX's own environment."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import sax
from timing import jitted_timer, serve

design = json.loads(sys.stdin.readline())
wavelength, tuning = jnp.array(design["wavelength_um"]), jnp.array(design["tuning_rad"])
RINGS = tuning.shape[1]


def guide(wl=1.55, length=0.0, phase=0.0):
    index = 2.4 - (wl - 1.55) * (4.2 - 2.4) / 1.55
    return sax.reciprocal(
        {("in0", "out0"): 10 ** (-3e-4 * length / 20) * jnp.exp(1j * (2 * jnp.pi * index * length / wl + phase))}
    )


def coupler(wl=1.55):
    passed, crossed = (1 - design["coupling"]) ** 0.5, 1j * design["coupling"] ** 0.5
    return sax.reciprocal(
        {("in0", "out0"): passed, ("in1", "out1"): passed, ("in0", "out1"): crossed, ("in1", "out0"): crossed}
    )


def netlist():
    instances, connections = {}, {}
    for j, radius in enumerate(design["radius_um"]):
        half = {"component": "guide", "settings": {"length": np.pi * radius}}
        instances |= {f"top{j}": "coupler", f"bottom{j}": "coupler", f"down{j}": half, f"up{j}": half}
        connections |= {f"top{j},out1": f"down{j},in0", f"down{j},out0": f"bottom{j},in1"}
        connections |= {f"bottom{j},out1": f"up{j},in0", f"up{j},out0": f"top{j},in1"}
        if j:
            instances |= {
                f"{bus}{j}": {"component": "guide", "settings": {"length": design["bus_um"]}}
                for bus in ("through", "drop")
            }
            connections |= {f"top{j - 1},out0": f"through{j},in0", f"through{j},out0": f"top{j},in0"}
            connections |= {f"bottom{j},out0": f"drop{j},in0", f"drop{j},out0": f"bottom{j - 1},in0"}
    ports = {"in0": "top0,in0", "out0": f"top{RINGS - 1},out0", "out1": "bottom0,out0"}
    return {"instances": instances, "connections": connections, "ports": ports}


def weights_by(backend):
    circuit, _ = sax.circuit(netlist(), {"guide": guide, "coupler": coupler}, backend=backend)

    def weights(tuning):
        halves = {f"{half}{j}": {"phase": tuning[:, j, None] / 2} for j in range(RINGS) for half in ("down", "up")}
        s = circuit(wl=wavelength, **halves)
        return jnp.abs(s["in0", "out1"]) ** 2 - jnp.abs(s["in0", "out0"]) ** 2

    return weights


weights = weights_by(design["backend"])
serve(
    {
        "weights": lambda: np.asarray(jax.jit(weights)(tuning)).tolist(),
        "forward": jitted_timer(weights, tuning, calls=3),
        "gradient": jitted_timer(jax.grad(lambda t: jnp.sum(weights(t) ** 2)), tuning, calls=3),
    }
)
