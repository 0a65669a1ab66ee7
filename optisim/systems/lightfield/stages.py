"""Training steps of a light-field network that the simulator and hardware share."""

from functools import partial

import jax
import numpy as np
from jaxtyping import PyTree

from optisim.devices import spread
from optisim.layers.conditions import StandIn
from optisim.learning.batches import in_batches
from optisim.learning.loop import Problem
from optisim.learning.network import STATISTICS, Network
from optisim.learning.objective import StandIns
from optisim.learning.trainer import Trainer

OPTICS = "optics"  # the label of the model's one device


def ideal_light(network: Network, tables: PyTree, inputs: jax.Array, controls: jax.Array) -> jax.Array:
    """The frames of the optics without their imperfections."""
    return network.apply_optics(OPTICS, {}, tables, "light", inputs, controls)


def ideal_optics(network: Network) -> StandIn:
    """The optics without their imperfections, compiled."""
    return partial(network.program("ideal", partial(ideal_light, network)), network.tables[OPTICS])


def hidden(network: Network, params: PyTree, device: StandIn, images: np.ndarray) -> tuple[jax.Array, PyTree]:
    """The last layer's inputs, and the relays' batch statistics: these images' own, if `params` has none."""
    return network.apply(params, images, network.conditions(stand_ins={OPTICS: device}), method="hidden")


def finished(network: Network, device: StandIn, images: np.ndarray, params: PyTree) -> PyTree:
    """A run's parameters: the trained ones, the neurons' places, and the relays' statistics on these images."""
    statistics = hidden(network, params, device, images)[1] if len(network.order) > 1 else {}
    return params | {"neuron_um": network.optics[OPTICS].neuron_um} | ({STATISTICS: statistics} if statistics else {})


def problem_through(trainer: Trainer, start: PyTree, stand_ins: tuple[StandIns, PyTree] | None = None) -> Problem:
    """Training through the simulator, or through a differentiable stand-in for it."""
    network, validation = trainer.network, trainer.data.validation
    if stand_ins is None:
        return trainer.problem(start, finish=partial(finished, network, ideal_optics(network), trainer.sample))
    function, tables = stand_ins
    device = partial(spread(lambda tables, *shown: function(tables, None, None)[OPTICS](*shown)), tables)  # type: ignore[arg-type]

    def validate(params: PyTree) -> dict[str, float]:
        outputs = in_batches(partial(network.through, {OPTICS: device}, params), validation.inputs, 3000)
        return network.measure(outputs, validation.targets)

    floor = network.config.option("keep_light") * network.calls(start, trainer.sample[:256], {OPTICS: device})[-1].level
    finish = partial(finished, network, device, trainer.sample)
    return trainer.problem(start, stand_ins=stand_ins, floor=floor[None], finish=finish, validate=validate)
