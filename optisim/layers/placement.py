"""Which of a program's products go on banks, under which names, and how each becomes a plain matrix product."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from optisim.errors import unknown
from optisim.layers.convolution import patches
from optisim.layers.jaxprs import Site, bind
from optisim.layers.products import CLOSED_OVER, Product

# A layer is named by its weights' path, without the collection before it and these words after it.
WEIGHT_WORDS = ("kernel", "weight", "w", "embedding")
AS_ASKED = "as asked"


class Layer(NamedTuple):
    """A converted model's product, or all of those that share their weights.

    Attributes:
      multiplications: for one input, which is one row of the model's first argument.
      weights: how many it has.
      why_digital: empty if it is optical.
    """

    name: str
    multiplications: int
    weights: int
    why_digital: str

    @property
    def optical(self) -> bool:
        return not self.why_digital


class Matrix(NamedTuple):
    """Weights as a matrix of (inputs, neurons), and the products that use them."""

    products: dict[Site, Product]

    @property
    def first(self) -> Product:
        return next(iter(self.products.values()))

    @property
    def array(self) -> Array:
        return self.first.weights.value  # type: ignore[union-attr]

    @property
    def stack(self) -> tuple[int, ...]:
        """The lengths of the loops that have other weights at each step. Those are further neurons."""
        return jnp.shape(self.array)[: len(self.first.loops)]

    @property
    def _order(self) -> tuple[list[int], list[int]]:
        summed, shared, own = _axes(self.first, self.first.side)
        loops = len(self.stack)
        return [loops + axis for axis in summed], [*range(loops), *(loops + axis for axis in (*shared, *own))]

    @property
    def shape(self) -> tuple[int, int]:
        inputs, neurons = (math.prod(jnp.shape(self.array)[axis] for axis in axes) for axes in self._order)
        return inputs, neurons

    @property
    def groups(self) -> int:
        """Of neurons that see the same inputs, in one step."""
        equation, shared = self.first.equation, _axes(self.first, self.first.side)[1]
        return equation.params.get(
            "feature_group_count", math.prod(equation.invars[self.first.side].aval.shape[a] for a in shared)
        )

    @property
    def values(self) -> Float[Array, "inputs neurons"]:
        return jnp.transpose(jnp.asarray(self.array, float), [*self._order[0], *self._order[1]]).reshape(self.shape)

    def as_weights(self, matrix: Float[Array, "inputs neurons"]) -> Array:
        """The inverse of `values`."""
        order = [*self._order[0], *self._order[1]]
        return matrix.reshape([jnp.shape(self.array)[axis] for axis in order]).transpose(np.argsort(order))


def _axes(product: Product, side: int) -> tuple[tuple[int, ...], ...]:
    """An operand's axes: those that are summed over, those that both operands share, and its own."""
    numbers = product.equation.params["dimension_numbers"]
    if product.equation.primitive.name == "conv_general_dilated":
        return (*numbers.rhs_spec[2:], numbers.rhs_spec[1]), (), numbers.rhs_spec[:1]
    summed, shared = tuple(numbers[0][side]), tuple(numbers[1][side])
    return summed, shared, tuple(a for a in range(product.equation.invars[side].aval.ndim) if a not in summed + shared)


def name_of_leaf(path: tuple[Any, ...]) -> tuple[str, ...]:
    """The parts of a variable's path, without Flax's collection and boxes."""
    parts = [jax.tree_util.keystr((key,), simple=True).strip("._") for key in path]
    parts = parts[:-1] if len(parts) > 1 and parts[-1] in ("value", "raw_value") else parts
    return tuple(parts[parts[:1] == ["params"] and len(parts) > 1 :])


def _members(product: Product) -> list[str]:
    """The names of the weights in a product, or else of the module that it is in."""
    sources = product.weights.sources - {CLOSED_OVER} if product.weights else ()
    if paths := sorted(path[: -1 if len(path) > 1 and path[-1] in WEIGHT_WORDS else None] for path in sources):
        modules = [path for path in paths if path not in sources] or paths  # a kernel's scale adds no name
        return ["/".join(path) or "weights" for path in modules]
    # A scope starts with the model's class, and has a part for each transformation and each einsum.
    parts = (re.sub(r"\..*|^\w*\(|\)$", "", part) for part in product.scope.split("/")[1:] if "->" not in part)
    return ["/".join([*dict.fromkeys(filter(None, parts)), "product"])]


def place(
    products: Mapping[Site, Product], batch: int, only: Collection[str] | None, digital: Collection[str]
) -> tuple[dict[str, Matrix], list[Layer]]:
    """The optical matrices by name, and all the layers in the order of their first use.

    A name in `only` or `digital` stands for that layer, and for all under its path.
    """
    alike: dict[Any, dict[Site, Product]] = {}
    for site, product in products.items():
        weights, grouping = product.weights, product.equation.params.get("feature_group_count")
        kind = (weights.recipe, _axes(product, product.side), grouping, product.loops) if weights else None
        alike.setdefault(kind or (_members(product)[0], product.why_digital), {})[site] = product
    matrices, layers, matched = dict[str, Matrix](), dict[str, Layer](), set[str]()
    for uses in alike.values():
        first, members = Matrix(uses).first, _members(Matrix(uses).first)
        levels = zip(*(member.split("/")[:-1] for member in members), strict=False)
        shared = [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, levels)]
        name = "/".join([*shared, "+".join(member.split("/", len(shared))[-1] for member in members)])
        name = next(new for i in range(1, len(layers) + 2) if (new := name + f"#{i}" * (i > 1)) not in layers)
        asked = {
            part for part in (*(only or ()), *digital) if any(f"{m}/".startswith(f"{part}/") for m in (name, *members))
        }
        matched |= asked
        is_chosen = (only is None or asked & set(only)) and not asked & set(digital)
        why = first.why_digital or ("" if is_chosen else AS_ASKED)
        matrices |= {} if why else {name: Matrix(uses)}
        multiplications = round(sum(product.multiplications for product in uses.values()) / batch)
        layers[name] = Layer(name, multiplications, jnp.size(first.weights.value) if first.weights else 0, why)
    for name in {*(only or ()), *digital} - matched:
        raise unknown("layer", name, layers)
    return matrices, list(layers.values())


def exact(product: Product, operands: list[Array]) -> Array:
    """The product in full precision, whatever the program asked for."""
    equation, highest = product.equation, jax.lax.Precision.HIGHEST
    params = equation.params | {"precision": (highest, highest), "preferred_element_type": None}
    return bind(equation.replace(params=params), [jnp.asarray(operand, float) for operand in operands])[0]


def as_matrix_product(product: Product, operands: list[Array], multiply: Callable[[Array, Array], Array]) -> Array:
    """The product by a function from (groups, vectors, inputs) and (groups, inputs, neurons) to their sums."""
    signal, weights = (jnp.asarray(operands[side], float) for side in (1 - product.side, product.side))
    params, shape = product.equation.params, product.equation.outvars[0].aval.shape
    if product.equation.primitive.name == "conv_general_dilated":
        return _convolved(params, shape, signal, weights, multiply)

    def flat(operand: Array, *parts: tuple[int, ...]) -> Array:
        sizes = [math.prod(operand.shape[axis] for axis in part) for part in parts]
        return operand.transpose([axis for part in parts for axis in part]).reshape(sizes)

    (summed, shared, own), (its_summed, its_shared, neurons) = (
        _axes(product, 1 - product.side),
        _axes(product, product.side),
    )
    sums = multiply(flat(signal, shared, own, summed), flat(weights, its_shared, its_summed, neurons))
    return (sums if product.side else sums.swapaxes(1, 2)).reshape(shape)


def _convolved(params: Any, shape: tuple[int, ...], images: Array, kernel: Array, multiply: Callable) -> Array:
    (image_axes, kernel_axes, out_axes), groups = params["dimension_numbers"], params["feature_group_count"]
    images = images.transpose(image_axes[0], *image_axes[2:], image_axes[1])
    kernel = kernel.transpose(*kernel_axes[2:], kernel_axes[1], kernel_axes[0])
    order = out_axes[0], *out_axes[2:], out_axes[1]
    positions, dilations = (
        [shape[axis] for axis in out_axes[2:]],
        {n: params[n] for n in ("lhs_dilation", "rhs_dilation")},
    )
    taps = patches(images, kernel, params["window_strides"], params["padding"], positions, **dilations)
    taps = taps.reshape(-1, math.prod(kernel.shape[:-2]), groups, kernel.shape[-2])
    matrix = kernel.reshape(-1, groups, kernel.shape[-1] // groups).swapaxes(0, 1)
    sums = multiply(jnp.moveaxis(taps, 2, 0).reshape(groups, len(taps), -1), matrix)
    return sums.swapaxes(0, 1).reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
