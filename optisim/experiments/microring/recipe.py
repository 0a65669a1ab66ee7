"""A CNN that is trained digitally, pruned, fine-tuned through ring banks and tested on them."""

import math
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree
from matplotlib.figure import Figure

from optisim.console import say
from optisim.data import Dataset, DataSpec, Split
from optisim.errors import OptisimError
from optisim.experiments.bench import OneLayerRecipe
from optisim.experiments.light_budget import PHOTONS
from optisim.experiments.microring.config import MicroringConfig
from optisim.experiments.power import device_counts
from optisim.experiments.recipe import Errors, Imperfection, Inventory, Metrics, accuracy, count_values
from optisim.export import long_table
from optisim.hardware.protocol import Shapes
from optisim.hardware.ring_rig import RingRig
from optisim.layers.convnet import ConvNet
from optisim.layers.convolution import pooled
from optisim.layers.device import Device
from optisim.layers.microring import layer_number
from optisim.layers.ring_chip import Programmed, RingChip
from optisim.layers.ring_detectors import detected_convolution, passed_share
from optisim.learning.loop import MAX_EPOCHS, Problem, Step, Training
from optisim.learning.objectives import cross_entropy, in_batches, random_shift
from optisim.learning.pruning import kernel_counts, network_for, prune, taylor_importance
from optisim.learning.surrogates.rings import RingSurrogate
from optisim.physics.numerics import is_on, salted
from optisim.report import microring as pictures
from optisim.runs.checkpoint import Checkpoints

IMPORTANCE_IMAGES = 2000
WEIGHT_DECAY = 0.03


class MicroringRecipe(OneLayerRecipe[MicroringConfig]):
    config_type = MicroringConfig
    also_on_hardware = ("tuning_bits",)  # which is never off, and is refused there if it was chosen
    images_at_once = 500

    def __init__(self, config: MicroringConfig, spec: DataSpec) -> None:
        super().__init__(config, spec)
        height, width, _ = spec.image_shape
        if min(height, width) < 2 ** len(config.kernels):
            raise OptisimError(f"{height}×{width} images are too small to be halved by {len(config.kernels)} layers")
        maps = sum(count * height * width / 4**i for i, count in enumerate(config.kernels))
        self.require_memory(
            16 * maps * (max(config.batch_size, 500) + len(spec.class_names)), "this network", "use fewer kernels"
        )
        self.chip, kernels = config.part(RingChip), config.keep_kernels or config.kernels[0]
        self.differs_as_made = bool(config.scatter_um)
        self.kernel_shape = (config.kernel_size, config.kernel_size, 1, kernels)
        banks = kernels * self.chip.banks_for(config.kernel_size**2)
        self.shapes = Shapes((height, width), (banks, config.rings), (height, width, kernels))

    def imperfections(self) -> dict[str, Imperfection]:
        return {
            "temperature_k": Imperfection((0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)),
            "unseen_scatter_um": Imperfection((1e-6, 2e-6, 5e-6, 1e-5, 2e-5, 5e-5, 1e-4)),
            "tuning_bits": Imperfection((12, 10, 9, 8, 7, 6, 5), off=24, random=False),
            "photons": PHOTONS,
        }

    def fabricated(self, params: PyTree, tables: None, images: Array, key: PRNGKeyArray, errors: Errors) -> Array:
        return self.perturbed(params, tables, images, key, errors, jax.random.randint(key, (), 1, 2**30))

    def perturbed(
        self, params: PyTree, tables: None, images: Array, key: PRNGKeyArray, errors: Errors, chip_number: Any = 0
    ) -> Array:
        realised, banks = self.on_chip(params, key, errors, chip_number)
        if not is_on(errors["photons"]):
            return _logits(realised, images)
        products = []
        for i, (name, passed) in enumerate(self._passed(banks, chip_number).items()):
            measure = partial(
                self.config.measured, jax.random.fold_in(salted(key, images), i), photons=errors["photons"]
            )
            gain = self.chip.targets(jnp.asarray(params[name]["kernel"]))[1]
            products.append(detected_convolution(self.chip, passed, gain, measure))
        with jax.default_matmul_precision("highest"):
            return network_for(params).clone(fused=False).apply({"params": realised}, images, products=products)  # type: ignore[return-value]

    def _passed(self, banks: dict[str, Programmed], chip_number: Any = 0) -> dict[str, Array]:
        names = (f"Conv_{i}" for i in range(len(banks)))
        return {name: passed_share(self.chip, banks[name], layer_number((name,)) ^ chip_number) for name in names}

    def throughput(self, params: PyTree, images: np.ndarray) -> float:
        """From the modulators on, with lossless splitters: the harmonic mean over layers of the channels' mean."""
        return statistics.harmonic_mean(float(share.mean()) for share in self._passed(self.on_chip(params)[1]).values())

    def light_needed(self, throughput: float, photons: float) -> Metrics:
        return self.config.budget_metrics(throughput, self.chip.channel_um.mean(), photons, len(self.config.kernels))

    def inventory(self, params: PyTree) -> Inventory:
        kernels = count_values([layer["kernel"] for name, layer in params.items() if name.startswith("Conv")])
        # On hardware the banks' controls stand for the kernel, which is no longer trained.
        controls = params["banks"]["controls"].size if "banks" in params else 0
        optical, power = controls or kernels * (not self.config.freeze_controls), self.power_metrics(params)
        return Inventory(optical, count_values(params) - kernels - controls, power["devices"], power)

    def untrained(self, data: Dataset) -> PyTree:
        return self.first_problem(data).params

    def _unseen_rad(self, key: PRNGKeyArray, errors: Errors, layer: int, kernel: Array) -> Array:
        """One temperature for the whole chip, and scatter for each ring."""
        warmer = errors["temperature_k"] * jax.random.normal(key) * self.config.drift_um_per_k
        scatter = jax.random.normal(jax.random.fold_in(key, layer), self.chip.to_banks(kernel).shape)
        return jnp.asarray(self.chip.shift_rad(warmer + errors["unseen_scatter_um"] * scatter))

    def on_chip(
        self, params: PyTree, key: PRNGKeyArray | None = None, errors: Errors | None = None, chip_number: Any = 0
    ) -> tuple[PyTree, dict[str, Programmed]]:
        """The parameters with each convolution's kernel as the banks give it. No input to them is negative.

        Chip 0 is the one that `chip_seed` draws. Each other has its own scatter, and is calibrated for it.
        """
        realised, banks = dict(params), {}
        for name in (name for name in params if name.startswith("Conv")):
            kernel, layer = jnp.asarray(params[name]["kernel"]), layer_number((name,))
            faults = (
                ()
                if key is None or errors is None
                else (self._unseen_rad(key, errors, layer, kernel), errors["tuning_bits"])
            )
            kernel, banks[name] = self.chip.realise(kernel, layer ^ chip_number, *faults)
            realised[name] = params[name] | {"kernel": kernel}
        return realised, banks

    def digital_scores(self, params: PyTree, images: np.ndarray) -> np.ndarray:
        return in_batches(partial(_logits, params), images, 500)

    def simulated_scores(self, params: PyTree, images: np.ndarray) -> np.ndarray:
        if self.config.photons:
            return super().simulated_scores(params, images)
        return self.digital_scores(self.on_chip(params, self.test_key, self.errors)[0], images)

    def with_controls(self, params: PyTree) -> PyTree:
        """The parameters with the controls that would give the kernel on a chip that is exactly as designed."""
        if "banks" in params:
            return params
        target, gain = self.chip.targets(jnp.asarray(params["Conv_0"]["kernel"]))
        by_kernel = gain.reshape(self.kernel_shape[-1], -1).max(axis=1)
        target = target * gain / jnp.repeat(by_kernel, len(gain) // len(by_kernel))[:, None]
        heater_mw = self.chip.program(target, jnp.zeros_like(target)).heater_mw
        return params | {"banks": {"controls": self.chip.controls_for(heater_mw), "gain": by_kernel}}

    def start_on_hardware(self, data: Dataset, checkpoints: Checkpoints) -> PyTree:
        *_, (_, params) = self.pruning_stages(data, checkpoints)
        return self.with_controls(params)

    def scores_through(self, device: Device, params: PyTree, images: Any) -> Any:
        banks = self.with_controls(params)["banks"]
        return _after_banks(params, banks["gain"], device(images[..., 0], banks["controls"]), self.config.kernel_size)

    def optimiser(self, learning_rate: float) -> optax.GradientTransformation:
        return optax.adam(learning_rate / 5)

    def project(self, params: PyTree) -> PyTree:
        return params | {"banks": params["banks"] | {"controls": jnp.clip(params["banks"]["controls"], 0, 1)}}

    def simulated_rig(self) -> RingRig:
        return RingRig(self.shapes, self.chip, self.kernel_shape, self.config.rig_seed, self.config.severity)

    def surrogate(self) -> RingSurrogate:
        return RingSurrogate(self.chip, self.kernel_shape)

    def _problem(self, params: PyTree, data: Dataset, stage: str, on_chip: bool, **changes: Any) -> Problem:
        def loss(params: PyTree, tables: None, batch: Split, step: Step) -> tuple[Array, Array]:
            images = random_shift(step, batch.inputs, 0 if on_chip else self.config.shift_pixels)
            logits = self.perturbed(params, None, images, step.key, self.errors) if on_chip else _logits(params, images)
            return cross_entropy(logits, batch.targets, self.class_weights)

        def validate(params: PyTree) -> dict[str, float]:
            scores = (self.simulated_scores if on_chip else self.digital_scores)(params, data.validation.inputs)
            return self.measure(scores, data.validation.targets)

        training = self.config.part(Training).replace(**changes)
        optimiser = optax.adamw(training.learning_rate, weight_decay=WEIGHT_DECAY)
        if self.config.freeze_controls:
            kernels = jax.tree.map(lambda array: array.ndim == 4, params)
            optimiser = optax.chain(optimiser, optax.masked(optax.set_to_zero(), kernels))
        return Problem(loss, params, data.train, training, validate, optimiser=optimiser, stage=stage)

    def first_problem(self, data: Dataset) -> Problem:
        model = ConvNet(self.config.kernels, len(self.class_names), self.config.kernel_size)
        initial = jax.jit(model.init)(jax.random.key(self.config.seed), data.train.inputs[:1])["params"]
        return self._problem(initial, data, f"{sum(self.config.kernels)}-kernels", False)

    def pruning_stages(self, data: Dataset, checkpoints: Checkpoints) -> Iterator[tuple[PyTree, PyTree]]:
        """The digital network at each size, before and after its fine-tuning."""
        config, count = self.config, sum(self.config.kernels)
        params = self.first_problem(data).solve(checkpoints)
        yield params, params
        while config.keep_kernels and count > config.keep_kernels:
            removed = min(config.prune_step, count - config.keep_kernels)
            count -= removed
            sample = data.train.take(
                np.random.default_rng([config.seed, count]).permutation(data.train.size)[:IMPORTANCE_IMAGES]
            )
            pruned = prune(params, taylor_importance(params, sample), removed)
            changes: dict[str, Any] = {"epochs": config.fine_tune_epochs, "seed": (config.seed + count) % 2**31}
            if count == config.keep_kernels:
                # The last few kernels must change a lot to do the work of all, and they are cheap to train.
                changes |= {"epochs": min(6 * config.epochs, MAX_EPOCHS), "learning_rate": 3 * config.learning_rate}
            params = self._problem(pruned, data, f"{count}-kernels", False, **changes).solve(checkpoints)
            yield pruned, params

    def problem_on_banks(self, params: PyTree, data: Dataset) -> Problem:
        changes = {"epochs": self.config.bank_epochs, "learning_rate": self.config.learning_rate / 10}
        return self._problem(params, data, "banks", True, **changes)

    def train(self, data: Dataset, checkpoints: Checkpoints) -> tuple[PyTree, Metrics]:
        if self.hardware is not None:
            return self.learn_on_hardware(data, checkpoints)
        *_, (_, params) = self.pruning_stages(data, checkpoints)
        return self.problem_on_banks(params, data).solve(checkpoints) if self.config.bank_epochs else params, {}

    def power_metrics(self, params: PyTree) -> Metrics:
        kernels = [params[f"Conv_{i}"]["kernel"] for i in range(len(self.config.kernels))]
        counts = device_counts(self.chip, [(kernel[..., 0].size, kernel.shape[-1]) for kernel in kernels])
        return {
            "kernels": sum(kernel_counts(params)),
            **self.config.power_metrics(counts, math.prod(self.shapes.input_shape)),
        }

    def evaluate(self, params: PyTree, test: Split, scores: np.ndarray) -> Metrics:
        if self.hardware is not None:
            return super().evaluate(params, test, scores) | self.power_metrics(params)
        banks = self.on_chip(params)[1].values()
        unreached = sum(int(layer.unreached) for layer in banks)
        if unreached:
            say(f"warning: {unreached} weights were not reached; the accuracy is for what the rings give")
        return super().evaluate(params, test, scores) | {
            "digital_accuracy": accuracy(self.digital_scores(params, test.inputs), test.targets),
            "unreached_weights": unreached,
            "largest_weight_miss": max(float(np.abs(layer.miss).max()) for layer in banks),
            **self.power_metrics(params),
            **self.light_budget(params, test.inputs, self.config.photons),
        }

    def figures(self, params: PyTree, data: Dataset) -> dict[str, Figure]:
        if "banks" in params:
            return {"controls": pictures.controls(params["banks"]["controls"])}
        first = self.on_chip(params)[1]["Conv_0"]
        detuning = self.chip.detuning_rad(
            first.heater_mw, self.chip.scatter_rad(len(first.heater_mw), layer_number(("Conv_0",)))
        )
        return {
            "kernels": pictures.kernels(params["Conv_0"]["kernel"]),
            "bank_spectrum": pictures.bank_spectrum(self.chip, detuning[0], first.weights[0]),
        }

    def design(self, params: PyTree) -> dict[str, np.ndarray]:
        design = {"channel_um": self.chip.channel_um}
        if "banks" in params:
            realised = {"Conv_0": {"bias": params["Conv_0"]["bias"], **params["banks"]}, "Dense_0": params["Dense_0"]}
            design["Conv_0_heater_mw"] = np.asarray(self.chip.heater_mw_for(params["banks"]["controls"]))
        else:
            realised, banks = self.on_chip(params)
            for name, programmed in banks.items():
                design[f"{name}_heater_mw"] = np.asarray(self.chip.stepped(programmed.heater_mw))
                design[f"{name}_ring_weights"] = np.asarray(programmed.weights)
                design[f"{name}_bank_gain"] = np.asarray(
                    self.chip.targets(jnp.asarray(params[name]["kernel"]))[1][:, 0]
                )
        return design | {
            f"{name}_{part}": np.asarray(v) for name, layer in realised.items() for part, v in layer.items()
        }

    def table(self, params: PyTree) -> dict[str, Any]:
        design = self.design(params)
        heaters = {name.removesuffix("_heater_mw"): mw for name, mw in design.items() if name.endswith("_heater_mw")}
        columns = long_table({name: {"heater_mw": mw} for name, mw in heaters.items()}, "bank", "ring")
        return columns | {"channel_um": design["channel_um"][columns["ring"]]}


@partial(jax.jit, static_argnums=3)
def _after_banks(params: PyTree, gain: Array, frames: Array, kernel_size: int) -> Array:
    """The electronics behind ring hardware, whose frames are ½ + Σ w·x / (2 · taps)."""
    maps = jax.nn.relu(pooled((frames - 0.5) * (2 * kernel_size**2) * gain) + params["Conv_0"]["bias"])
    return maps.reshape(len(maps), -1) @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"]


@jax.jit
def _logits(params: PyTree, images: Array) -> Any:
    with jax.default_matmul_precision("highest"):
        return network_for(params).apply({"params": params}, images)
