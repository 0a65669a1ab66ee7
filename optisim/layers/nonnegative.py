"""Running a Flax model with no negative weight, bias or signal.

Each layer sees two rails, x and α − x, and its detectors read `z′ = W⁺x + W⁻(α − x) + b′ = z + c`. The
activation is shifted by c. The user's model still supplies the activations, pooling and reshaping: only
its layers' calls are replaced, and its own parameters are not needed.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from optisim.errors import OptisimError
from optisim.layers.convolution import convolve, padded
from optisim.layers.tallies import counted, is_traced, tally, warn_of
from optisim.physics.numerics import matmul, salted, straight_through

LINEAR_LAYERS = (nn.Dense, nn.Conv, nn.SimpleCell)
# The parts of a layer that are not trained.
FIXED = ("ceiling", "shift")
# (the layer's name, the layer, its inputs) -> its response before any activation
Response = Callable[[str, Any, Array], Array]
# (the layer's name, its inputs, its detectors' readings), called while tracing, to `tally` them
Watcher = Callable[[str, Array, Array], None]


def layer_name(layer: nn.Module) -> str:
    """A layer's key among the non-negative parameters: its dotted path, or its class if it is the whole model."""
    return ".".join(layer.path) or type(layer).__name__


def run_with(
    response: Response, model: nn.Module, inputs: Any, call_options: Mapping[str, Any], variables: PyTree = None
) -> Any:
    """Call the model with `response` in place of each linear layer, and without its batch normalisations."""

    def intercept(call: Callable, args: Any, kwargs: Any, context: Any) -> Any:
        layer, given = context.module, [*args, *kwargs.values()]
        if context.method_name != "__call__" or isinstance(getattr(layer, "conv_general_dilated", None), _TwoRails):
            return call(*args, **kwargs)
        if isinstance(layer, nn.SimpleCell):
            state = layer.activation_fn(response(layer_name(layer), layer, jnp.concatenate(given[1::-1], axis=-1)))
            return state.astype(given[0].dtype), state
        if isinstance(layer, LINEAR_LAYERS):
            return response(layer_name(layer), layer, given[0])
        return given[0] if isinstance(layer, nn.BatchNorm) else call(*args, **kwargs)

    with nn.intercept_methods(intercept):
        return model.apply(variables or {}, inputs, **call_options)


@dataclass(frozen=True, eq=False)
class _TwoRails:
    """A convolution's product on both rails. Where x is padded with darkness, α − x is fully lit."""

    inverted: Array
    ceiling: Array

    def __call__(
        self, x: Array, direct: Array, strides: Any, padding: Any, *, lhs_dilation: Any, **options: Any
    ) -> Array:
        x = padded(x, direct, strides, padding, lhs_dilation=lhs_dilation, **options)
        grouped = x.reshape(*x.shape[:-1], options["feature_group_count"], -1)
        rails = jnp.concatenate([grouped, self.ceiling - grouped], axis=-1).reshape(*x.shape[:-1], -1)
        kernel = jnp.concatenate([direct, self.inverted], axis=-2).astype(rails.dtype)
        return convolve(rails, kernel, strides, "VALID", **options)


def detector_reading(layer: Any, weights: Mapping[str, Array], x: Array) -> Array:
    """What a layer's detectors read, z′ = W⁺x + W⁻(α − x) + b′, for inputs x in [0, α]."""
    if isinstance(layer, nn.Conv):
        product = _TwoRails(weights["inverted"], weights["ceiling"].max())
        rails: Any = layer.clone(parent=None, use_bias=False, mask=None, dtype=None, conv_general_dilated=product)
        return rails.apply({"params": {"kernel": weights["direct"]}}, x) + weights["bias"]
    # The rails are shares of α. XLA would compute the activation before them again for each, but never a division.
    unit = jnp.where(weights["ceiling"] > 0, weights["ceiling"], 1)
    share = x / unit
    direct, inverted = unit[..., None] * weights["direct"], weights["ceiling"][..., None] * weights["inverted"]
    return matmul(share, direct) + matmul(nn.relu(1 - share), inverted) + weights["bias"]


@dataclass(frozen=True, eq=False)
class NonNegativeNetwork:
    """A Flax model that runs on non-negative weights and signals.

    It takes parameters in either form, `rebalanced` or `as_built`, and always runs them as they would be built.
    """

    model: nn.Module
    call_options: Mapping[str, Any] = field(default_factory=dict)

    def apply(self, params: PyTree, inputs: Any, *, warn: bool = True, **options: Any) -> Any:
        """The model's outputs, with the last shift taken off. The options are those of `apply_and_count`.

        Outside JAX's transformations, it warns of clipped inputs.
        """
        if not warn or is_traced(params, inputs, options):
            return self._outputs(params, inputs, **options)
        outputs, clipped = self.apply_and_count(params, inputs, **options)
        warn_clipped(clipped)
        return outputs

    def apply_and_count(self, params: PyTree, inputs: Any, **options: Any) -> tuple[Any, dict[str, Int[Array, ""]]]:
        """The outputs, and how many of each layer's inputs were clipped: a modulator passes only 0 to α.

        `noise` gives each layer's detectors a spread, and `detect` turns a layer's light into readings before that.
        Both need a `key`.
        """
        return counted(partial(self._outputs, params, inputs, **options), "clipped")

    def _outputs(
        self,
        params: PyTree,
        inputs: Any,
        *,
        noise: Mapping[str, Any] | None = None,
        detect: Callable[[PRNGKeyArray, Array], Array] | None = None,
        key: PRNGKeyArray | None = None,
        watch: Watcher | None = None,
    ) -> Any:
        calls, layers = itertools.count(), as_built(params)

        def response(name: str, layer: Any, x: Array) -> Array:
            weights = layers[name]
            light = jnp.clip(x, 0, weights["ceiling"])
            tally(name, "clipped", light != x)
            reading = detector_reading(layer, weights, light)
            if noise is not None or detect:
                if key is None:
                    raise OptisimError("noise and detect need a key")
                # A recurrent layer's noise is seeded by its readings, so that it differs at each time step.
                salt = reading if isinstance(layer, nn.SimpleCell) else inputs
                own = salted(jax.random.fold_in(key, next(calls)), salt)
                reading = detect(own, reading) if detect else reading
                reading += 0 if noise is None else noise[name] * jax.random.normal(own, reading.shape)
            if watch:
                watch(name, x, reading)
            return reading - weights["shift"]

        return run_with(response, self.model, inputs, self.call_options)


def warn_clipped(counts: Mapping[str, Any]) -> None:
    """Warn of each layer whose inputs were clipped to [0, α]."""
    warn_of(counts, "{} inputs lay outside 0 to α and were clipped")


def two_rail_layer(direct: Array, inverted: Array, bias: Array, ceiling: Array) -> dict[str, Array]:
    """The layer that gives `x @ (direct − inverted) + bias`, with the smallest shift that keeps b′ non-negative."""
    lowered = bias - jnp.sum(inverted * jnp.expand_dims(ceiling, -1), axis=tuple(range(inverted.ndim - 1)))
    shift = jax.lax.stop_gradient(jnp.maximum(0, -lowered.min()))
    raised = straight_through(lowered, jnp.maximum(lowered + shift, 0))
    return {"direct": direct, "inverted": inverted, "bias": raised, "ceiling": ceiling, "shift": shift}


def signed_bias(layer: Mapping[str, Array]) -> Array:
    """The bias of the equivalent signed layer, b = b′ − c + Σ α W⁻, from a layer's non-negative parameters."""
    inverted = layer["inverted"] * jnp.expand_dims(layer["ceiling"], -1)
    return layer["bias"] - layer["shift"] + inverted.sum(axis=tuple(range(inverted.ndim - 1)))


@jax.tree_util.register_pytree_with_keys_class
class _Rebalanced(dict):
    """A rebalanced layer's trained parts. Its `bias` (b′) and `shift` (c) can be read too, and follow from those."""

    def __missing__(self, part: str) -> Array:
        return as_built({"": dict(self)})[""][part]

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(part), self[part]) for part in sorted(self)], tuple(sorted(self))

    @classmethod
    def tree_unflatten(cls, parts: tuple[str, ...], values: Any) -> "_Rebalanced":
        return cls(zip(parts, values, strict=True))


def rebalanced(params: PyTree) -> PyTree:
    """Layers in the form that trains well, with the signed bias as `raising` − `lowering` in place of b′ and c.

    If b′ is trained, as in the paper, a step in W⁻ also moves the response by α times its sum, which swamps the signal.
    """

    def one(layer: Mapping[str, Array]) -> dict[str, Array]:
        bias, kept = signed_bias(layer), {part: layer[part] for part in ("direct", "inverted", "ceiling")}
        # Neither part starts at zero, where the multiplicative update would hold it.
        return kept | {"raising": jnp.maximum(bias, 0) + 0.05, "lowering": jnp.maximum(-bias, 0) + 0.05}

    return {name: _Rebalanced(one(layer)) for name, layer in as_built(params).items()}


def without_signs(params: PyTree) -> PyTree:
    """The parameters in the form that they have, after any step that took some below zero.

    In a rebalanced layer, what is negative moves to the opposite part, which keeps the response. Others are clamped.
    """

    def one(layer: Mapping[str, Array]) -> dict[str, Array]:
        # Unlike jnp.maximum, this leaves a weight of exactly zero its whole gradient.
        kept = {part: jnp.where(value < 0, 0, value) for part, value in layer.items()}
        for a, b in (("direct", "inverted"), ("raising", "lowering")) if "raising" in layer else ():
            kept[a], kept[b] = kept[a] + nn.relu(-layer[b]), kept[b] + nn.relu(-layer[a])
        return {part: jax.lax.stop_gradient(value) if part in FIXED else value for part, value in kept.items()}

    return {name: one(layer) for name, layer in params.items()}


def as_built(params: PyTree) -> PyTree:
    """The network that runs, to inspect or to make. Nothing in it is negative, whatever trained the parameters.

    Args:
      params: those that `convert` gave, before or after training.

    Returns:
      By layer name, `direct` (W⁺), `inverted` (W⁻), `bias` (b′), `ceiling` (α) and `shift` (c).
    """

    def one(layer: dict[str, Array]) -> dict[str, Array]:
        if "raising" not in layer:
            return layer
        return two_rail_layer(
            layer["direct"], layer["inverted"], layer["raising"] - layer["lowering"], layer["ceiling"]
        )

    return {name: one(layer) for name, layer in without_signs(params).items()}
