"""A CNN that is trained digitally, pruned, fine-tuned through ring banks and tested on them."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, PyTree
from matplotlib.figure import Figure

from optisim.console import say
from optisim.data import Dataset, Split
from optisim.errors import OptisimError
from optisim.layers import ring_files
from optisim.layers.convolution import convolve_and_pool, pooled
from optisim.layers.cost import Cost, Load, cost_of
from optisim.layers.ring_chip import RingChip
from optisim.learning.loop import MAX_EPOCHS, Problem
from optisim.learning.model import Inventory, Model, count_values
from optisim.learning.network import Metrics, Network
from optisim.learning.trainer import Trained, Trainer
from optisim.systems.microring.optics import BiasedBanks, HeaterBanks
from optisim.systems.microring.pruning import kernel_counts, prune, taylor_importance
from optisim.systems.microring.settings import MicroringSettings

IMPORTANCE_IMAGES = 2000
WEIGHT_DECAY = 0.03


class RingCNN(Model):
    """Convolutions on rings, and a digital dense layer. It has as many kernels as the parameters that it is given.

    Attributes:
      convolutions: "digital"; "calibrated" banks; or "heaters", for hardware. Those train `banks`, their controls and
        gains, in place of the kernel.
    """

    settings: MicroringSettings
    classes: int
    convolutions: Literal["digital", "calibrated", "heaters"]

    @nn.compact
    def __call__(self, images: Float[Array, "batch height width 1"]) -> Float[Array, "batch classes"]:
        config, x = self.settings, images
        kernels = (config.keep_kernels or config.kernels[0],) if self.convolutions == "heaters" else config.kernels
        with jax.default_matmul_precision("highest"):
            for i, count in enumerate(kernels if self.is_initializing() else kernel_counts(self.variables["params"])):
                x = nn.relu(self._pooled_convolution(x.shape[1:], count, f"Conv_{i}")(x))
            return nn.Dense(self.classes, name="Dense_0")(x.reshape(len(x), -1))

    def _pooled_convolution(self, input_shape: tuple[int, ...], count: int, name: str) -> nn.Module:
        window = (self.settings.kernel_size,) * 2
        kernel_shape = (*window, input_shape[2], count)
        if self.convolutions == "digital":
            return nn.Conv(count, window, conv_general_dilated=convolve_and_pool, name=name)
        if self.convolutions == "calibrated":
            return BiasedBanks(self.settings, input_shape, kernel_shape, pool=True, name=name)
        heaters = HeaterBanks(self.settings.part(RingChip), input_shape[:2], kernel_shape, name="heaters")
        return nn.Conv(count, window, conv_general_dilated=partial(self._behind_heaters, heaters), name=name)

    def _behind_heaters(self, optics: HeaterBanks, images: Array, kernel: Array, *_: Any, **__: Any) -> Array:
        banks: Any = self.get_variable("params", "banks") or optics.controls_for(kernel)
        return pooled((optics(images[..., 0], banks["controls"]) - 0.5) * (2 * kernel[..., 0].size) * banks["gain"])

    def digital(self, network: Network) -> Network:
        return network.changed(model=self.clone(convolutions="digital"), drivers={})

    def stage_problem(self, trainer: Trainer, network: Network, params: PyTree, stage: str, **changes: Any) -> Problem:
        optimiser = optax.adamw(changes.get("learning_rate", self.settings.learning_rate), weight_decay=WEIGHT_DECAY)
        if self.settings.freeze_controls:
            kernels = jax.tree.map(lambda array: array.ndim == 4, params)
            optimiser = optax.chain(optimiser, optax.masked(optax.set_to_zero(), kernels))
        shift_pixels = 0 if network.optics else None
        return trainer.problem(
            params, network=network, stage=stage, changes=changes, optimiser=optimiser, shift_pixels=shift_pixels
        )

    def first_problem(self, trainer: Trainer) -> Problem:
        digital = self.digital(trainer.network)
        return self.stage_problem(trainer, digital, digital.initial_params(), f"{sum(self.settings.kernels)}-kernels")

    def problem_on_banks(self, trainer: Trainer, params: PyTree) -> Problem:
        changes = {"epochs": self.settings.bank_epochs, "learning_rate": self.settings.learning_rate / 10}
        return self.stage_problem(trainer, trainer.network, params, "banks", **changes)

    def pruning_stages(self, trainer: Trainer) -> Iterator[tuple[PyTree, PyTree]]:
        """The digital network at each size, before and after its fine-tuning."""
        config, train, digital = self.settings, trainer.data.train, self.digital(trainer.network)
        count = sum(config.kernels)
        params = self.first_problem(trainer).solve(trainer.checkpoints)
        yield params, params
        while config.keep_kernels and count > config.keep_kernels:
            removed = min(config.prune_step, count - config.keep_kernels)
            count -= removed
            sample = train.take(np.random.default_rng([config.seed, count]).permutation(train.size)[:IMPORTANCE_IMAGES])
            pruned = prune(params, taylor_importance(params, sample), removed)
            changes: dict[str, Any] = {"epochs": config.fine_tune_epochs, "seed": (config.seed + count) % 2**31}
            if count == config.keep_kernels:
                # The last few kernels must change a lot to do the work of all, and they are cheap to train.
                changes |= {"epochs": min(6 * config.epochs, MAX_EPOCHS), "learning_rate": 3 * config.learning_rate}
            problem = self.stage_problem(trainer, digital, pruned, f"{count}-kernels", **changes)
            params = problem.solve(trainer.checkpoints)
            yield pruned, params

    def start(self, trainer: Trainer) -> PyTree:
        """The pruned digital network, from which the banks start."""
        *_, (_, params) = self.pruning_stages(trainer)
        heaters: Any = trainer.network.optics.get("heaters")
        return params | ({"banks": heaters.controls_for(params["Conv_0"]["kernel"])} if heaters else {})

    def optimiser(self, network: Network, learning_rate: float) -> optax.GradientTransformation:
        return optax.adam(learning_rate / 5)  # for hardware; the other stages have their own

    def constrain(self, network: Network, params: PyTree) -> PyTree:
        return params | ({"banks": network.ask("heaters", "constrain", params["banks"])} if "banks" in params else {})

    def stages(self, trainer: Trainer) -> Trained:
        if trainer.cameras:
            return super().stages(trainer)
        params = self.start(trainer)
        if self.settings.bank_epochs:
            params = self.problem_on_banks(trainer, params).solve(trainer.checkpoints)
        return Trained(params)

    def _layers(self, network: Network, params: PyTree, method: str) -> dict[str, Any]:
        """The result of calling `method` on each convolution's optics, by layer name."""
        if "heaters" in network.optics:
            banks = params.get("banks") or network.ask("heaters", "controls_for", params["Conv_0"]["kernel"])
            return {"Conv_0": network.ask("heaters", method, banks)}
        return {label: network.ask(label, method, params[label]) for label in network.optics}

    def cost(self, network: Network, params: PyTree, heater_mw: Mapping[str, Any]) -> Cost:
        """With each layer's heater powers, where they matter. Its light is never negative, so it takes one pass."""
        (height, width, _), loads, operations = network.spec.image_shape, [], 0
        for i in range(len(self.settings.kernels)):
            kernel, positions = params[f"Conv_{i}"]["kernel"], (height >> i) * (width >> i)
            loads.append(Load(kernel[..., 0].size, kernel.shape[-1], positions, np.sum(heater_mw.get(f"Conv_{i}", 0))))
            operations += 1.5 * positions * kernel.shape[-1]  # pooling, and a bias and a ReLU for a quarter of them
        chip = next(
            (own for own in map(network.settings_of, network.optics) if isinstance(own, RingChip)), self.settings
        )
        return cost_of(chip, loads, params["Dense_0"]["kernel"].size, operations)

    def measurements(self, network: Network, params: PyTree, test: Split) -> Metrics:
        kernels = {"kernels": sum(kernel_counts(params))}
        if self.convolutions == "heaters":
            heater_mw = {name: own["heater_mw"] for name, own in self._layers(network, params, "arrays").items()}
            return kernels | self.cost(network, params, heater_mw).metrics()
        banks = {name: own["calibration"] for name, own in self._layers(network, params, "prepared").items()}
        if unreached := sum(int(layer.unreached) for layer in banks.values()):
            say(f"warning: {unreached} weights were not reached; the accuracy is for what the rings give")
        return {
            "digital_accuracy": self.digital(network).validate(params, test)["accuracy"],
            "unreached_weights": unreached,
            "largest_weight_miss": max(float(np.abs(layer.miss).max()) for layer in banks.values()),
            **kernels,
            **self.cost(network, params, {name: layer.heater_mw for name, layer in banks.items()}).metrics(),
            **super().measurements(network, params, test),
        }

    def inventory(self, network: Network, params: PyTree) -> Inventory:
        kernels = count_values([layer["kernel"] for name, layer in params.items() if name.startswith("Conv")])
        controls = params["banks"]["controls"].size if "banks" in params else 0
        optical = controls or kernels * (not self.settings.freeze_controls)
        return Inventory(optical, count_values(params) - kernels - controls, self.cost(network, params, {}).devices)

    def pictures(self, network: Network, params: PyTree, data: Dataset) -> dict[str, Figure]:
        return self._layers(network, params, "pictures")["Conv_0"]

    def in_levels(self, network: Network, params: PyTree, levels: int) -> PyTree:
        raise OptisimError("--levels does not apply to microring runs")

    def _bank_arrays(self, network: Network, params: PyTree) -> dict[str, Any]:
        layers = self._layers(network, params, "arrays")
        if self.convolutions == "heaters":
            own = layers["Conv_0"]
            own |= ring_files.heater_drive(own["heater_mw"], self.settings.heater_ohm)
            own["bank_gain"] = np.repeat(own["gain"], len(own["heater_mw"]) // len(own["gain"]))
        return layers

    def arrays(self, network: Network, params: PyTree) -> dict[str, np.ndarray]:
        layers = self._bank_arrays(network, params)
        layers = {name: {"bias": params[name]["bias"], **own} for name, own in layers.items()}
        layers["Dense_0"] = params["Dense_0"]
        return ring_files.chip_arrays(self.settings) | jax.device_get(flatten_dict(layers, sep="_"))

    def table(self, network: Network, params: PyTree) -> dict[str, Any]:
        return ring_files.ring_table(self.settings, self._bank_arrays(network, params))
