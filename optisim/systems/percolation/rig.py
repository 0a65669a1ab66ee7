"""A simulated layer of faulty percolation grids, by methods that the simulator and the surrogate do not use.

No surrogate has a term for the light that leaks between neighbouring cells, or for the weight streams' curve.
"""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree
from scipy import ndimage

from optisim.errors import OptisimError
from optisim.hardware.protocol import Shapes
from optisim.hardware.simulated import SimulatedRig, in_steps, rng_for

# Wider grids have too many states for the exact sum, and are sampled instead.
WIDEST_EXACT = 6
DARK, ELECTRODE = 0, 1


@cache
def _transitions(columns: int, diagonals: bool, rows: int) -> tuple[list[np.ndarray], np.ndarray]:
    """A scan of the grid, cell by cell, whose state is which cluster each of the last cells belongs to.

    Gives for each cell the next state from each state, if the cell is dark and if it is lit, and which of the last
    states have joined the electrodes.
    """
    # The last row's worth of cells, and one more for the neighbour above on the left.
    states, steps = {(ELECTRODE,) * (columns + 1): 0}, []
    for cell in range(rows * columns):
        column, following, step = cell % columns, dict[tuple[int, ...], int](), []
        touched = [1] + [columns] * (column > 0)
        touched += [0] * (column > 0) + [2] * (column < columns - 1) if diagonals else []
        for state in states:
            joined = {state[i] for i in touched} - {DARK}
            own = ELECTRODE if ELECTRODE in joined else columns + 3
            for labels in ((*state[1:], DARK), (*(own if old in joined else old for old in state[1:]), own)):
                names = {DARK: DARK, ELECTRODE: ELECTRODE}
                renamed = tuple(names.setdefault(label, len(names)) for label in labels)
                step.append(
                    following.setdefault(renamed if ELECTRODE in labels else (DARK,) * len(labels), len(following))
                )
        states = following
        steps.append(np.reshape(step, (-1, 2)).T)
    return steps, np.array([ELECTRODE in state[1:] for state in states])


def spanning_probability(lit: Float[Array, "*grids rows columns"], connectivity: int) -> Float[Array, "*grids"]:
    """The exact probability that lit cells join the top row to the bottom row, from each cell's of being lit."""
    *grids, rows, columns = lit.shape
    steps, joined = _transitions(columns, connectivity == 8, rows)
    chance = jnp.ones((1, int(np.prod(grids))))
    for step, p in zip(steps, lit.reshape(-1, rows * columns).T, strict=True):
        chance = jax.ops.segment_sum(jnp.concatenate([chance * (1 - p), chance * p]), step.ravel(), step.max() + 1)
    return chance[joined].sum(axis=0).reshape(grids)


class PercolationRig(SimulatedRig):
    """Grids with hidden faults. A frame is each one's firing rate over `bits` trials, so it has sampling noise only."""

    def __init__(
        self, shapes: Shapes, wiring: Array, connectivity: int, bits: int, seed: int = 0, severity: float = 1.0
    ) -> None:
        super().__init__(shapes, seed)
        self.connectivity, self.bits, self.severity = connectivity, bits, severity
        rng, cells = np.random.default_rng(seed), shapes.control_shape
        self.faults = {
            "wiring": wiring,
            "dead": jnp.asarray(rng.random(cells) < 0.06 * severity),
            "stuck_at": jnp.asarray(rng.random(cells) < 0.5, float),
            "stray": jnp.asarray(np.minimum(rng.exponential(0.03 * severity, (cells[0], 1, 1)), 1)),
            "sensitivity": jnp.asarray(np.exp(-rng.exponential(0.05 * severity, cells))),
        }

    def _lit(self, faults: PyTree, inputs: Array, controls: Array) -> Array:
        heard = inputs.reshape(len(inputs), -1)[:, faults["wiring"]]
        weight = (in_steps(controls, 8) + 1e-4) ** (1 + 0.05 * self.severity)
        light = faults["sensitivity"] * (1 - heard - weight + 2 * heard * weight)
        light += (1 - light) * (faults["stray"] + 0.01 * self.severity * jnp.roll(light, 1, axis=-1))
        return jnp.clip(jnp.where(faults["dead"], faults["stuck_at"], light), 0, 1)

    def expected(self, faults: PyTree, inputs: Array, controls: Array) -> Array:
        if self.control_shape[-1] > WIDEST_EXACT:
            raise OptisimError(f"the simulated rig has a true gradient only up to {WIDEST_EXACT} grid_columns")
        return spanning_probability(self._lit(faults, inputs, controls), self.connectivity)

    def add_noise(self, rng: np.random.Generator, frames: np.ndarray) -> np.ndarray:
        return rng.binomial(self.bits, np.clip(frames, 0, 1)) / self.bits

    def capture(self, inputs: np.ndarray, controls: np.ndarray) -> np.ndarray:
        if self.control_shape[-1] <= WIDEST_EXACT:
            return super().capture(inputs, controls)
        rng, lit = (
            rng_for(self.seed, inputs, controls),
            np.asarray(self._lit(self.faults, *map(jnp.asarray, (inputs, controls)))),
        )
        neighbours = np.pad(
            ndimage.generate_binary_structure(2, self.connectivity // 4)[None], [(1, 1), (0, 0), (0, 0)]
        )
        grids, fired = lit.reshape(-1, *lit.shape[-2:]), np.zeros(lit.shape[:2])
        for _ in range(self.bits):
            clusters = ndimage.label(rng.random(grids.shape, np.float32) < grids, neighbours)[0]
            fired += (np.isin(clusters[:, -1], clusters[:, 0]) & (clusters[:, -1] > 0)).any(axis=1).reshape(fired.shape)
        return fired / self.bits
