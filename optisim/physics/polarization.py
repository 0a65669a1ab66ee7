"""Jones and Mueller calculus, and the liquid-crystal cell that is built from it.

Jones vectors are (E_x, E_y). Angles turn from x towards y. Elements broadcast over leading axes.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, Float, Inexact

from optisim.physics.numerics import einsum, matmul

# The Stokes parameters as quadratic forms of the Jones vector.
_STOKES_FORMS = np.array([[[1, 0], [0, 1]], [[1, 0], [0, -1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]]])


def _matrix(a: ArrayLike, b: ArrayLike, c: ArrayLike, d: ArrayLike) -> Array:
    entries = jnp.stack(jnp.broadcast_arrays(a, b, c, d), axis=-1)
    return entries.reshape(*entries.shape[:-1], 2, 2).astype(complex)


def rotator(angle_rad: ArrayLike) -> Complex[Array, "... 2 2"]:
    """The Jones matrix [[cos θ, −sin θ], [sin θ, cos θ]], which rotates polarisation by θ radians from x towards y."""
    cos, sin = jnp.cos(angle_rad), jnp.sin(angle_rad)
    return _matrix(cos, -sin, sin, cos)


def chain(*elements: Array) -> Array:
    """The product M_n ⋯ M₂M₁ of Jones or Mueller matrices, which are given in the order that light meets them."""
    total = elements[0]
    for element in elements[1:]:
        total = matmul(element, total)
    return total


def _turned(along: ArrayLike, across: ArrayLike, axis_rad: ArrayLike) -> Array:
    return chain(rotator(jnp.negative(axis_rad)), _matrix(along, 0, 0, across), rotator(axis_rad))


def retarder(retardance_rad: ArrayLike, fast_axis_rad: ArrayLike = 0.0) -> Complex[Array, "... 2 2"]:
    """The Jones matrix of a wave plate: diag(exp(−iΓ/2), exp(iΓ/2)) along its fast and slow axes.

    Args:
      retardance_rad: Γ, in radians. π is a half-wave plate.
      fast_axis_rad: the fast axis's angle from x, in radians.
    """
    half = 0.5j * jnp.asarray(retardance_rad)
    return _turned(jnp.exp(-half), jnp.exp(half), fast_axis_rad)


def polarizer(axis_rad: ArrayLike = 0.0, leakage: ArrayLike = 0.0) -> Complex[Array, "... 2 2"]:
    """The Jones matrix of a linear polariser: diag(1, √leakage) along and across its transmission axis.

    Args:
      axis_rad: the transmission axis's angle from x, in radians.
      leakage: the power transmission across the axis, which is one over the extinction ratio.
    """
    return _turned(1.0, jnp.sqrt(leakage), axis_rad)


def stokes(field: Inexact[ArrayLike, "*batch 2"]) -> Float[Array, "*batch 4"]:
    """The Stokes vector of a Jones vector: (|E_x|² + |E_y|², |E_x|² − |E_y|², 2 Re E_x*E_y, 2 Im E_x*E_y)."""
    return einsum("...a,iab,...b->...i", jnp.conj(field), _STOKES_FORMS, field).real


def mueller(jones: Complex[Array, "*batch 2 2"]) -> Float[Array, "*batch 4 4"]:
    """The Mueller matrix of a Jones matrix J: M_ij = ½ tr(σ_i J σ_j J†), with the Pauli matrices in Stokes order.

    It acts on Stokes vectors, which can also describe partly polarised light.
    """
    return einsum("iab,...bc,jcd,...ad->...ij", _STOKES_FORMS, jones, _STOKES_FORMS, jones.conj()).real / 2


def malus(control: ArrayLike, leakage: ArrayLike = 0.0) -> Array:
    """Malus's law for a liquid-crystal cell between crossed polarisers: (1 − leakage) · sin²(π · control/2) + leakage.

    Args:
      control: the rotation of the polarisation in units of π/2, so 0 is dark and 1 is open.
      leakage: the transmission at no rotation, which is one over the extinction ratio.

    Returns:
      The fraction of the polarised power that passes.

    Examples:
      >>> [round(float(malus(control, leakage=0.01)), 3) for control in (0.0, 0.5, 1.0)]
      [0.01, 0.505, 1.0]
    """
    return jnp.sin(jnp.pi / 2 * control) ** 2 * (1 - leakage) + leakage


def director_tilt(voltage: ArrayLike, threshold_v: float = 1.0, scale_v: float = 1.0) -> Array:
    """The molecules' tilt towards the field: none below threshold, then π/2 − 2·atan(exp(−(V − V_th)/V_0))."""
    excess = jnp.maximum(jnp.abs(voltage) - threshold_v, 0)
    return jnp.pi / 2 - 2 * jnp.arctan(jnp.exp(-excess / scale_v))


def cell_retardance(
    tilt_rad: ArrayLike, thickness_um: float, wavelength_um: float, ordinary: float = 1.5, extraordinary: float = 1.7
) -> Array:
    """The retardance of a nematic layer whose molecules tilt out of its plane."""
    index = (jnp.cos(tilt_rad) ** 2 / extraordinary**2 + jnp.sin(tilt_rad) ** 2 / ordinary**2) ** -0.5
    return 2 * jnp.pi * thickness_um * (index - ordinary) / wavelength_um


def twisted_nematic(retardance_rad: ArrayLike, twist_rad: float = np.pi / 2) -> Complex[Array, "... 2 2"]:
    """The Jones matrix of a uniformly twisted nematic layer whose slow axis starts along x.

    Args:
      retardance_rad: 2π · Δn · thickness/λ, in radians. Far above the twist (the Mauguin limit), the polarisation
        follows the twist.
      twist_rad: the angle through which the slow axis turns, in radians.
    """
    half = jnp.asarray(retardance_rad) / 2
    turn = jnp.hypot(twist_rad, half)
    cos, sinc = jnp.cos(turn), jnp.sinc(turn / jnp.pi)
    in_its_frame = _matrix(cos + 1j * half * sinc, twist_rad * sinc, -twist_rad * sinc, cos - 1j * half * sinc)
    return chain(in_its_frame, rotator(twist_rad))


def control_from_voltage(
    voltage: ArrayLike,
    thickness_um: float = 2.38,
    wavelength_um: float = 0.55,
    threshold_v: float = 1.0,
    scale_v: float = 1.0,
) -> Array:
    """The control for which `malus` transmits as much as a 90° twisted nematic cell does at a drive voltage.

    Args:
      voltage: in volts, of either sign.
      thickness_um: of the liquid crystal, in micrometres. The default is the first Gooch–Tarry maximum.
      wavelength_um: in micrometres.
      threshold_v: the Fréedericksz threshold, in volts, below which the molecules do not tilt.
      scale_v: the voltage scale of the tilt above threshold, V_0 in `director_tilt`.

    Returns:
      A control in [0, 1]. With the defaults it falls from 1 to 0 as the voltage rises.
    """
    retardance = cell_retardance(director_tilt(voltage, threshold_v, scale_v), thickness_um, wavelength_um)
    cell = twisted_nematic(retardance)
    return 2 / jnp.pi * jnp.arctan2(jnp.abs(cell[..., 1, 0]), jnp.abs(cell[..., 0, 0]))
