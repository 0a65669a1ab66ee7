"""Finding the matrix products and convolutions of a traced program, and the weights that they multiply signals by.

A signal is whatever depends on the model's inputs. All else is computed here, once, outside the program's loops.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from optisim.layers.jaxprs import CALLS, Site, bind, body_of, equations_in, scan_parts, walk

PRODUCTS = ("dot_general", "conv_general_dilated")
CLOSED_OVER = ("constant",)
TWO_SIGNALS, NO_WEIGHT = "both factors are signals", "its matrix is made by the program, and is no weight"
# Equations that only move, copy or label numbers, and so are no digital operation.
MOVES = {
    *("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "dynamic_slice", "dynamic_update_slice"),
    *("gather", "name", "pad", "reshape", "rev", "slice", "split", "squeeze", "stack", "stop_gradient", "transpose"),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Known:
    """A value that is no signal.

    Attributes:
      sources: the paths of the arrays that it is computed from.
      recipe: equal for two values that are computed in the same way.
    """

    value: Any
    sources: frozenset[tuple[str, ...]] = field(default=frozenset(), metadata={"static": True})
    recipe: int = field(default=0, metadata={"static": True})


class Product(NamedTuple):
    """One equation that multiplies a signal by a matrix."""

    equation: Any
    scope: str  # the names of the modules around it
    repeats: int  # by the loops around it
    side: int = -1  # which operand is the weights
    weights: Known | None = None
    loops: tuple[Site, ...] = ()  # those that have other weights at each step, which are stacked along leading axes
    why_digital: str = ""

    @property
    def multiplications(self) -> int:
        """In all of its repeats. Those by the zeros of a padded or dilated input count."""
        (first, second, *_), (result,) = ([v.aval for v in vs] for vs in (self.equation.invars, self.equation.outvars))
        kind, numbers = self.equation.primitive.name, self.equation.params.get("dimension_numbers")
        if kind == "dot_general":
            terms = math.prod(first.shape[axis] for axis in numbers[0][0])
        elif kind == "conv_general_dilated":
            terms = second.size // second.shape[numbers.rhs_spec[0]]
        else:
            terms = 1 if kind == "mul" else first.shape[-1]
        return self.repeats * result.size * terms


@dataclass
class Survey:
    """Follows the weights through a program, in which `None` stands for a signal.

    Attributes:
      operations: by site, the other arithmetic on signals.
    """

    operations: dict[Site, int] = field(default_factory=dict)

    def follow(
        self, program: Any, inputs: Sequence[Known | None], site: Site = (), scope: str = "", repeats: int = 1
    ) -> tuple[list[Known | None], dict[Site, Product]]:
        """The outputs, and the products by their sites."""
        found: dict[Site, Product] = {}

        def results_of(number: int, equation: Any, operands: list[Known | None]) -> Sequence[Known | None]:
            here, kind = (*site, number), equation.primitive.name
            if all(operands):
                return _computed(equation, operands)  # type: ignore[arg-type]
            inside = "/".join(filter(None, (scope, str(equation.source_info.name_stack))))
            results: Sequence[Known | None] = [None] * len(equation.outvars)
            if product := _as_product(equation, operands, inside, repeats):
                found[here] = product
            elif kind.startswith(CALLS) or kind in ("scan", "cond", "while"):
                results, inner = self._enter(equation, operands, here, inside, repeats)
                found.update(inner)
            elif hidden := [each for each in equations_in(equation) if each.primitive.name in PRODUCTS]:
                products = (Product(each, inside, repeats, why_digital=f"it is inside a {kind}") for each in hidden)
                found.update({(*here, i): product for i, product in enumerate(products)})
            elif kind not in MOVES:
                counted = equation.invars if kind.startswith(("reduce", "arg")) else equation.outvars
                self.operations[here] = repeats * math.prod(getattr(counted[0].aval, "shape", ())) if counted else 0
            return results

        return walk(program, inputs, results_of, _constant), found

    def _enter(self, equation: Any, operands: list[Known | None], *where: Any) -> tuple[list[Any], dict[Site, Product]]:
        kind, params, signals = equation.primitive.name, equation.params, [None] * len(equation.outvars)
        if kind == "scan":
            return signals, self._scan(equation, operands, *where)
        if kind.startswith("custom"):  # the call as a whole gives the gradient
            return signals, self.follow(body_of(equation), jax.lax.stop_gradient(operands), *where)[1]
        if kind.startswith(CALLS):
            return self.follow(body_of(equation), operands, *where)
        if kind == "cond":
            parts = {i: (branch, operands[1:]) for i, branch in enumerate(params["branches"])}
        else:
            first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            parts = {0: (params["cond_jaxpr"], operands[:first] + signals)}
            parts[1] = params["body_jaxpr"], operands[first:last] + signals
        found = (self.follow(*part, (*where[0], i), *where[1:])[1] for i, part in parts.items())
        return signals, {site: product for inner in found for site, product in inner.items()}

    def _scan(self, equation: Any, operands: list[Any], site: Site, scope: str, repeats: int) -> dict[Site, Product]:
        constants, carry, stacked = (operands[part] for part in scan_parts(equation))
        length, varying = equation.params["length"], dict[Site, Product]()

        def follow(carry: list[Any], inputs: list[Any]) -> tuple[list[Any], dict[Site, Product]]:
            return self.follow(body_of(equation), [*constants, *carry, *inputs], site, scope, repeats * length)

        found = follow([None] * len(carry), [None] * len(stacked))[1]
        if all(product.weights for product in found.values()) or not any([*carry, *stacked]):
            return found

        # The rest may have weights that change with the step. A carry is known if no signal ever reaches it.
        first = jax.tree.map(lambda array: jax.lax.index_in_dim(array, 0, keepdims=False), stacked)
        while True:
            after = follow(carry, first)[0]
            if all(new or not old for old, new in zip(carry, after, strict=False)):
                break
            carry = [new and old for old, new in zip(carry, after, strict=False)]

        def step(before: list[Any], inputs: list[Any]) -> tuple[list[Any], dict[Site, Any]]:
            after, inner = follow(before, inputs)
            varying.update({at: each for at, each in inner.items() if each.weights and not found[at].weights})
            same_kind = [
                old and Known(new.value, old.sources, old.recipe) for old, new in zip(before, after, strict=False)
            ]
            return same_kind, {at: inner[at].weights for at in varying}

        by_step = jax.lax.scan(step, carry, stacked, length=length, reverse=equation.params["reverse"])[1]
        return found | {
            at: each._replace(weights=by_step[at], loops=(site, *each.loops)) for at, each in varying.items()
        }


def _constant(value: Any, is_literal: bool) -> Known:
    if is_literal and not getattr(value, "ndim", 0):
        return Known(value, recipe=hash(repr(value)))
    return Known(value, frozenset([CLOSED_OVER]), id(value))


def _computed(equation: Any, operands: list[Known]) -> list[Known]:
    sources = frozenset().union(*(operand.sources for operand in operands))
    recipe = equation.primitive.name, str(equation.params), *(operand.recipe for operand in operands)
    values = bind(equation, [operand.value for operand in operands])
    return [Known(value, sources, hash((*recipe, i))) for i, value in enumerate(values)]


def _as_product(equation: Any, operands: list[Known | None], scope: str, repeats: int) -> Product | None:
    kind, product = equation.primitive.name, Product(equation, scope, repeats)
    side = int(not operands[0])
    if kind == "mul" and operands[side] and operands[side].sources:  # type: ignore[union-attr]
        # A matrix has an axis that it shares with the signal, and one of its own.
        axes = zip(equation.invars[side].aval.shape, equation.invars[1 - side].aval.shape, strict=False)
        is_matrix = len({theirs > 1 for own, theirs in axes if own > 1}) == 2
        return product._replace(why_digital="it is written as a broadcast product: use @") if is_matrix else None
    if kind.startswith("ragged_dot"):
        return product._replace(why_digital="its rows choose their own weights")
    if kind not in PRODUCTS:
        return None
    weights, params = operands[side], equation.params
    if not weights:
        why = TWO_SIGNALS
    elif not weights.sources:
        why = NO_WEIGHT
    elif not all(jax.numpy.issubdtype(variable.aval.dtype, jax.numpy.floating) for variable in equation.invars):
        why = "its numbers are complex or whole"
    elif kind == "conv_general_dilated" and (side == 0 or params["batch_group_count"] > 1):
        why = "the signal is the kernel"
    else:
        return product._replace(side=side, weights=weights)
    return product._replace(why_digital=why)
