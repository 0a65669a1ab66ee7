"""Rings in plain float64, sharing no code with optisim: synthetic sweeps of one, and the weights of a bank."""

import numpy as np


def guide(wavelength_um, length_um, loss_db_cm, n_eff, n_group, center_um):
    index = n_eff - (wavelength_um - center_um) * (n_group - n_eff) / center_um
    return 10 ** (-loss_db_cm * length_um * 1e-4 / 20) * np.exp(2j * np.pi * index * length_um / wavelength_um)


def ring_powers(
    wavelength_um,
    radius_um=10,
    coupling_in=0.05,
    coupling_drop=0.05,
    loss_db_cm=10,
    n_group=4.2,
    n_eff=2.4,
    split_rad=0,
):
    """Through and drop power. Back-scatter splits each resonance into two standing waves, `split_rad` apart."""
    half = guide(wavelength_um, np.pi * radius_um, loss_db_cm, n_eff, n_group, 1.55)
    half = half * np.exp(0.25j * split_rad * np.array([[-1], [1]]))
    r1, r2 = np.sqrt(1 - coupling_in), np.sqrt(1 - coupling_drop)
    circulating = 1j * np.sqrt(coupling_in) / (1 - r1 * r2 * half**2)
    through = r1 + 1j * np.sqrt(coupling_in) * r2 * half**2 * circulating
    return np.abs(np.mean([through, 1j * np.sqrt(coupling_drop) * half * circulating], axis=1)) ** 2


def synthetic_sweep(
    rng,
    span_um=0.04,
    points=4000,
    envelope_db=12,
    ripple_db=0.05,
    ripple_um=0.0013,
    noise_db=0.05,
    floor_db=-55,
    drop_gain_db=-1.5,
    **ring,
):
    """Columns of nm, through dBm and drop dBm, in uneven steps. The envelope falls by `envelope_db` to the ends."""
    along = np.linspace(-1, 1, points) + rng.uniform(-0.4, 0.4, points) / points
    wavelength_um = 1.55 + span_um / 2 * along
    ripple = ripple_db * np.sin(2 * np.pi * wavelength_um / ripple_um + rng.uniform(0, 7, (2, 1)))
    gain_db = (
        -envelope_db * (along - 0.1) ** 2 + ripple + [[0], [drop_gain_db]] + noise_db * rng.normal(size=(2, points))
    )
    floor = 10 ** (floor_db / 10) * rng.exponential(size=(2, points))
    power = ring_powers(wavelength_um, **ring) * 10 ** (gain_db / 10) + floor
    return np.column_stack([1e3 * wavelength_um, *(10 * np.log10(power) - 15)])


def bank_weights(channel_um, radius_um, coupling_in, coupling_drop, tuning_rad, bus_um, *waveguide):
    """Drop minus through power, from one linear system for the fields in every guide of the bank."""
    rings, weights = len(radius_um), []
    (r1, r2), (k1, k2) = np.sqrt(1 - np.array([coupling_in, coupling_drop])), 1j * np.sqrt([coupling_in, coupling_drop])
    for wavelength_um in channel_um:
        half = np.diag(guide(wavelength_um, np.pi * radius_um, *waveguide) * np.exp(0.5j * tuning_rad))
        onward, zero = guide(wavelength_um, bus_um, *waveguide) * np.eye(rings, k=-1), np.zeros((rings, rings))
        # The unknowns leave the couplers: along the through bus, into the ring, along the drop bus, back into the ring.
        arriving = np.block(
            [
                [onward, zero, zero, zero],
                [zero, zero, zero, half],
                [zero, zero, onward.T, zero],
                [zero, half, zero, zero],
            ]
        )
        a, b, c, d = map(np.diag, (r1, k1, r2, k2))
        couplers = np.block([[a, b, zero, zero], [b, a, zero, zero], [zero, zero, c, d], [zero, zero, d, c]])
        fields = np.linalg.solve(np.eye(4 * rings) - couplers @ arriving, couplers[:, 0])
        weights.append(abs(fields[2 * rings]) ** 2 - abs(fields[rings - 1]) ** 2)
    return np.array(weights)
