"""Layers of percolation neurons as `Optics`: from intensities to firing rates."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from matplotlib.figure import Figure

from optisim.errors import OptisimError
from optisim.hardware.protocol import Shapes
from optisim.layers.optics import Imperfection, Optics
from optisim.layers.percolation import Faults, PercolationClassifier
from optisim.output.tables import long_table
from optisim.physics.bitstreams import WORD, word_count
from optisim.physics.platforms import by_platform
from optisim.systems.percolation import pictures
from optisim.systems.percolation.rig import PercolationRig
from optisim.systems.percolation.settings import PercolationSettings
from optisim.systems.percolation.surrogate import PercolationSurrogate

WORDS_AT_ONCE = 2**20, 2**26  # on a CPU, which takes one grid at a time, and on an accelerator


class PercolationGrids(Optics):
    """Layers of percolation neurons, trained on firing rates and tested on bit streams.

    The gradient of each layer's `weight` comes from pivotal cells: those whose flip changes whether the grid fires.

    Attributes:
      neurons: in the last layer.
    """

    settings: PercolationSettings
    input_shape: tuple[int, ...]
    neurons: int
    keeps_order = True

    def setup(self) -> None:
        config = self.settings
        self.layers = PercolationClassifier(self.neurons, 1, config.hidden, self.control_shape[1:], config.connectivity)
        nn.share_scope(self, self.layers)

    @property
    def control_shape(self) -> tuple[int, int, int]:
        return self.neurons, self.settings.grid_rows, self.settings.grid_columns

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.neurons,)

    @property
    def grids(self) -> int:
        return sum(self.settings.hidden) + self.neurons

    @property
    def cells(self) -> int:
        return self.grids * math.prod(self.control_shape[1:])

    @property
    def images_at_once(self) -> int:
        config = self.current
        cells = self.cells // by_platform(self.grids, 1) * (WORD if config.contrast else 1)
        streams = cells + self.grids + math.prod(self.input_shape)
        return int(np.clip(by_platform(*WORDS_AT_ONCE) // (streams * word_count(config.bits)), 1, 10_000))

    def training_bytes(self, batch_size: int) -> float:
        wiring = self.grids * max([math.prod(self.input_shape), *self.settings.hidden])
        return 32.0 * (self.cells * max(batch_size, word_count(self.current.bits)) + wiring)

    def own_controls(self) -> Array:
        """The first layer's weights, the only ones on hardware. They are zeros until the first call creates them."""
        return self.get_variable("params", "layer_0", {"weight": jnp.zeros(self.control_shape)})["weight"]

    def constrain(self, params: PyTree) -> PyTree:
        return jax.tree.map(lambda weight: jnp.clip(weight, 0, 1), params)

    def imperfections(self) -> dict[str, Imperfection]:
        config = self.settings
        shorter = [bits for bits in (256, 64, 16, 4, 1) if bits < config.bits] or [1]
        return {
            "bits": Imperfection(shorter, off=config.bits, replan=True),
            "stuck_fraction": Imperfection((0.005, 0.01, 0.02, 0.05, 0.1, 0.2)),
            **({"contrast": Imperfection((1000, 100, 14, 4), replan=True)} if config.connectivity == 4 else {}),
        }

    def simulate(self, inputs: Array, controls: Array) -> Array:
        training, faults = self.conditions.training, Faults(self.size("stuck_fraction"), self.current.contrast)
        bits = 1 if self.is_initializing() else self.settings.training_bits if training else self.current.bits
        return self.layers(self.key, jnp.clip(inputs, 0, 1), bits, streams=not training, faults=faults)

    def detect(self, light: Array) -> Array:
        return light  # the cells are photoconductors, which are lit or dark

    def throughput(self, inputs: Array, controls: Array) -> None:
        return None

    def _wiring(self, params: PyTree) -> Array:
        if self.settings.hidden:
            raise OptisimError("percolation hardware runs one layer: leave hidden empty")
        return params["wiring"]["layer_0"]["input"]

    def simulated_rig(self, params: PyTree, seed: int, severity: float) -> PercolationRig:
        config, shapes, wiring = self.settings, Shapes.of(self), self._wiring(params)
        return PercolationRig(shapes, wiring, config.connectivity, config.bits, seed, severity)

    def surrogate(self, params: PyTree) -> PercolationSurrogate:
        return PercolationSurrogate(self._wiring(params), self.settings.connectivity, self.settings.training_bits)

    def in_levels(self, params: PyTree, levels: int) -> PyTree:
        return jax.tree.map(lambda weight: np.rint(weight * (levels - 1)) / (levels - 1), params)

    def _by_layer(self, params: PyTree) -> dict[str, dict[str, np.ndarray]]:
        return {name: wiring | params[name] for name, wiring in params["wiring"].items()}

    def arrays(self, params: PyTree) -> dict[str, np.ndarray]:
        layers = {f"{name}_{part}": v for name, layer in self._by_layer(params).items() for part, v in layer.items()}
        return {"connectivity": np.asarray(self.settings.connectivity), **layers}

    def table(self, params: PyTree) -> dict[str, Any]:
        return long_table(self._by_layer(params), "neuron", "row", "column")

    def pictures(self, params: PyTree) -> dict[str, Figure]:
        return {"weights": pictures.weights(params["layer_0"]["weight"])}

    def components(self, params: PyTree) -> dict[str, int]:
        return {"grid": self.grids, "cell": self.cells}
