"""The operations and bytes of a training step, beside what the machine can do."""

import math
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from timing import jitted_timer

from optisim.physics.numerics import matmul

# These only move or rename values.
MOVES = {"reshape", "squeeze", "transpose", "rev", "broadcast_in_dim", "convert_element_type", "copy", "stop_gradient"}
MOVES |= {"slice", "dynamic_slice", "dynamic_update_slice", "gather", "pad", "concatenate", "split", "iota"}


def _bytes(variables):
    return sum(v.aval.size * v.aval.dtype.itemsize for v in variables if hasattr(v.aval, "dtype"))


def _counted(jaxpr):
    total = np.zeros(2)
    for step in jaxpr.eqns:
        name, inner = step.primitive.name, list(jaxprs_in_params(step.params))
        if inner and not name.startswith(("scatter", "reduce")):
            total += sum(map(_counted, inner)) * step.params.get("length", 1)
            continue
        if name in MOVES or not step.outvars:
            continue
        result, given = step.outvars[0].aval, [v.aval for v in step.invars]
        products = result.size * (8 if jnp.issubdtype(result.dtype, np.complexfloating) else 2)
        moved = _bytes([*step.invars, *step.outvars])
        if name == "dot_general":
            total += products * math.prod(given[0].shape[i] for i in step.params["dimension_numbers"][0][0]), moved
        elif name == "conv_general_dilated":
            total += products * given[1].size / given[1].shape[step.params["dimension_numbers"].rhs_spec[0]], moved
        elif name == "fft":
            total += 5 * result.size * math.log2(math.prod(step.params["fft_lengths"])), moved
        else:
            total[0] += max(value.size for value in (result, *given))
    return total


def step_work(problem):
    """Operations, and the bytes that products and transforms read and write. All else counts as fused into them.

    A loop that runs until it converges counts once, so for rings and percolation both are lower bounds.
    """
    optimisation, batch = problem.optimisation(), jax.tree.map(lambda a: a[problem.batches(0)[0]], problem.data)
    state = optimisation.start(problem.params, problem.statistics)
    return _counted(jax.make_jaxpr(optimisation.step)(state, problem.tables, batch, problem.key).jaxpr)


@cache
def machine_rates():
    """Operations a second in a large product, and bytes a second in a matrix–vector product that fits no cache."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    square, long = jnp.ones((side, side)), jnp.ones((2**14, 2**13))
    product, total = jitted_timer(matmul, square, square), jitted_timer(matmul, long, long[0])
    return 2 * side**3 / min(product() for _ in range(3)), long.nbytes / min(total() for _ in range(3))


def against_limit(work, seconds):
    """The work, the milliseconds that each kind would take at the machine's rate, and the step's over the first."""
    (operations, moved), (rate, bandwidth) = work, machine_rates()
    found = {"operations": operations, "bytes": moved}
    found |= {"ms_of_operations": 1e3 * operations / rate, "ms_of_bytes_uncached": 1e3 * moved / bandwidth}
    found["times_the_operations"] = seconds * rate / operations
    return {name: float(f"{value:.3g}") for name, value in found.items()}
