"""Rays from a plane of point sources to a plane of detectors, through liquid-crystal neurons.

    T[i, o] = G[i, o] · Π transmission of the neurons that the ray crosses        G = cos⁴θ inside the cone

A ray is a pair (source row, detector row) and a pair (source column, detector column). Ray tables have one
axis for each pair, because where a ray crosses a plane in y depends on the first alone, and in x on the second.
"""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from optisim.physics.diffraction import as_points
from optisim.physics.grids import centred, grid_points
from optisim.physics.numerics import matmul, pytree, require_shape, static
from optisim.physics.polarization import malus
from optisim.physics.sharding import split

# The lowest transmission of a closed cell, which keeps its logarithm finite.
DARKEST = 1e-7


@dataclass(frozen=True)
class Bench:
    """The geometry of a light-field layer: a square plane of sources at z = 0 that faces one of detectors.

    Attributes:
      side: the number of sources, of detectors and of a panel's cells along each edge.
      width_um: the edge of each plane, in micrometres.
      depth_um: the distance between the two planes, in micrometres.
      field_of_view_rad: the full angle of each source's cone of light, in radians.
    """

    side: int = 32
    width_um: float = 92_800.0
    depth_um: float = 90_000.0
    field_of_view_rad: float = math.radians(70)  # the cone's full angle

    @property
    def pitch_um(self) -> float:
        return self.width_um / self.side

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The source and detector coordinate of each pair, in cells from the axis."""
        return np.repeat(centred(self.side), self.side), np.tile(centred(self.side), self.side)

    def gain(self, dy_cells: np.ndarray, dx_cells: np.ndarray) -> np.ndarray:
        """The geometric gain G = cos⁴θ of a ray with this lateral offset, and 0 outside the cone."""
        angle = np.arctan(np.hypot(dy_cells, dx_cells) * self.pitch_um / self.depth_um)
        return np.cos(angle) ** 4 * (angle <= self.field_of_view_rad / 2)

    def ray_gain(self) -> np.ndarray:
        """G for every ray, scaled so that a detector reads at most 1 with all sources on and all cells open."""
        source, detector = self.pairs()
        gain = self.gain((detector - source)[:, None], detector - source)
        return gain / gain.reshape((self.side,) * 4).sum(axis=(0, 2)).max()

    def panel_depths(self, panels: int) -> np.ndarray:
        """Evenly spaced planes, as fractions of the way from the sources to the detectors."""
        return np.arange(1, panels + 1) / (panels + 1)

    def crossings(self, panels: int) -> np.ndarray:
        """Where each pair's rays cross each panel, in cells from the axis."""
        (source, detector), depth = self.pairs(), self.panel_depths(panels)[:, None]
        return (1 - depth) * source + depth * detector

    def absolute_gain(self) -> float:
        """The factor that turns T into a fraction of the polarised power that a Lambertian source emits in its cone."""
        on_axis = (self.pitch_um / self.depth_um) ** 2 / (np.pi * np.sin(self.field_of_view_rad / 2) ** 2)
        return float(on_axis / self.ray_gain().max())

    def panel_neurons(self, panels: int) -> np.ndarray:
        shape = (self.side, self.side)
        return np.concatenate([grid_points(shape, self.pitch_um, t * self.depth_um) for t in self.panel_depths(panels)])

    def normal_neurons(self, rng: np.random.Generator, panels: int = 3) -> np.ndarray:
        """Panels whose cells are jittered by half a cell sideways and a tenth of the panels' spacing in depth."""
        spacing_um = self.depth_um / (panels + 1)
        jitter = np.clip(rng.normal(size=(panels * self.side**2, 3)), -4, 4)
        return self.panel_neurons(panels) + jitter * [self.pitch_um / 2, self.pitch_um / 2, spacing_um / 10]

    def uniform_neurons(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Neurons anywhere in the volume that three panels would span."""
        edge = self.width_um / 2
        return rng.uniform([-edge, -edge, self.depth_um / 4], [edge, edge, 3 * self.depth_um / 4], (count, 3))


@pytree
class Panels:
    """Regular panels. A ray is one cell wide, so it shares its light between the cells that it overlaps."""

    gain: Float[Array, "pairs pairs"]
    in_y: Float[Array, "panels pairs side"]
    in_x: Float[Array, "panels pairs side"]
    leakage: float = static()
    shared_polarizers: bool = static()

    @property
    def control_shape(self) -> tuple[int, ...]:
        return len(self.in_y), self.in_y.shape[-1], self.in_x.shape[-1]

    def along_rays(self, controls: Array) -> Array:
        if self.shared_polarizers:
            return malus(sum(map(sample_panel, controls, self.in_y, self.in_x)), self.leakage)
        return math.prod(map(sample_panel, malus(controls, self.leakage), self.in_y, self.in_x))  # type: ignore[return-value,arg-type]


@pytree
class LooseNeurons:
    """Square cells at any positions, as a list of which ray crosses which neuron, sorted by ray."""

    gain: Float[Array, "pairs pairs"]
    ray: Int[Array, " crossings"]
    neuron: Int[Array, " crossings"]
    control_shape: tuple[int, ...] = static()
    leakage: float = static()
    shared_polarizers: bool = static()

    def summed(self, per_neuron: Array) -> Array:
        crossed = per_neuron.at[self.neuron].get(mode="promise_in_bounds", wrap_negative_indices=False)
        total = jax.ops.segment_sum(
            split(crossed), split(self.ray), self.gain.size, indices_are_sorted=True, mode="promise_in_bounds"
        )
        return total.reshape(self.gain.shape)

    def along_rays(self, controls: Array) -> Array:
        if self.shared_polarizers:
            return malus(self.summed(controls), self.leakage)
        return jnp.exp(self.summed(jnp.log(malus(controls, max(self.leakage, DARKEST)))))


NeuronArray = Panels | LooseNeurons


def crossing_weights(crossing_cells: Float[ArrayLike, "*rays"], cells: int) -> Float[Array, "*rays cells"]:
    """How much of a ray each cell of a centred row takes. Differentiable, so a panel's alignment is too."""
    return jnp.maximum(0, 1 - jnp.abs(jnp.asarray(crossing_cells)[..., None] - centred(cells)))


def sample_panel(
    values: Float[ArrayLike, "rows columns"],
    in_y: Float[ArrayLike, "pairs rows"],
    in_x: Float[ArrayLike, "pairs columns"],
) -> Float[Array, "pairs pairs"]:
    """A panel's values where each ray crosses it."""
    return matmul(in_y, matmul(values, jnp.transpose(in_x)))


def plan_panels(bench: Bench, panels: int, *, leakage: float = 0.0, shared_polarizers: bool = False) -> Panels:
    """Trace the rays through liquid-crystal panels that are evenly spaced between the sources and the detectors.

    Args:
      bench: the geometry.
      panels: how many there are.
      leakage: the transmission of crossed polarisers, which is one over their extinction ratio.
      shared_polarizers: whether one pair of polarisers encloses all cells, so that their rotations add. Otherwise
        each cell has its own pair, and their transmissions multiply.

    Returns:
      The neuron array for `transfer_matrix`, with controls of shape (panels, side, side).
    """
    if panels < 1:
        raise ValueError(f"panels must be at least 1, not {panels}")
    weights = crossing_weights(bench.crossings(panels), bench.side)
    return Panels(jnp.asarray(bench.ray_gain()), weights, weights, leakage, shared_polarizers)


def shifted_panels(array: Panels, bench: Bench, shift_um: Float[Array, "panels 2"]) -> Panels:
    """Misalign each panel sideways, differentiably. A ray that then misses a panel's cells meets its opaque frame.

    Args:
      array: from `plan_panels`.
      bench: the geometry that it was planned for.
      shift_um: each panel's (x, y) offset from its nominal position, in micrometres.
    """
    require_shape("shift_um", shift_um, len(array.in_y), 2)
    if array.control_shape[1] != bench.side:
        raise ValueError(f"the panels have {array.control_shape[1]} cells a side, but the bench has {bench.side}")
    crossing = bench.crossings(len(shift_um))
    in_x, in_y = (crossing_weights(crossing - shift[:, None] / bench.pitch_um, bench.side) for shift in shift_um.T)
    return replace(array, in_y=in_y, in_x=in_x)


def plan_loose(
    bench: Bench, neuron_um: np.ndarray, *, leakage: float = 0.0, shared_polarizers: bool = False
) -> LooseNeurons:
    """Trace the rays through liquid-crystal neurons at any positions. Each is a square of one pitch, facing along z.

    Args:
      bench: the geometry.
      neuron_um: the centres' (x, y, z) in micrometres, of shape (neurons, 3), between the sources and the detectors.
      leakage, shared_polarizers: as for `plan_panels`.

    Returns:
      The neuron array for `transfer_matrix`, with controls of shape (neurons,).
    """
    depth_um = as_points(neuron_um)[0][:, 2]
    if depth_um.min() < 0 or depth_um.max() > bench.depth_um:
        raise ValueError(f"neurons must lie between the sources at z = 0 and the detectors at {bench.depth_um:g} µm")
    gain, (source, detector) = bench.ray_gain(), bench.pairs()
    rays = []
    for x, y, z in np.asarray(neuron_um, np.float64) / [bench.pitch_um, bench.pitch_um, bench.depth_um]:
        crossing = (1 - z) * source + z * detector
        in_y, in_x = (np.flatnonzero(np.abs(crossing - centre) < 0.5) for centre in (y, x))
        crossed = (in_y[:, None] * len(source) + in_x).ravel().astype(np.int32)
        rays.append(crossed[gain.ravel()[crossed] > 0])
    ray, neuron = np.concatenate(rays), np.repeat(np.arange(len(rays), dtype=np.int32), list(map(len, rays)))
    order = np.argsort(ray, kind="stable")
    return LooseNeurons(
        jnp.asarray(gain), jnp.asarray(ray[order]), jnp.asarray(neuron[order]), (len(rays),), leakage, shared_polarizers
    )


def rays_to_matrix(rays: Float[Array, "pairs pairs"]) -> Float[Array, "sources detectors"]:
    """Reorder a ray table, indexed by (row pair, column pair), into a matrix indexed by (source, detector)."""
    side = math.isqrt(len(rays))
    # Split by rows of sources between compute devices, both before and after the reordering.
    return split(split(rays.reshape((side,) * 4)).swapaxes(1, 2).reshape(rays.shape))


def transfer_matrix(array: NeuronArray, controls: Float[ArrayLike, "*cells"]) -> Float[Array, "sources detectors"]:
    """The intensity transfer matrix of a liquid-crystal neuron array, in ray optics.

        T[i, o] = G[i, o] · Π_k malus(c_k),  or with shared polarisers  G[i, o] · malus(Σ_k c_k)

    Here k runs over the neurons on the ray from source i to detector o, and G ∝ cos⁴θ inside the source's cone.

    Args:
      array: from `plan_panels` or `plan_loose`.
      controls: c, from 0 (dark) to 1 (open), of shape (panels, side, side) or (neurons,).

    Returns:
      T, with both planes in row-major order. The brightest detector reads 1 with every source on and every ray open.

    Example:
      Two panels that each pass half of the light pass a quarter.

      >>> matrix = transfer_matrix(plan_panels(Bench(side=4), panels=2), np.full((2, 4, 4), 0.5))
      >>> matrix.shape, round(float(matrix.sum(axis=0).max()), 3)
      ((16, 16), 0.25)
    """
    require_shape("controls", controls, *array.control_shape)
    return rays_to_matrix(array.gain * array.along_rays(jnp.asarray(controls)))


def x_activation(
    frames: Float[ArrayLike, "batch rows columns *colours"],
) -> Float[Array, "batch rows columns *colours"]:
    """The X-activation: each frame minus itself rotated by 180°, which makes signed values from intensities."""
    return jnp.subtract(frames, jnp.flip(frames, axis=(1, 2)))
