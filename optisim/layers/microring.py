"""Flax layers that run on ring banks, and putting a trained model's layers onto them."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Int, PyTree

from optisim.errors import OptisimError
from optisim.layers.convolution import convolve
from optisim.layers.ring_chip import Programmed, RingChip
from optisim.layers.tallies import counted, is_traced, tally, warn_of

# The attribute through which each Flax layer lets its product be replaced, and the product.
_PRODUCTS: dict[type, tuple[str, Callable[..., Array]]] = {
    nn.Dense: ("dot_general", jax.lax.dot_general),
    nn.Conv: ("conv_general_dilated", convolve),
}
_UNREACHED = "calibration did not reach {} weights"


def layer_number(path: tuple[str, ...]) -> int:
    """A number made from a layer's path, which seeds the fabrication scatter of that layer's banks."""
    return zlib.crc32("/".join(path).encode()) >> 1


def report_unreached(name: str, programmed: Programmed) -> None:
    """Warn of a layer's unreached weights or, in traced code, leave their number for `count_unreached`."""
    # Every step of a recurrent layer uses the same weights, so the steps' counts do not add.
    tally(name, "unreached", programmed.unreached, "max")
    warn_of({name: programmed.unreached}, _UNREACHED)


def count_unreached(function: Callable[..., Any]) -> Callable[..., tuple[Any, dict[str, Int[Array, ""]]]]:
    """Wrap a function that calls ring layers, so that it also counts the weights that calibration did not reach.

    Returns:
      A function of the same arguments that gives (outputs, counts by layer path). It can be jitted, or differentiated
      with `has_aux=True`.
    """
    return lambda *args, **kwargs: counted(partial(function, *args, **kwargs), "unreached")


def _use_banks(layer: Any, chip: RingChip) -> None:
    attribute, product = next(entry for kind, entry in _PRODUCTS.items() if isinstance(layer, kind))

    def on_banks(inputs: Array, kernel: Array, *geometry: Any, **options: Any) -> Array:
        weights, programmed = chip.realise(kernel.astype(float), layer_number(layer.path))
        weights = weights.astype(inputs.dtype)
        if chip.programming == "joint" and not layer.is_initializing():
            report_unreached("/".join(layer.path) or "layer", programmed)
        options["precision"] = jax.lax.Precision.HIGHEST
        positive = jnp.where(inputs >= 0, inputs, 0)
        result = product(positive, weights, *geometry, **options)
        # Light has no sign: negative inputs take a second pass, which the electronics subtract.
        return result - product(positive - inputs, weights, *geometry, **options)

    object.__setattr__(layer, attribute, on_banks)


class RingDense(nn.Dense):
    """`nn.Dense` on microring weight banks, with the same parameters: y = x @ W′ + b.

    W′ is the kernel that the calibrated banks realise, with a straight-through estimator for its gradient. Negative
    inputs take a second pass of light, which is subtracted. The bias is electronic.

    Attributes:
      chip: the banks' design and imperfections.
    """

    chip: RingChip = RingChip()

    def __post_init__(self) -> None:
        _use_banks(self, self.chip)
        super().__post_init__()


class RingConv(nn.Conv):
    """`nn.Conv` on microring weight banks, with the same parameters and a `chip` as in `RingDense`.

    One patch of the input at a time passes through every kernel's banks.
    """

    chip: RingChip = RingChip()

    def __post_init__(self) -> None:
        _use_banks(self, self.chip)
        super().__post_init__()


class OnBanks(NamedTuple):
    """A Flax model whose dense and convolution layers run on banks. It takes the model's own variables."""

    model: nn.Module
    chip: RingChip
    only: tuple[str, ...] | None = None  # layer paths, such as "Conv_0"; None means all

    def _each_layer(self, visit: Callable[[Any], None]) -> Any:
        def intercept(call: Callable, args: Any, kwargs: Any, context: Any) -> Any:
            layer = context.module
            chosen = self.only is None or "/".join(layer.path) in self.only
            if isinstance(layer, tuple(_PRODUCTS)) and context.method_name == "__call__" and chosen:
                visit(layer)
            return call(*args, **kwargs)

        return nn.intercept_methods(intercept)

    def apply(self, variables: PyTree, *args: Any, **kwargs: Any) -> Any:
        """The model's outputs. Outside JAX's transformations, it warns of unreached weights."""
        with self._each_layer(lambda layer: _use_banks(layer, self.chip)):
            if is_traced(variables, args, kwargs):
                return self.model.apply(variables, *args, **kwargs)
            outputs, unreached = count_unreached(self.model.apply)(variables, *args, **kwargs)
        warn_of(unreached, _UNREACHED)
        return outputs

    def calibration(self, variables: PyTree, *args: Any, **kwargs: Any) -> dict[str, Programmed]:
        """Heater powers, weights and misses, by layer. The arguments are an example call of the model."""
        masks: dict[tuple[str, ...], Any] = {}
        with self._each_layer(lambda layer: masks.update({layer.path: getattr(layer, "mask", None)})):
            jax.eval_shape(lambda: self.model.apply(variables, *args, **kwargs))
        params, layers = flatten_dict(nn.meta.unbox(variables["params"])), {}
        for path, mask in masks.items():
            kernel = jnp.asarray(params[*path, "kernel"], float) * (1 if mask is None else mask)
            layers["/".join(path)] = self.chip.calibrate(kernel, layer_number(path))
        return layers


def convert(
    model: nn.Module,
    variables: PyTree,
    *args: Any,
    chip: RingChip | None = None,
    only: str | tuple[str, ...] | None = None,
    **kwargs: Any,
) -> OnBanks:
    """Put a trained Flax model's dense and convolution layers onto microring weight banks.

    Args:
      model: the model, which is not changed.
      variables: its trained variables.
      *args, **kwargs: the arguments of an example call of the model.
      chip: the banks' design and imperfections; by default `RingChip()`.
      only: the paths of the layers to convert, such as "Conv_0". None converts all.

    Returns:
      A model whose `apply(variables, ...)` runs on the banks, and whose `calibration` gives the heater powers.

    Raises:
      OptisimError: if there is no such layer, or if joint calibration cannot reach a weight.
    """
    only = (only,) if isinstance(only, str) else only
    converted = OnBanks(model, chip or RingChip(), only)
    layers = converted.calibration(variables, *args, **kwargs)
    for name in set(only or ()) - set(layers):
        raise OptisimError(f"the model has no dense or convolution layer called {name}")
    if not layers:
        raise OptisimError("the model has no dense or convolution layer to put on banks")
    for name, banks in layers.items():
        if banks.unreached and converted.chip.programming == "joint":
            raise OptisimError(
                f"{name}: calibration did not reach {banks.unreached} of {banks.miss.size} weights (the worst is "
                f"{jnp.abs(banks.miss).max():.2g} off): lower weight_range, or raise channel_spacing or heater_bias_mw"
            )
    return converted
