"""The physics-shaped surrogate of regular panels."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optisim.hardware.surrogate import block_dither, cubic_weights
from optisim.physics.grids import centred
from optisim.physics.lightfield import Bench, crossing_weights, sample_panel
from optisim.physics.numerics import matmul
from optisim.physics.ray_bundles import as_interpolated
from optisim.systems.lightfield.surrogates.alignment import ORIENTATIONS, Mounting, best_shift, oriented
from optisim.systems.lightfield.surrogates.shared import KNOTS, LightFieldSurrogate


class PanelSurrogate(LightFieldSurrogate):
    """Regular panels, each with a shift, a warp, a depth, crosstalk, a response curve and leakage."""

    def __init__(self, bench: Bench, colours: int, captures: int, panels: int) -> None:
        super().__init__(bench, colours, captures)
        self.panels = panels

    def neuron_shapes(self) -> dict[str, tuple[int, ...]]:
        cells = (self.panels, self.bench.side, self.bench.side)
        small = {
            "shift": (2,),
            "slope": (2, 2),
            "turn": (2,),
            "warp": (2, 4, 4),
            "crosstalk": (2, 2),
            "curve": (KNOTS,),
            "frame": (),
            "leak": (),
        }
        return dict.fromkeys(("cell_offset", "cell_gain", "cell_floor"), cells) | {
            name: (self.panels, *shape) for name, shape in small.items()
        }

    def dithered(self, rng: np.random.Generator, controls: np.ndarray, size: float) -> np.ndarray:
        return block_dither(rng, controls, size)

    def planes(self, z: PyTree, mounting: Mounting, controls: Array) -> Array:
        own = {name: z[name] for name in self.neuron_shapes()}
        return jax.vmap(self._panel)(
            own, jnp.stack(list(map(oriented, controls, mounting.panels or (0,) * self.panels)))
        )

    def _panel(self, z: PyTree, controls: Array) -> Array:
        side = self.bench.side

        def spread(values: Array, share: Array) -> Array:
            rows, columns = (
                np.eye(side) + 0.1 * s * (np.eye(side, k=1) + np.eye(side, k=-1) - 2 * np.eye(side)) for s in share
            )
            return sample_panel(values, rows, columns)

        cells = spread(self.cells(z, spread(controls, z["crosstalk"][0]), z["curve"]), z["crosstalk"][1])
        framed = jnp.pad(cells - 0.25 - z["frame"], 1) + 0.25 + z["frame"]

        # Shifts and scales are exact in `along_rays`; only turns and bends need resampling.
        coarse, position = crossing_weights(np.linspace(-1.5, 1.5, side + 2), 4), centred(side + 2)
        bend_y, bend_x = (0.3 * sample_panel(warp, coarse, coarse) for warp in z["warp"])
        y = position[:, None] + 0.05 * z["turn"][0] * position + bend_y
        x = position + 0.05 * z["turn"][1] * position[:, None] + bend_x
        return jnp.sum(matmul(cubic_weights(y, position), framed) * cubic_weights(x, position), axis=-1)

    def along_rays(self, z: PyTree, planes: Array) -> Array:
        side, (source, detector) = self.bench.side, self.bench.pairs()
        steep, flat = ((detector - source) / side)[:, None] ** 2, np.ones((side**2, 1))
        factors = []
        for i, depth in enumerate(self.bench.panel_depths(self.panels)):
            slope = jnp.array([1 - depth, depth]) + 0.03 * z["slope"][i]
            crossing = matmul(slope, np.stack([source, detector])) - z["shift"][i][:, None]
            index = as_interpolated(jnp.clip(crossing + (side + 1) / 2, 0, side + 1), depth, self.bench.pixel_fill)
            in_y, in_x = crossing_weights(index - (side + 1) / 2, side + 2)
            # Leakage grows with the squared angle, a sum over y and x: two more columns of the same product.
            leak = 0.2 * z["leak"][i]
            right = jnp.concatenate([matmul(planes[i], in_x.T), leak * flat.T, leak * steep.T])
            factors.append(matmul(jnp.concatenate([in_y, steep, flat], axis=1), right))
        return math.prod(factors)  # type: ignore[return-value,arg-type]

    def locate(self, commanded: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
        """Find each panel's shift, and whether it is mounted mirrored or rotated."""
        shifts, orientations = [], []
        for i in range(self.panels):
            found = [best_shift(oriented(commanded[:, i], way), seen[:, i]) for way in ORIENTATIONS]
            orientations.append(int(np.argmax([score for score, _ in found])))
            shifts.append(found[orientations[-1]][1])
        return np.array(shifts), tuple(orientations)
