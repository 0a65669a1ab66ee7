"""A percolation network's presets, and building it."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
from jaxtyping import PRNGKeyArray, PyTree

from optisim.data import DataSpec
from optisim.systems.percolation.model import PercolationVoters
from optisim.systems.percolation.optics import PercolationGrids
from optisim.systems.percolation.settings import PercolationSettings


@dataclass(frozen=True, kw_only=True)
class PercolationConfig(PercolationSettings):
    """Grids that fire when light joins their electrodes, computing on stochastic bit streams."""

    system = "percolation"
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {"epochs": 4, "batch_size": 50, "learning_rate": 0.05},
        "bench": {
            "voters": 8,
            "epochs": 6,
            "batch_size": 100,
            "learning_rate": 0.04,
            "logit_scale": 30.0,
            "surrogate_steps": 240,
            "training_bits": 96,
        },
        "one-layer": {"epochs": 2, "batch_size": 100, "learning_rate": 0.04},
        "best": {"hidden": (256,), "epochs": 4, "batch_size": 100, "learning_rate": 0.04},
    }

    def optics(self, input_shape: tuple[int, ...], neurons: int) -> PercolationGrids:
        """Percolation neurons as a layer for any model, after any `hidden` layers of them.

        A cell with weight w, wired to an input x, is lit with probability x·w + (1 − x)(1 − w). A neuron is a grid of
        cells, and fires when lit cells join its two electrodes.

        Args:
          input_shape: of one input, whose values are clipped to [0, 1].
          neurons: the number of grids in the last layer.

        Returns:
          `Optics` from (batch, *input_shape) to firing rates from 0 to 1, of shape (batch, neurons).
        """
        return PercolationGrids(self, tuple(input_shape), neurons)

    def build_model(self, spec: DataSpec, params: PyTree = None) -> PercolationVoters:
        return PercolationVoters(self, spec.image_shape[:2], len(spec.class_names))

    def traced_settings(self) -> tuple[str, ...]:
        return ("seed",)  # not learning_rate: rescaling another sweep point's would change the rounding

    @property
    def test_key(self) -> PRNGKeyArray:
        return jax.random.key(self.seed)
