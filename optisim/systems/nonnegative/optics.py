"""Two-rail optics: one dense layer for any model, or a whole converted network."""

from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from matplotlib.figure import Figure

from optisim.layers.nonnegative import NonNegativeNetwork, signed_bias, two_rail_layer
from optisim.layers.optics import PHOTONS, Imperfection, Optics
from optisim.layers.tallies import tallied, tally
from optisim.layers.weight_banks import WeightBanks
from optisim.output.figures import panels, show
from optisim.output.tables import long_table
from optisim.physics.numerics import is_on, matmul
from optisim.systems.nonnegative.settings import NonNegativeSettings
from optisim.systems.nonnegative.signed import SignedNetwork
from optisim.systems.nonnegative.weights import on_attenuators, on_balanced_banks, on_drop_ports

CALIBRATION_IMAGES = 1000


class TwoRails(Optics):
    """A dense layer of attenuators in dual-rail encoding: each input x is sent as two intensities, x and 1 − x.

        frames = (x @ controls[0] + (1 − x) @ controls[1]) / inputs

    The sum is x @ (controls[0] − controls[1]) plus a constant, so light alone gives signed weights. The controls are
    transmissions from 0 to 1, of shape (2, inputs, outputs).

    Attributes:
      inputs: the length of x, whose values are clipped to [0, 1].
      outputs: the number of detectors. Frames have shape (batch, outputs), and lie from 0 to 1.
    """

    inputs: int
    outputs: int

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.inputs,)

    @property
    def control_shape(self) -> tuple[int, ...]:
        return 2, self.inputs, self.outputs

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.outputs,)

    def light(self, inputs: Array, controls: Array) -> Array:
        inputs = jnp.clip(inputs, 0, 1)
        return (matmul(inputs, controls[0]) + matmul(1 - inputs, controls[1])) / self.inputs


class TwoRailNetwork(Optics):
    """A signed network after `learning.nonnegative.convert`, on the optics that its settings name.

    It has no parameters to start from. They are the converted `layers`, and the full scales of each one's detectors.
    """

    settings: NonNegativeSettings
    input_shape: tuple[int, ...]
    classes: int
    control_shape = ()
    takes_hardware = False
    throughput_images = 100

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.classes,)

    @property
    def signed(self) -> SignedNetwork:
        config = self.settings
        return SignedNetwork(config.architecture, config.activation, config.widths, self.classes, parent=None)

    @property
    def positions(self) -> int:
        """How many times the busiest layer is used in one inference."""
        height, width = self.input_shape[:2]
        return {"mlp": 1, "cnn": height * width, "rnn": height}[self.settings.architecture]

    def training_bytes(self, batch_size: int) -> float:
        shapes = jax.eval_shape(self.signed.init, jax.random.key(0), jnp.zeros((1, *self.input_shape)))
        signals = max(batch_size, CALIBRATION_IMAGES) * self.positions * sum(self.settings.widths)
        return 80.0 * sum(leaf.size for leaf in jax.tree.leaves(shapes)) + 20 * signals

    def own_controls(self) -> PyTree:
        return self.variables.get("params", {})

    def imperfections(self) -> dict[str, Imperfection]:
        optics, noise = self.current.optics, {"detector_noise": Imperfection((1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2))}
        # An ideal run is swept as attenuators. Switched off, their extinction is 100 dB.
        extinction = {"extinction_db": Imperfection((30, 20, 10, 6, 3, 1), off=100, random=False)}
        photons = {} if optics == "balanced-rings" else {"photons": PHOTONS}
        return noise | (extinction if optics in ("ideal", "attenuators") else {}) | photons

    def prepared(self, params: PyTree) -> PyTree:
        """Add the weights as calibrated rings realise them. That is too slow for training, which uses exact ones."""
        on_rings = {"drop-rings": on_drop_ports, "balanced-rings": on_balanced_banks}.get(self.current.optics)
        chip = self.current.part(WeightBanks)
        return params | ({"on_rings": on_rings(jax.device_put(params["layers"]), chip)} if on_rings else {})

    def _as_made(self, params: PyTree) -> tuple[PyTree, dict[str, Array]]:
        """The weights as the optics give them, and the full scale of each layer's detectors."""
        config, layers = self.current, params["layers"]
        made = params.get("on_rings", layers)
        if config.optics == "balanced-rings":
            return made, params["signed_full_scale"]
        if config.optics == "attenuators" or "extinction_db" in self.conditions.sizes:
            made = on_attenuators(layers, self.size("extinction_db"), config.attenuator_bits)
        return made, {name: params["full_scale"][name] + made[name]["shift"] - layers[name]["shift"] for name in layers}

    def simulate(self, inputs: Array, controls: PyTree) -> Array:
        if not controls:
            return jnp.zeros((len(inputs), self.classes))
        layers, full_scale = self._as_made(controls)
        noise, photons = self.size("detector_noise"), self.size("photons")
        spreads = {name: noise * top for name, top in full_scale.items()} if is_on(noise) else None
        detect = partial(self.current.measured, photons=photons) if is_on(photons) else None
        network = NonNegativeNetwork(self.signed)
        return network.apply(layers, inputs, noise=spreads, detect=detect, key=self.key, warn=False)

    def detect(self, light: Array) -> Array:
        return light  # each layer has its own detectors

    def throughput(self, inputs: Array, controls: PyTree) -> tuple[Any, Any] | None:
        """From the modulators on, as the harmonic mean over exposures.

        Both rails are split evenly between the neurons, the largest weight is clear, and the bias's light is not lost.
        """
        if self.current.optics == "balanced-rings":
            return None
        layers = self._as_made(controls)[0]

        def watch(name: str, inputs: Array, reading: Array) -> None:
            layer = layers[name]
            clear = jnp.maximum(layer["direct"].max(), layer["inverted"].max())
            rails = clear * jnp.broadcast_to(layer["ceiling"], layer["direct"].shape[:-1]).sum()
            tally(name, "exposures", 1)
            tally(name, "loss", (rails + layer["bias"].mean()) / (reading.mean() + 1e-30))

        totals = tallied(partial(NonNegativeNetwork(self.signed).apply, layers, inputs, watch=watch, warn=False))[1]
        exposures, losses = (sum(layer[name] for layer in totals.values()) for name in ("exposures", "loss"))
        return exposures, exposures / losses

    def pictures(self, params: PyTree) -> dict[str, Figure]:
        figure, axes = panels(2 * len(params["layers"]), 2)
        for ax, (name, rail) in zip(axes, product(params["layers"], ("direct", "inverted")), strict=True):
            weights = params["layers"][name][rail]
            matrix, top = weights.reshape(-1, weights.shape[-1]), np.quantile(weights, 0.995)
            show(ax, matrix, f"{name}: {rail} rail", label="weight", cmap="magma", aspect="auto", vmin=0, vmax=top)
            ax.set(xlabel="neuron", ylabel="input")
        return {"weights": figure}

    def arrays(self, params: PyTree) -> dict[str, np.ndarray]:
        return {f"{name}_{part}": value for name, layer in params["layers"].items() for part, value in layer.items()}

    def table(self, params: PyTree) -> dict[str, Any]:
        def by_synapse(layer: PyTree) -> dict[str, np.ndarray]:
            direct, inverted = (layer[rail].reshape(-1, layer["bias"].size) for rail in ("direct", "inverted"))
            shared = {"ceiling": np.reshape(layer["ceiling"], (-1, 1)), "bias": layer["bias"], "shift": layer["shift"]}
            repeated = {name: np.broadcast_to(value, direct.shape) for name, value in shared.items()}
            return {"direct": direct, "inverted": inverted, **repeated}

        return long_table({name: by_synapse(layer) for name, layer in params["layers"].items()}, "input", "neuron")

    def in_levels(self, params: PyTree, levels: int) -> PyTree:
        def stepped(layer: PyTree) -> PyTree:
            step = max(layer["direct"].max(), layer["inverted"].max(), 1e-20) / (levels - 1)
            direct, inverted = (jnp.round(layer[rail] / step) * step for rail in ("direct", "inverted"))
            return jax.device_get(two_rail_layer(direct, inverted, signed_bias(layer), layer["ceiling"]))

        return params | {"layers": {name: stepped(layer) for name, layer in params["layers"].items()}}
