"""A classifier of percolation neurons, trained by pivotal cells and tested on bit streams."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from matplotlib.figure import Figure

from optisim.data import Dataset, DataSpec, Split
from optisim.errors import OptisimError
from optisim.experiments.bench import BenchConfig, OneLayerRecipe
from optisim.experiments.recipe import Errors, Imperfection, Inventory, Metrics
from optisim.export import long_table
from optisim.hardware.percolation_rig import PercolationRig
from optisim.hardware.protocol import Shapes
from optisim.layers.device import Device
from optisim.layers.percolation import Faults, PercolationClassifier, lit_probability
from optisim.learning.loop import Problem, Step
from optisim.learning.objectives import cross_entropy, in_batches
from optisim.learning.surrogates.percolation import PercolationSurrogate
from optisim.physics.bitstreams import word_count
from optisim.report import percolation as pictures
from optisim.runs.checkpoint import Checkpoints
from optisim.settings import imperfection, setting

WORDS_AT_ONCE = 2**21
VALIDATION_BITS = 64


@dataclass(frozen=True, kw_only=True)
class PercolationConfig(BenchConfig):
    """Grids that fire when light joins their electrodes, computing on stochastic bit streams."""

    system = "percolation"
    outline = ("voters", "grid_rows", "grid_columns", "connectivity", "bits")

    image_side: int = setting(14, "resize images to this many pixels a side; 0 keeps their size", at_least=0)
    voters: int = setting(16, "neurons for each class in the last layer", at_least=1)
    hidden: tuple[int, ...] = setting((), "neurons in each layer before the last", at_least=1)
    grid_rows: int = setting(5, "cells from one electrode to the other", at_least=1, at_most=64)
    grid_columns: int = setting(5, "cells along an electrode", at_least=1, at_most=64)
    connectivity: Literal[4, 8] = setting(8, "neighbours of a cell")
    bits: int = imperfection(256, "length of the streams when testing", at_least=1, at_most=2**20)
    training_bits: int = setting(32, "trials behind each gradient", at_least=1, at_most=2**20)
    logit_scale: float = setting(40.0, "multiplies the firing rates in the loss", above=0)
    stuck_fraction: float = imperfection(0.0, "imperfection: share of cells stuck dark or lit", at_least=0, at_most=1)
    contrast: float = imperfection(
        0.0, "imperfection: analog neurons of this contrast, slow to simulate; 0 is digital", at_least=0
    )

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {"epochs": 4, "batch_size": 50, "learning_rate": 0.05},
        "bench": {
            "voters": 8,
            "epochs": 6,
            "batch_size": 100,
            "learning_rate": 0.04,
            "logit_scale": 30.0,
            "settings_per_epoch": 32,
            "surrogate_steps": 240,
            "training_bits": 96,
        },
        "one-layer": {"epochs": 2, "batch_size": 100, "learning_rate": 0.04},
        "best": {"hidden": (256,), "epochs": 4, "batch_size": 100, "learning_rate": 0.04},
    }

    def check(self) -> None:
        super().check()
        if self.hardware and self.hidden:
            raise OptisimError("percolation hardware runs one layer: leave hidden empty")
        if self.contrast and (self.contrast <= 1 or self.connectivity != 4):
            raise OptisimError("an analog grid needs a contrast above 1, and joins its cells as connectivity 4 does")


class PercolationRecipe(OneLayerRecipe[PercolationConfig]):
    config_type = PercolationConfig
    also_on_hardware = ("bits",)

    def __init__(self, config: PercolationConfig, spec: DataSpec) -> None:
        super().__init__(config, spec)
        grid, classes = (config.grid_rows, config.grid_columns), len(spec.class_names)
        self.neurons = sum(config.hidden) + classes * config.voters
        self.cells = self.neurons * grid[0] * grid[1]
        wiring = self.neurons * max([math.prod(spec.image_shape), *config.hidden])
        self.require_memory(
            32.0 * (self.cells * max(config.batch_size, word_count(config.bits)) + wiring),
            "this network",
            "use fewer neurons or bits",
        )
        self.model = PercolationClassifier(classes, config.voters, config.hidden, grid, config.connectivity)
        self.logit_scale, self.images_at_once = config.logit_scale, self._images_at_once(config.bits)
        self.shapes = Shapes(spec.image_shape[:2], (self.neurons, *grid), (self.neurons,))

    def _images_at_once(self, bits: int) -> int:
        return max(1, WORDS_AT_ONCE // (self.cells * (bits if self.config.contrast else word_count(bits))))

    def imperfections(self) -> dict[str, Imperfection]:
        shorter = [bits for bits in (256, 64, 16, 4, 1) if bits < self.config.bits] or [1]
        return {
            "bits": Imperfection(shorter, off=self.config.bits, replan=True),
            "stuck_fraction": Imperfection((0.005, 0.01, 0.02, 0.05, 0.1, 0.2)),
            **({"contrast": Imperfection((1000, 100, 14, 4), replan=True)} if self.config.connectivity == 4 else {}),
        }

    def perturbed(
        self, params: PyTree, tables: None, images: Array, key: PRNGKeyArray, errors: Errors, bits: int = 0
    ) -> Any:
        faults = Faults(errors["stuck_fraction"], errors.get("contrast", 0.0))
        return self.model.apply(params, key, images, bits or errors["bits"], streams=True, faults=faults)

    def simulated_scores(self, params: PyTree, images: np.ndarray, bits: int = 0) -> np.ndarray:
        bits, key = bits or self.config.bits, jax.random.key(self.config.seed)
        streamed = self.program(f"{bits} bits", partial(self.perturbed, errors=self.errors, bits=bits))
        return in_batches(partial(streamed, params, None, key=key), images, self._images_at_once(bits))

    @cached_property
    def initial(self) -> PyTree:
        key, dark = jax.random.key(self.config.seed), np.zeros((1, *self.spec.image_shape), np.float32)
        return jax.jit(partial(self.model.init, bits=1, streams=True))(key, key, dark)

    def project(self, params: PyTree) -> PyTree:
        return jax.tree.map(lambda weight: jnp.clip(weight, 0, 1), params)

    def train(self, data: Dataset, checkpoints: Checkpoints) -> tuple[PyTree, Metrics]:
        config, variables = self.config, self.initial
        counts = {"neurons": self.neurons, "cells": self.cells, "bits": config.bits}
        if self.hardware is not None:
            learnt, metrics = self.learn_on_hardware(data, checkpoints)
            return variables | learnt, counts | metrics
        return variables | {"params": self.first_problem(data).solve(checkpoints)}, counts

    def first_problem(self, data: Dataset) -> Problem:
        config, variables = self.config, self.initial

        def loss(params: PyTree, wiring: PyTree, batch: Split, step: Step) -> tuple[Array, Array]:
            options: dict[str, Any] = {"streams": False, "faults": Faults(config.stuck_fraction, config.contrast)}
            rates: Any = self.model.apply(
                {"params": params, "wiring": wiring}, step.key, batch.inputs, config.training_bits, **options
            )
            return cross_entropy(config.logit_scale * rates, batch.targets, self.class_weights)

        def validate(params: PyTree) -> dict[str, float]:
            scores = self.simulated_scores(
                variables | {"params": params}, data.validation.inputs, min(config.bits, VALIDATION_BITS)
            )
            return self.measure(scores, data.validation.targets)

        # A sum in another order would soon flip random bits. Devices share the trials instead of the batch.
        options: dict[str, Any] = {"project": self.project, "keep_order": True}
        return Problem(loss, variables["params"], data.train, config, validate, variables["wiring"], **options)

    @classmethod
    def traced_settings(cls, config: PercolationConfig) -> tuple[str, ...]:
        return ("seed",)  # a rate that is scaled from another point's rounds differently

    def inventory(self, params: PyTree) -> Inventory:
        return Inventory(self.cells, 0, {"grid": self.neurons, "cell": self.cells})

    def untrained(self, data: Dataset) -> PyTree:
        return self.initial

    def start_on_hardware(self, data: Dataset, checkpoints: Checkpoints) -> PyTree:
        return {"params": self.initial["params"]}

    def scores_through(self, device: Device, params: PyTree, images: Any) -> Any:
        rates = device(images[..., 0], params["params"]["layer_0"]["weight"])
        return rates.reshape(len(images), -1, self.config.voters).mean(axis=2)

    def simulated_rig(self) -> PercolationRig:
        config, wiring = self.config, self.initial["wiring"]["layer_0"]["input"]
        return PercolationRig(
            self.shapes,
            wiring,
            config.connectivity,
            config.bits,
            config.rig_seed,
            config.severity,
            config.training_bits,
        )

    def surrogate(self) -> PercolationSurrogate:
        return PercolationSurrogate(
            self.initial["wiring"]["layer_0"]["input"], self.config.connectivity, self.config.training_bits
        )

    def figures(self, params: PyTree, data: Dataset) -> dict[str, Figure]:
        weight, wiring = params["params"]["layer_0"]["weight"], params["wiring"]["layer_0"]["input"]
        heard = data.test.inputs[0].ravel()[wiring[:8]]
        lit = np.random.default_rng(0).random(heard.shape) < lit_probability(heard, weight[:8])
        return {"weights": pictures.weights(weight), "grids": pictures.grids(lit, self.config.connectivity)}

    def design(self, params: PyTree) -> dict[str, np.ndarray]:
        design = {"connectivity": np.asarray(self.config.connectivity), "voters": np.asarray(self.config.voters)}
        for name, layer in params["params"].items():
            design |= {f"{name}_weight": layer["weight"], f"{name}_input": params["wiring"][name]["input"]}
        return design

    def table(self, params: PyTree) -> dict[str, Any]:
        layers = {name: params["wiring"][name] | layer for name, layer in params["params"].items()}
        return long_table(layers, "neuron", "row", "column")

    def in_levels(self, params: PyTree, levels: int) -> PyTree:
        return params | {"params": jax.tree.map(lambda w: np.rint(w * (levels - 1)) / (levels - 1), params["params"])}
