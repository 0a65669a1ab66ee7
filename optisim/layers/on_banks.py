"""A model whose weight products run on a chip of ring banks."""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import unfreeze
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from optisim.errors import unknown
from optisim.layers.chip_program import Call, ChipProgram
from optisim.layers.cost import Cost, Load, cost_of
from optisim.layers.placement import Layer, name_of_leaf
from optisim.layers.ring_chip import TRACEABLE, ChipDraw, RingChip, drawn_chip_number
from optisim.layers.tallies import counted, is_traced, tallied, tally, warn_of
from optisim.layers.weight_banks import Programmed
from optisim.output.tables import markdown_table

_UNREACHED = "calibration did not reach {} weights"


def report_unreached(name: str, unreached: Array) -> None:
    """Warn of a layer's unreached weights or, in traced code, leave their number for `count_unreached`."""
    # Every step of a recurrent layer uses the same weights, so the steps' counts do not add.
    tally(name, "unreached", unreached, "max")
    warn_of({name: unreached}, _UNREACHED)


def count_unreached(function: Callable[..., Any]) -> Callable[..., tuple[Any, dict[str, Int[Array, ""]]]]:
    """Wrap a function that calls ring layers, so that it also counts the weights that calibration did not reach.

    Returns:
      A function of the same arguments that gives (outputs, counts by layer path). It can be jitted, or differentiated
      with `has_aux=True`.
    """
    return lambda *args, **kwargs: counted(partial(function, *args, **kwargs), "unreached")


@dataclass(frozen=True, eq=False)
class OnBanks:
    """A model whose weight products run on a chip, as `convert` gives it. It takes the model's own variables.

    Printing it lists its layers. `optisim.fit` takes it as a model.

    Attributes:
      example: the call that it was converted with.
      solution: calibration's detunings for the example's variables.
      key, sizes, fast: as `draw` set them.
    """

    model: nn.Module | Callable[..., Any]
    chip: RingChip
    example: Call
    only: tuple[str, ...] | None = None
    digital: tuple[str, ...] = ()
    solution: Array | None = None
    key: PRNGKeyArray | None = None
    sizes: Mapping[str, Any] = field(default_factory=dict)
    fast: bool = False
    compiled: dict[Any, Any] = field(default_factory=dict)  # programs and surveys, which its draws share

    def draw(self, key: PRNGKeyArray | None = None, *, fast: bool = False, **sizes: Any) -> "OnBanks":
        """Another chip of the same design, with its own scatter, temperature and noise. It works under `vmap`.

        Args:
          key: draws the chip. None keeps this one.
          fast: for training: take calibration as exact, and each ring as alone. Test without it.
          **sizes: in place of the chip's drift, noise, bits, `coupling` and `locking`. They may be traced and
            differentiated, and another value compiles nothing.
        """
        for name, size in sizes.items():
            if name not in TRACEABLE:
                raise unknown("size of a draw", name, TRACEABLE)
            if not is_traced(size):
                self.chip.check_value(name, size)
        sizes = {**self.sizes, **{name: jnp.asarray(size, float) for name, size in sizes.items()}}
        return replace(self, key=self.key if key is None else key, sizes=sizes, fast=fast)

    def apply(self, variables: PyTree, *args: Any, **kwargs: Any) -> Any:
        """The model's outputs on the chip. Outside JAX's transformations, it warns of unreached weights."""
        outputs, unreached = self._do(_fast_outputs if self.fast else _outputs, Call.of(variables, args, kwargs))
        for name, count in unreached.items():
            report_unreached(name, count)
        return outputs

    def calibration(self, variables: PyTree, *args: Any, **kwargs: Any) -> dict[str, Programmed]:
        """Heater powers, weights and misses, by layer. The arguments are an example call of the model."""
        return dict(self._do(_calibration, Call.of(variables, args, kwargs)))

    def solved(self, variables: PyTree) -> "OnBanks":
        """The same with other example variables, for which it is calibrated once and not at every call."""
        call = Call.of(variables, *self.example.arguments()[1:])
        return replace(self, example=call, solution=self._do(_solution, call))

    def cost(self, variables: PyTree, *args: Any, **kwargs: Any) -> Cost:
        """Energy, time and area for each row of the first input. Give typical ones: they set the passes and loops."""
        call, loads = Call.of(variables, args, kwargs), []
        chip = self.chip.replace(**{name: type(getattr(self.chip, name))(size) for name, size in self.sizes.items()})
        program, banks, signs = self.survey(call), self._do(_calibration, call), self._do(_signs, call)
        for layer in (layer for layer in program.layers if layer.optical):
            matrix, seen = program.matrices[layer.name], jax.tree.map(int, signs[layer.name])
            steps = math.prod(matrix.stack)
            vectors = seen["vectors"] / (steps * matrix.groups * program.batch)
            visits = sum(product.repeats for product in matrix.products.values()) // steps
            heater_mw, signed = float(banks[layer.name].heater_mw.sum()), seen["signed"] / max(1, seen["vectors"])
            loads.append(Load(*matrix.shape, vectors, heater_mw, steps * matrix.groups, visits, signed))
        digital = sum(layer.multiplications for layer in program.layers if not layer.optical)
        return cost_of(chip, loads, digital, program.operations)

    @property
    def layers(self) -> list[Layer]:
        """Each product in the example call, with whether it is `optical` and its `multiplications` for one input."""
        return self.survey(self.example).layers

    def as_collections(self) -> PyTree:
        """The example's variables as `fit` trains them: Flax's own collections, or else their floats as "params"."""
        variables = self.example.arguments()[0]
        if _is_flax(variables):
            collections = unfreeze(variables)
        else:
            leaves = jax.tree.leaves_with_path(variables)
            collections = {"params": {_flat_name(path): leaf for path, leaf in leaves if _is_trained(leaf)}}
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, float) if _is_trained(leaf) else leaf, collections)

    def variables_from(self, collections: PyTree) -> PyTree:
        """The inverse: the model's own variables, from a run's `variables`."""
        variables = self.example.arguments()[0]
        if _is_flax(variables):
            own = unfreeze(
                {kind: {name: collections.get(kind, tree)[name] for name in tree} for kind, tree in variables.items()}
            )
            own, variables = nn.meta.unbox([own, unfreeze(variables)])
        else:
            own = jax.tree.map_with_path(
                lambda path, leaf: collections["params"].get(_flat_name(path), leaf), variables
            )
        return jax.tree.map(lambda new, old: new.astype(old.dtype) if _is_trained(old) else new, own, variables)

    def __str__(self) -> str:
        rows = [
            (
                each.name,
                "optical" if each.optical else f"digital: {each.why_digital}",
                f"{each.weights:,}",
                f"{each.multiplications:,}",
            )
            for each in self.layers
        ]
        each = f"multiplications for 1 of {self.survey(self.example).batch} inputs"
        return markdown_table(("layer", "runs", "weights", each), rows)

    def __repr__(self) -> str:
        return f"OnBanks({getattr(self.model, '__name__', type(self.model).__name__)})"

    @property
    def function(self) -> Callable[..., Any]:
        """The digital model."""
        return self.model.apply if isinstance(self.model, nn.Module) else self.model

    def traced(self, call: Call, draw: ChipDraw) -> ChipProgram:
        """The call on a draw, uncompiled."""
        return ChipProgram(self.function, call, draw, self.only, self.digital)

    def survey(self, call: Call) -> ChipProgram:
        """The same without computing anything, for its names, shapes and counts."""
        kind = call.fixed, tuple(map(jnp.shape, call.arrays))

        def trace(arrays: list[Array]) -> None:
            self.compiled[kind] = self.traced(call._replace(arrays=arrays), ChipDraw(self.chip, jax.random.key(0)))

        if kind not in self.compiled:
            jax.eval_shape(trace, call.arrays)
        return self.compiled[kind]

    def _do(self, job: Callable[[ChipProgram, Array | None], PyTree], call: Call) -> PyTree:
        """Do a job on this draw, compiled once for each kind of call."""
        design, fixed = replace(self, key=None, sizes={}), call.fixed  # the cache must hold no traced value

        def work(arrays: list[Array], key: Array | None, sizes: PyTree, solution: Array | None) -> PyTree:
            number = 0 if key is None else drawn_chip_number(key)
            draw = ChipDraw(design.chip, jax.random.key(design.chip.chip_seed) if key is None else key, number, sizes)
            return job(design.traced(Call(arrays, fixed), draw), solution)

        pairs = zip(call.arrays[: len(call.paths)], self.example.arrays, strict=False)
        # A NumPy array may have been changed in place.
        is_solved = all(new is old and isinstance(new, jax.Array) for new, old in pairs)
        is_solved &= fixed == self.example.fixed and "coupling" not in self.sizes and job is not _fast_outputs
        compiled = self.compiled.setdefault((job, self.chip, fixed), jax.jit(work))
        return compiled(call.arrays, self.key, dict(self.sizes), self.solution if is_solved else None)


def _is_flax(variables: PyTree) -> bool:
    is_named = isinstance(variables, Mapping) and "params" in variables
    return is_named and all(isinstance(collection, Mapping) for collection in variables.values())


def _is_trained(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _flat_name(path: tuple[Any, ...]) -> str:
    return ".".join(name_of_leaf(path)).replace("/", ".") or "weights"


def _outputs(program: ChipProgram, solution: Array | None) -> tuple[PyTree, dict[str, Array]]:
    banks = program.calibration(solution)
    unreached = {name: own.unreached for name, own in banks.items() if program.draw.chip.programming == "joint"}
    return program.outputs_on_chip(banks), unreached


def _fast_outputs(program: ChipProgram, solution: Array | None) -> tuple[PyTree, dict[str, Array]]:
    return program.outputs_on_chip(None), {}


def _calibration(program: ChipProgram, solution: Array | None) -> dict[str, Programmed]:
    return OrderedDict(program.calibration(solution))  # jit sorts a plain dict


def _solution(program: ChipProgram, solution: Array | None) -> Array:
    return program.solve() if solution is None else solution


def _signs(program: ChipProgram, solution: Array | None) -> PyTree:
    return tallied(program.tally_signs)[1]
