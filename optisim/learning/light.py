"""What a network does with real light: how much of it arrives, and how points fare once they have a size."""

import statistics
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from optisim.console import say
from optisim.data import Split
from optisim.errors import OptisimError
from optisim.learning.network import Metrics, Network

WHOLE_PIXELS = "test_whole_pixel_"
BUDGET = ("throughput", "emitted_photons", "light_energy_pj")
# A result that a run only adds to its own is estimated, if computing it exactly takes more operations than this.
MOST_OPERATIONS = 3e12


def throughput(network: Network, params: PyTree, inputs: np.ndarray) -> tuple[int, float] | None:
    """The exposures of one inference, and the harmonic mean of their throughputs. None if any is not known."""

    def shares(params: PyTree, tables: PyTree, inputs: Array) -> list[Any]:
        conditions = network.conditions(tables, keep_frames=True, sizes={"photons": 0})
        network.apply(params, inputs, conditions)
        found = [
            network.apply_optics(label, network.own(label, params), tables[label], "throughput", *call[1:3])
            for label, call in zip(network.order, conditions.calls, strict=True)
        ]
        return jax.tree.map(jax.numpy.asarray, found)

    if not network.optics or network.drivers or network.surrogates:
        return None
    count = min(optics.throughput_images for optics in network.optics.values())
    found = network.program("throughput", shares)(network.prepared(params), network.tables, inputs[:count])
    if any(share is None or share[1] > 1.001 for share in found):  # past 1, the optics are in relative units
        return None
    exposures, throughputs = np.array(found, float).T
    return int(exposures.sum()), statistics.harmonic_mean(throughputs.tolist(), exposures.tolist())


def light_budget(network: Network, params: PyTree, inputs: np.ndarray, photons: float | None = None) -> Metrics:
    """The throughput, and what the source must emit for `photons`, or the run's own, in each exposure."""
    found = throughput(network, params, inputs)
    return light_needed(network, found[1], photons, found[0]) if found else {}


def light_needed(network: Network, throughput: float, photons: float | None, exposures: int) -> Metrics:
    """The same for a known throughput."""
    label = next(iter(network.optics))
    detector = network.settings_of(label)
    photons = network.ask(label, "size", "photons") if photons is None else photons
    return detector.light_needed(throughput, network.ask(label, "size", "wavelength_um"), exposures * photons)


def light_metrics(network: Network, params: PyTree, test: Split) -> Metrics:
    """The light budget and, for optics that have points, the task's main metric with whole pixels in their place.

    Where points cannot give the light budget, it is that of the whole pixels too.
    """
    budget, simulated = light_budget(network, params, test.inputs), network.optics.keys() - network.drivers.keys()
    widths = {name: size for label in simulated for name, size in network.ask(label, "whole_pixels").items()}
    if not widths or network.config.hardware_name:
        return budget
    try:
        whole = network.changed(overrides={**network.overrides, **widths})
        draft = whole.test_operations > MOST_OPERATIONS
        name, value = next(iter(whole.measure(whole.simulated(params, test.inputs, draft=draft), test.targets).items()))
    except OptisimError as error:
        say(f"the result with whole pixels was not computed: {error}")
        return budget
    if draft:
        say("the result with whole pixels is estimated from sampled points")
    return {WHOLE_PIXELS + name: value} | (budget or ({} if draft else light_budget(whole, params, test.inputs)))
