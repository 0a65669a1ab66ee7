"""The digital percolation neuron: it fires when lit cells join the top row to the bottom row.

Grids are bit-sliced. A cell is a row of words, each bit of which belongs to another trial, so one AND or OR
moves 32 trials on. Cells are neighbours within `reach` steps: along rows and columns if 4-connected, and
diagonally too if 8-connected.
"""

import operator
from collections.abc import Iterable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, UInt32

from optisim.physics.bitstreams import ONES, Stream, pack, random_words, share_of, unpack, used_bits, word_count
from optisim.physics.platforms import by_platform, on_cpu
from optisim.physics.sharding import split_map

Grids = UInt32[Array, "rows columns lanes"]
Offsets = list[tuple[int, int]]
# Words in a chunk of grids, on a CPU and on an accelerator. Each chunk stops when its own trials are done.
CHUNK_WORDS = 2**15, 2**23
MAX_EXACT_CELLS = 25


def neighbourhood(connectivity: int, reach: int = 1) -> Offsets:
    """The (row, column) offsets of a cell's neighbours within `reach` steps, on a 4- or 8-connected grid."""
    if connectivity not in (4, 8) or reach < 1:
        raise ValueError(f"connectivity must be 4 or 8 and reach at least 1, not {connectivity} and {reach}")
    steps = range(-reach, reach + 1)
    return [(y, x) for y in steps for x in steps if (y or x) and (connectivity == 8 or abs(y) + abs(x) <= reach)]


def _any(words: Iterable[Array]) -> Array:
    if isinstance(words, jax.Array) and not on_cpu():
        return jnp.bitwise_or.reduce(words)
    # Written out, because XLA's bitwise reductions are slow on a CPU.
    return reduce(operator.or_, words)


def _fill(lit: Grids, offsets: Offsets, *, stop_when_spanned: bool) -> Grids:
    """The lit cells that connect to the top row: sweeps down, right, up and left until nothing changes."""
    border = max(y for y, _ in offsets)
    padded = jnp.pad(lit, ((border, border), (border, border), (0, 0)))

    def sweep(filled: Array, axis: int, direction: int) -> Array:
        size = [1 if i == axis else n for i, n in enumerate(lit.shape)]
        behind = [offset for offset in offsets if offset[axis] * direction < 0]

        def advance(step: Array, filled: Array) -> Array:
            line = step if direction > 0 else lit.shape[axis] - 1 - step
            corner = [border + line if i == axis else border for i in range(2)]

            def at(array: Array, y: int = 0, x: int = 0) -> Array:
                return jax.lax.dynamic_slice(
                    array, (corner[0] + y, corner[1] + x, 0), size, allow_negative_indices=False
                )

            grown = at(filled) | at(padded) & _any(at(filled, *offset) for offset in behind)
            return jax.lax.dynamic_update_slice(filled, grown, (*corner, 0), allow_negative_indices=False)

        return jax.lax.fori_loop(1, lit.shape[axis], advance, filled)

    def cycle(state: tuple[Array, Array]) -> tuple[Array, Array]:
        filled = state[0]
        for axis, direction in ((0, 1), (1, 1), (0, -1), (1, -1)):
            filled = sweep(filled, axis, direction)
        changed = _any(_any(filled ^ state[0]))
        return filled, jnp.any(changed & ~_any(filled[-border - 1]) if stop_when_spanned else changed)

    start = jnp.zeros_like(padded).at[border].set(padded[border])
    return jax.lax.while_loop(lambda state: state[1], cycle, (start, jnp.array(True)))[0][
        border:-border, border:-border
    ]


def _spans(lit: Grids, offsets: Offsets) -> UInt32[Array, " lanes"]:
    return _any(_fill(lit, offsets, stop_when_spanned=True)[-1])


def _dark_pivots(lit: Grids, offsets: Offsets) -> tuple[Array, Grids]:
    """Which trials span and, in the others, the pivotal cells: those that would join the two electrodes' clusters."""
    rows, columns, lanes = lit.shape
    filled = _fill(jnp.concatenate([lit, lit[::-1]], axis=2), offsets, stop_when_spanned=True)
    padded = jnp.pad(filled, ((1, 1), (1, 1), (0, 0))).at[0].set(ONES)
    touching = _any(padded[1 + y : 1 + y + rows, 1 + x : 1 + x + columns] for y, x in offsets)
    spans = _any(filled[-1, :, :lanes])
    return spans, touching[..., :lanes] & touching[::-1, :, lanes:] & ~spans


def _pivots(lit: Grids, connectivity: int, reach: int) -> tuple[Array, Grids]:
    """Which trials span, and their pivotal cells: those whose state alone decides whether the grid spans."""
    offsets = neighbourhood(connectivity, reach)
    if reach > 1:
        # A longer reach has no dual lattice, so each cell is tried both ways.
        def decides(cell: Array) -> Array:
            row, column = jnp.divmod(cell, lit.shape[1])
            return _spans(lit.at[row, column].set(ONES), offsets) & ~_spans(lit.at[row, column].set(0), offsets)

        return _spans(lit, offsets), jax.lax.map(decides, jnp.arange(lit[..., 0].size)).reshape(lit.shape)
    spans, dark = _dark_pivots(lit, offsets)
    # Lit cells fail to span exactly when dark ones cross from left to right with the other connectivity.
    return spans, dark | _dark_pivots(~lit.swapaxes(0, 1), neighbourhood(12 - connectivity))[1].swapaxes(0, 1)


def _lanes(rows: int, columns: int) -> int:
    return max(8, by_platform(*CHUNK_WORDS) // (rows * columns) // 8 * 8)


def _in_chunks(array: Array, size: int) -> Array:
    """The last axis cut into chunks, padded with zeros, with the chunks first."""
    padded = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % size)])
    return jnp.moveaxis(padded.reshape(*array.shape[:-1], -1, size), -2, 0)


@partial(jax.jit, static_argnames=("connectivity", "reach"))
def digital_neuron(cells: Stream, *, connectivity: int, reach: int = 1) -> Stream:
    """Run digital percolation neurons on bit streams. A grid fires whenever lit cells join its top and bottom rows.

    Args:
      cells: a stream for each cell, in which a one is lit. Its words have the shape (..., rows, columns, words).
      connectivity: 4 for neighbours along rows and columns, or 8 for diagonal ones too.
      reach: cells up to this many steps apart are neighbours.

    Returns:
      The output stream of each grid, with words of shape (..., words).
    """
    *batch, rows, columns, words = cells.words.shape
    lit = jnp.moveaxis(cells.words.reshape(-1, rows, columns, words), 0, 2).reshape(rows, columns, -1)
    chunks = _in_chunks(lit, min(_lanes(rows, columns), lit.shape[2]))
    fired = split_map(partial(_spans, offsets=neighbourhood(connectivity, reach)), chunks)
    return Stream(fired.ravel()[: lit.shape[2]].reshape(*batch, words), cells.bits)


def _sample(key: Array, p: Array, bits: int, connectivity: int, reach: int, with_pivots: bool) -> tuple[Array, ...]:
    """The share of trials that span and, if asked, in which each cell is pivotal. Only counts outlive a chunk."""
    rows, columns = p.shape[-2:]
    by_grid = jnp.moveaxis(p.reshape(-1, rows, columns), 0, 2)
    grids = min(by_grid.shape[2], _lanes(rows, columns))
    words = min(word_count(bits), _lanes(rows, columns) // grids)

    def chunk_of_grids(chunk: tuple[Array, Array]) -> tuple[Array, ...]:
        def count(step: Array, totals: tuple[Array, ...]) -> tuple[Array, ...]:
            shape = (rows, columns, words, grids)
            lit = random_words(jax.random.fold_in(chunk[0], step), chunk[1][:, :, None], shape).reshape(
                rows, columns, -1
            )
            found = (
                _pivots(lit, connectivity, reach) if with_pivots else (_spans(lit, neighbourhood(connectivity, reach)),)
            )
            used = used_bits(step * words + jnp.arange(words), bits)[:, None]
            ones = (jax.lax.population_count(f.reshape(*f.shape[:-1], words, grids) & used) for f in found)
            return tuple(total + new.sum(axis=-2, dtype=jnp.uint32) for total, new in zip(totals, ones, strict=True))

        empty = (jnp.zeros(grids, jnp.uint32), jnp.zeros(chunk[1].shape, jnp.uint32))[: 1 + with_pivots]
        # As a scan, differentiation would hoist the masks of all steps out of the loop, and memory would grow.
        steps, start = -(-word_count(bits) // words), (jnp.zeros((), int), empty)
        return jax.lax.while_loop(lambda at: at[0] < steps, lambda at: (at[0] + 1, count(*at)), start)[1]

    chunks = _in_chunks(by_grid, grids)
    totals = split_map(chunk_of_grids, (jax.random.split(key, len(chunks)), chunks))
    counts = (jnp.moveaxis(total, -1, 1).reshape(-1, *total.shape[1:-1])[: by_grid.shape[2]] for total in totals)
    return tuple(share_of(count.reshape(p.shape[:-2] + count.shape[1:]), bits) for count in counts)


@partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def _firing(key: Array, p: Array, bits: int, connectivity: int, reach: int) -> Array:
    return _sample(key, p, bits, connectivity, reach, with_pivots=False)[0]


@_firing.defjvp
def _firing_gradient(bits: int, connectivity: int, reach: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    fired, pivotal = _sample(primals[0], primals[1], bits, connectivity, reach, with_pivots=True)
    return fired, jnp.sum(pivotal * tangents[1], axis=(-2, -1))


@partial(jax.jit, static_argnames=("bits", "connectivity", "reach"))
def firing_probability(
    key: PRNGKeyArray | UInt32[Array, " 2"],
    p: Float[ArrayLike, "*grids rows columns"],
    *,
    bits: int,
    connectivity: int,
    reach: int = 1,
) -> Float[Array, "*grids"]:
    """A Monte Carlo estimate of the probability P that lit cells join a grid's top row to its bottom row.

    Its gradient is Russo's formula, ∂P/∂p_i = Pr(cell i is pivotal), counted in the same trials. A cell is pivotal
    if its state alone decides whether the grid spans. The gradient is unbiased, also at p = 0 and 1.

    Args:
      key: a JAX random key.
      p: the probability that each cell is lit, independently. Values outside [0, 1] count as the nearer end.
      bits: the number of trials, which is the length of the bit streams.
      connectivity, reach: as for `digital_neuron`.

    Returns:
      The fraction of the trials in which each grid fires.

    Examples:
      A single column spans only if both of its cells are lit.

      >>> p = np.array([[0.5], [0.8]])
      >>> round(float(firing_probability(jax.random.key(0), p, bits=4096, connectivity=4)), 1)
      0.4
    """
    p = jnp.asarray(p, float)
    return jnp.where(jnp.isnan(p).any(axis=(-2, -1)), jnp.nan, _firing(key, p, bits, connectivity, reach))


def spanning_counts(rows: int, columns: int, *, connectivity: int, reach: int = 1) -> np.ndarray:
    """Count the spanning patterns of a grid of up to 25 cells, by trying all. See `digital_neuron` for the options.

    Returns:
      c of shape (rows · columns + 1,), where c[k] is the number of patterns with k lit cells that span.
    """
    cells = rows * columns
    if cells > MAX_EXACT_CELLS:
        raise ValueError(f"exact curves try every pattern, so they stop at {MAX_EXACT_CELLS} cells, not {cells}")
    low = min(cells, 16)
    patterns = np.arange(2**low)
    low_words = pack(patterns >> np.arange(low)[:, None] & 1).words
    counts = np.zeros(cells + 1, np.int64)
    for high in range(2 ** (cells - low)):
        high_words = np.repeat(
            (high >> np.arange(cells - low)[:, None] & 1).astype(np.uint32) * ONES, low_words.shape[1], axis=1
        )
        grid = Stream(jnp.asarray(np.concatenate([low_words, high_words]).reshape(rows, columns, -1)), 2**low)
        spans = np.asarray(unpack(digital_neuron(grid, connectivity=connectivity, reach=reach)))
        counts += np.bincount(np.bitwise_count(patterns[spans]) + high.bit_count(), minlength=cells + 1)
    return counts


def exact_curve(counts: ArrayLike | list[int], p: ArrayLike) -> Array:
    """The exact firing probability Σ_k c_k p^k (1 − p)^(N − k) of a grid of N cells.

    Args:
      counts: c, from `spanning_counts`.
      p: the probability that a cell is lit, the same for all cells. An array gives a curve of its shape.
    """
    counts, p = jnp.asarray(counts, float), jnp.asarray(p, float)
    return sum((count * p**k * (1 - p) ** (len(counts) - 1 - k) for k, count in enumerate(counts)), jnp.zeros(()))


def connected_to_both(lit: ArrayLike, *, connectivity: int, reach: int = 1) -> Array:
    """The cells of one boolean grid that belong to a spanning cluster."""
    grid = jnp.asarray(lit, jnp.uint32)[..., None]
    filled = _fill(
        jnp.concatenate([grid, grid[::-1]], axis=2), neighbourhood(connectivity, reach), stop_when_spanned=False
    )
    return filled[..., 0] & filled[::-1, :, 1] == 1
