"""The physics-shaped surrogate of a loose array."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optisim.physics.lightfield import Bench, crossing_weights
from optisim.physics.numerics import einsum, matmul
from optisim.systems.lightfield.surrogates.alignment import Mounting, best_shift
from optisim.systems.lightfield.surrogates.shared import LightFieldSurrogate


class LooseSurrogate(LightFieldSurrogate):
    """Neurons near known positions, with a common shift and warp and an offset of their own.

    A list of crossings has no gradient with respect to position. So each neuron's absorbance is spread over
    the nearest cells of a stack of thin slabs, and the slabs' sum along each ray is one matrix product.
    """

    learning_rate = 0.05
    frames_per_setting = 8
    SLABS = 12
    MARGIN = 2

    def __init__(self, bench: Bench, colours: int, captures: int, neuron_um: np.ndarray) -> None:
        super().__init__(bench, colours, captures)
        # (y, x, z) in cells, from the centre of the volume.
        self.position = (neuron_um[:, [1, 0, 2]] - [0, 0, bench.depth_um / 2]) / bench.pitch_um
        low, high = np.quantile(self.position[:, 2], [0.005, 0.995])
        self.slab_z = np.linspace(low - 0.25, high + 0.25, self.SLABS)

    def neuron_shapes(self) -> dict[str, tuple[int, ...]]:
        cells = dict.fromkeys(("cell_offset", "cell_gain", "cell_floor", "size"), (len(self.position),))
        return cells | {"shift": (3,), "warp": (3, 3), "offset": (len(self.position), 2), "darkest": (), "sharpen": ()}

    def planes(self, z: PyTree, mounting: Mounting, controls: Array) -> Array:
        # A dark cell stops a single ray, but only a part of the bundle between two pixels that have a width.
        passing = 0.15 * self.bench.pixel_fill
        darkest = (0.02 + passing) * jnp.exp(z["darkest"])
        cell = (1 - passing) * jnp.abs(self.cells(z, controls, z["curve"]))
        absorbance = jnp.log(darkest + cell) * (1 + 0.2 * z["size"])
        moved = (
            self.position
            + z["shift"]
            + matmul(self.position, 0.03 * z["warp"])
            + jnp.pad(0.3 * z["offset"], ((0, 0), (0, 1)))
        )
        cells = self.bench.side + 2 * self.MARGIN
        in_y, in_x = crossing_weights(moved[:, 0], cells), crossing_weights(moved[:, 1], cells)
        depth = jnp.clip(moved[:, 2], self.slab_z[0], self.slab_z[-1]) - self.slab_z.mean()
        in_z = crossing_weights(depth / (self.slab_z[1] - self.slab_z[0]), self.SLABS)
        slabs = einsum("nsy,nx->syx", (absorbance[:, None] * in_z)[:, :, None] * in_y[:, None], in_x)
        sharpen = np.eye(cells) - 0.3 * z["sharpen"] * (np.eye(cells, k=1) + np.eye(cells, k=-1) - 2 * np.eye(cells))
        return einsum("yh,shw,xw->syx", sharpen, slabs, sharpen)

    def along_rays(self, z: PyTree, planes: Array) -> Array:
        source, detector = self.bench.pairs()
        depth = (0.5 + self.slab_z * self.bench.pitch_um / self.bench.depth_um)[:, None]
        weights = crossing_weights((1 - depth) * source + depth * detector, planes.shape[-1])
        right = einsum("syx,spx->syp", planes, weights).reshape(-1, len(source))
        return jnp.exp(matmul(weights.swapaxes(0, 1).reshape(len(source), -1), right))

    def locate(self, commanded: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
        return np.append(best_shift(commanded, seen)[1], 0), ()
