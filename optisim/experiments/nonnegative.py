"""Train a signed network, convert it, and go on training it without signs."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from matplotlib.figure import Figure

from optisim.data import Dataset, DataSpec, Split
from optisim.errors import OptisimError, require_memory
from optisim.experiments.power import PowerTable, device_counts
from optisim.experiments.recipe import Config, Metrics, Recipe, accuracy
from optisim.layers.nonnegative import NonNegativeNetwork, signed_bias, two_rail_layer
from optisim.layers.nonnegative_optics import on_attenuators, on_balanced_banks, on_drop_ports
from optisim.layers.ring_chip import RingChip
from optisim.layers.signed import Activation, Architecture, SignedNetwork
from optisim.learning.loop import Step, Training, fit
from optisim.learning.multiplicative import clipped_sgd, multiplicative
from optisim.learning.nonnegative import convert, measure
from optisim.learning.objectives import cross_entropy, in_batches
from optisim.report.figures import panels, show
from optisim.runs.checkpoint import Checkpoints
from optisim.settings import setting

CALIBRATION_IMAGES = 1000
Optics = Literal["ideal", "attenuators", "drop-rings", "balanced-rings"]


@dataclass(frozen=True, kw_only=True)
class NonNegativeConfig(PowerTable, Config):
    """An MLP, CNN or RNN with no negative weight, bias or signal."""

    system = "nonnegative"

    architecture: Architecture = setting("mlp", "the kind of network")
    activation: Activation = setting("sinusoidal", "sigmoid is the photonic one; relu gets a bound from the data")
    hidden: tuple[int, ...] = setting(
        (), "width of each hidden layer; by default 256, 16 48 or 128 by architecture", at_least=1
    )
    from_scratch: bool = setting(False, "convert before any training, and spend the epochs without signs")
    fine_tune_epochs: int = setting(2, "epochs without signs after conversion", at_least=0)
    update: Literal["multiplicative", "clipped"] = setting("multiplicative", "how training without signs steps")
    outer_rate: float = setting(
        0.003, "η_out of the multiplicative update, or the rate of clipped SGD", above=0, below=1
    )
    inner_rate: float = setting(300.0, "η_in of the multiplicative update", above=0)
    rebalance: bool = setting(True, "let each bias follow its inverted weights; without it the update is the paper's")
    optics: Optics = setting("ideal", "what the network is tested on; balanced-rings is the signed version")
    extinction_db: float = setting(20.0, "attenuators: how dark they can go", above=0)
    attenuator_bits: int = setting(8, "attenuators: their resolution", at_least=1, at_most=24)
    detector_noise: float = setting(
        0.0, "standard deviation of each reading, as a share of its layer's full scale", at_least=0
    )

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {"epochs": 5, "batch_size": 50, "learning_rate": 0.002},
        "paper": {"epochs": 20, "batch_size": 200, "learning_rate": 0.002},
        "cnn": {
            "architecture": "cnn",
            "epochs": 6,
            "batch_size": 100,
            "learning_rate": 0.004,
            "fine_tune_epochs": 1,
        },
        "rnn": {
            "architecture": "rnn",
            "epochs": 8,
            "batch_size": 200,
            "learning_rate": 0.002,
            "fine_tune_epochs": 1,
        },
        "scratch": {
            "from_scratch": True,
            "epochs": 10,
            "batch_size": 200,
            "outer_rate": 0.1,
            "inner_rate": 300.0,
        },
    }

    def check_effects(self) -> None:
        if self.optics != "attenuators":
            self.refuse_unused("extinction_db", "attenuator_bits", unless="optics is attenuators")
        if self.update != "multiplicative":
            self.refuse_unused("inner_rate", unless="update is multiplicative")
        if self.from_scratch:
            self.refuse_unused("fine_tune_epochs", "learning_rate", unless="a signed network is trained first")
        elif not self.fine_tune_epochs:
            self.refuse_unused("update", "outer_rate", "inner_rate", "rebalance", unless="there are fine_tune_epochs")

    @property
    def widths(self) -> tuple[int, ...]:
        return self.hidden or {"mlp": (256,), "cnn": (16, 48), "rnn": (128,)}[self.architecture]


class NonNegativeRecipe(Recipe[NonNegativeConfig]):
    config_type = NonNegativeConfig
    measured_once = ("signed_accuracy", "converted_accuracy", "conversion_agreement")

    def __init__(self, config: NonNegativeConfig, spec: DataSpec) -> None:
        super().__init__(config, spec)
        (height, width, _), widths = spec.image_shape, config.widths
        if config.architecture == "cnn" and min(height, width) < 2 ** len(widths):
            raise OptisimError(f"{height}×{width} images are too small to be halved by {len(widths)} layers")
        self.model = SignedNetwork(config.architecture, config.activation, widths, len(spec.class_names))
        shapes = jax.eval_shape(self.model.init, jax.random.key(0), jnp.zeros((1, *spec.image_shape)))
        positions = {"mlp": 1, "cnn": height * width, "rnn": height}[config.architecture]
        signals = max(config.batch_size, CALIBRATION_IMAGES) * positions * sum(widths)
        require_memory(
            80 * sum(leaf.size for leaf in jax.tree.leaves(shapes)) + 20 * signals,
            "this network",
            "use smaller layers",
        )
        self.network = NonNegativeNetwork(self.model)
        self._apply = jax.jit(self.network.apply)

    def on_optics(self, params: PyTree) -> tuple[PyTree, dict[str, Array]]:
        """The weights as the configured optics give them, and the full scale of each layer's detectors."""
        config, layers = self.config, jax.tree.map(jnp.asarray, params["layers"])
        if config.optics == "balanced-rings":
            return on_balanced_banks(layers, RingChip()), params["signed_full_scale"]
        realised = layers
        if config.optics == "attenuators":
            realised = on_attenuators(layers, config.extinction_db, config.attenuator_bits)
        elif config.optics == "drop-rings":
            realised = on_drop_ports(layers, RingChip())
        return realised, {
            name: params["full_scale"][name] + realised[name]["shift"] - layers[name]["shift"] for name in layers
        }

    def noisy_scores(self, optics: tuple[PyTree, dict[str, Array]], images: np.ndarray, noise: float) -> np.ndarray:
        layers, full_scale = optics
        options = {
            "noise": {name: noise * top for name, top in full_scale.items()},
            "key": jax.random.key(self.config.seed),
        }
        return in_batches(partial(self._apply, layers, **(options if noise else {})), images)

    def scores(self, params: PyTree, images: np.ndarray) -> np.ndarray:
        return self.noisy_scores(self.on_optics(params), images, self.config.detector_noise)

    def train(self, data: Dataset, checkpoints: Checkpoints) -> tuple[PyTree, Metrics]:
        config, metrics = self.config, {}
        variables = jax.jit(self.model.init)(jax.random.key(config.seed), data.train.inputs[:1])
        signed: Any = jax.jit(self.model.apply)
        if not config.from_scratch:
            variables = self._fit(signed, variables, data, config, checkpoints=checkpoints, stage="signed")
        sample = data.train.inputs[np.random.default_rng(0).permutation(data.train.size)[:CALIBRATION_IMAGES]]
        _, layers, converted = convert(self.model, variables, sample)
        if not config.from_scratch:
            before, after = (
                in_batches(f, data.test.inputs) for f in (partial(signed, variables), partial(self._apply, layers))
            )
            metrics = {
                "signed_accuracy": accuracy(before, data.test.targets),
                "converted_accuracy": accuracy(after, data.test.targets),
                "conversion_agreement": accuracy(after, before.argmax(axis=1)),
            }
        if epochs := config.epochs if config.from_scratch else config.fine_tune_epochs:
            layers = self._train_without_signs(layers, data, epochs, checkpoints)
        report = measure(self.network, layers, sample)[1]
        params = {"layers": layers} | {
            scale: {name: np.float32(max(0, getattr(layer, scale))) for name, layer in report.items()}
            for scale in ("full_scale", "signed_full_scale")
        }
        described = {
            name: layer._replace(calibrated=converted[name].calibrated)._asdict() for name, layer in report.items()
        }
        return params, metrics | {
            "layers": described,
            "largest_range_bits": max(layer.range_bits for layer in report.values()),
        }

    def _fit(self, logits: Any, params: PyTree, data: Dataset, training: Training, **options: Any) -> PyTree:
        def loss(params: PyTree, tables: None, batch: Split, step: Step) -> tuple[Array, Array]:
            return cross_entropy(logits(params, batch.inputs), batch.targets)

        def validate(params: PyTree) -> dict[str, float]:
            return {
                "accuracy": accuracy(
                    in_batches(partial(logits, params), data.validation.inputs), data.validation.targets
                )
            }

        return fit(loss, params, data.train, training, validate=validate, **options)

    def _train_without_signs(self, layers: PyTree, data: Dataset, epochs: int, checkpoints: Checkpoints) -> PyTree:
        """Plainly, a step in W⁻ also moves the response by α times its sum, which swamps the signal.

        With `rebalance` the trained bias is the signed one, as two non-negative parts, and b′ and c follow from it.
        """
        config = self.config

        def trained_part(layer: PyTree) -> PyTree:
            rails, bias = {name: layer[name] for name in ("direct", "inverted")}, signed_bias(layer)
            if not config.rebalance:
                return rails | {"bias": layer["bias"]}
            # Neither part starts at zero, where the multiplicative update would hold it.
            return rails | {"raising": jnp.maximum(bias, 0) + 0.05, "lowering": jnp.maximum(-bias, 0) + 0.05}

        def whole(trained: PyTree) -> PyTree:
            if not config.rebalance:
                return {name: layers[name] | part for name, part in trained.items()}
            return {
                name: two_rail_layer(
                    part["direct"],
                    part["inverted"],
                    part["raising"] - part["lowering"],
                    layers[name]["ceiling"],
                )
                for name, part in trained.items()
            }

        optimiser = (
            multiplicative(config.outer_rate, config.inner_rate)
            if config.update == "multiplicative"
            else clipped_sgd(config.outer_rate)
        )
        logits = jax.jit(lambda trained, images: self.network.apply(whole(trained), images, warn=False))
        start, training = (
            {name: trained_part(layer) for name, layer in layers.items()},
            config.part(Training).replace(epochs=epochs),
        )
        return whole(
            self._fit(
                logits,
                start,
                data,
                training,
                optimiser=optimiser,
                checkpoints=checkpoints,
                stage="non-negative",
            )
        )

    def device_metrics(self, params: PyTree) -> Metrics:
        """Two rails double the weights and modulators. An attenuator is given a tuned ring's power."""
        optics = self.config.optics
        sizes = [(layer["direct"][..., 0].size, layer["direct"].shape[-1]) for layer in params["layers"].values()]
        rails = 1 if optics == "balanced-rings" else 2
        counts = Counter(device_counts(RingChip(), [(rails * inputs, neurons) for inputs, neurons in sizes]))
        if optics in ("ideal", "attenuators"):
            # In free space one detector gathers all of a neuron's light.
            counts["ring"] = sum(2 * inputs * neurons for inputs, neurons in sizes)
            counts["detector"] = counts["amplifier"] = counts["adc"]
        return self.config.power_metrics(counts)

    def evaluate(self, params: PyTree, test: Split, scores: np.ndarray) -> Metrics:
        parts = (test.inputs[i : i + CALIBRATION_IMAGES] for i in range(0, test.size, CALIBRATION_IMAGES))
        # Only an unbounded activation can overrun its α.
        reports = [
            measure(self.network, params["layers"], part)[1] for part in parts if self.config.activation == "relu"
        ]
        clipped = sum(layer.clipped for report in reports for layer in report.values())
        return super().evaluate(params, test, scores) | {"clipped_inputs": clipped} | self.device_metrics(params)

    def figures(self, params: PyTree, data: Dataset) -> dict[str, Figure]:
        figure, axes = panels(2 * len(params["layers"]), 2)
        rails = [
            (name, rail, layer[rail]) for name, layer in params["layers"].items() for rail in ("direct", "inverted")
        ]
        for ax, (name, rail, weights) in zip(axes, rails, strict=True):
            matrix = weights.reshape(-1, weights.shape[-1])
            show(
                ax,
                matrix,
                f"{name}: {rail} rail",
                label="weight",
                cmap="magma",
                aspect="auto",
                vmin=0,
                vmax=np.quantile(matrix, 0.995),
            )
            ax.set(xlabel="neuron", ylabel="input")
        return {"weights": figure}

    def design(self, params: PyTree) -> dict[str, np.ndarray]:
        return {f"{name}_{part}": value for name, layer in params["layers"].items() for part, value in layer.items()}
