"""A classifier of percolation neurons, trained by pivotal cells and tested on bit streams."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from matplotlib.figure import Figure

from optisim.data import Dataset, DataSpec, Split
from optisim.errors import require_memory
from optisim.experiments.recipe import Config, Metrics, Recipe, accuracy
from optisim.layers.percolation import PercolationClassifier
from optisim.learning.loop import Step, fit
from optisim.learning.objectives import cross_entropy, in_batches
from optisim.physics.bitstreams import word_count
from optisim.report import percolation as pictures
from optisim.runs.checkpoint import Checkpoints
from optisim.settings import setting

WORDS_AT_ONCE = 2**21
VALIDATION_BITS = 64


@dataclass(frozen=True, kw_only=True)
class PercolationConfig(Config):
    """Grids that fire when light joins their electrodes, computing on stochastic bit streams."""

    system = "percolation"

    image_side: int = setting(14, "resize images to this many pixels a side; 0 keeps their size", at_least=0)
    voters: int = setting(16, "neurons for each class in the last layer", at_least=1)
    hidden: tuple[int, ...] = setting((), "neurons in each layer before the last", at_least=1)
    grid_rows: int = setting(5, "cells from one electrode to the other", at_least=1, at_most=64)
    grid_columns: int = setting(5, "cells along an electrode", at_least=1, at_most=64)
    connectivity: Literal[4, 8] = setting(8, "neighbours of a cell")
    bits: int = setting(256, "length of the streams when testing", at_least=1, at_most=2**20)
    training_bits: int = setting(32, "trials behind each gradient", at_least=1, at_most=2**20)
    logit_scale: float = setting(40.0, "multiplies the firing rates in the loss", above=0)

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {"epochs": 4, "batch_size": 50, "learning_rate": 0.05},
        "best": {"hidden": (256,), "epochs": 4, "batch_size": 100, "learning_rate": 0.04},
        "two-layer": {"hidden": (256,), "epochs": 2, "batch_size": 100, "learning_rate": 0.04},
    }


class PercolationRecipe(Recipe[PercolationConfig]):
    config_type = PercolationConfig

    def __init__(self, config: PercolationConfig, spec: DataSpec) -> None:
        super().__init__(config, spec)
        grid, classes = (config.grid_rows, config.grid_columns), len(spec.class_names)
        self.neurons = sum(config.hidden) + classes * config.voters
        self.cells = self.neurons * grid[0] * grid[1]
        wiring = self.neurons * max([math.prod(spec.image_shape), *config.hidden])
        require_memory(
            32.0 * (self.cells * max(config.batch_size, word_count(config.bits)) + wiring),
            "this network",
            "use fewer neurons or bits",
        )
        self.model = PercolationClassifier(classes, config.voters, config.hidden, grid, config.connectivity)
        self._apply: Any = jax.jit(self.model.apply, static_argnames=("bits", "streams"))

    def scores(self, params: PyTree, images: np.ndarray, bits: int = 0) -> np.ndarray:
        bits = bits or self.config.bits

        def through_grids(batch: np.ndarray) -> Array:
            return self._apply(params, jax.random.key(self.config.seed), batch, bits=bits, streams=True)

        return in_batches(through_grids, images, max(1, WORDS_AT_ONCE // (self.cells * word_count(bits))))

    def train(self, data: Dataset, checkpoints: Checkpoints) -> tuple[PyTree, Metrics]:
        config, key = self.config, jax.random.key(self.config.seed)
        variables = jax.jit(partial(self.model.init, bits=1, streams=True))(key, key, data.train.inputs[:1])

        def loss(params: PyTree, wiring: PyTree, batch: Split, step: Step) -> tuple[Array, Array]:
            rates = self._apply(
                {"params": params, "wiring": wiring},
                step.key,
                batch.inputs,
                bits=config.training_bits,
                streams=False,
            )
            return cross_entropy(config.logit_scale * rates, batch.targets)

        def validate(params: PyTree) -> dict[str, float]:
            scores = self.scores(
                variables | {"params": params}, data.validation.inputs, min(config.bits, VALIDATION_BITS)
            )
            return {"accuracy": accuracy(scores, data.validation.targets)}

        def project(params: PyTree) -> PyTree:
            return jax.tree.map(lambda weight: jnp.clip(weight, 0, 1), params)

        params = fit(
            loss,
            variables["params"],
            data.train,
            config,
            tables=variables["wiring"],
            validate=validate,
            project=project,
            checkpoints=checkpoints,
        )
        return variables | {"params": params}, {
            "neurons": self.neurons,
            "cells": self.cells,
            "bits": config.bits,
        }

    def figures(self, params: PyTree, data: Dataset) -> dict[str, Figure]:
        weight, wiring = params["params"]["layer_0"]["weight"], params["wiring"]["layer_0"]["input"]
        heard = data.test.inputs[0].ravel()[wiring[:8]]
        lit = np.random.default_rng(0).random(heard.shape) < heard * weight[:8] + (1 - heard) * (1 - weight[:8])
        return {"weights": pictures.weights(weight), "grids": pictures.grids(lit, self.config.connectivity)}

    def design(self, params: PyTree) -> dict[str, np.ndarray]:
        design = {
            "connectivity": np.asarray(self.config.connectivity),
            "voters": np.asarray(self.config.voters),
        }
        for name, layer in params["params"].items():
            design |= {f"{name}_weight": layer["weight"], f"{name}_input": params["wiring"][name]["input"]}
        return design
