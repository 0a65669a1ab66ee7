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
    """The stack with its points moved sideways. Moved apertures leave the grid, and so take the dense sum."""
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
    """The field at each detector from a unit source, summed backwards through the layers."""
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
