"""The training loop that every system uses."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from optisim.console import progress_bar, say
from optisim.errors import OptisimError
from optisim.runs.checkpoint import Checkpoints, History
from optisim.settings import Settings, setting

# Control returns to Python about this often, for the progress bar and for Ctrl-C.
SECONDS_PER_CALL = 0.5


@dataclass(frozen=True, kw_only=True)
class Training(Settings):
    seed: int = setting(0, "seeds every random choice", at_least=0, below=2**31)
    epochs: int = setting(10, "passes over the training images", at_least=1)
    batch_size: int = setting(500, "images in a step", at_least=1)
    learning_rate: float = setting(0.1, "the optimiser's starting rate", above=0)
    schedule: Literal["cosine", "halving", "constant"] = setting(
        "cosine", "how the rate falls; halving halves it after an epoch in which training accuracy drops"
    )


class Step(NamedTuple):
    """What a loss may know about the step it is in."""

    key: PRNGKeyArray
    progress: Float[Array, ""]  # from 0 to 1 over the whole training


# (params, tables, batch, step) -> (loss, accuracy). Tables are the large constants, such as a geometry.
Loss = Callable[[PyTree, PyTree, Any, Step], tuple[Array, Array]]


class State(NamedTuple):
    params: PyTree
    optimiser: optax.OptState
    step: Int[Array, ""]
    rate_scale: Float[Array, ""]


@dataclass(frozen=True)
class Optimisation:
    """Jitted gradient steps on a loss. `project` puts the parameters back in their bounds after each."""

    loss: Loss
    optimiser: optax.GradientTransformation
    total_steps: int
    cosine: bool = True
    project: Callable[[PyTree], PyTree] = lambda params: params

    def start(self, params: PyTree) -> State:
        return State(params, self.optimiser.init(params), jnp.zeros((), jnp.int32), jnp.ones((), jnp.float32))

    def step(self, state: State, tables: PyTree, batch: Any, key: PRNGKeyArray) -> tuple[State, Array]:
        progress = jnp.minimum(state.step / self.total_steps, 1)
        now = Step(jax.random.fold_in(key, state.step), progress)
        measures, gradient = jax.value_and_grad(self.loss, has_aux=True)(state.params, tables, batch, now)
        updates, optimiser = self.optimiser.update(gradient, state.optimiser, state.params)
        scale = state.rate_scale * ((1 + jnp.cos(jnp.pi * progress)) / 2 if self.cosine else 1)
        params = self.project(optax.apply_updates(state.params, optax.tree.scale(scale, updates)))
        return State(params, optimiser, state.step + 1, state.rate_scale), jnp.array(measures, jnp.float32)

    @partial(jax.jit, static_argnums=0)
    def _steps(
        self, carry: tuple[State, Array], tables: PyTree, data: Any, batches: Array, key: Array, start: int, stop: int
    ) -> tuple[State, Array]:
        def body(i: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            state, measures = self.step(carry[0], tables, jax.tree.map(lambda a: a[batches[i]], data), key)
            return state, carry[1] + measures

        return jax.lax.fori_loop(start, stop, body, carry)

    def run(
        self,
        state: State,
        tables: PyTree,
        data: Any,
        batches: Int[np.ndarray, "steps batch"],
        key: PRNGKeyArray,
        advance: Callable[[int], None] = lambda steps: None,
    ) -> tuple[State, float, float]:
        """Take a step on each row of indices into `data`. Returns the mean loss and accuracy too."""
        carry, indices = (state, jnp.zeros(2, jnp.float32)), jnp.asarray(batches)
        done, count = 0, 1
        while done < len(batches):
            count, began = min(count, len(batches) - done), time.monotonic()
            carry = jax.block_until_ready(self._steps(carry, tables, data, indices, key, done, done + count))
            advance(count)
            done += count
            count = max(1, int(count * SECONDS_PER_CALL / (time.monotonic() - began + 1e-4)))
        state, (loss, accuracy) = carry[0], np.asarray(carry[1]) / len(batches)
        if not np.isfinite(loss) or not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
            raise OptisimError(
                f"training diverged by step {int(state.step)}: the loss or the parameters are no longer finite. "
                "The last good checkpoint is kept; try a lower learning_rate"
            )
        return state, float(loss), float(accuracy)


def shuffled_batches(size: int, batch_size: int, *seed: int) -> Int[np.ndarray, "steps batch"]:
    """One pass over the examples in a seeded order, without the few that would not fill a batch."""
    batch_size = min(batch_size, size)
    order = np.random.default_rng(seed).permutation(size).astype(np.int32)
    return order[: size - size % batch_size].reshape(-1, batch_size)


def report_epoch(stage: str, history: History, epochs: int) -> None:
    shown = (
        f"{name.replace('_', ' ')} {value:{'d' if isinstance(value, int) else '.4f'}}"
        for name, value in history[-1].items()
    )
    say(f"{stage} epoch {len(history)}/{epochs}: {', '.join(shown)}")


def fit(
    loss: Loss,
    params: PyTree,
    data: Any,
    training: Training,
    *,
    validate: Callable[[PyTree], dict[str, float]],
    tables: PyTree = None,
    optimiser: optax.GradientTransformation | None = None,
    project: Callable[[PyTree], PyTree] = Optimisation.project,
    checkpoints: Checkpoints | None = None,
    stage: str = "train",
) -> PyTree:
    """Minimise `loss` over `data`, any pytree of arrays with one row to an example. Adam is the default.

    Each epoch's order and keys follow from the seed and its number, so a resumed stage repeats an unbroken one.
    """
    size = len(jax.tree.leaves(data)[0])
    steps = size // min(training.batch_size, size)
    optimiser = optimiser or optax.adam(training.learning_rate)
    optimisation = Optimisation(loss, optimiser, steps * training.epochs, training.schedule == "cosine", project)
    checkpoints = checkpoints or Checkpoints()
    state, history = checkpoints.restore(stage, optimisation.start(params))
    data, key = jax.device_put(data), jax.random.key(training.seed)

    with progress_bar(stage, optimisation.total_steps, len(history) * steps) as advance:
        for epoch in range(len(history), training.epochs):
            batches = shuffled_batches(size, training.batch_size, training.seed, epoch)
            state, mean_loss, accuracy = optimisation.run(state, tables, data, batches, key, advance)
            if training.schedule == "halving" and history and accuracy < history[-1]["train_accuracy"]:
                state = state._replace(rate_scale=state.rate_scale / 2)
            validation = {f"validation_{name}": value for name, value in validate(state.params).items()}
            history = [*history, {"loss": mean_loss, "train_accuracy": accuracy, **validation}]
            checkpoints.save(stage, state, history)
            report_epoch(stage, history, training.epochs)
    return state.params
