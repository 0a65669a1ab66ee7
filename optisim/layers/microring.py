"""Putting a trained model's weight products on a chip of ring banks, and Flax layers that run on one."""

from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optisim.console import say
from optisim.errors import OptisimError
from optisim.layers.chip_program import Call
from optisim.layers.convolution import convolve
from optisim.layers.on_banks import OnBanks, count_unreached
from optisim.layers.placement import AS_ASKED
from optisim.layers.products import NO_WEIGHT, TWO_SIGNALS
from optisim.layers.ring_chip import RingChip
from optisim.memory import require_memory

__all__ = ["OnBanks", "RingConv", "RingDense", "convert", "count_unreached"]
BYTES_PER_WEIGHT = 200


def convert(
    model: nn.Module | Callable[..., Any],
    variables: PyTree,
    *args: Any,
    chip: RingChip | None = None,
    only: str | Collection[str] | None = None,
    digital: str | Collection[str] = (),
    **kwargs: Any,
) -> OnBanks:
    """Put every product of a weight with a signal in a trained model onto microring weight banks.

    It looks at what the model computes, so any layer converts, also inside `scan`, `remat` and `jit`. Products of two
    signals, biases, normalisations and activations stay digital.

    Args:
      model: a Flax Linen module, or any function `f(variables, *args, **kwargs)`. It is not changed.
      variables: its trained variables, as any pytree.
      *args, **kwargs: an example call. The first argument is a batch of inputs.
      chip: the banks' design and imperfections; by default `RingChip()`.
      only: the layers to convert, by name or by the path above them, such as "Conv_0". None converts all.
      digital: the layers to leave digital, in the same way.

    Returns:
      A model whose `apply(variables, ...)` runs on the chip, and which lists its `layers`.

    Raises:
      OptisimError: if there is no such layer, or if joint calibration cannot reach a weight.

    Examples:
      >>> weights, x = {"first": np.eye(3), "second": np.ones((3, 2))}, np.ones((5, 3))
      >>> network = lambda weights, x: jnp.tanh(x @ weights["first"]) @ weights["second"]
      >>> print(convert(network, weights, x, digital="second", chip=RingChip(programming="ring-by-ring")))
      | layer  | runs              | weights | multiplications for 1 of 5 inputs |
      | ------ | ----------------- | ------- | --------------------------------- |
      | first  | optical           | 9       | 9                                 |
      | second | digital: as asked | 6       | 6                                 |
    """
    if not callable(model):
        raise OptisimError(f"the model must be a Flax module or a function f(variables, x), not {model!r:.60}")
    chip = RingChip() if chip is None else chip.part(RingChip)
    chip.check_rate()
    variables = jax.tree.map(lambda leaf: jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf, variables)
    converted = OnBanks(
        model, chip, Call.of(variables, args, kwargs), None if only is None else _names(only), _names(digital)
    )
    if not (weights := sum(layer.weights for layer in converted.layers if layer.optical)):
        raise OptisimError("the model has no product of a weight with a signal to put on banks")
    for layer in (
        layer for layer in converted.layers if layer.why_digital not in ("", AS_ASKED, TWO_SIGNALS, NO_WEIGHT)
    ):
        say(f"{layer.name} stays digital, since {layer.why_digital}")
    require_memory(BYTES_PER_WEIGHT * weights, f"calibrating {weights:,} weights", "leave some layers digital")
    converted = converted.solved(variables)
    for name, banks in converted.calibration(variables, *args, **kwargs).items():
        if chip.programming == "joint" and banks.unreached:
            raise OptisimError(
                f"{name}: calibration did not reach {banks.unreached} of {banks.miss.size} weights (the worst is "
                f"{jnp.abs(banks.miss).max():.2g} off): lower weight_range, or raise channel_spacing or heater_bias_mw"
            )
    return converted


def _names(names: str | Collection[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _use_chip(layer: Any, hook: str, usual: Callable[..., Array]) -> None:
    """Make a Flax layer compute its product, or the user's in its place, on its chip."""
    if getattr(layer, f"{hook}_cls") is not None:
        raise OptisimError(f"{type(layer).__name__} takes no {hook}_cls: use convert on a plain Flax layer")
    given = getattr(layer, hook)
    product = getattr(given, "digital", given) or usual  # a clone is given the function below

    def on_chip(inputs: Array, kernel: Array, *geometry: Any, **options: Any) -> Array:
        def function(variables: PyTree, x: Array) -> Array:
            return product(x, jax.tree.leaves(variables)[0], *geometry, **options)

        if layer.is_initializing():
            return function(kernel, inputs)
        compiled = _programs_of(product, repr((geometry, options)))
        converted = OnBanks(function, layer.chip, Call.of(None, (), {}), compiled=compiled)
        return converted.apply({"/".join(layer.path) or "layer": {"kernel": kernel}}, inputs)

    on_chip.digital = product  # type: ignore[attr-defined]
    object.__setattr__(layer, hook, on_chip)


@lru_cache(maxsize=64)
def _programs_of(product: Callable[..., Array], geometry: str) -> dict[Any, Any]:
    """Layers are made anew at every call, and those of one form share what was compiled."""
    return {}


class RingDense(nn.Dense):
    """`nn.Dense` on microring weight banks, with the same parameters: y = x @ W′ + b.

    W′ is the kernel that the calibrated banks realise, as `convert` gives it. The bias is electronic.

    Attributes:
      chip: the banks' design and imperfections.
    """

    chip: RingChip = RingChip()

    def __post_init__(self) -> None:
        _use_chip(self, "dot_general", jax.lax.dot_general)
        super().__post_init__()


class RingConv(nn.Conv):
    """`nn.Conv` on microring weight banks, with the same parameters and a `chip` as in `RingDense`.

    One patch of the input at a time passes through every kernel's banks.
    """

    chip: RingChip = RingChip()

    def __post_init__(self) -> None:
        _use_chip(self, "conv_general_dilated", convolve)
        super().__post_init__()
