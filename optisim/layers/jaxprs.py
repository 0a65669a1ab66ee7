"""Running a traced program with some of its equations replaced, also inside its loops, branches and calls."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array, PyTree

from optisim.errors import OptisimError

CALLS = ("jit", "remat", "checkpoint", "closed_call", "custom_jvp", "custom_vjp")
# An equation's number in its jaxpr, after those of the equations and branches that it is inside.
Site = tuple[int, ...]


class Place(NamedTuple):
    """Where an equation is, and which step each loop around it has reached."""

    site: Site = ()
    steps: Mapping[Site, Array] = {}

    def at(self, number: int) -> "Place":
        return self._replace(site=(*self.site, number))

    def in_step(self, step: Array) -> "Place":
        return self._replace(steps={**self.steps, self.site: step})


def equations_in(equation: Any) -> Iterator[Any]:
    """The equation, and all that are inside it."""
    yield equation
    for inner in core.jaxprs_in_params(equation.params):
        for each in inner.eqns:
            yield from equations_in(each)


def body_of(equation: Any) -> Any:
    """The program of a call or a scan."""
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def bind(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """The equation's results as it stands."""
    with equation.ctx.manager:
        results = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))
    return results if equation.primitive.multiple_results else [results]


def scan_parts(equation: Any) -> tuple[slice, slice, slice]:
    """Which of a scan's operands are constants, its carry and stacked. JAX's versions record that in different ways."""
    body = body_of(equation)

    def not_stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(variable.aval.ndim == aval.ndim for variable, aval in zip(outer, inner, strict=True))

    end = not_stacked(equation.invars, body.in_avals)
    start = end - not_stacked(equation.outvars, body.out_avals)
    return slice(start), slice(start, end), slice(end, None)


def walk(
    program: Any,
    inputs: Sequence[Any],
    results_of: Callable[[int, Any, list[Any]], Sequence[Any]],
    constant: Callable[[Any, bool], Any] = lambda value, is_literal: value,
) -> list[Any]:
    """A program's outputs, given the results of each equation from its number, itself and its operands."""
    jaxpr, constants = getattr(program, "jaxpr", program), [constant(c, False) for c in getattr(program, "consts", ())]
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))

    def read(variable: Any) -> Any:
        return constant(variable.val, True) if isinstance(variable, core.Literal) else known[variable]

    for number, equation in enumerate(jaxpr.eqns):
        known.update(zip(equation.outvars, results_of(number, equation, list(map(read, equation.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


class Rewriter:
    """Runs a program, with `replace` for the equations that it `touches`. A pytree of state passes through them all."""

    def touches(self, equation: Any, site: Site) -> bool:
        """Whether it is to be replaced, or has such an equation inside."""
        raise NotImplementedError

    def replace(self, equation: Any, place: Place, state: PyTree, operands: list[Any]) -> tuple[list[Any], PyTree]:
        raise NotImplementedError

    def run(self, program: Any, place: Place, state: PyTree, *inputs: Any) -> tuple[list[Any], PyTree]:
        """The program's outputs, and the state after it."""

        def results_of(number: int, equation: Any, operands: list[Any]) -> list[Any]:
            nonlocal state
            if not self.touches(equation, (here := place.at(number)).site):
                return bind(equation, operands)
            enter = self._enter if any(True for _ in core.jaxprs_in_params(equation.params)) else self.replace
            results, state = enter(equation, here, state, operands)
            return results

        return list(map(jnp.asarray, walk(program, inputs, results_of))), state

    def _enter(self, equation: Any, place: Place, state: PyTree, operands: list[Any]) -> tuple[list[Any], PyTree]:
        kind, params = equation.primitive.name, equation.params
        if kind == "scan":
            return self._scan(equation, place, state, operands)
        if kind == "while":
            return self._while(params, place, state, operands)
        if kind == "cond":
            branches = [partial(self.run, branch, place.at(i)) for i, branch in enumerate(params["branches"])]
            return jax.lax.switch(operands[0], branches, state, *operands[1:])
        if not kind.startswith(CALLS):
            raise OptisimError(f"cannot follow the layers inside a {kind}")
        call: Callable[..., Any] = partial(self.run, body_of(equation), place)
        if kind.startswith("custom"):
            return self._with_own_gradient(equation, operands, *call(state, *jax.lax.stop_gradient(operands)))
        if kind.startswith(("remat", "checkpoint")):
            call = jax.checkpoint(call, prevent_cse=bool(params["prevent_cse"]), policy=params["policy"])
        return call(state, *operands)

    @staticmethod
    def _with_own_gradient(equation: Any, operands: list[Any], results: list[Any], state: PyTree) -> Any:
        """Only the call itself has its custom gradient, so that is added to the rewritten values."""
        pairs = zip(results, bind(equation, operands), strict=True)
        is_float = partial(jnp.issubdtype, arg2=jnp.inexact)
        return [new + (own - jax.lax.stop_gradient(own)) if is_float(new.dtype) else new for new, own in pairs], state

    def _scan(self, equation: Any, place: Place, state: PyTree, operands: list[Any]) -> tuple[list[Any], PyTree]:
        constants, carry, stacked = (operands[part] for part in scan_parts(equation))

        def step(before: tuple[list[Any], PyTree], inputs: list[Any]) -> tuple[tuple[list[Any], PyTree], list[Any]]:
            here = place.in_step(inputs[0])
            results, after = self.run(body_of(equation), here, before[1], *constants, *before[0], *inputs[1:])
            return (results[: len(carry)], after), results[len(carry) :]

        steps = jnp.arange(equation.params["length"])
        (carry, state), stacked = jax.lax.scan(
            step, (carry, state), [steps, *stacked], reverse=equation.params["reverse"]
        )
        return [*carry, *stacked], state

    def _while(self, params: Any, place: Place, state: PyTree, operands: list[Any]) -> tuple[list[Any], PyTree]:
        first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def part(number: int, name: str, constants: list[Any], loop: Any) -> Any:
            return self.run(params[name], place.in_step(loop[2]).at(number), loop[1], *constants, *loop[0])

        start: Any = operands[last:], state, 0
        return jax.lax.while_loop(
            lambda loop: part(0, "cond_jaxpr", operands[:first], loop)[0][0],
            lambda loop: (*part(1, "body_jaxpr", operands[first:last], loop), loop[2] + 1),
            start,
        )[:2]
