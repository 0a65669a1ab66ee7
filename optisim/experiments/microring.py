"""A CNN that is trained digitally, pruned, fine-tuned through ring banks and tested on them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import numpy as np
import optax
from jaxtyping import Array, PyTree
from matplotlib.figure import Figure

from optisim.console import say
from optisim.data import Dataset, DataSpec, Split
from optisim.errors import OptisimError, require_memory
from optisim.experiments.power import PowerTable, device_counts
from optisim.experiments.recipe import Config, Metrics, Recipe, accuracy
from optisim.layers.convnet import ConvNet
from optisim.layers.microring import layer_number
from optisim.layers.ring_chip import Programmed, RingChip
from optisim.learning.loop import Step, Training, fit
from optisim.learning.objectives import cross_entropy, in_batches, random_shift
from optisim.learning.pruning import kernel_counts, network_for, prune, taylor_importance
from optisim.report import microring as pictures
from optisim.runs.checkpoint import Checkpoints
from optisim.settings import setting

IMPORTANCE_IMAGES = 2000
WEIGHT_DECAY = 0.03


@dataclass(frozen=True, kw_only=True)
class MicroringConfig(PowerTable, RingChip, Config):
    """A CNN whose convolutions run on microring weight banks, pruned to save rings."""

    system = "microring"

    kernels: tuple[int, ...] = setting((64,), "kernels in each convolution layer before pruning", at_least=1)
    kernel_size: int = setting(3, "side of a kernel", at_least=1)
    keep_kernels: int = setting(4, "kernels left in all after pruning; 0 prunes none", at_least=0)
    prune_step: int = setting(10, "kernels removed at a time", at_least=1)
    fine_tune_epochs: int = setting(2, "epochs after each pruning step; the last gets six times `epochs`", at_least=1)
    bank_epochs: int = setting(1, "closing epochs through the banks; 0 deploys the digital network", at_least=0)
    shift_pixels: float = setting(0.0, "augment by moving training images up to this far", at_least=0)

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {"kernels": (14,), "epochs": 2, "batch_size": 50, "learning_rate": 0.01},
        "paper": {"epochs": 3, "batch_size": 100, "learning_rate": 0.006, "shift_pixels": 0.7},
    }

    def check_effects(self) -> None:
        if not self.keep_kernels:
            self.refuse_unused("prune_step", unless="kernels are pruned")
        if not self.keep_kernels or sum(self.kernels) - self.keep_kernels <= self.prune_step:
            self.refuse_unused("fine_tune_epochs", unless="pruning takes several steps")

    def check(self) -> None:
        super().check()
        if not self.kernels:
            raise OptisimError("kernels must list at least one layer")
        if self.keep_kernels and not len(self.kernels) <= self.keep_kernels <= sum(self.kernels):
            raise OptisimError(f"keep_kernels must be from {len(self.kernels)}, one to a layer, to {sum(self.kernels)}")


class MicroringRecipe(Recipe[MicroringConfig]):
    config_type = MicroringConfig

    def __init__(self, config: MicroringConfig, spec: DataSpec) -> None:
        super().__init__(config, spec)
        height, width, _ = spec.image_shape
        if min(height, width) < 2 ** len(config.kernels):
            raise OptisimError(f"{height}×{width} images are too small to be halved by {len(config.kernels)} layers")
        maps = sum(count * height * width / 4**i for i, count in enumerate(config.kernels))
        require_memory(
            16 * maps * (max(config.batch_size, 500) + len(spec.class_names)),
            "this network",
            "use fewer kernels",
        )
        self.chip = config.part(RingChip)

    def on_chip(self, params: PyTree) -> tuple[PyTree, dict[str, Programmed]]:
        """The parameters with each convolution's kernel as the banks give it. No input to them is negative."""
        realised, banks = dict(params), {}
        for name in (name for name in params if name.startswith("Conv")):
            kernel, banks[name] = self.chip.realise(jax.numpy.asarray(params[name]["kernel"]), layer_number((name,)))
            realised[name] = params[name] | {"kernel": kernel}
        return realised, banks

    def digital_scores(self, params: PyTree, images: np.ndarray) -> np.ndarray:
        return in_batches(partial(_logits, params), images, 500)

    def scores(self, params: PyTree, images: np.ndarray) -> np.ndarray:
        return self.digital_scores(self.on_chip(params)[0], images)

    def _fit(
        self,
        params: PyTree,
        data: Dataset,
        checkpoints: Checkpoints,
        stage: str,
        on_chip: bool,
        **changes: Any,
    ) -> PyTree:
        def loss(params: PyTree, tables: None, batch: Split, step: Step) -> tuple[Array, Array]:
            images = random_shift(step, batch.inputs, 0 if on_chip else self.config.shift_pixels)
            return cross_entropy(_logits(self.on_chip(params)[0] if on_chip else params, images), batch.targets)

        def validate(params: PyTree) -> dict[str, float]:
            scores = (self.scores if on_chip else self.digital_scores)(params, data.validation.inputs)
            return {"accuracy": accuracy(scores, data.validation.targets)}

        training = self.config.part(Training).replace(**changes)
        optimiser = optax.adamw(training.learning_rate, weight_decay=WEIGHT_DECAY)
        return fit(
            loss,
            params,
            data.train,
            training,
            optimiser=optimiser,
            validate=validate,
            checkpoints=checkpoints,
            stage=stage,
        )

    def pruning_stages(self, data: Dataset, checkpoints: Checkpoints) -> Iterator[tuple[PyTree, PyTree]]:
        """The digital network at each size, before and after its fine-tuning."""
        config, count = self.config, sum(self.config.kernels)
        model = ConvNet(config.kernels, len(self.class_names), config.kernel_size)
        initial = jax.jit(model.init)(jax.random.key(config.seed), data.train.inputs[:1])["params"]
        params = self._fit(initial, data, checkpoints, f"{count}-kernels", False)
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
                changes |= {"epochs": 6 * config.epochs, "learning_rate": 3 * config.learning_rate}
            params = self._fit(pruned, data, checkpoints, f"{count}-kernels", False, **changes)
            yield pruned, params

    def fine_tune_on_banks(
        self, params: PyTree, data: Dataset, checkpoints: Checkpoints, stage: str = "banks"
    ) -> PyTree:
        changes = {"epochs": self.config.bank_epochs, "learning_rate": self.config.learning_rate / 10}
        return self._fit(params, data, checkpoints, stage, True, **changes)

    def train(self, data: Dataset, checkpoints: Checkpoints) -> tuple[PyTree, Metrics]:
        *_, (_, params) = self.pruning_stages(data, checkpoints)
        return self.fine_tune_on_banks(params, data, checkpoints) if self.config.bank_epochs else params, {}

    def power_metrics(self, params: PyTree) -> Metrics:
        kernels = [params[f"Conv_{i}"]["kernel"] for i in range(len(params) - 1)]
        counts = device_counts(self.chip, [(kernel[..., 0].size, kernel.shape[-1]) for kernel in kernels])
        return {"kernels": sum(kernel_counts(params)), **self.config.power_metrics(counts)}

    def evaluate(self, params: PyTree, test: Split, scores: np.ndarray) -> Metrics:
        banks = self.on_chip(params)[1].values()
        unreached = sum(int(layer.unreached) for layer in banks)
        if unreached:
            say(f"warning: {unreached} weights were not reached; the accuracy is for what the rings give")
        return super().evaluate(params, test, scores) | {
            "digital_accuracy": accuracy(self.digital_scores(params, test.inputs), test.targets),
            "unreached_weights": unreached,
            "largest_weight_miss": max(float(np.abs(layer.miss).max()) for layer in banks),
            **self.power_metrics(params),
        }

    def figures(self, params: PyTree, data: Dataset) -> dict[str, Figure]:
        first = self.on_chip(params)[1]["Conv_0"]
        detuning = self.chip.detuning_rad(
            first.heater_mw, self.chip.scatter_rad(len(first.heater_mw), layer_number(("Conv_0",)))
        )
        return {
            "kernels": pictures.kernels(params["Conv_0"]["kernel"]),
            "bank_spectrum": pictures.bank_spectrum(self.chip, detuning[0], first.weights[0]),
        }

    def design(self, params: PyTree) -> dict[str, np.ndarray]:
        realised, banks = self.on_chip(params)
        design = {"channel_um": self.chip.channel_um}
        for name, layer in realised.items():
            design |= {f"{name}_{part}": np.asarray(value) for part, value in layer.items()}
        for name, programmed in banks.items():
            design[f"{name}_heater_mw"], design[f"{name}_ring_weights"] = np.asarray(programmed[:2])
            design[f"{name}_bank_gain"] = np.asarray(
                self.chip.targets(jax.numpy.asarray(params[name]["kernel"]))[1][:, 0]
            )
        return design


@jax.jit
def _logits(params: PyTree, images: Array) -> Any:
    with jax.default_matmul_precision("highest"):
        return network_for(params).apply({"params": params}, images)
