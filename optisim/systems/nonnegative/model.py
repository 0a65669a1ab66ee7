"""Train a signed network, convert it, and go on training it without signs."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, PyTree

from optisim.data import Split
from optisim.layers.cost import Cost, Load, cost_of
from optisim.layers.nonnegative import FIXED, NonNegativeNetwork, as_built, rebalanced, warn_clipped
from optisim.learning.batches import in_batches
from optisim.learning.loop import Problem
from optisim.learning.model import Inventory, Model, count_values
from optisim.learning.multiplicative import clipped_sgd, multiplicative
from optisim.learning.network import Metrics, Network
from optisim.learning.nonnegative import LayerReport, apply_at_full_precision, convert, measure
from optisim.learning.trainer import Trained, Trainer
from optisim.systems.nonnegative.optics import CALIBRATION_IMAGES, TwoRailNetwork
from optisim.systems.nonnegative.settings import NonNegativeSettings


class NonNegativeModel(Model):
    """A network whose every layer is on two rails."""

    settings: NonNegativeSettings
    image_shape: tuple[int, ...]
    classes: int
    measured_once = ("signed_accuracy", "converted_accuracy", "conversion_agreement")

    def setup(self) -> None:
        self.rails = TwoRailNetwork(self.settings, self.image_shape, self.classes)
        nn.share_scope(self, self.rails)

    def __call__(self, images: Array) -> Array:
        return self.rails(images)

    @property
    def optics(self) -> TwoRailNetwork:
        return TwoRailNetwork(self.settings, self.image_shape, self.classes, parent=None)

    def constrain(self, network: Network, params: PyTree) -> PyTree:
        return params  # the optimisers keep the signs

    def signed_network(self, trainer: Trainer) -> Network:
        return trainer.network.changed(model=self.optics.signed)

    def start(self, trainer: Trainer) -> PyTree:
        """The untrained network, converted."""
        initial = self.signed_network(trainer).initial_params()
        sample = trainer.sample[:CALIBRATION_IMAGES]
        _, layers, report = convert(self.optics.signed, {"params": initial}, sample, rebalance=False)
        return {"layers": layers, **_full_scales(report)}

    def first_problem(self, trainer: Trainer) -> Problem | None:
        if self.settings.from_scratch:
            return None
        signed = self.signed_network(trainer)
        return trainer.problem(signed.initial_params(), network=signed, stage="signed")

    def stages(self, trainer: Trainer) -> Trained:
        config, signed, test = self.settings, self.optics.signed, trainer.data.test
        sample, problem, metrics = trainer.sample[:CALIBRATION_IMAGES], self.first_problem(trainer), {}
        params = problem.solve(trainer.checkpoints) if problem else self.signed_network(trainer).initial_params()
        rails, layers, converted = convert(signed, {"params": params}, sample, rebalance=False)
        if problem:
            exact = jax.jit(partial(apply_at_full_precision, signed))
            before = in_batches(partial(exact, {"params": params}), test.inputs)
            after = in_batches(partial(jax.jit(rails.apply), layers), test.inputs)
            pairs = (before, test.targets), (after, test.targets), (after, before.argmax(axis=1))
            accuracies = (float(trainer.network.task.batch_accuracy(*pair)) for pair in pairs)
            metrics = dict(zip(self.measured_once, accuracies, strict=True))
        if epochs := config.epochs if config.from_scratch else config.fine_tune_epochs:
            start = {"layers": layers, **_full_scales(converted)}
            layers = self.problem_without_signs(trainer, start, epochs).solve(trainer.checkpoints)["layers"]
        report = measure(rails, layers, sample)[1]
        described = {name: report[name]._asdict() | {"calibrated": converted[name].calibrated} for name in report}
        ranges = {"layers": described, "largest_range_bits": max(layer.range_bits for layer in report.values())}
        return Trained({"layers": layers, **_full_scales(report)}, metrics | ranges)

    def problem_without_signs(self, trainer: Trainer, params: PyTree, epochs: int) -> Problem:
        """Training of the converted layers, which are given and returned as they would be built."""
        config, network = self.settings, trainer.network
        layers = rebalanced(params["layers"]) if config.rebalance else params["layers"]

        def whole(trained: PyTree) -> PyTree:
            return params | {"layers": as_built({name: layers[name] | parts for name, parts in trained.items()})}

        clips = config.update == "clipped"
        optimiser = clipped_sgd(config.outer_rate) if clips else multiplicative(config.outer_rate, config.inner_rate)
        exact = network.changed(overrides={"optics": "ideal"}) if config.optics.endswith("rings") else network
        return trainer.problem(
            {name: {part: layer[part] for part in layer if part not in FIXED} for name, layer in layers.items()},
            build=whole,
            changes={"epochs": epochs},
            optimiser=optimiser,
            validate=partial(exact.validate, split=trainer.data.validation),
            stage="non-negative",
        )

    def cost(self, network: Network, params: PyTree, heater_mw: Mapping[str, Any]) -> Cost:
        """With each layer's heater powers, where they matter. Two rails double the weights and the modulators.

        Attenuators, and ideal optics, are a passive mask in free space, behind which one detector serves a neuron.
        """
        config, loads = network.settings_of(network.order[0]), []
        rails, (height, width) = 1 if config.optics == "balanced-rings" else 2, self.image_shape[:2]
        for name, layer in params["layers"].items():
            depth, is_recurrent = int(name.partition("_")[2]) if name.startswith("Conv") else 0, "Cell" in name
            uses = (height >> depth) * (width >> depth) if layer["direct"].ndim == 4 else height if is_recurrent else 1
            inputs, neurons = rails * layer["direct"][..., 0].size, layer["direct"].shape[-1]
            loads.append(Load(inputs, neurons, uses, float(heater_mw.get(name, 0)), visits=uses if is_recurrent else 1))
        activations = sum(load.neurons * load.vectors for load in loads)
        return cost_of(config, loads, 0, activations, passive=not config.optics.endswith("rings"))

    def measurements(self, network: Network, params: PyTree, test: Split) -> Metrics:
        clipped: Counter[str] = Counter()
        if self.settings.activation == "relu":  # only an unbounded activation can overrun its α
            count = jax.jit(NonNegativeNetwork(self.optics.signed).apply_and_count)
            for start in range(0, test.size, CALIBRATION_IMAGES):
                counts = count(params["layers"], test.inputs[start : start + CALIBRATION_IMAGES])[1]
                clipped.update(jax.tree.map(int, counts))
            warn_clipped(clipped)
        light = super().measurements(network, params, test)
        on_rings = network.prepared(params).get("on_rings", {})
        cost = self.cost(network, params, {name: layer["heater_mw"] for name, layer in on_rings.items()})
        return {"clipped_inputs": clipped.total(), **cost.metrics(), **light}

    def inventory(self, network: Network, params: PyTree) -> Inventory:
        trained = [layer[name] for layer in params["layers"].values() for name in ("direct", "inverted", "bias")]
        return Inventory(count_values(trained), 0, self.cost(network, params, {}).devices)


def _full_scales(report: dict[str, LayerReport]) -> PyTree:
    scales = "full_scale", "signed_full_scale"
    return {
        scale: {name: np.float32(max(0, getattr(layer, scale))) for name, layer in report.items()} for scale in scales
    }
