"""Turning a trained Flax model into an exactly equivalent non-negative one (Kirtas et al., 2023)."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.errors import FlaxError
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, PyTree

from optisim.errors import OptisimError
from optisim.layers.nonnegative import (
    NonNegativeNetwork,
    as_built,
    detector_reading,
    rebalanced,
    run_with,
    two_rail_layer,
)
from optisim.layers.tallies import tallied, tally
from optisim.learning.model import Model
from optisim.learning.multiplicative import multiplicative
from optisim.learning.network import Network
from optisim.learning.signed_layers import HOW_TO_TIE, Signed, SignedLayers

SIGNED_PRODUCTS = ("dot_general", "conv_general_dilated")
# Why a conversion would change the outputs, by whether the model has batch normalisation.
_LIKELY_CAUSE = {
    True: "Batch normalisation must directly follow a layer whose output has no other use, or lead to one",
    False: "Either a layer computes something other than its kernel's product plus its bias, or the model amplifies "
    "rounding errors, which jax.enable_x64 makes smaller",
}


class LayerReport(NamedTuple):
    """One converted layer's input bound α and shift c, and the range that its detectors need."""

    ceiling: float  # α
    calibrated: bool  # whether α came from the data, because the activation has no bound
    shift: float  # c
    range_bits: float  # log₂(1 + c/σ): the detector's range that the shift takes, σ being the signal's spread
    full_scale: float  # the largest reading on the calibration data
    signed_full_scale: float  # the same for a balanced detector, which reads z itself
    clipped: int  # inputs outside 0 to α


class Converted(Model):
    """A non-negative network for `optisim.fit`, which starts from `layers` and takes multiplicative steps."""

    network: NonNegativeNetwork
    layers: PyTree

    @nn.compact
    def __call__(self, inputs: Array) -> Any:
        params = {name: self.param(name, lambda _, own: dict(own), layer) for name, layer in self.layers.items()}
        return self.network.apply(params, inputs, warn=False)

    def optimiser(self, network: Network, learning_rate: float) -> optax.GradientTransformation:
        return multiplicative(learning_rate)

    def arrays(self, network: Network, params: PyTree) -> dict[str, np.ndarray]:
        return flatten_dict(jax.device_get(as_built(params)), sep="_")


class Conversion(NamedTuple):
    """What `convert` returns. `network.apply(params, inputs)` gives the original model's outputs."""

    network: NonNegativeNetwork
    params: PyTree
    report: dict[str, LayerReport]


def convert(
    model: nn.Module,
    variables: PyTree,
    calibration: Any,
    *,
    input_max: float = 1.0,
    headroom: float = 1.5,
    rebalance: bool = True,
    **call_options: Any,
) -> Conversion:
    """Rewrite a trained Flax model with only non-negative weights, biases and signals (Kirtas et al., 2023).

    Each linear layer's kernel is split as W = W⁺ − W⁻. For inputs x from 0 to α, its negative part acts on α − x:

        x @ W + b = x @ W⁺ + (α − x) @ W⁻ + b′ − c,    b′ = b − Σ α W⁻ + c

    The sum runs over inputs. The shift c ≥ 0 is the smallest that makes every b′ non-negative, and is subtracted after
    detection. Batch normalisation is folded into a neighbouring layer.

    Args:
      model: made of `Dense`, `Conv` and `SimpleCell` layers, with non-negative activations between them.
      variables: its trained variables, as `model.apply` takes them.
      calibration: typical inputs, of shape (batch, ...). The conversion is checked on them.
      input_max: the model's inputs lie from 0 to this.
      headroom: after an unbounded activation such as ReLU, α is this times the largest value on `calibration`.
      rebalance: give parameters that hold the signed bias, from which b′ and c follow at each call, so that they can
        be fine-tuned. Otherwise they hold b′ and a fixed c, as in the paper.
      **call_options: passed to the model, such as `train=False`.

    Returns:
      A `Conversion`: the `network`, its `params`, and a `report` with a `LayerReport` by layer name.
      `as_built(params)` gives the weights, biases and shifts of the hardware.

    Raises:
      OptisimError: naming the part of the model that cannot be converted.
    """
    calibration = jnp.asarray(calibration, float)
    if not (calibration.min() >= 0 and calibration.max() <= input_max):
        raise OptisimError(f"the inputs must lie in [0, {input_max:g}]: rescale them, or set input_max")
    reader = SignedLayers(nn.meta.unbox(variables))
    signed = reader.read(model, calibration, call_options)
    network = NonNegativeNetwork(model, call_options)
    _refuse_work_outside_layers(signed, network, reader.variables, calibration)

    def with_ceilings(ceilings: Mapping[str, np.ndarray]) -> PyTree:
        return {
            name: two_rail_layer(*map(jnp.asarray, (np.maximum(k, 0), np.maximum(-k, 0), b, ceilings[name])))
            for name, (k, b, _) in signed.items()
        }

    expected = apply_at_full_precision(model, variables, calibration, **call_options)
    seen = _input_ranges(network, signed, calibration, lambda name, layer, x: _signed_response(layer, signed[name], x))
    near, far = (_probed_ranges(network, signed, calibration, input_max, limit) for limit in (1e3, 1e6))
    ceilings: dict[str, np.ndarray] = {}
    calibrated = dict.fromkeys(signed, False)
    for name, layer in signed.items():
        if min(far[name]["lowest"], seen[name]["lowest"]) < 0:
            raise OptisimError(
                f"cannot convert {name}: its input can be negative. Put a non-negative activation before it"
            )
        # One α for the layer's input, and in a recurrent cell another for its state.
        tops = []
        for part in ("input", "state") if layer.state_size else ("input",):
            on_data, nearer, further = (ranges[name][part] for ranges in (seen, near, far))
            bounded = further <= 1.001 * nearer and on_data <= 1.01 * further
            tops.append(1.001 * max(further, on_data) if bounded else headroom * on_data)
            calibrated[name] |= not bounded
        sizes = [len(layer.kernel) - layer.state_size, layer.state_size]
        ceilings[name] = np.repeat(tops, sizes) if layer.state_size else tops[0]

    params = with_ceilings(ceilings)
    if rebalance:
        params |= jax.jit(rebalanced)(params)  # in place, since jit sorts the layers
    outputs, report = measure(network, params, calibration)
    for ours, theirs in zip(jax.tree.leaves(outputs), jax.tree.leaves(expected), strict=True):
        if not np.abs(ours - theirs).max() <= 100 * jnp.finfo(theirs.dtype).eps ** 0.7 * (np.abs(theirs).max() + 1):
            raise OptisimError(
                f"cannot convert {', '.join(reader.normalisations) or type(model).__name__}: the outputs would change "
                f"by up to {np.abs(ours - theirs).max():.2g}. {_LIKELY_CAUSE[bool(reader.normalisations)]}"
            )
    return Conversion(network, params, {name: r._replace(calibrated=calibrated[name]) for name, r in report.items()})


def apply_at_full_precision(model: nn.Module, variables: PyTree, inputs: Any, **call_options: Any) -> Any:
    """`model.apply` with products as exact as the converted network's. A GPU's or TPU's default ones are coarser."""

    def intercept(call: Callable, args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, (nn.Dense, nn.Conv)):
            object.__setattr__(context.module, "precision", jax.lax.Precision.HIGHEST)
        return call(*args, **kwargs)

    with jax.default_matmul_precision("highest"), nn.intercept_methods(intercept):
        return model.apply(variables, inputs, **call_options)


def measure(network: NonNegativeNetwork, params: PyTree, inputs: Any) -> tuple[Any, dict[str, LayerReport]]:
    """The outputs for a batch, and what each layer's detectors and modulators saw."""
    params = jax.jit(as_built)(params)

    def watched(params: PyTree, inputs: Any) -> Any:
        def watch(name: str, x: Array, reading: Array) -> None:
            z = reading - params[name]["shift"]
            tally(name, "calls", jnp.isfinite(z.mean()))  # from z, so that it counts once for each example under vmap
            tally(name, "mean", z.mean())
            tally(name, "square", jnp.mean(z**2))
            tally(name, "top", z, "max")
            tally(name, "largest", jnp.abs(z), "max")

        return tallied(partial(network.apply, params, inputs, watch=watch, warn=False))

    outputs, totals = jax.jit(watched)(params, inputs)
    report = {}
    for name, seen in jax.tree.map(float, totals).items():
        variance = seen["square"] / seen["calls"] - (seen["mean"] / seen["calls"]) ** 2
        shift, ceiling = float(params[name]["shift"]), float(np.max(params[name]["ceiling"]))
        bits = float(np.log2(1 + shift / np.sqrt(max(variance, 1e-30))))
        full_scales = shift + seen["top"], seen["largest"]
        report[name] = LayerReport(ceiling, False, shift, bits, *full_scales, int(seen["clipped"]))
    return outputs, report


def _signed_response(layer: Any, weights: Signed, x: Array) -> Array:
    kernel, bias = jnp.asarray(weights.kernel), jnp.asarray(weights.bias)
    one_rail = {"direct": kernel, "inverted": 0 * kernel, "bias": bias, "ceiling": jnp.zeros(())}
    return detector_reading(layer, one_rail, x)


def _filled(layer: Any, weights: Signed, x: Array, values: np.ndarray) -> Array:
    """A response that is the same everywhere in an example, and takes the values in turn along the batch."""
    shape = jax.eval_shape(lambda x: _signed_response(layer, weights, x), x).shape
    # The barrier keeps XLA from evaluating the whole network on these constants while it compiles.
    in_turn = jax.lax.optimization_barrier(jnp.asarray(values[np.arange(shape[0]) * len(values) // shape[0]]))
    return jnp.broadcast_to(in_turn.reshape(-1, *[1] * (len(shape) - 1)), shape)


def _input_ranges(
    network: NonNegativeNetwork, signed: Mapping[str, Signed], inputs: Array, response: Callable
) -> dict[str, dict[str, np.ndarray]]:
    """The `lowest` value that each layer is given, and the highest of its `input` and of any recurrent `state`."""

    def watching(name: str, layer: Any, x: Array) -> Array:
        features = x.shape[-1] - signed[name].state_size
        tally(name, "lowest", x, "min")
        tally(name, "input", x[..., :features], "max")
        if signed[name].state_size:
            tally(name, "state", x[..., features:], "max")
        return response(name, layer, x)

    def ranges(inputs: Array) -> PyTree:
        return tallied(partial(run_with, watching, network.model, inputs, network.call_options))[1]

    return jax.device_get(jax.jit(ranges)(inputs))


def _probed_ranges(
    network: NonNegativeNetwork, signed: Mapping[str, Signed], like: Array, input_max: float, limit: float
) -> dict[str, dict[str, np.ndarray]]:
    """What the activations can give: every layer's response is replaced by a sweep out to ±`limit`."""
    tail = np.geomspace(4, limit, 40)
    values = np.concatenate([-tail, np.linspace(-4, 4, 401), tail])
    ramp = jnp.linspace(0, input_max, len(values)).reshape(-1, *[1] * (like.ndim - 1))
    inputs = jnp.broadcast_to(ramp, (len(values), *like.shape[1:]))
    return _input_ranges(network, signed, inputs, lambda name, layer, x: _filled(layer, signed[name], x, values))


def _refuse_work_outside_layers(
    signed: Mapping[str, Signed], network: NonNegativeNetwork, variables: PyTree, inputs: Array
) -> None:
    """A variable or a matrix product that is used outside any layer would pass through with its signs."""

    def zeros(name: str, layer: Any, x: Array) -> Array:
        return _filled(layer, signed[name], x, np.zeros(1))

    def traced_with(kept: dict[tuple[str, ...], Array]) -> str:
        run = partial(run_with, zeros, network.model, call_options=network.call_options, variables=unflatten_dict(kept))
        return str(jax.make_jaxpr(run)(inputs))

    try:
        program = traced_with({})
    except (KeyError, FlaxError):
        # The model reads some variable itself. It is the one without which the model fails.
        every = flatten_dict(variables)
        for path in every:
            try:
                traced_with({other: value for other, value in every.items() if other != path})
            except (KeyError, FlaxError):
                raise OptisimError(
                    f"cannot convert {'.'.join(path[1:])}: it is used outside its layer. {HOW_TO_TIE}"
                ) from None
        raise
    for product in (product for product in SIGNED_PRODUCTS if f"{product}[" in program):
        raise OptisimError(f"cannot convert {type(network.model).__name__}: it computes a {product} outside its layers")
