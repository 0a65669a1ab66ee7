"""Counts and statistics from inside a model, returned as values.

A layer marks a number with `tally`, and `tallied` returns the totals beside the model's outputs. A Flax collection
cannot do this, since a user's `nn.scan` or `nn.RNN` passes on only the collections that it lists. So the marks are
read from the jaxpr, and the totals are carried through its loops and branches. A mark compiles to nothing.
"""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, ArrayLike, PyTree, Shaped

from optisim.layers.jaxprs import Place, Rewriter, Site, equations_in

_MARK = "optisim.tally"
_REDUCTIONS: dict[str, Callable[..., Array]] = {"sum": jnp.sum, "max": jnp.max, "min": jnp.min}
_Totals = dict[str, Array]


def tally(layer: str, quantity: str, values: ArrayLike, reduction: Literal["sum", "max", "min"] = "sum") -> None:
    """Include all of `values` in a layer's total. Outside `tallied` it has no effect."""
    total = _REDUCTIONS[reduction](jax.lax.stop_gradient(values))
    checkpoint_name(total, f"{_MARK}:{reduction}:{quantity}:{layer}")


def tallied(function: Callable[[], PyTree]) -> tuple[PyTree, dict[str, dict[str, Shaped[Array, ""]]]]:
    """The function's outputs, and its totals by layer and quantity, with the layers in the order of their calls."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    marks = {mark.params["name"]: mark.invars[0].aval.dtype for mark in _marks(program.eqns)}
    outputs, totals = _Tallier().run(
        program, Place(), {name: _empty_total(name, dtype) for name, dtype in marks.items()}
    )
    by_layer: dict[str, dict[str, Array]] = OrderedDict()  # jit sorts a plain dict
    for name in marks:
        quantity, layer = name.split(":", 3)[2:]
        by_layer.setdefault(layer, {})[quantity] = totals[name]
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs), by_layer


def counted(function: Callable[[], PyTree], quantity: str) -> tuple[PyTree, dict[str, Shaped[Array, ""]]]:
    """The function's outputs, and one quantity's total for each layer that has it."""
    outputs, totals = tallied(function)
    return outputs, {layer: own[quantity] for layer, own in totals.items() if quantity in own}


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf is a JAX tracer, as it is under `jit`, `grad` or `vmap`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def warn_of(counts: Mapping[str, ArrayLike], message: str) -> None:
    """Warn of each layer whose count is known and not zero, with the count in the message's braces."""
    for layer, count in counts.items():
        if not is_traced(count) and count:
            warnings.warn(f"{layer}: {message.format(count)}", RuntimeWarning, stacklevel=3)


def _marks(equations: Sequence[Any]) -> Iterator[Any]:
    named = (each for equation in equations for each in equations_in(equation) if each.primitive.name == "name")
    return (each for each in named if each.params["name"].startswith(_MARK))


def _empty_total(name: str, dtype: Any) -> Array:
    limits: Any = jnp.finfo(dtype) if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype)
    return jnp.asarray({"sum": 0, "max": limits.min, "min": limits.max}[name.split(":")[1]], dtype)


class _Tallier(Rewriter):
    """Adds each mark to the totals, which are its state."""

    def touches(self, equation: Any, site: Site) -> bool:
        return any(_marks([equation]))

    def replace(self, equation: Any, place: Place, state: _Totals, operands: list[Any]) -> tuple[list[Any], _Totals]:
        # Under vmap the marked number has become an array.
        name, values = equation.params["name"], jnp.ravel(operands[0])
        total = _REDUCTIONS[name.split(":")[1]](jnp.append(values, state[name]))
        return operands, state | {name: total.astype(values.dtype)}
