"""Counts and statistics from inside a model, returned as values.

A layer marks a number with `tally`, and `tallied` returns the totals beside the model's outputs. A Flax collection
cannot do this, since a user's `nn.scan` or `nn.RNN` passes on only the collections that it lists. So the marks are
read from the jaxpr, and the totals are carried through its loops and branches. A mark compiles to nothing.
"""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jaxtyping import Array, ArrayLike, PyTree, Shaped

from optisim.errors import OptisimError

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
    outputs, totals = _run(program, {name: _empty_total(name, dtype) for name, dtype in marks.items()})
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
    for equation in equations:
        if equation.primitive.name == "name" and equation.params["name"].startswith(_MARK):
            yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _marks(inner.eqns)


def _empty_total(name: str, dtype: Any) -> Array:
    limits: Any = jnp.finfo(dtype) if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype)
    return jnp.asarray({"sum": 0, "max": limits.min, "min": limits.max}[name.split(":")[1]], dtype)


def _run(program: Any, totals: _Totals, *inputs: Any) -> tuple[list[Any], _Totals]:
    """Evaluate a jaxpr, and add its marks to the totals."""
    jaxpr = getattr(program, "jaxpr", program)
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(program, "consts", ()), *inputs), strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else known[variable]

    for equation in jaxpr.eqns:
        operands = [read(variable) for variable in equation.invars]
        if any(_marks([equation])):
            results, totals = _run_marked(equation, totals, operands)
        else:
            results = _bind(equation, operands)
        known.update(zip(equation.outvars, results, strict=True))
    return [jnp.asarray(read(variable)) for variable in jaxpr.outvars], totals


def _bind(equation: Any, operands: list[Any]) -> list[Any]:
    with equation.ctx.manager:
        results = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))
    return results if equation.primitive.multiple_results else [results]


def _run_marked(equation: Any, totals: _Totals, operands: list[Any]) -> tuple[list[Any], _Totals]:
    kind, params = equation.primitive.name, equation.params
    if kind == "name":
        # Under vmap the marked number has become an array.
        name, values = params["name"], jnp.ravel(operands[0])
        total = _REDUCTIONS[name.split(":")[1]](jnp.append(values, totals[name]))
        return operands, totals | {name: total.astype(values.dtype)}
    if kind == "scan":
        return _run_scan(equation, totals, operands)
    if kind == "cond":
        branches = [partial(_run, branch) for branch in params["branches"]]
        return jax.lax.switch(operands[0], branches, totals, *operands[1:])
    if kind == "while":
        first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return jax.lax.while_loop(
            lambda state: _run(params["cond_jaxpr"], state[1], *operands[:first], *state[0])[0][0],
            lambda state: _run(params["body_jaxpr"], state[1], *operands[first:last], *state[0]),
            (operands[last:], totals),
        )
    if kind.startswith(("jit", "remat", "checkpoint", "closed_call", "custom_jvp", "custom_vjp")):
        results, totals = _run(params.get("jaxpr") or params["call_jaxpr"], totals, *operands)
        # Only the call itself has the custom gradient.
        return _bind(equation, operands) if kind.startswith("custom") else results, totals
    raise OptisimError(f"cannot count what happens in layers inside a {kind}")


def _run_scan(equation: Any, totals: _Totals, operands: list[Any]) -> tuple[list[Any], _Totals]:
    body = equation.params["jaxpr"]

    def not_stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(variable.aval.ndim == aval.ndim for variable, aval in zip(outer, inner, strict=True))

    # The operands are constants, the carry and stacked inputs. JAX's versions record their numbers in different ways.
    end = not_stacked(equation.invars, body.in_avals)
    carried = not_stacked(equation.outvars, body.out_avals)

    def step(state: tuple[list[Any], _Totals], inputs: list[Any]) -> tuple[tuple[list[Any], _Totals], list[Any]]:
        results, totals = _run(body, state[1], *operands[: end - carried], *state[0], *inputs)
        return (results[:carried], totals), results[carried:]

    options = {name: equation.params[name] for name in ("length", "reverse")}
    (carry, totals), stacked = jax.lax.scan(step, (operands[end - carried : end], totals), operands[end:], **options)
    return [*carry, *stacked], totals
