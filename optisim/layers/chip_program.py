"""A traced program with its weight products on one draw of a chip."""

import zlib
from collections.abc import Callable, Collection
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from optisim.layers import placement
from optisim.layers.jaxprs import Place, Rewriter, Site
from optisim.layers.products import Known, Survey
from optisim.layers.ring_chip import SIGNAL_ERRORS, ChipDraw
from optisim.layers.signal_path import detected_sums
from optisim.layers.tallies import tally
from optisim.layers.weight_banks import Programmed
from optisim.physics.numerics import salted


def layer_number(path: tuple[str, ...]) -> int:
    """A number made from a layer's path, which seeds the fabrication scatter of that layer's banks."""
    return zlib.crc32("/".join(path).encode()) >> 1


class Call(NamedTuple):
    """The arguments of a call, split into its arrays and all else, which is fixed when it is traced."""

    arrays: list[Any]
    fixed: tuple[Any, tuple[Any, ...]]  # the tree, and its leaves with None for each array

    @classmethod
    def of(cls, variables: PyTree, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        leaves, tree = jax.tree.flatten((variables, args, kwargs))
        is_array = [isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in leaves]
        arrays = [leaf for leaf, array in zip(leaves, is_array, strict=True) if array]
        return cls(arrays, (tree, tuple(None if array else leaf for leaf, array in zip(leaves, is_array, strict=True))))

    def arguments(self) -> tuple[PyTree, tuple[Any, ...], dict[str, Any]]:
        arrays = iter(self.arrays)
        return jax.tree.unflatten(self.fixed[0], [next(arrays) if leaf is None else leaf for leaf in self.fixed[1]])

    @property
    def paths(self) -> list[tuple[Any, ...]]:
        """Those of the variables' arrays, which come before the inputs'."""
        leaves = jax.tree.leaves_with_path(self.arguments()[0])
        return [path for (path, _), fixed in zip(leaves, self.fixed[1], strict=False) if fixed is None]


class ChipProgram(Rewriter):
    """Traces `function(variables, *args, **kwargs)`, and finds its layers. The methods calibrate and run them.

    Attributes:
      matrices: the optical layers' weights, by name.
      layers: every layer, optical or digital.
      batch: the rows of the first input that has several axes, which counts are divided by.
      operations: the digital arithmetic outside the layers, for each row.
    """

    def __init__(
        self, function: Callable, call: Call, draw: ChipDraw, only: Collection[str] | None, digital: Collection[str]
    ) -> None:
        def flat(*arrays: Array) -> PyTree:
            variables, args, kwargs = call._replace(arrays=list(arrays)).arguments()
            return function(variables, *args, **kwargs)

        self.draw, self.arrays, paths = draw, call.arrays, call.paths
        self.program, self.outputs = jax.make_jaxpr(flat, return_shape=True)(*call.arrays)
        self.inputs = [array for array in call.arrays[len(paths) :] if jnp.issubdtype(array.dtype, jnp.number)]
        names = map(placement.name_of_leaf, paths)
        known = [
            Known(array, frozenset([name]), i) for i, (name, array) in enumerate(zip(names, call.arrays, strict=False))
        ]
        products = (survey := Survey()).follow(self.program, [*known, *[None] * (len(call.arrays) - len(known))])[1]
        self.batch = next((len(array) for array in self.inputs if jnp.ndim(array) > 1), 1)
        self.matrices, self.layers = placement.place(products, self.batch, only, digital)
        self.operations = sum(survey.operations.values()) / self.batch
        self.name_at = {site: name for name, matrix in self.matrices.items() for site in matrix.products}

    @cached_property
    def targets(self) -> dict[str, tuple[Float[Array, "banks rings"], Float[Array, "banks 1"]]]:
        """Each layer's ring weights, and its banks' gains."""
        return {name: self.draw.chip.targets(matrix.values) for name, matrix in self.matrices.items()}

    def _banks(self, *names: str) -> list[tuple[int, int]]:
        return [(layer_number((name,)), len(self.targets[name][0])) for name in names]

    @cached_property
    def _all_targets(self) -> Float[Array, "banks rings"]:
        """All layers are calibrated together, so that the solver is compiled once."""
        return jax.lax.stop_gradient(jnp.concatenate([target for target, _ in self.targets.values()]))

    def solve(self) -> Float[Array, "banks rings"]:
        """Calibration's detunings, which depend on the weights and not on the draw."""
        return self.draw.solve(self._all_targets)

    def calibration(self, solution: Array | None) -> dict[str, Programmed]:
        banks = self._banks(*self.matrices)
        together = self.draw.program(self._all_targets, banks, self.solve() if solution is None else solution)
        parts = zip(*(jnp.split(part, np.cumsum([count for _, count in banks])[:-1]) for part in together), strict=True)
        return {name: Programmed(*own) for name, own in zip(self.matrices, parts, strict=True)}

    def outputs_on_chip(self, calibration: dict[str, Programmed] | None) -> PyTree:
        """With the calibrated banks' weights or, without any, by the fast model.

        The fast model gives the gradient in the weights either way.
        """
        draw, realised = self.draw, {}
        unmoved = draw._replace(
            sizes={n: jax.lax.stop_gradient(s) if isinstance(s, jax.Array) else s for n, s in draw.sizes.items()}
        )
        for name, matrix in self.matrices.items():
            target, gain = self.targets[name]
            weights = (unmoved if calibration else draw).fast_weights(target, self._banks(name))
            if calibration:
                weights += calibration[name].weights - jax.lax.stop_gradient(weights)
            by_bank = gain.reshape(*matrix.stack, matrix.groups, -1, draw.chip.banks_for(matrix.shape[0]))
            realised[name] = (
                matrix.as_weights(draw.chip.from_banks(gain * weights, matrix.shape)),
                by_bank.swapaxes(-1, -2),
            )
        key = reduce(salted, self.inputs, draw.key)  # each batch has noise of its own
        return self._run(partial(self._on_banks, realised, key, not calibration))

    def tally_signs(self) -> None:
        """Run the digital program, and count each layer's vectors and those that have a negative value."""

        def counting(name: str, place: Place, operands: list[Array]) -> Array:
            def multiply(x: Array, kernel: Array) -> Array:
                tally(name, "signed", jnp.any(x < 0, axis=-1))
                tally(name, "vectors", jnp.ones_like(x[..., 0], int))
                return x @ kernel

            return placement.as_matrix_product(self.matrices[name].products[place.site], operands, multiply)

        self._run(counting)

    def _on_banks(
        self, realised: PyTree, key: Array, fast: bool, name: str, place: Place, operands: list[Array]
    ) -> Array:
        product = self.matrices[name].products[place.site]
        operands[product.side], gain = (
            part[tuple(place.steps[loop] for loop in product.loops)] for part in realised[name]
        )
        if not self.draw.has(*SIGNAL_ERRORS):
            return placement.exact(product, operands)
        key = reduce(
            jax.random.fold_in, place.steps.values(), jax.random.fold_in(key, list(self.name_at).index(place.site))
        )
        return placement.as_matrix_product(
            product, operands, partial(detected_sums, self.draw, key, gain=gain, fast=fast)
        )

    def _run(self, multiply: Callable[[str, Place, list[Array]], Array]) -> PyTree:
        results = _Replacing(self.name_at, multiply).run(self.program, Place(), None, *self.arrays)[0]
        return jax.tree.unflatten(jax.tree.structure(self.outputs), results)


class _Replacing(Rewriter):
    def __init__(self, name_at: dict[Site, str], multiply: Callable[[str, Place, list[Array]], Array]) -> None:
        self.name_at, self.multiply = name_at, multiply
        self.around = {site[:depth] for site in name_at for depth in range(len(site) + 1)}

    def touches(self, equation: Any, site: Site) -> bool:
        return site in self.around

    def replace(self, equation: Any, place: Place, state: PyTree, operands: list[Any]) -> tuple[list[Any], PyTree]:
        return [self.multiply(self.name_at[place.site], place, operands).astype(equation.outvars[0].aval.dtype)], state
