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

# The logarithm of a closed cell's transmission must stay finite.
DARKEST = 1e-7


@dataclass(frozen=True)
class Bench:
    """The source plane at z = 0 and the detector plane at `depth_um`, both of `side`² cells."""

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
        """G for a ray that moves this far sideways."""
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
        """What turns T into a share of the power that a Lambertian source sends into its cone, already polarised."""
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
    """With `shared_polarizers`, one pair of polarisers encloses all cells, and their rotations add."""
    if panels < 1:
        raise ValueError(f"panels must be at least 1, not {panels}")
    weights = crossing_weights(bench.crossings(panels), bench.side)
    return Panels(jnp.asarray(bench.ray_gain()), weights, weights, leakage, shared_polarizers)


def shifted_panels(array: Panels, bench: Bench, shift_um: Float[Array, "panels 2"]) -> Panels:
    """The panels moved by (x, y). A ray that then misses a panel's cells meets its opaque frame."""
    require_shape("shift_um", shift_um, len(array.in_y), 2)
    if array.control_shape[1] != bench.side:
        raise ValueError(f"the panels have {array.control_shape[1]} cells a side, but the bench has {bench.side}")
    crossing = bench.crossings(len(shift_um))
    in_x, in_y = (crossing_weights(crossing - shift[:, None] / bench.pitch_um, bench.side) for shift in shift_um.T)
    return replace(array, in_y=in_y, in_x=in_x)


def plan_loose(
    bench: Bench, neuron_um: np.ndarray, *, leakage: float = 0.0, shared_polarizers: bool = False
) -> LooseNeurons:
    """Neurons of one pitch a side, centred on (x, y, z) and facing the axis."""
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
    side = math.isqrt(len(rays))
    # Each device takes some rows of sources, from here back to the panels and on to the product with the images.
    return split(split(rays.reshape((side,) * 4)).swapaxes(1, 2).reshape(rays.shape))


def transfer_matrix(array: NeuronArray, controls: Float[ArrayLike, "*cells"]) -> Float[Array, "sources detectors"]:
    """T for controls in [0, 1], of shape (panels, side, side) or (neurons,). Planes are in row-major order."""
    require_shape("controls", controls, *array.control_shape)
    return rays_to_matrix(array.gain * array.along_rays(jnp.asarray(controls)))


def x_activation(
    frames: Float[ArrayLike, "batch rows columns *colours"],
) -> Float[Array, "batch rows columns *colours"]:
    """Each frame minus itself turned by 180°, which gives light a sign."""
    return jnp.subtract(frames, jnp.flip(frames, axis=(1, 2)))
