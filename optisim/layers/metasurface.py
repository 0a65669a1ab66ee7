"""Trainable phases on one or more metasurfaces."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float

from optisim.physics.diffraction import Geometry, light_from, transfer_field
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
        if isinstance(geometry, Geometry):
            return transfer_field(
                geometry, as_made(self.param("phase_rad", random, (self.surfaces, geometry.apertures)))
            )

        points, apertures = geometry.outgoing.shape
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
        return stack_field(geometry, phase.reshape(shape))
