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
    """Metasurfaces with trainable phases (the parameter `phase_rad`, in radians), as a Flax module.

    Call it with a geometry from `plan_geometry` or `plan_stack`, and source intensities of shape (batch, sources). It
    returns the detectors' intensities, of shape (batch, surfaces, detectors). The geometry is an argument so that its
    tables are not compiled in as constants.

    Attributes:
      surfaces: parallel metasurfaces, which all see the same sources. Each has its own copy of the detectors.
      layers: metasurfaces in series. More than one needs a `Stack`, as do trained positions.
      train_apertures: whether to train the apertures' (x, y) displacements, `aperture_move_um`.
      train_detectors: whether to train the detectors' (x, y) displacements, `detector_move_um`.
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
        """The field from each unit source. `as_made` maps the trained phases to the fabricated ones."""
        random = nn.initializers.uniform(2 * jnp.pi, float)
        if min(self.surfaces, self.layers) < 1:
            raise OptisimError(f"surfaces and layers must be at least 1, not {self.surfaces} and {self.layers}")
        if isinstance(geometry, Geometry):
            if self.layers > 1 or self.train_apertures or self.train_detectors:
                raise OptisimError(
                    "a Geometry is one layer with fixed positions: "
                    "layers, train_apertures and train_detectors need a Stack, from plan_stack"
                )
            return surface_field(
                geometry, as_made(self.param("phase_rad", random, (self.surfaces, geometry.apertures)))
            )

        _, apertures, _, points = map(len, geometry.points)
        shape = (self.surfaces, self.layers, apertures)
        phase = as_made(self.param("phase_rad", random, shape if self.layers > 1 else shape[::2]))
        counts = {"aperture_move_um": apertures * self.train_apertures}
        counts["detector_move_um"] = points // points_per_detector * self.train_detectors
        moves = {name: self.param(name, nn.initializers.zeros, (n, 2), float) for name, n in counts.items() if n}
        return surface_field(geometry, phase, **moves)


def surface_field(
    geometry: Geometry | Stack,
    phase_rad: Array,
    aperture_move_um: Float[Array, "apertures 2"] | None = None,
    detector_move_um: Float[Array, "detectors 2"] | None = None,
) -> Complex[Array, "surfaces sources detectors"]:
    """The field at each detector point from a unit source, split between the compute devices in use.

    `phase_rad` is (surfaces, apertures), or for a `Stack` also (surfaces, layers, apertures). Only a `Stack` can have
    its apertures and detectors moved sideways.
    """
    if isinstance(geometry, Geometry):
        return _on_devices(transfer_field, geometry, phase_rad)
    if detector_move_um is not None:
        detector_move_um = jnp.repeat(detector_move_um, len(geometry.points[3]) // len(detector_move_um), axis=0)
    if aperture_move_um is not None or detector_move_um is not None:
        geometry = moved(geometry, aperture_move_um, detector_move_um)
    return _on_devices(stack_field, geometry, phase_rad.reshape(len(phase_rad), -1, phase_rad.shape[-1]))


def detector_axes(geometry: Geometry | Stack, surfaces: int, devices: int) -> PyTree:
    """For each of a geometry's tables, the axis to split between compute devices, or None.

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
