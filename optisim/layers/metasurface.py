"""Trainable phases on one or more metasurfaces."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey
from jaxtyping import Array, Complex, Float, PyTree

from optisim.errors import OptisimError
from optisim.physics.diffraction import Geometry, light_from, transfer_field
from optisim.physics.sharding import device_count, in_parts
from optisim.physics.stack import Stack, moved, stack_field


class Metasurface(nn.Module):
    """Surfaces that all see the same sources, each with its own copy of the detectors.

    The geometry is an argument of the call, so that its tables are not compiled in as constants. Several
    `layers` and trained positions need a `Stack`.
    """

    surfaces: int = 1
    layers: int = 1
    train_apertures: bool = False
    train_detectors: bool = False

    def __call__(
        self, geometry: Geometry | Stack, intensity: Float[Array, "batch sources"]
    ) -> Float[Array, "batch surfaces detectors"]:
        return light_from(self.field(geometry), intensity, getattr(geometry, "coherence", "incoherent"))

    @nn.compact
    def field(
        self,
        geometry: Geometry | Stack,
        as_made: Callable[[Array], Array] = lambda phase: phase,
        points_per_detector: int = 1,
    ) -> Complex[Array, "surfaces sources detectors"]:
        """`as_made` turns the trained phases into those that the light meets."""
        random = nn.initializers.uniform(2 * jnp.pi, float)
        if min(self.surfaces, self.layers) < 1:
            raise OptisimError(f"surfaces and layers must be at least 1, not {self.surfaces} and {self.layers}")
        if isinstance(geometry, Geometry):
            if self.layers > 1 or self.train_apertures or self.train_detectors:
                raise OptisimError(
                    "a Geometry is one layer with fixed positions: "
                    "layers, train_apertures and train_detectors need a Stack, from plan_stack"
                )
            phase = as_made(self.param("phase_rad", random, (self.surfaces, geometry.apertures)))
            return _on_devices(transfer_field, geometry, phase)

        _, apertures, _, points = map(len, geometry.points)
        shape = (self.surfaces, self.layers, apertures)
        phase = as_made(self.param("phase_rad", random, shape if self.layers > 1 else shape[::2]))
        aperture_um = detector_um = None
        if self.train_apertures:
            aperture_um = self.param("aperture_move_um", nn.initializers.zeros, (apertures, 2), float)
        if self.train_detectors:
            move_um = self.param("detector_move_um", nn.initializers.zeros, (points // points_per_detector, 2), float)
            detector_um = jnp.repeat(move_um, points_per_detector, axis=0)
        if self.train_apertures or self.train_detectors:
            geometry = moved(geometry, aperture_um, detector_um)
        return _on_devices(stack_field, geometry, phase.reshape(shape))


def detector_axes(geometry: Geometry | Stack, surfaces: int, devices: int) -> PyTree:
    """For each of a geometry's tables, the axis to split between devices, or None.

    The devices share the detectors, unless sharing the surfaces would leave fewer of them idle.
    """
    axes = jax.tree.map_with_path(lambda path, _: -2 if GetAttrKey("outgoing") in path else None, geometry)
    detectors = _detectors(geometry)
    by_surface = -surfaces % devices / surfaces < -detectors % devices / detectors
    return jax.tree.map(lambda _: None, geometry) if by_surface else axes


def _detectors(geometry: Geometry | Stack) -> int:
    outgoing = geometry.aperture_sum.outgoing if isinstance(geometry, Geometry) else geometry.outgoing
    return jax.tree.leaves(outgoing)[0].shape[-2]


def _on_devices(field: Callable, geometry: Geometry | Stack, phase: Array) -> Array:
    axes = detector_axes(geometry, len(phase), device_count())
    if jax.tree.leaves(axes):
        return in_parts(field, (geometry, phase), (axes, None), 2)[..., : _detectors(geometry)]
    return in_parts(field, (geometry, phase), (axes, 0), 0)[: len(phase)]
