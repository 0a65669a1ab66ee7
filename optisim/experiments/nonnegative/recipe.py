"""Train a signed network, convert it, and go on training it without signs."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from matplotlib.figure import Figure

from optisim.data import Dataset, DataSpec, Split
from optisim.errors import OptisimError
from optisim.experiments.light_budget import PHOTONS
from optisim.experiments.nonnegative.config import NonNegativeConfig
from optisim.experiments.power import device_counts
from optisim.experiments.recipe import Errors, Imperfection, Inventory, Metrics, Recipe, accuracy, count_values
from optisim.export import long_table
from optisim.layers.nonnegative import NonNegativeNetwork, signed_bias, two_rail_layer, warn_clipped
from optisim.layers.nonnegative_optics import on_attenuators, on_balanced_banks, on_drop_ports
from optisim.layers.ring_chip import RingChip
from optisim.layers.signed import SignedNetwork
from optisim.layers.tallies import counted, tallied, tally
from optisim.learning.loop import Problem, Step, Training
from optisim.learning.multiplicative import clipped_sgd, multiplicative
from optisim.learning.nonnegative import LayerReport, apply_at_full_precision, convert, measure
from optisim.learning.objectives import cross_entropy, in_batches
from optisim.physics.numerics import is_on
from optisim.report.figures import panels, show
from optisim.runs.checkpoint import Checkpoints

CALIBRATION_IMAGES = 1000
THROUGHPUT_IMAGES = 100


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
        self.positions = {"mlp": 1, "cnn": height * width, "rnn": height}[config.architecture]
        signals = max(config.batch_size, CALIBRATION_IMAGES) * self.positions * sum(widths)
        self.require_memory(
            80 * sum(leaf.size for leaf in jax.tree.leaves(shapes)) + 20 * signals, "this network", "use smaller layers"
        )
        self.network = NonNegativeNetwork(self.model)
        self._signed: Any = jax.jit(self.model.apply)
        self._noisy_and_clipped = jax.jit(lambda *arguments: counted(partial(self._noisy, *arguments), "clipped"))

    def on_optics(self, params: PyTree, extinction_db: Any = None) -> tuple[PyTree, dict[str, Array]]:
        """The weights as the configured optics give them, and the full scale of each layer's detectors."""
        config, layers = self.config, jax.tree.map(jnp.asarray, params["layers"])
        if config.optics == "balanced-rings":
            return on_balanced_banks(layers, RingChip()), params["signed_full_scale"]
        realised = layers
        if config.optics == "drop-rings":
            realised = on_drop_ports(layers, RingChip())
        elif config.optics == "attenuators" or extinction_db is not None:
            realised = on_attenuators(
                layers, config.extinction_db if extinction_db is None else extinction_db, config.attenuator_bits
            )
        return realised, {
            name: params["full_scale"][name] + realised[name]["shift"] - layers[name]["shift"] for name in layers
        }

    def _noisy(
        self,
        optics: tuple[PyTree, dict[str, Array]],
        images: Array,
        key: PRNGKeyArray,
        noise: Any,
        photons: Any,
    ) -> Array:
        layers, full_scale = optics
        spreads = {name: noise * top for name, top in full_scale.items()} if is_on(noise) else None
        detect = partial(self.config.measured, photons=photons) if is_on(photons) else None
        return self.network.apply(layers, images, noise=spreads, detect=detect, key=key, warn=False)

    def noisy_scores(self, optics: tuple[PyTree, dict[str, Array]], images: np.ndarray, noise: float) -> np.ndarray:
        return self._in_batches(optics, images, noise or None, self.config.photons or None)

    def _in_batches(
        self, optics: tuple[PyTree, dict[str, Array]], images: np.ndarray, noise: float | None, photons: float | None
    ) -> np.ndarray:
        """The scores, with one warning for each layer that clipped inputs."""
        key = jax.random.key(self.config.seed)
        clipped: Counter[str] = Counter()

        def scores(batch: np.ndarray) -> Array:
            outputs, counts = self._noisy_and_clipped(optics, batch, key, noise, photons)
            clipped.update(jax.tree.map(int, counts))
            return outputs

        outputs = in_batches(scores, images)
        warn_clipped(clipped)
        return outputs

    def scores(self, params: PyTree, images: np.ndarray) -> np.ndarray:
        return self.noisy_scores(self.on_optics(params), images, self.config.detector_noise)

    def imperfections(self) -> dict[str, Imperfection]:
        noise = {"detector_noise": Imperfection((1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2))}
        # An ideal run is swept as attenuators. Switched off, their extinction is 100 dB.
        extinction = {"extinction_db": Imperfection((30, 20, 10, 6, 3, 1), off=100, random=False)}
        photons = {} if self.config.optics == "balanced-rings" else {"photons": PHOTONS}
        return noise | (extinction if self.config.optics in ("ideal", "attenuators") else {}) | photons

    @property
    def errors(self) -> Errors:
        return {**super().errors, **({"extinction_db": 100} if self.config.optics == "ideal" else {})}

    def perturbed(self, params: PyTree, tables: None, images: Array, key: PRNGKeyArray, errors: Errors) -> Array:
        swept = errors["extinction_db"] if isinstance(errors.get("extinction_db"), jax.Array) else None
        return self._noisy(self.on_optics(params, swept), images, key, errors["detector_noise"], errors.get("photons"))

    def initial_variables(self, data: Dataset) -> PyTree:
        return jax.jit(self.model.init)(jax.random.key(self.config.seed), data.train.inputs[:1])

    def untrained(self, data: Dataset) -> PyTree:
        _, layers, report = convert(self.model, self.initial_variables(data), data.train.inputs[:CALIBRATION_IMAGES])
        return {"layers": layers, **_full_scales(report)}

    def first_problem(self, data: Dataset) -> Problem | None:
        def logits(variables: PyTree, images: Array, key: PRNGKeyArray) -> Array:
            return self._signed(variables, images)

        if self.config.from_scratch:
            return None
        return self._problem(logits, self.initial_variables(data), data, self.config, stage="signed")

    def train(self, data: Dataset, checkpoints: Checkpoints) -> tuple[PyTree, Metrics]:
        config, metrics, signed = self.config, {}, self.first_problem(data)
        variables = signed.solve(checkpoints) if signed else self.initial_variables(data)
        sample = data.train.inputs[np.random.default_rng(0).permutation(data.train.size)[:CALIBRATION_IMAGES]]
        _, layers, converted = convert(self.model, variables, sample)
        if not config.from_scratch:
            signed_scores = partial(jax.jit(partial(apply_at_full_precision, self.model)), variables)
            before = in_batches(signed_scores, data.test.inputs)
            after = self._in_batches((layers, {}), data.test.inputs, None, None)
            metrics = {
                "signed_accuracy": accuracy(before, data.test.targets),
                "converted_accuracy": accuracy(after, data.test.targets),
                "conversion_agreement": accuracy(after, before.argmax(axis=1)),
            }
        if epochs := config.epochs if config.from_scratch else config.fine_tune_epochs:
            problem, whole = self.problem_without_signs(layers, converted, data, epochs)
            layers = whole(problem.solve(checkpoints))
        report = measure(self.network, layers, sample)[1]
        params = {"layers": layers, **_full_scales(report)}
        described = {
            name: layer._replace(calibrated=converted[name].calibrated)._asdict() for name, layer in report.items()
        }
        return params, metrics | {
            "layers": described,
            "largest_range_bits": max(layer.range_bits for layer in report.values()),
        }

    def _problem(self, logits: Any, params: PyTree, data: Dataset, training: Training, **options: Any) -> Problem:
        def loss(params: PyTree, tables: None, batch: Split, step: Step) -> tuple[Array, Array]:
            return cross_entropy(logits(params, batch.inputs, step.key), batch.targets, self.class_weights)

        def validate(params: PyTree) -> dict[str, float]:
            scores = in_batches(partial(logits, params, key=jax.random.key(0)), data.validation.inputs)
            return self.measure(scores, data.validation.targets)

        return Problem(loss, params, data.train, training, validate, **options)

    def problem_without_signs(
        self, layers: PyTree, converted: dict[str, LayerReport], data: Dataset, epochs: int
    ) -> tuple[Problem, Callable]:
        """The problem, and the function that makes whole layers of its solution.

        Plainly, a step in W⁻ also moves the response by α times its sum, which swamps the signal.

        With `rebalance` the trained bias is the signed one, as two non-negative parts, and b′ and c follow from it.
        """
        config, scales = self.config, _full_scales(converted)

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
                    part["direct"], part["inverted"], part["raising"] - part["lowering"], layers[name]["ceiling"]
                )
                for name, part in trained.items()
            }

        optimiser = (
            multiplicative(config.outer_rate, config.inner_rate)
            if config.update == "multiplicative"
            else clipped_sgd(config.outer_rate)
        )

        @jax.jit
        def logits(trained: PyTree, images: Array, key: PRNGKeyArray) -> Array:
            # Calibrating every bank at each step would be too slow, so rings train as exact weights.
            params = {"layers": whole(trained), **scales}
            full_scale = scales["signed_full_scale" if config.optics == "balanced-rings" else "full_scale"]
            optics = self.on_optics(params) if config.optics == "attenuators" else (params["layers"], full_scale)
            return self._noisy(optics, images, key, config.detector_noise, config.photons)

        start, training = (
            {name: trained_part(layer) for name, layer in layers.items()},
            config.part(Training).replace(epochs=epochs),
        )
        return self._problem(logits, start, data, training, optimiser=optimiser, stage="non-negative"), whole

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
        return self.config.power_metrics(counts, self.positions)

    def throughput(self, params: PyTree, images: np.ndarray) -> float | None:
        """From the modulators on, as the harmonic mean over exposures.

        Both rails are split evenly between the neurons, the largest weight is clear, and the bias's light is not lost.
        """
        if self.config.optics == "balanced-rings":
            return None

        def losses(layers: PyTree, images: Array) -> PyTree:
            def watch(name: str, inputs: Array, reading: Array) -> None:
                layer = layers[name]
                clear = jnp.maximum(layer["direct"].max(), layer["inverted"].max())
                rails = clear * jnp.broadcast_to(layer["ceiling"], layer["direct"].shape[:-1]).sum()
                tally(name, "exposures", 1)
                tally(name, "loss", (rails + layer["bias"].mean()) / (reading.mean() + 1e-30))

            return tallied(partial(self.network.apply, layers, images, watch=watch, warn=False))[1]

        totals = jax.jit(losses)(self.on_optics(params)[0], images[:THROUGHPUT_IMAGES]).values()
        exposures, loss = (sum(float(layer[name]) for layer in totals) for name in ("exposures", "loss"))
        return exposures / max(loss, 1e-30)

    def light_needed(self, throughput: float, photons: float) -> Metrics:
        steps = self.spec.image_shape[0] if self.config.architecture == "rnn" else 1
        exposures = steps * len(self.config.widths) + 1
        return self.config.budget_metrics(throughput, self.config.wavelength_um, photons, exposures)

    def inventory(self, params: PyTree) -> Inventory:
        trained = [layer[name] for layer in params["layers"].values() for name in ("direct", "inverted", "bias")]
        power = self.device_metrics(params)
        names = {} if self.config.optics.endswith("rings") else {"ring": "attenuator"}
        return Inventory(count_values(trained), 0, {names.get(k, k): n for k, n in power["devices"].items()}, power)

    def evaluate(self, params: PyTree, test: Split, scores: np.ndarray) -> Metrics:
        parts = (test.inputs[i : i + CALIBRATION_IMAGES] for i in range(0, test.size, CALIBRATION_IMAGES))
        # Only an unbounded activation can overrun its α.
        reports = [
            measure(self.network, params["layers"], part)[1] for part in parts if self.config.activation == "relu"
        ]
        clipped = sum(layer.clipped for report in reports for layer in report.values())
        costs = self.device_metrics(params) | self.light_budget(params, test.inputs, self.config.photons)
        return super().evaluate(params, test, scores) | {"clipped_inputs": clipped} | costs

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

    def table(self, params: PyTree) -> dict[str, Any]:
        def by_synapse(layer: PyTree) -> dict[str, np.ndarray]:
            direct, inverted = (layer[rail].reshape(-1, layer["bias"].size) for rail in ("direct", "inverted"))
            shared = {"ceiling": np.reshape(layer["ceiling"], (-1, 1)), "bias": layer["bias"], "shift": layer["shift"]}
            return {"direct": direct, "inverted": inverted} | {
                k: np.broadcast_to(v, direct.shape) for k, v in shared.items()
            }

        return long_table({name: by_synapse(layer) for name, layer in params["layers"].items()}, "input", "neuron")

    def in_levels(self, params: PyTree, levels: int) -> PyTree:
        def stepped(layer: PyTree) -> PyTree:
            step = max(layer["direct"].max(), layer["inverted"].max(), 1e-20) / (levels - 1)
            direct, inverted = (jnp.round(layer[rail] / step) * step for rail in ("direct", "inverted"))
            return jax.device_get(two_rail_layer(direct, inverted, signed_bias(layer), layer["ceiling"]))

        return params | {"layers": {name: stepped(layer) for name, layer in params["layers"].items()}}


def _full_scales(report: dict[str, LayerReport]) -> PyTree:
    scales = "full_scale", "signed_full_scale"
    return {
        scale: {name: np.float32(max(0, getattr(layer, scale))) for name, layer in report.items()} for scale in scales
    }
