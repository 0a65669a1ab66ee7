"""A light-field network with its task: what it is trained on, and how it is judged."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from optisim.data import Split
from optisim.layers.device import Device
from optisim.layers.lightfield import LightFieldNetwork, within_bounds
from optisim.learning.loop import Step
from optisim.learning.objectives import cross_entropy

FINAL_SOFTNESS = 0.1
LAYOUT_RATE = 3.0


@dataclass(frozen=True, eq=False)
class LightFieldTask:
    """Implements `Network`. Without `statistics`, the relays normalise by the batch in hand."""

    module: LightFieldNetwork
    logit_scale: float
    dead: np.ndarray
    class_weights: np.ndarray | None
    freeze_controls: bool
    train_layout: bool
    measure_classes: Callable[[np.ndarray, np.ndarray], dict[str, float]]

    def _apply(self, params: PyTree, statistics: PyTree, method: str, *arguments: Any, **options: Any) -> Any:
        variables = {"params": params} | ({"batch_stats": statistics} if statistics else {})
        return self.module.apply(variables, *arguments, method=method, mutable=["batch_stats"], **options)

    def initial_params(self, seed: int) -> PyTree:
        images = jnp.zeros((2, *self.module.frame_shape))
        variables = jax.jit(lambda key: self.module.init(key, lambda x, _: x, images))(jax.random.key(seed))
        return self.project(variables["params"])

    def optimiser(self, learning_rate: float) -> optax.GradientTransformation:
        """Adam, with larger steps for the layout's logits, which have no bounds to be measured against."""

        rates = {"layout": LAYOUT_RATE, "controls": float(not self.freeze_controls)}

        def rescaled(updates: PyTree, params: PyTree) -> PyTree:
            return {name: optax.tree.scale(rates.get(name, 1), update) for name, update in updates.items()}

        return optax.chain(optax.adam(learning_rate), optax.stateless(rescaled))

    def project(self, params: PyTree) -> PyTree:
        return within_bounds(params) | {"controls": jnp.where(self.dead, 1, jnp.clip(params["controls"], 0, 1))}

    def hidden(self, params: PyTree, device: Device, images: Any, statistics: PyTree = None) -> tuple[Array, PyTree]:
        """What the last layer shows, and the statistics that the relays used."""
        shown, kept = self._apply(params, statistics, "hidden_layers", device, images, measure=not statistics)
        return shown, kept.get("batch_stats", {})

    def outputs(self, params: PyTree, device: Device, images: Any, statistics: PyTree = None) -> Array:
        return self._apply(params, None, "last_layer", device, self.hidden(params, device, images, statistics)[0])[0][0]

    def loss(self, params: PyTree, device: Device, batch: Split, step: Step) -> tuple[Array, Array]:
        return self.loss_and_level(params, device, batch, step)[:2]

    def loss_and_level(self, params: PyTree, device: Device, batch: Split, step: Step) -> tuple[Array, Array, Array]:
        shown = self.hidden(params, device, batch.inputs)[0]
        softness = FINAL_SOFTNESS**step.progress if self.train_layout else None
        return self.last_layer_loss(params, device, Split(shown, batch.targets), softness)

    def last_layer_loss(
        self, params: PyTree, device: Device, batch: Split, softness: Any = None
    ) -> tuple[Array, Array, Array]:
        """The loss, the accuracy and the camera's mean level, for a batch of what the last layer shows."""
        (outputs, level), _ = self._apply(params, None, "last_layer", device, batch.inputs, softness)
        return *self.judge(outputs, batch.targets), level

    def judge(self, outputs: Array, targets: Array) -> tuple[Array, Array]:
        if not self.module.classes:
            error, accuracy = depth_measures(outputs, targets)
            return jnp.log(error + 1e-6), accuracy
        return cross_entropy(self.logit_scale * outputs, targets, self.class_weights)

    def measure(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        if not self.module.classes:
            error, accuracy = depth_measures(outputs, targets)
            return {"accuracy": float(accuracy), "depth_error": float(error)}
        return self.measure_classes(outputs, targets)


def depth_measures(estimate: Any, depth: Any) -> tuple[Array, Array]:
    """Squared error over squared depth, and the share of pixels within 25%. A depth of zero is missing."""
    known = depth > 0
    error = jnp.sum(known * (estimate - depth) ** 2) / jnp.maximum(jnp.sum(depth**2), 1e-30)
    close = known & (estimate < 1.25 * depth) & (depth < 1.25 * estimate)
    return error, close.sum() / jnp.maximum(known.sum(), 1)
