"""The loss of one training step: the task's, with the penalties that keep a device bright."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from optisim.data import Split
from optisim.layers.conditions import StandIn
from optisim.learning.batches import random_shift
from optisim.learning.loop import Loss, Step
from optisim.learning.network import STATISTICS, Network

# (their constants, the batch, the step) -> what stands in for some optics in that step, by their labels
StandIns = Callable[[PyTree, Any, Step], Mapping[str, StandIn]]


class Constants(NamedTuple):
    """The arguments of a step that training does not change. A sweep's points may differ in them."""

    tables: PyTree
    collections: PyTree  # the model's Flax variable collections, except batch statistics
    loss_scale: Array
    floor: Array | None = None  # the last passes through optics are penalised below these light levels
    stand_ins: PyTree = None

    @classmethod
    def of(cls, network: Network, params: PyTree, **more: Any) -> "Constants":
        collections = {name: tree for name, tree in network.split(params)[1].items() if name != STATISTICS}
        return cls(network.training_tables, collections, jnp.asarray(network.config.loss_scale, float), **more)


def objective(
    network: Network,
    stand_ins: StandIns | None = None,
    shift_pixels: float = 0.0,
    build: Callable[[PyTree], PyTree] = lambda trained: trained,
) -> Loss:
    """The function that the loop minimises, with `Constants` for its tables.

        task.loss(scale · outputs) + Σ max(0, log(floor / level))² − brightness_weight · mean log(level)

    Class scores are often ratios, so without the last two terms nothing stops the light from fading. A batch is a
    `Split`, or a tuple that starts with one. `build` maps the trained parameters to the model's.
    """
    brightness_weight = network.config.option("brightness_weight")

    def loss(trained: PyTree, constants: Constants, batch: Any, step: Step) -> tuple[Array, Any]:
        inputs, targets = batch if isinstance(batch, Split) else batch[0]
        params = build(trained) | constants.collections | ({STATISTICS: step.statistics} if step.statistics else {})
        standing_in = stand_ins(constants.stand_ins, batch, step) if stand_ins else {}
        conditions = network.conditions(constants.tables, key=step.key, training=True, stand_ins=standing_in)
        outputs, statistics = network.apply(params, random_shift(step, inputs, shift_pixels), conditions, step.progress)
        value = network.task.loss(constants.loss_scale * outputs, targets)
        levels = [jnp.maximum(call.level, 1e-30) for call in conditions.calls]
        if constants.floor is not None:
            last = min(len(levels), len(constants.floor))
            shortfall = jnp.log((constants.floor[-last:] + 1e-30) / jnp.stack(levels[-last:]))
            value += jnp.sum(jnp.maximum(0, shortfall) ** 2)
        if brightness_weight:
            value -= brightness_weight * jnp.log(jnp.stack(levels)).mean()
        accuracy = network.task.batch_accuracy(outputs, targets)
        return value, (accuracy, statistics) if step.statistics else accuracy

    return loss
