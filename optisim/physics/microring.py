"""Microring resonators, alone and in banks on two shared buses.

A guide of length l multiplies the field by `10^(−loss·l/20) · exp(+2πi·n·l/λ)`. A coupler of power coupling K
passes √(1−K) and crosses i√K. `detuning` is the round-trip phase less a whole number of turns, and `alpha` the
round trip's field transmission.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, Float

from optisim.physics.numerics import einsum, power, pytree, require_shape, safe_sqrt

# A float or an array. The functions that take one return the same kind.
Number = Any
# From the ultraviolet to the far infrared. Near-infrared wavelengths given in nm, mm or m fall outside.
WAVELENGTHS_UM = 0.1, 100.0


def check_wavelengths(name: str, wavelength_um: ArrayLike | Sequence[float]) -> None:
    """Refuse wavelengths that cannot be in micrometres."""
    values, (low, high) = np.asarray(wavelength_um, np.float64), WAVELENGTHS_UM
    for value in values[~((values >= low) & (values <= high))]:
        raise ValueError(
            f"{name} has {value:g}, outside {low:g} to {high:g} µm. Check its units: they are micrometres, "
            "so 1550 nm is 1.55"
        )


@dataclass(frozen=True)
class Waveguide:
    """A single-mode waveguide, given by its effective and group indices at a centre wavelength in micrometres."""

    center_wavelength_um: float = 1.55
    n_eff: float = 2.4
    n_group: float = 4.2

    def __post_init__(self) -> None:
        check_wavelengths("center_wavelength_um", self.center_wavelength_um)

    def wavenumber(self, wavelength_um: np.ndarray | float) -> np.ndarray:
        """The propagation constant 2πn/λ in radians per micrometre, for an index n that is linear in wavelength."""
        slope = (self.n_group - self.n_eff) / self.center_wavelength_um
        index = self.n_eff - (np.asarray(wavelength_um, np.float64) - self.center_wavelength_um) * slope
        return 2 * np.pi * index / wavelength_um


def field_transmission(length_um: Number, loss_db_cm: float) -> Number:
    """The factor on the field's amplitude after a length of waveguide with this propagation loss in dB/cm."""
    return 10 ** (-loss_db_cm * length_um * 1e-4 / 20)


def all_pass(detuning: ArrayLike, coupling: ArrayLike, alpha: ArrayLike) -> Complex[Array, "..."]:
    """The through field of an all-pass ring (one bus): (r − α e^(iφ)) / (1 − r α e^(iφ)), where r = √(1 − K).

    `detuning` is φ, `coupling` K and `alpha` α, as for `add_drop`.
    """
    passed, round_trip = jnp.sqrt(1 - coupling), alpha * jnp.exp(1j * detuning)
    return (passed - round_trip) / (1 - passed * round_trip)


def _ports(half_ring: Array, coupling_in: ArrayLike, coupling_drop: ArrayLike) -> tuple[Array, Array, Array]:
    r1, r2, round_trip = jnp.sqrt(1 - coupling_in), jnp.sqrt(1 - coupling_drop), half_ring**2
    inverse = _reciprocal(1 - r1 * r2 * round_trip)
    dropped = -safe_sqrt(coupling_in * coupling_drop) * half_ring
    return (r1 - r2 * round_trip) * inverse, (r2 - r1 * round_trip) * inverse, dropped * inverse


def _reciprocal(value: Array) -> Array:
    # XLA's complex division guards against overflow, and is several times slower for it.
    return value.conj() * (1 / jnp.maximum(power(value), 1e-30))


def add_drop(
    detuning: ArrayLike, coupling_in: ArrayLike, coupling_drop: ArrayLike, alpha: ArrayLike
) -> tuple[Complex[Array, "..."], Complex[Array, "..."]]:
    """The fields at the through and drop ports of an add-drop ring (two buses), for a unit input field.

        through = (r₁ − r₂ α e^(iφ)) / D        drop = −√(K₁K₂α) e^(iφ/2) / D        D = 1 − r₁r₂α e^(iφ)

    Args:
      detuning: φ, the round-trip phase from resonance, in radians.
      coupling_in: K₁ = 1 − r₁², the power coupling to the input bus.
      coupling_drop: K₂ = 1 − r₂², the power coupling to the drop bus.
      alpha: α, the field transmission of one round trip; 1 is lossless.

    Returns:
      (through, drop), whose squared moduli are fractions of the input power.

    Examples:
      >>> [round(float(abs(field)) ** 2, 3) for field in add_drop(0.0, 0.04, 0.04, alpha=0.99)]
      [0.039, 0.644]
    """
    through, _, drop = _ports(jnp.sqrt(alpha) * jnp.exp(0.5j * detuning), coupling_in, coupling_drop)
    return through, drop


def _shape(coupling_in: ArrayLike, coupling_drop: ArrayLike, alpha: ArrayLike) -> tuple[Array, ...]:
    """x, A, B and C of `w = (A − B − s)/(C + s)`, in which `s = 4x·sin²(φ/2)` and the drop port is A/(C + s)."""
    r1, r2 = jnp.sqrt(1 - coupling_in), jnp.sqrt(1 - coupling_drop)
    x = r1 * r2 * alpha
    return x, jnp.asarray(coupling_in * coupling_drop * alpha), (r1 - r2 * alpha) ** 2, (1 - x) ** 2


def ring_weight(
    detuning: ArrayLike, coupling_in: ArrayLike, coupling_drop: ArrayLike, alpha: ArrayLike, *, lorentzian: bool = False
) -> Array:
    """The signed weight |drop|² − |through|² that a balanced detector reads from one ring. See `add_drop`.

    The `lorentzian` approximation takes sin(φ/2) as φ/2. Within half an FSR its error is at most 0.3·(1 − x)²/x,
    where x = r₁r₂α: about 0.0005 for couplings of 0.04.
    """
    x, a, b, c = _shape(coupling_in, coupling_drop, alpha)
    s = x * jnp.square(detuning) if lorentzian else 4 * x * jnp.sin(detuning / 2) ** 2
    return (a - b - s) / (c + s)


def detuning_for(
    weight: ArrayLike, coupling_in: ArrayLike, coupling_drop: ArrayLike, alpha: ArrayLike, *, balanced: bool = True
) -> Array:
    """The inverse of `ring_weight`: the detuning at which an isolated ring gives a weight.

    Args:
      weight: drop minus through power, or the drop power alone if not `balanced`.
      coupling_in, coupling_drop, alpha: as for `add_drop`.

    Returns:
      |φ| in radians, from 0 to π, or NaN where the ring cannot reach the weight.
    """
    weight, (x, a, b, c) = jnp.asarray(weight), _shape(coupling_in, coupling_drop, alpha)
    lowest, highest = ((a - b - s) / (c + s) if balanced else a / (c + s) for s in (4 * x, 0))
    # The ends of the range are known only to rounding, which 1 − x amplifies in a narrow resonance.
    rounding = 8 * jnp.finfo(highest.dtype).eps
    relative = rounding / (1 - x)
    below = rounding + relative * (1 + lowest) if balanced else relative * lowest
    reachable = (weight >= lowest - below) & (weight <= highest + relative * (1 if balanced else highest))
    s = (a - b - weight * c) / (1 + weight) if balanced else a / weight - c
    sine_squared = jnp.where(weight <= lowest, 1, jnp.where(weight >= highest, 0, jnp.clip(s / (4 * x), 0, 1)))
    return jnp.where(reachable, 2 * jnp.arcsin(jnp.sqrt(sine_squared)), jnp.nan)


def lorentzian_detuning(weight: ArrayLike, coupling_in: ArrayLike, coupling_drop: ArrayLike, alpha: ArrayLike) -> Array:
    """|φ| for a weight in `ring_weight`'s Lorentzian form, with a finite gradient. Past its range, it is the end's."""
    weight, (x, a, b, c) = jnp.maximum(weight, -0.999), _shape(coupling_in, coupling_drop, alpha)
    return jnp.sqrt(jnp.maximum((a - b - weight * c) / (x * (1 + weight)), 1e-6 * c))


def free_spectral_range_um(wavelength_um: Number, radius_um: Number, n_group: float) -> Number:
    """The free spectral range (FSR), which is the spacing of a ring's resonances: λ² / (2πR · n_g)."""
    return wavelength_um**2 / (n_group * 2 * np.pi * radius_um)


def finesse(coupling_in: Number, coupling_drop: Number, alpha: Number) -> Number:
    """An add-drop ring's finesse, FSR over linewidth: π√x / (1 − x), where x = r₁r₂α. See `add_drop`."""
    x = ((1 - coupling_in) * (1 - coupling_drop)) ** 0.5 * alpha
    return np.pi * x**0.5 / (1 - x)


def linewidth_um(free_spectral_range_um: Number, finesse: Number) -> Number:
    """The resonance's full width at half maximum."""
    return free_spectral_range_um / finesse


def quality_factor(wavelength_um: Number, linewidth_um: Number) -> Number:
    """A resonance's Q: its wavelength over its full width at half maximum."""
    return wavelength_um / linewidth_um


def balanced_voltage(
    drop_mw: Float[ArrayLike, "*batch channels"],
    through_mw: Float[ArrayLike, "*batch channels"],
    responsivity_a_w: float = 1.0,
    transimpedance_ohm: float = 1000.0,
) -> Float[Array, "*batch"]:
    """A balanced photodetector's output in volts: drop minus through power, summed over channels and amplified."""
    return transimpedance_ohm * responsivity_a_w * 1e-3 * jnp.subtract(drop_mw, through_mw).sum(axis=-1)


@pytree
class Bank:
    """A weight bank: the field transmission of each untuned half ring, and of the buses on to the next ring."""

    half_ring: Complex[Array, "rings wavelengths"]
    through_bus: Complex[Array, "rings wavelengths"]
    drop_bus: Complex[Array, "rings wavelengths"]
    coupling_in: Float[Array, " rings"]
    coupling_drop: Float[Array, " rings"]


def plan_bank(
    wavelength_um: ArrayLike,
    radius_um: ArrayLike,
    coupling_in: ArrayLike,
    coupling_drop: ArrayLike,
    through_bus_um: ArrayLike,
    drop_bus_um: ArrayLike,
    *,
    waveguide: Waveguide = Waveguide(),
    ring_loss_db_cm: float = 3.0,
    bus_loss_db_cm: float = 3.0,
) -> Bank:
    """Precompute a weight bank: add-drop rings in a row, which share a through bus and a drop bus.

    The through bus runs from ring 0 to the last and the drop bus back, with ports at the outer couplers.

    Args:
      wavelength_um: where to evaluate the bank, in micrometres, of shape (wavelengths,).
      radius_um: in micrometres, of shape (rings,).
      coupling_in, coupling_drop: each ring's power coupling to the two buses, of shape (rings,).
      through_bus_um, drop_bus_um: the lengths between neighbouring rings, in micrometres, of shape (rings − 1,).
      waveguide: the indices of the rings and the buses.
      ring_loss_db_cm, bus_loss_db_cm: propagation losses, in dB/cm.

    Returns:
      The bank for `bank_fields`, `bank_weights` and `solve_tuning`.
    """
    check_wavelengths("wavelength_um", wavelength_um)
    wavenumber, rings = waveguide.wavenumber(np.asarray(wavelength_um)), np.size(radius_um)
    if not 2 * np.pi * np.min(radius_um) * waveguide.n_eff >= np.min(wavelength_um):
        raise ValueError(
            f"radius_um has {np.min(radius_um):g}, a ring shorter than one wavelength. "
            "Check its units: they are micrometres"
        )
    for name, values, count in (
        ("coupling_in", coupling_in, rings),
        ("coupling_drop", coupling_drop, rings),
        ("through_bus_um", through_bus_um, rings - 1),
        ("drop_bus_um", drop_bus_um, rings - 1),
    ):
        if np.size(values) != count:
            raise ValueError(f"{name} has {np.size(values)} values, but the {rings} rings of radius_um need {count}")

    def guide(length_um: np.ndarray, loss_db_cm: float) -> Array:
        return jnp.asarray(
            field_transmission(length_um[:, None], loss_db_cm) * np.exp(1j * np.outer(length_um, wavenumber))
        )

    buses = (guide(np.append(lengths, 0.0), bus_loss_db_cm) for lengths in (through_bus_um, drop_bus_um))
    half_ring = guide(np.pi * np.asarray(radius_um, np.float64), ring_loss_db_cm)
    return Bank(half_ring, next(buses), next(buses), jnp.asarray(coupling_in, float), jnp.asarray(coupling_drop, float))


def bank_fields(
    bank: Bank, tuning_rad: Float[ArrayLike, "*banks rings"]
) -> tuple[Complex[Array, "*banks wavelengths"], Complex[Array, "*banks wavelengths"]]:
    """The fields at a weight bank's through and drop ports, exact with every multiple pass between its rings.

    Args:
      bank: from `plan_bank`.
      tuning_rad: the phase added to each ring's round trip, in radians.

    Returns:
      (through, drop), for a unit input field at each wavelength.
    """

    def fold(ports: tuple[Array, Array], ring: tuple[Array, ...]) -> tuple[tuple[Array, Array], None]:
        (through, drop), (turn, half_ring, through_bus, drop_bus, coupling_in, coupling_drop) = ports, ring
        t, u, d = _ports(half_ring * turn[..., None], coupling_in, coupling_drop)
        returning = through_bus * drop_bus * drop
        echoes = _reciprocal(1 - d * returning)
        return (t * through_bus * through * echoes, d + t * u * returning * echoes), None

    require_shape("tuning_rad", tuning_rad, ..., len(bank.half_ring))
    turns = jnp.exp(0.5j * jnp.moveaxis(jnp.asarray(tuning_rad), -1, 0))
    empty = jnp.zeros((*turns.shape[1:], bank.half_ring.shape[1]), jnp.result_type(turns, bank.half_ring))
    rings = turns, bank.half_ring, bank.through_bus, bank.drop_bus, bank.coupling_in, bank.coupling_drop
    return jax.lax.scan(fold, (empty + 1, empty), rings, reverse=True)[0]


def bank_weights(
    bank: Bank, tuning_rad: Float[ArrayLike, "*banks rings"], *, balanced: bool = True
) -> Float[Array, "*banks wavelengths"]:
    """A bank's weight at each wavelength: |drop|² − |through|² of `bank_fields`, or |drop|² if not `balanced`."""
    through, drop = bank_fields(bank, tuning_rad)
    return power(drop) - power(through) if balanced else power(drop)


def solve_tuning(
    bank: Bank,
    target: Float[Array, " wavelengths"],
    guess_rad: Float[Array, " rings"],
    *,
    balanced: bool = True,
    tolerance: float = 2e-5,
    iterations: int = 40,
) -> Float[Array, " rings"]:
    """Calibrate a bank: find the tuning of all its rings that gives the target weights, by Levenberg–Marquardt.

    Args:
      bank: from `plan_bank`.
      target: the weight wanted at each wavelength.
      guess_rad: the tuning to start from, in radians.
      balanced: as for `bank_weights`.
      tolerance: it stops when no weight is further than this from its target.
      iterations: the most steps to take.

    Returns:
      The best tuning found, in radians. It may miss the target without an error, so check it with `bank_weights`.
    """
    require_shape("target", target, bank.half_ring.shape[1])

    def miss(tuning: Array) -> Array:
        return bank_weights(bank, tuning, balanced=balanced) - target

    def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        tuning, residual, damping, count = state
        jacobian = jax.jacfwd(miss)(tuning)
        normal = einsum("wr,ws->rs", jacobian, jacobian)
        damped = normal + damping * (jnp.trace(normal) / len(normal) + 1e-12) * jnp.eye(len(normal))
        trial = tuning - jnp.linalg.solve(damped, einsum("wr,w->r", jacobian, residual))
        after = miss(trial)
        better = jnp.sum(after**2) < jnp.sum(residual**2)
        kept = (jnp.where(better, new, old) for new, old in ((trial, tuning), (after, residual)))
        return *kept, damping * jnp.where(better, 0.2, 5), count + 1

    def unsolved(state: tuple[Array, ...]) -> Array:
        return (jnp.abs(state[1]).max() > tolerance) & (state[3] < iterations)

    start: tuple[Array, ...] = guess_rad, miss(guess_rad), jnp.asarray(0.01, guess_rad.dtype), jnp.asarray(0)
    return jax.lax.while_loop(unsolved, improve, start)[0]


def with_implicit_gradient(bank: Bank, tuning_rad: Float[Array, "banks rings"]) -> Float[Array, "banks rings"]:
    """Solved tunings, with the gradient in the bank's own values that keeps their weights as they are."""

    def following(tuning: Array) -> Array:
        weights, jacobian = bank_weights(bank, tuning), jax.jacfwd(bank_weights, 1)(jax.lax.stop_gradient(bank), tuning)
        return tuning - jnp.linalg.solve(jacobian, weights - jax.lax.stop_gradient(weights))

    return jax.vmap(following)(jax.lax.stop_gradient(tuning_rad))
