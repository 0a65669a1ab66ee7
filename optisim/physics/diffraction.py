"""A metasurface between point sources and point detectors.

For source s, aperture k and detector p, with κ = 2π/λ:

    F[s, p] = Σ_k  exp(iκ r_sk) / r_sk · exp(iφ_k) · (H_out / r_kp²) exp(iκ r_kp)        T = |F|²

The sum is taken backwards, from the few detectors to the many sources, which reciprocity allows.
"""

from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, Float, Inexact

from optisim.physics.mirror import MirrorSum, plan_mirror_sum
from optisim.physics.numerics import einsum, phasor, power, pytree, require_shape, safe_sqrt, static, straight_through
from optisim.physics.propagation import Propagator, chunk_entries, plan_dense, plan_propagation
from optisim.physics.waves import Wave

# "incoherent": sources add as intensities and apertures as fields. "coherent": both add as fields.
# "fully-incoherent": both add as intensities, so only the apertures' absorption has an effect.
Coherence = Literal["incoherent", "coherent", "fully-incoherent"]
Method = Literal["auto", "fft", "dense"]


@pytree
class PropagatedSum:
    """The sum over apertures for any layout: modulate the detectors' fields, then propagate them."""

    outgoing: Complex[Array, "detectors apertures"]
    propagator: Propagator

    def __call__(
        self, cos: Float[Array, "surfaces apertures"], sin: Float[Array, "surfaces apertures"]
    ) -> Complex[Array, "surfaces detectors sources"]:
        fields = jax.lax.complex(cos, sin)[:, None] * self.outgoing
        return self.propagator(fields.reshape(-1, cos.shape[-1])).reshape(*fields.shape[:2], -1)


@pytree
class Geometry:
    """Everything about a metasurface but its phases. Pass it to jitted functions as an argument."""

    aperture_sum: MirrorSum | PropagatedSum
    apertures: int = static()
    coherence: Coherence = static()


@pytree
class PlaneGeometry:
    """Like `Geometry`, for many more points than there are sources: the sum then runs forwards."""

    source: Float[Array, "sources 2 3"]
    aperture: Float[Array, "apertures 2 3"]
    propagator: Propagator
    gap: Propagator | None
    incoming: Wave = static()
    coherence: Coherence = static()


def _require_choice(name: str, value: str, choices: object) -> None:
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")


def _waves(wavelength_um: float, coherence: Coherence) -> tuple[Wave, Wave]:
    _require_choice("coherence", coherence, Coherence)
    incoming, outgoing = Wave(wavelength_um), Wave(wavelength_um, obliquity=1)
    return (incoming.squared(), outgoing.squared()) if coherence == "fully-incoherent" else (incoming, outgoing)


def as_points(*arrays: ArrayLike) -> list[np.ndarray]:
    """Each array of (x, y, z) positions in float64, checked to be finite and of shape (points, 3)."""
    points = [np.asarray(array, np.float64) for array in arrays]
    if any(p.ndim != 2 or p.shape[1] != 3 or not p.size or not np.isfinite(p).all() for p in points):
        raise ValueError("positions must be finite arrays of shape (points, 3)")
    return points


def plan_geometry(
    source_um: ArrayLike,
    aperture_um: ArrayLike,
    detector_um: ArrayLike,
    wavelength_um: float,
    *,
    coherence: Coherence = "incoherent",
    method: Method = "auto",
) -> Geometry:
    """Precompute the propagation from the sources through a metasurface to the detectors, on the host in float64.

    Args:
      source_um, aperture_um, detector_um: (x, y, z) positions in micrometres, each of shape (points, 3).
      wavelength_um: in micrometres.
      coherence: "incoherent" adds sources as intensities, "coherent" as fields. "fully-incoherent" adds the
        apertures as intensities too.
      method: "auto" is the fastest that the layout allows, "dense" the direct sum, and "fft" an FFT convolution,
        which falls back to the direct sum off regular grids.

    Returns:
      The geometry for `transfer_field`, `transfer_matrix` and `detector_intensity`.
    """
    _require_choice("method", method, Method)
    source, aperture, detector = as_points(source_um, aperture_um, detector_um)
    incoming, outgoing = _waves(wavelength_um, coherence)
    fields = outgoing.table(detector, aperture)
    mirror = plan_mirror_sum(source, aperture, incoming, fields) if method == "auto" else None
    plan = plan_dense if method == "dense" else plan_propagation
    aperture_sum = mirror or PropagatedSum(jnp.asarray(fields), plan(aperture, source, incoming))
    return Geometry(aperture_sum, len(aperture), coherence)


def transmission_parts(phase_rad: ArrayLike, coherence: Coherence) -> tuple[Array, Array]:
    """The real and imaginary parts of exp(iφ). An imaginary part of φ is absorption.

    Fully incoherent light adds as intensity, so for it they are those of |exp(iφ)|².
    """
    phase = jnp.asarray(jnp.real(phase_rad), float) * (coherence != "fully-incoherent")
    cos, sin = phasor(phase)
    if jnp.iscomplexobj(phase_rad):
        passed = jnp.exp(-jnp.imag(phase_rad) * (2 if coherence == "fully-incoherent" else 1))
        cos, sin = passed * cos, passed * sin
    return cos, sin


def transfer_field(
    geometry: Geometry, phase_rad: Inexact[ArrayLike, "*surfaces apertures"]
) -> Complex[Array, "*surfaces sources detectors"]:
    """The complex field F at each detector from each unit source, in µm⁻². See `transfer_matrix` for the formula.

    In fully incoherent light there is no field, and the real part of the result is the intensity.
    """
    cos, sin = transmission_parts(phase_rad, geometry.coherence)
    if cos.shape[-1] != geometry.apertures:
        raise ValueError(f"expected {geometry.apertures} phases to a surface, not {cos.shape[-1]}")
    field = geometry.aperture_sum(cos.reshape(-1, geometry.apertures), sin.reshape(-1, geometry.apertures))
    return field.swapaxes(1, 2).reshape(*cos.shape[:-1], -1, field.shape[1])


def transfer_matrix(
    geometry: Geometry, phase_rad: Inexact[ArrayLike, "*surfaces apertures"]
) -> Float[Array, "*surfaces sources detectors"]:
    """The intensity transfer matrix of a metasurface, from each source s through apertures k to each detector p.

        T[s, p] = |F[s, p]|²        F[s, p] = Σ_k exp(iκ r_sk)/r_sk · exp(iφ_k) · cos θ_kp exp(iκ r_kp)/r_kp

    Here κ = 2π/λ, r is a distance and θ the angle to the axis. Fully incoherent light sums the terms' squared moduli.

    Args:
      geometry: from `plan_geometry`.
      phase_rad: each aperture's phase φ, in radians. A positive imaginary part is absorption.

    Returns:
      T in µm⁻⁴. `absolute_gain` turns it into a fraction of the source's power.

    Examples:
      Two slits interfere constructively on the axis, and cancel when one is delayed by π.

      >>> source, detector = np.array([[0, 0, -10]]), np.array([[0, 0, 10]])
      >>> slits = plan_geometry(source, np.array([[-1, 0, 0], [1, 0, 0]]), detector, wavelength_um=0.5)
      >>> [round(transfer_matrix(slits, np.array([0.0, delay])).item(), 6) for delay in (0, np.pi)]
      [0.000388, 0.0]
    """
    return _to_intensity(transfer_field(geometry, phase_rad), geometry.coherence)


def _to_intensity(field: Array, coherence: Coherence) -> Array:
    return jnp.maximum(field.real, 0) if coherence == "fully-incoherent" else power(field)


def detector_intensity(
    geometry: Geometry,
    phase_rad: Inexact[ArrayLike, "*surfaces apertures"],
    intensity: Float[ArrayLike, "batch sources"],
) -> Float[Array, "batch *surfaces detectors"]:
    """The intensity at each detector: Σ_s I_s T[s, p], or |Σ_s √I_s F[s, p]|² if the geometry is coherent.

    `intensity` holds the sources' I_s in any unit. The other arguments are those of `transfer_matrix`.
    """
    return light_from(transfer_field(geometry, phase_rad), intensity, geometry.coherence)


def light_from(
    field: Complex[Array, "*surfaces sources detectors"],
    intensity: Float[ArrayLike, "batch sources"],
    coherence: Coherence,
) -> Float[Array, "batch *surfaces detectors"]:
    """`detector_intensity` for a field F that has already been computed."""
    _require_choice("coherence", coherence, Coherence)
    require_shape("intensity", intensity, ..., field.shape[-2])
    if coherence == "coherent":
        return power(einsum("bs,...sp->b...p", safe_sqrt(intensity), field))
    return einsum("bs,...sp->b...p", intensity, _to_intensity(field, coherence))


def partly_coherent_light(
    field: Complex[Array, "*surfaces sources detectors"],
    images: Float[ArrayLike, "batch rows columns"],
    length_pixels: ArrayLike,
    within_pixels: ArrayLike | tuple[float, ...] = (0.0,),
) -> Float[Array, "batch *surfaces detectors"]:
    """The intensity at each detector from a Gaussian Schell-model source.

        I_p = Σ_s Σ_t √(I_s I_t) · exp(−d_st²/2ℓ²) · F[s, p] F*[t, p]        for pixels s and t that are d_st apart

    Args:
      field: F from `transfer_field`, with the sources in the images' row-major order.
      images: the sources' intensities.
      length_pixels: the coherence length ℓ, in pixels. 0 is incoherent light, and a long one coherent light.
      within_pixels: for pixels that are split into several sources along each axis, their offsets from its centre.
    """
    within = np.asarray(within_pixels)
    amplitude = safe_sqrt(images).repeat(within.size, axis=1).repeat(within.size, axis=2)
    _, rows, columns = amplitude.shape
    if rows * columns != field.shape[-2]:
        raise ValueError(f"the images have {rows}×{columns} pixels, but the field has {field.shape[-2]} sources")
    # The floor keeps a length of zero finite, and is far below any that differs from incoherent light.
    length = jnp.maximum(jnp.abs(length_pixels), 0.01)
    positions = (np.add.outer(np.arange(n), within).ravel() for n in np.shape(images)[1:])
    in_y, in_x = (jnp.exp(-0.5 * (np.subtract.outer(at, at) / length) ** 2) for at in positions)
    by_pixel = jnp.moveaxis(field, -1, -2).reshape(-1, rows, columns)
    parts = amplitude[:, None, None] * jnp.stack([by_pixel.real, by_pixel.imag])
    light = jnp.sum(parts * einsum("yv,brpvw,xw->brpyx", in_y, parts, in_x), axis=(1, 3, 4))
    return jnp.maximum(light, 0).reshape(len(amplitude), *field.shape[:-2], field.shape[-1])


def absolute_gain(wavelength_um: float, aperture_area_um2: float, detector_area_um2: float) -> float:
    """The factor that turns T into the fraction of an isotropic source's power that a detector receives."""
    return (aperture_area_um2 / wavelength_um) ** 2 * detector_area_um2 / (4 * np.pi)


def plan_plane(
    source_um: ArrayLike,
    aperture_um: ArrayLike,
    plane_um: ArrayLike,
    wavelength_um: float,
    *,
    coherence: Coherence = "incoherent",
    layer_spacing_um: float = 0.0,
) -> PlaneGeometry:
    """Precompute the propagation to a whole observation plane, for `plane_intensity`.

    The arguments are those of `plan_geometry`, but for two.

    Args:
      plane_um: the (x, y, z) to observe, of shape (points, 3). A grid with the apertures' pitch is fastest.
      layer_spacing_um: the gap between layers, if there are several. The plane's z then counts from the last.
    """
    source, aperture, plane = as_points(source_um, aperture_um, plane_um)
    incoming, outgoing = _waves(wavelength_um, coherence)
    propagator = plan_propagation(aperture, plane, outgoing)
    gap = (
        plan_propagation(aperture, aperture + np.array([0, 0, layer_spacing_um]), outgoing)
        if layer_spacing_um
        else None
    )
    return PlaneGeometry(incoming.split(source), incoming.split(aperture), propagator, gap, incoming, coherence)


def plane_intensity(
    plane: PlaneGeometry, phase_rad: Inexact[ArrayLike, "*layers apertures"], intensity: Float[ArrayLike, " sources"]
) -> Float[Array, " points"]:
    """The intensity pattern of one image over an observation plane, as `detector_intensity` would give it there.

    Args:
      plane: from `plan_plane`.
      phase_rad: each aperture's phase in radians, for one layer or for each in the order that light meets them.
      intensity: of each source, in any unit.

    Returns:
      The intensity at each point. It omits the factor (A/λ)² of each gap between layers, for apertures of area A.
    """
    require_shape("phase_rad", phase_rad, *np.shape(phase_rad)[:-1][-1:], len(plane.aperture))
    require_shape("intensity", intensity, len(plane.source))
    first, *later = jnp.atleast_2d(jax.lax.complex(*transmission_parts(phase_rad, plane.coherence)))
    size = min(len(plane.source), 16, max(1, chunk_entries() // len(plane.aperture)))
    padding = -len(plane.source) % size
    sources = jnp.pad(plane.source, ((0, padding), (0, 0), (0, 0)), mode="edge").reshape(-1, size, 2, 3)
    weights = jnp.pad(jnp.asarray(intensity, float), (0, padding)).reshape(-1, size)
    coherent = plane.coherence == "coherent"

    @jax.checkpoint
    def contribution(source: Array, weight: Array) -> Array:
        field = plane.incoming.between(source, plane.aperture) * first
        for layer in later:
            if plane.gap is None:
                raise ValueError("several layers need a layer_spacing_um")
            field = plane.gap(field) * layer
        field = plane.propagator(field)
        if coherent:
            return einsum("s,sp->p", safe_sqrt(weight), field)
        return einsum("s,sp->p", weight, _to_intensity(field, plane.coherence))

    empty = jnp.zeros_like(jax.eval_shape(contribution, sources[0], weights[0]))
    total, _ = jax.lax.scan(lambda total, chunk: (total + contribution(*chunk), None), empty, (sources, weights))
    return power(total) if coherent else total


def thickness_um(phase_rad: ArrayLike, wavelength_um: float, index: float, ambient_index: float = 1.0) -> Array:
    """The thickness of dielectric that gives a phase delay: (φ mod 2π) · λ / (2π (n − n_ambient)), in micrometres.

    `index` is the dielectric's refractive index n, and `ambient_index` that of the medium around it.
    """
    return jnp.mod(phase_rad, 2 * jnp.pi) * wavelength_um / (2 * jnp.pi * (index - ambient_index))


def phase_at(phase_rad: ArrayLike, ratio: ArrayLike, index_change: ArrayLike = 0.0) -> Array:
    """The phase that a fixed thickness gives at `ratio` times the wavelength that it was made for.

    `index_change` is the change of n − n_ambient between the two wavelengths, as a share of itself.
    """
    return jnp.mod(phase_rad, 2 * jnp.pi) * (1 + index_change) / ratio


def in_levels(phase_rad: Array, levels: ArrayLike) -> Array:
    """Quantise phases to the nearest of `levels` multiples of 2π/levels in [0, 2π), by a straight-through estimator."""
    return straight_through(
        phase_rad, jnp.mod(jnp.round(phase_rad * levels / (2 * jnp.pi)), levels) * 2 * jnp.pi / levels
    )


def unrounded_gradient(phase_rad: Array, by_rad: Array) -> Complex[Array, "..."]:
    """A straight-through estimator for few phase levels: a term whose value is zero, to add to a quantised phase.

    The transmission exp(iφ) keeps its quantised value, and gets the gradient that it has at the continuous phase,
    `phase_rad + by_rad`. With two or three levels, the gradient at the nearest one says nothing of the next.
    """
    return straight_through(phase_rad, jnp.zeros_like(phase_rad)) * jnp.expm1(1j * jax.lax.stop_gradient(by_rad))
