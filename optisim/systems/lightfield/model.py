"""A network of light-field layers with its electronics: gains, relays between the layers, and a readout."""

import math
from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree
from matplotlib.figure import Figure

from optisim.data import Dataset, Split
from optisim.errors import OptisimError
from optisim.layers.lightfield import LightFieldNetwork, within_bounds
from optisim.learning.loop import Problem
from optisim.learning.model import Inventory, Model, count_values
from optisim.learning.network import STATISTICS, Metrics, Network
from optisim.learning.trainer import Trained, Trainer
from optisim.systems.lightfield import pictures
from optisim.systems.lightfield.on_hardware import train_on_hardware
from optisim.systems.lightfield.optics import LightFieldOptics
from optisim.systems.lightfield.stages import OPTICS, ideal_optics, problem_through

FINAL_SOFTNESS = 0.1
LAYOUT_RATE = 3.0


class LightFieldModel(Model):
    """Gives class scores, or with no `classes` a depth map. Every layer passes through the one device.

    Until training has ended it has no batch statistics, and the relays normalise by the current batch.

    Attributes:
      last_layer_only: whether to skip the earlier layers, and take the last layer's inputs.
    """

    optics: LightFieldOptics
    classes: int
    last_layer_only: bool = False
    measured_once = ("mean_map_depth_error",)

    def setup(self) -> None:
        optics, config = self.optics, self.optics.settings
        self.network = LightFieldNetwork(
            optics.input_shape,
            optics.control_shape,
            config.layers,
            self.classes,
            config.start_spread,
            config.start_open,
        )
        nn.share_scope(self, self.network)

    def __call__(self, images: Float[Array, "batch side side colours"], progress: Any = None) -> Array:
        if self.last_layer_only:
            return self.network.last_layer(self.optics, images.reshape(len(images), *self.optics.input_shape))[0]
        annealing = progress is not None and self.optics.settings.train_layout
        softness = FINAL_SOFTNESS**progress if annealing else None
        return self.network.last_layer(self.optics, self.hidden(images), softness)[0]

    def hidden(self, images: Array) -> Array:
        return self.network.hidden_layers(self.optics, images, not self.has_variable(STATISTICS, "relays_0"))

    def start(self, trainer: Trainer) -> PyTree:
        network, sample = trainer.network, trainer.data.train.take(slice(256))
        params = self.constrain(network, network.split(network.initial_params())[0])
        if not self.classes:
            estimate = network.through({OPTICS: ideal_optics(network)}, params, sample.inputs)
            params["log_amplification"] = jnp.log(sample.targets[sample.targets > 0].mean() / estimate.mean())
        return params

    def optimiser(self, network: Network, learning_rate: float) -> optax.GradientTransformation:
        """Adam, with larger steps for the layout's logits, which unlike the controls are unbounded."""
        rates = {"layout": LAYOUT_RATE, "controls": float(not self.optics.settings.freeze_controls)}

        def rescaled(updates: PyTree, params: PyTree) -> PyTree:
            return {name: optax.tree.scale(rates.get(name, 1), update) for name, update in updates.items()}

        return optax.chain(optax.adam(learning_rate), optax.stateless(rescaled))

    def constrain(self, network: Network, params: PyTree) -> PyTree:
        return self.optics.constrain(within_bounds(params))

    def first_problem(self, trainer: Trainer) -> Problem:
        return problem_through(trainer, self.start(trainer))

    def stages(self, trainer: Trainer) -> Trained:
        positions, neuron_um, data = self.optics.settings.positions, self.optics.neuron_um, trainer.data
        if positions and not np.allclose(trainer.checkpoints.restore("positions", neuron_um)[0], neuron_um):
            raise OptisimError(f"the positions in {positions} have changed since this run was started")
        trained = train_on_hardware(trainer, self.start(trainer)) if trainer.cameras else super().stages(trainer)
        if self.classes:
            return trained
        mean_map = data.train.targets.sum(axis=0) / np.maximum(np.sum(data.train.targets > 0, axis=0), 1)
        error = trainer.network.measure(mean_map, data.test.targets)["depth_error"]
        return trained._replace(metrics={"mean_map_depth_error": error, **trained.metrics})

    def measurements(self, network: Network, params: PyTree, test: Split) -> Metrics:
        return super().measurements(network, params, test) | {"neurons": math.prod(self.optics.control_shape)}

    def inventory(self, network: Network, params: PyTree) -> Inventory:
        config = self.optics.settings
        fixed = ("controls", "neuron_um", STATISTICS, *("layout",) * (not config.train_layout))
        digital = count_values([value for name, value in params.items() if name not in fixed])
        live = config.layers * self.optics.colours * int(np.sum(~self.optics.dead))
        return Inventory(0 if config.freeze_controls else live, digital, self.optics.components(params))

    def pictures(self, network: Network, params: PyTree, data: Dataset) -> dict[str, Figure]:
        passes = network.calls(params, data.test.inputs[:1], {OPTICS: ideal_optics(network)})
        drawn = self.optics.pictures(params) | {
            "controls": pictures.controls(params, self.optics.neuron_um, bool(self.optics.settings.panels)),
            "layer_outputs": pictures.layer_outputs(passes, None),
        }
        layout = partial(pictures.readout_layout, class_names=network.task.class_names)
        return drawn | ({"readout_layout": layout(params["layout"])} if self.classes else {})

    def in_levels(self, network: Network, params: PyTree, levels: int) -> PyTree:
        return self.optics.in_levels(params, levels)

    def arrays(self, network: Network, params: PyTree) -> dict[str, np.ndarray]:
        arrays = network.ask(OPTICS, "arrays", params) | {name: params[name] for name in ("input_gain", "output_gain")}
        if self.classes:
            arrays["class_of_pixel"] = params["layout"].argmax(axis=-1)
        else:
            arrays["amplification"] = np.exp(params["log_amplification"])
        for i in range(self.optics.settings.layers - 1):
            norm = params[f"relays_{i}"]["norm"] | params[STATISTICS][f"relays_{i}"]["norm"]
            arrays |= {f"relay_{i}_{name}": value for name, value in norm.items()}
        return arrays

    def table(self, network: Network, params: PyTree) -> dict[str, Any]:
        return network.ask(OPTICS, "table", params)
