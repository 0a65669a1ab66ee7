"""Trainable phases on one or more metasurfaces."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from optisim.physics.diffraction import Geometry, detector_intensity


class Metasurface(nn.Module):
    """Surfaces that all see the same sources, each with its own copy of the detectors.

    The geometry is an argument of the call, so that its tables are not compiled in as constants.
    """

    surfaces: int = 1

    @nn.compact
    def __call__(
        self, geometry: Geometry, intensity: Float[Array, "batch sources"]
    ) -> Float[Array, "batch surfaces detectors"]:
        shape = (self.surfaces, geometry.apertures)
        phase = self.param("phase_rad", nn.initializers.uniform(2 * jnp.pi, float), shape)
        return detector_intensity(geometry, phase, intensity)
