"""Turning a trained Flax model into an exactly equivalent non-negative one (Kirtas et al., 2023)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, PyTree

from optisim.errors import OptisimError
from optisim.layers.nonnegative import (
    LINEAR_LAYERS,
    NonNegativeNetwork,
    detector_reading,
    layer_name,
    run_with,
    two_rail_layer,
)

# Flax's own modules that only arrange other layers, or do nothing at inference.
TRANSPARENT = (nn.Sequential, nn.RNN, nn.Bidirectional, nn.Dropout)
SIGNED_PRODUCTS = ("dot_general", "conv_general_dilated")


class LayerReport(NamedTuple):
    ceiling: float  # α
    calibrated: bool  # whether α came from the data, because the activation has no bound
    shift: float  # c
    range_bits: float  # log₂(1 + c/σ): the detector's range that the shift takes, σ being the signal's spread
    full_scale: float  # the largest reading on the calibration data
    signed_full_scale: float  # the same for a balanced detector, which reads z itself
    clipped: int  # inputs outside 0 to α


class Conversion(NamedTuple):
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
    **call_options: Any,
) -> Conversion:
    """Convert a model whose inputs lie in [0, `input_max`]. `call_options` go to the model, such as `train=False`.

    `calibration` is a batch of typical inputs. Behind an unbounded activation, α is `headroom` times the largest
    value that they give. Whatever cannot be converted is refused by name.
    """
    calibration = jnp.asarray(calibration, float)
    if not (calibration.min() >= 0 and calibration.max() <= input_max):
        raise OptisimError(f"the inputs must lie in [0, {input_max:g}]: rescale them, or set input_max")
    signed = _Layers(variables).read(model, calibration, call_options)
    network = NonNegativeNetwork(model, call_options)
    _refuse_bare_products(signed, network, calibration)

    def with_ceilings(ceilings: Mapping[str, np.ndarray]) -> PyTree:
        return {
            name: two_rail_layer(*map(jnp.asarray, (np.maximum(k, 0), np.maximum(-k, 0), b, ceilings[name])))
            for name, (k, b, _) in signed.items()
        }

    expected = model.apply(variables, calibration, **call_options)
    seen = _input_ranges(network, calibration, lambda name, layer, x: _signed_response(layer, signed[name], x))
    near, far = (_probed_ranges(network, signed, calibration, input_max, limit) for limit in (1e3, 1e6))
    ceilings, calibrated = {}, dict.fromkeys(signed, False)
    for name, layer in signed.items():
        if min(far[name][0].min(), seen[name][0].min()) < 0:
            raise OptisimError(
                f"cannot convert {name}: its input can be negative. Put a non-negative activation before it"
            )
        # One α for the layer's input, and in a recurrent cell another for its state.
        split = [len(seen[name][1]) - layer.state_size] if layer.state_size else []
        parts = []
        for on_data, nearer, further in zip(*(np.split(r[name][1], split) for r in (seen, near, far)), strict=True):
            bounded = further.max() <= 1.001 * nearer.max() and on_data.max() <= 1.01 * further.max()
            top = 1.001 * max(further.max(), on_data.max()) if bounded else headroom * on_data.max()
            parts.append(np.full(len(on_data), top))
            calibrated[name] |= not bounded
        ceilings[name] = np.concatenate(parts) if layer.state_size else parts[0][0]

    params = with_ceilings(ceilings)
    outputs, report = measure(network, params, calibration)
    for ours, theirs in zip(jax.tree.leaves(outputs), jax.tree.leaves(expected), strict=True):
        if np.median(np.abs(ours - theirs)) > 1e-2 * np.abs(theirs).mean() + 1e-3:
            raise OptisimError(
                "cannot convert the model: a layer's output is used both before and after its batch normalisation"
            )
    return Conversion(network, params, {name: r._replace(calibrated=calibrated[name]) for name, r in report.items()})


def measure(network: NonNegativeNetwork, params: PyTree, inputs: Any) -> tuple[Any, dict[str, LayerReport]]:
    """The outputs for a batch, and what each layer's detectors and modulators saw."""
    rows: dict[str, list[tuple[float, ...]]] = {}

    def watch(name: str, x: Any, reading: Any) -> None:
        x, z = np.asarray(x), np.asarray(reading) - float(params[name]["shift"])
        outside = np.sum((x < 0) | (x > np.asarray(params[name]["ceiling"])))
        rows.setdefault(name, []).append((z.mean(), np.mean(z**2), z.max(), np.abs(z).max(), outside))

    outputs = jax.block_until_ready(jax.jit(lambda p, x: network.apply(p, x, watch=watch, warn=False))(params, inputs))
    jax.effects_barrier()
    report = {}
    for name, calls in rows.items():
        mean, square, top, largest, outside = np.array(calls, float).T
        shift, spread = float(params[name]["shift"]), np.sqrt(max(square.mean() - mean.mean() ** 2, 1e-30))
        bits, ceiling = float(np.log2(1 + shift / spread)), float(np.max(params[name]["ceiling"]))
        report[name] = LayerReport(
            ceiling, False, shift, bits, shift + float(top.max()), float(largest.max()), int(outside.sum())
        )
    return outputs, report


class _Signed(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray
    state_size: int = 0


@dataclass
class _Layers:
    """Reads the model's linear layers in one traced call, folding each batch normalisation into its neighbour."""

    variables: PyTree
    layers: dict[str, _Signed] = field(default_factory=dict)
    used: set[tuple[str, ...]] = field(default_factory=set)
    produced: list[tuple[Any, str]] = field(default_factory=list)  # linear layers' outputs, and whose they are
    unfolded: list[tuple[Any, str, np.ndarray, np.ndarray]] = field(default_factory=list)

    def read(self, model: nn.Module, inputs: Array, call_options: Mapping[str, Any]) -> dict[str, _Signed]:
        with nn.intercept_methods(self._intercept):
            jax.eval_shape(lambda x: model.apply(self.variables, x, **call_options), inputs)
        for _, name, _, _ in self.unfolded:
            raise OptisimError(
                f"cannot convert {name}: batch normalisation must directly follow a layer, or precede a dense one"
            )
        for path in flatten_dict(self.variables.get("params", {})):
            if not any(path[:depth] in self.used for depth in range(len(path))):
                raise OptisimError(
                    f"cannot convert {'.'.join(path)}: it is no parameter of a layer that the call uses and can convert"
                )
        return self.layers

    def _own(self, layer: nn.Module, collection: str = "params") -> PyTree:
        own = reduce(lambda tree, key: tree.get(key, {}), layer.path, self.variables.get(collection, {}))
        return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), own)

    def _intercept(self, call: Callable, args: Any, kwargs: Any, context: Any) -> Any:
        layer, given = context.module, [*args, *kwargs.values()]
        name, kind = layer_name(layer), type(layer)
        if context.method_name != "__call__" or isinstance(layer.parent, nn.SimpleCell):
            return call(*args, **kwargs)
        if isinstance(layer, nn.BatchNorm):
            return self._fold(layer, given[0], call, args, kwargs)
        if (
            isinstance(layer, nn.Dropout)
            and layer.rate
            and not (layer.deterministic or kwargs.get("deterministic") or any(args[1:2]))
        ):
            raise OptisimError(f"cannot convert {name}: dropout must be switched off")
        if not isinstance(layer, LINEAR_LAYERS):
            if kind.__module__.startswith("flax.") and not isinstance(layer, TRANSPARENT):
                raise OptisimError(f"cannot convert {name}: {kind.__name__} has no non-negative form")
            return call(*args, **kwargs)
        if not any(kind.__call__ is base.__call__ for base in LINEAR_LAYERS) and not isinstance(layer, nn.SimpleCell):
            raise OptisimError(f"cannot convert {name}: {kind.__name__} changes what its base layer computes")

        self.used.add(layer.path)
        self.layers.setdefault(name, self._weights(layer))
        for entry in [entry for entry in self.unfolded if entry[0] is given[0] and isinstance(layer, nn.Dense)]:
            (kernel, bias, _), (_, _, scale, offset) = self.layers[name], entry
            self.layers[name] = _Signed(scale[:, None] * kernel, bias + offset @ kernel)
            self.unfolded = [other for other in self.unfolded if other is not entry]
        output = call(*args, **kwargs)
        self.produced.append((output, name))
        return output

    def _weights(self, layer: Any) -> _Signed:
        own = self._own(layer)
        if isinstance(layer, nn.SimpleCell):
            recurrent = own["h"]["kernel"] + layer.residual * np.eye(layer.features)
            return _Signed(np.concatenate([own["i"]["kernel"], recurrent]), own["i"]["bias"], layer.features)
        mask = getattr(layer, "mask", None)
        return _Signed(
            own["kernel"] * (1 if mask is None else np.asarray(mask)),
            own.get("bias", np.zeros(layer.features)),
        )

    def _fold(self, layer: Any, x: Array, call: Callable, args: Any, kwargs: Any) -> Any:
        name, own, statistics = layer_name(layer), self._own(layer), self._own(layer, "batch_stats")
        if not (layer.use_running_average or kwargs.get("use_running_average") or any(args[1:2])):
            raise OptisimError(f"cannot convert {name}: batch normalisation must use its running averages")
        if layer.axis not in (-1, x.ndim - 1) or layer.path in self.used:
            raise OptisimError(f"cannot convert {name}: batch normalisation must act once, over the last axis")
        self.used.add(layer.path)
        scale = own.get("scale", 1) / np.sqrt(statistics["var"] + layer.epsilon)
        offset, output = own.get("bias", 0) - scale * statistics["mean"], call(*args, **kwargs)
        if before := next((source for value, source in self.produced if value is x), None):
            kernel, bias, _ = self.layers[before]
            self.layers[before] = _Signed(kernel * scale, bias * scale + offset)
        else:
            self.unfolded.append((output, name, scale, offset))
        return output


def _signed_response(layer: Any, weights: _Signed, x: Array) -> Array:
    kernel, bias = jnp.asarray(weights.kernel), jnp.asarray(weights.bias)
    return detector_reading(
        layer, {"direct": kernel, "inverted": 0 * kernel, "bias": bias, "ceiling": jnp.zeros(())}, x
    )


def _filled(layer: Any, weights: _Signed, x: Array, values: np.ndarray) -> Array:
    """A response that is the same everywhere in an example, and takes the values in turn along the batch."""
    shape = jax.eval_shape(lambda x: _signed_response(layer, weights, x), x).shape
    return jnp.broadcast_to(
        jnp.asarray(values[np.arange(shape[0]) * len(values) // shape[0]]).reshape(-1, *[1] * (len(shape) - 1)),
        shape,
    )


def _input_ranges(network: NonNegativeNetwork, inputs: Array, response: Callable) -> dict[str, np.ndarray]:
    """The smallest and largest value of each layer's input features."""
    ranges: dict[str, np.ndarray] = {}

    def note(name: str, low: Any, high: Any) -> None:
        before = ranges.get(name, (low, high))
        ranges[name] = np.array([np.fmin(before[0], low), np.fmax(before[1], high)])

    def watching(name: str, layer: Any, x: Array) -> Array:
        flat = x.reshape(-1, x.shape[-1])
        jax.debug.callback(partial(note, name), flat.min(axis=0), flat.max(axis=0))
        return response(name, layer, x)

    jax.block_until_ready(jax.jit(lambda x: run_with(watching, network.model, x, network.call_options))(inputs))
    jax.effects_barrier()
    return ranges


def _probed_ranges(
    network: NonNegativeNetwork, signed: Mapping[str, _Signed], like: Array, input_max: float, limit: float
) -> dict[str, np.ndarray]:
    """What the activations can give: every layer's response is replaced by a sweep out to ±`limit`."""
    tail = np.geomspace(4, limit, 40)
    values = np.concatenate([-tail, np.linspace(-4, 4, 401), tail])
    inputs = jnp.broadcast_to(
        jnp.linspace(0, input_max, len(values)).reshape(-1, *[1] * (like.ndim - 1)),
        (len(values), *like.shape[1:]),
    )
    return _input_ranges(network, inputs, lambda name, layer, x: _filled(layer, signed[name], x, values))


def _refuse_bare_products(signed: Mapping[str, _Signed], network: NonNegativeNetwork, inputs: Array) -> None:
    """A matrix product outside any layer would pass through with its signs."""

    def without_layers(x: Array) -> Any:
        return run_with(
            lambda name, layer, x: _filled(layer, signed[name], x, np.zeros(1)),
            network.model,
            x,
            network.call_options,
        )

    program = str(jax.make_jaxpr(without_layers)(inputs))
    for product in (product for product in SIGNED_PRODUCTS if f"{product}[" in program):
        raise OptisimError(f"cannot convert {type(network.model).__name__}: it computes a {product} outside its layers")
