"""Metasurfaces in several layers, and apertures and detectors whose positions have a gradient.

Layers have the same apertures and are evenly spaced. Between them the wave is the one that leaves for the
detectors, times A/(iλ) for apertures of area A. The detectors' z counts from the last layer.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, Float, Inexact

from optisim.physics.diffraction import as_points, transmission_parts
from optisim.physics.numerics import pytree, require_shape
from optisim.physics.propagation import ChunkedPropagator, Propagator, plan_propagation
from optisim.physics.waves import Wave

INCOMING, OUTGOING = Wave(1.0), Wave(1.0, obliquity=1)


@pytree
class Stack:
    """The geometry of a stack of metasurfaces: everything but its phases. `plan_stack` makes one."""

    outgoing: Complex[Array, "detectors apertures"]
    gap: Propagator | None
    to_sources: Propagator
    gap_gain: Complex[Array, ""]
    wavelength_um: Float[Array, ""]
    # The sources, the apertures, the apertures one layer on, and the detectors, as `Wave.split` gives them.
    points: tuple[Array, Array, Array, Array]


def plan_stack(
    source_um: ArrayLike,
    aperture_um: ArrayLike,
    detector_um: ArrayLike,
    wavelength_um: float,
    *,
    layer_spacing_um: float = 0.0,
    aperture_area_um2: float = 1.0,
) -> Stack:
    """Precompute the propagation through a stack of metasurfaces, on the host in float64.

    Args:
      source_um, aperture_um, detector_um: (x, y, z) positions in micrometres, each of shape (points, 3), as for a
        single layer. Each further layer moves the detectors back by one spacing.
      wavelength_um: in micrometres.
      layer_spacing_um: the gap between layers, in micrometres. 0 allows only one layer.
      aperture_area_um2: the area A of one aperture, in square micrometres. Each gap multiplies the field by A/(iλ).

    Returns:
      The geometry for `stack_field` and `moved`.
    """
    source, aperture, detector = as_points(source_um, aperture_um, detector_um)
    incoming, outgoing = Wave(wavelength_um), Wave(wavelength_um, obliquity=1)
    behind = aperture + np.array([0, 0, layer_spacing_um])
    return Stack(
        jnp.asarray(outgoing.table(detector, aperture)),
        plan_propagation(behind, aperture, outgoing) if layer_spacing_um else None,
        plan_propagation(aperture, source, incoming),
        jnp.asarray(aperture_area_um2 / (1j * wavelength_um), complex),
        jnp.asarray(wavelength_um, float),
        (incoming.split(source), incoming.split(aperture), incoming.split(behind), incoming.split(detector)),
    )


def moved(
    stack: Stack, aperture_um: Float[Array, "apertures 2"] | None, detector_um: Float[Array, "detectors 2"] | None
) -> Stack:
    """The stack with its apertures or detectors displaced sideways, differentiably.

    Args:
      stack: from `plan_stack`.
      aperture_um: each aperture's (x, y) displacement in micrometres, the same in every layer, or None. Displaced
        apertures leave the grid, and so need the slower direct sum.
      detector_um: the same for each detector.
    """
    source, aperture, behind, detector = stack.points
    gain = 1 / stack.wavelength_um

    for name, by_um, points in (("aperture_um", aperture_um, aperture), ("detector_um", detector_um, detector)):
        if by_um is not None:
            require_shape(name, by_um, len(points), 2)

    def shifted(points: Array, by_um: Array | None) -> Array:
        return points if by_um is None else points.at[:, 1, :2].add(by_um * gain)

    aperture, behind = shifted(aperture, aperture_um), shifted(behind, aperture_um)
    stack = replace(stack, outgoing=gain * OUTGOING.between(shifted(detector, detector_um), aperture))
    if aperture_um is None:
        return stack
    gap = stack.gap and ChunkedPropagator(behind, aperture, OUTGOING, gain)
    return replace(stack, gap=gap, to_sources=ChunkedPropagator(aperture, source, INCOMING, gain))


def stack_field(
    stack: Stack, phase_rad: Inexact[ArrayLike, "surfaces layers apertures"]
) -> Complex[Array, "surfaces sources detectors"]:
    """The complex field at each detector from each unit source, behind a stack of metasurfaces.

    Args:
      stack: from `plan_stack` or `moved`.
      phase_rad: each aperture's phase in radians, with the layers in the order that light meets them. A positive
        imaginary part is absorption.

    Returns:
      F in µm⁻², as `diffraction.transfer_field` gives it for one layer. The transfer matrix is |F|².
    """
    require_shape("phase_rad", phase_rad, ..., stack.outgoing.shape[-1])
    transmission = jax.lax.complex(*transmission_parts(phase_rad, "incoherent"))
    surfaces, layers, apertures = transmission.shape
    fields = transmission[:, -1, None] * stack.outgoing
    for layer in reversed(range(layers - 1)):
        if stack.gap is None:
            raise ValueError("several layers need a layer_spacing_um")
        fields = (
            stack.gap_gain
            * stack.gap(fields.reshape(-1, apertures)).reshape(fields.shape)
            * transmission[:, layer, None]
        )
    return stack.to_sources(fields.reshape(-1, apertures)).reshape(surfaces, len(stack.outgoing), -1).swapaxes(1, 2)
