"""The functional neural network of Huo et al. (2023): a surrogate that is told nothing of the optics."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from optisim.hardware.camera import Camera
from optisim.hardware.record import Capture
from optisim.hardware.residual import ResidualCnn
from optisim.hardware.surrogate import Surrogate, block_dither, piecewise_linear
from optisim.layers.lightfield import each_colour
from optisim.physics.numerics import matmul

RESOLUTIONS = 3
# A connection is kept if closing its cell takes this share of the brightest ray's light, finest level first.
THRESHOLDS = (0.2, 0.1, 0.0)
PROBES_A_SIDE = 3


def _pooled(maps: Array, block: int) -> Array:
    """Means over blocks of the last two axes, flattened. Blocks at the far edges may be partly empty."""
    padding = -maps.shape[-1] % block
    maps = jnp.pad(maps, [(0, 0), (0, padding), (0, padding)])
    side = maps.shape[-1] // block
    return maps.reshape(len(maps), side, block, side, block).mean(axis=(2, 4)).reshape(len(maps), -1)


class FunctionalNetwork(nn.Module):
    """A light-field basis at three resolutions, merged, then a residual CNN that starts as the identity.

    Every input connects to every output. A neuron attenuates only the connections that `tables` lists for it.
    """

    depth: int
    width: int

    @nn.compact
    def __call__(self, tables: PyTree, inputs: Array, controls: Array) -> Array:
        zeros = nn.initializers.zeros
        opening = controls + 0.3 * piecewise_linear(controls, self.param("curve", zeros, (9,), float))
        merge = jax.nn.softmax(self.param("merge", zeros, (RESOLUTIONS,), float))
        light = jnp.zeros(())
        for level, links in enumerate(tables["levels"]):
            basis = links["light"] + 0.05 * self.param(f"light_field_{level}", zeros, links["light"].shape, float)
            strength = links["kept"] * (1 + 0.05 * self.param(f"neurons_{level}", zeros, links["kept"].shape, float))
            for cells, cell, weight in zip(_pooled(opening, 2**level), links["cell"], strength, strict=True):
                basis *= 1 - weight * (1 - cells[cell]) - (1 - jnp.sign(weight)) / 2
            light += merge[level] * 4**level * matmul(_pooled(inputs, 2**level), basis)

        gain = self.param("gain", zeros, (), float)
        frames = (light * jnp.exp(gain) * tables["ray_peak"] / tables["peak"]).reshape(*inputs.shape, 1)
        frames += ResidualCnn(self.depth, self.width)(frames) if self.depth else 0
        return (frames[..., 0] + 0.01 * self.param("black", zeros, (), float)) * tables["peak"]


class FnnSurrogate(Surrogate):
    """The paper's functional neural network (FNN), as a surrogate of regular panels."""

    learning_rate = 0.01
    any_brightness = True

    def __init__(self, side: int, colours: int, panels: int, depth: int, width: int) -> None:
        self.side, self.colours, self.panels = side, colours, panels
        self.own_captures = (PROBES_A_SIDE**2 + 1) * (1 + 4 * panels * (side - 1).bit_length())
        self.module = FunctionalNetwork(depth, width)

    def dithered(self, rng: np.random.Generator, controls: np.ndarray, size: float) -> np.ndarray:
        return block_dither(rng, controls, size)

    def __call__(self, z: PyTree, tables: PyTree, inputs: Array, controls: Array) -> Array:
        def shine(colour: int, inputs: Array, controls: Array) -> Any:
            return self.module.apply({"params": z[colour]}, tables, inputs, controls)

        return each_colour(shine, self.colours, inputs, controls)

    def start(self, key: PRNGKeyArray, camera: Camera, captures: list[Capture]) -> tuple[PyTree, PyTree]:
        tables = self.measure_connections(camera) | {"peak": max(capture.frames.max() for capture in captures)}
        tables = jax.tree.map(jnp.asarray, tables)
        plane = (self.side, self.side)
        z = jax.jit(self.module.init)(key, tables, jnp.zeros((1, *plane)), jnp.zeros((self.panels, *plane)))["params"]
        return [z] * self.colours, tables

    def measure_connections(self, camera: Camera) -> dict[str, Any]:
        """Find by quad-tree which cell each ray of a few sources crosses, and extend that to all sources."""
        side = self.side
        at = np.rint(np.linspace(0.15, 0.85, PROBES_A_SIDE) * (side - 1)).astype(int)
        sources = np.stack(np.meshgrid(at, at, indexing="ij"), axis=-1).reshape(-1, 2)
        probes = np.zeros((len(sources) + 1, side, side))
        probes[np.arange(len(sources)), *sources.T] = 1

        def shown(name: str, controls: np.ndarray) -> np.ndarray:
            inputs, controls = (a if self.colours == 1 else np.stack([a] * 3, axis=-1) for a in (probes, controls))
            frames = (
                camera.unchecked(f"quadtree-{name}", inputs, controls).reshape(len(probes), side**2, -1).mean(axis=2)
            )
            return frames[:-1] - frames[-1].mean()

        clear = shown("clear", np.ones((self.panels, side, side)))
        pixel = np.indices((side, side)).reshape(2, -1).T
        bright = clear > THRESHOLDS[0] * clear.max()
        source, detector = np.nonzero(bright)
        rays = np.c_[sources[source], pixel[detector], np.ones(len(source))]
        crossing = [_robust_fit(rays, self._descend(shown, panel)[bright]) for panel in range(self.panels)]

        # The light of an unprobed source is taken to be that of the probed ones, moved along with it.
        offset = pixel - sources[:, None] + side - 1
        total, seen = np.zeros((2, 2 * side - 1, 2 * side - 1))
        np.add.at(total, tuple(offset.T), clear.T / clear.max())
        np.add.at(seen, tuple(offset.T), 1)
        spread = total / np.maximum(seen, 1)

        levels = []
        for level, threshold in enumerate(THRESHOLDS):
            block, cells = 2**level, -(-side // 2**level)
            centre = np.minimum(np.indices((cells, cells)).reshape(2, -1).T * block + (block - 1) / 2, side - 1)
            light = spread[*np.rint(pixel - centre[:, None] + side - 1).astype(int).transpose(2, 0, 1)]
            hits = np.stack([(centre @ fit[:2])[:, None] + pixel @ fit[2:4] + fit[4] for fit in crossing])
            row, column = np.moveaxis(np.clip((hits + 0.5) // block, 0, cells - 1).astype(np.int32), -1, 0)
            kept = np.broadcast_to(light >= threshold if threshold else True, row.shape).astype(np.float32)
            levels.append({"light": light, "cell": row * cells + column, "kept": kept})
        return {"levels": levels, "ray_peak": clear.max()}

    def _descend(self, shown: Any, panel: int) -> np.ndarray:
        """Quad-tree search: four captures, each closing one quadrant of every node, take all rays down a level."""
        rows, columns = np.indices((self.side, self.side))
        cell = np.zeros((), int)
        for bit in reversed(range((self.side - 1).bit_length())):
            quadrant = 2 * (rows >> bit & 1) + (columns >> bit & 1)
            closed = [
                np.where((np.arange(self.panels) == panel)[:, None, None] & (quadrant == q), 0.0, 1.0) for q in range(4)
            ]
            darkest = np.argmin([shown(f"{panel}-{bit}-{q}", controls) for q, controls in enumerate(closed)], axis=0)
            cell = 2 * cell + np.stack(np.divmod(darkest, 2), axis=-1)
        return cell


def _robust_fit(features: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Least squares that drops the worst third, since a ray on a node's edge can take a wrong turn."""
    keep = np.ones(len(values), bool)
    for _ in range(5):
        fit = np.linalg.lstsq(features[keep], values[keep])[0]
        error = np.abs(features @ fit - values).sum(axis=1)
        keep = error <= np.quantile(error, 2 / 3)
    return fit
