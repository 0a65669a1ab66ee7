"""How finely to sample light to integrate it over an interval, and with what weights. All on the host, in float64.

Light that arrives within a range of angles is band-limited: its intensity has no spatial frequency above
B = (sin θ_max − sin θ_min)/λ. Errors here are the rms ones for speckle, whose power spectrum falls linearly to 0 at B,
relative to its mean intensity.
"""

from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import solve, toeplitz
from scipy.special import roots_legendre, spherical_jn

# Frequencies as shares of the band limit, with their shares of speckle's power.
SHARES = (np.arange(400) + 0.5) / 400
POWER = (1 - SHARES) / np.sum(1 - SHARES)
# Past this many nodes or modes the count follows a simple rule, and searching for it would take long.
MANY = 100


@cache
def gauss_nodes(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss–Legendre nodes from −½ to ½, and weights that sum to 1."""
    nodes, weights = roots_legendre(count)
    return nodes / 2, weights / 2


def gauss_count(cycles: float, error: float) -> int:
    """The fewest Gauss nodes for the mean intensity over an interval that is `cycles` / B wide."""
    count = max(1, int(cycles))
    while count < MANY:
        nodes, weights = gauss_nodes(count)
        miss = np.cos(2 * np.pi * cycles * np.outer(SHARES, nodes)) @ weights - np.sinc(cycles * SHARES)
        if POWER @ miss**2 <= error**2:
            return count
        count += 1
    return max(MANY, int(1.6 * cycles))


def legendre_modes(count: int, position: Any) -> list[Any]:
    """The first Legendre polynomials at positions from −½ to ½, each scaled to a mean square of 1."""
    modes = [position * 0 + 1, 2 * position]
    for order in range(1, count - 1):
        modes.append(((4 * order + 2) * position * modes[-1] - order * modes[-2]) / (order + 1))
    return [(2 * order + 1) ** 0.5 * mode for order, mode in enumerate(modes[:count])]


def mode_count(cycles_in: float, cycles_out: float, error: float) -> int:
    """The fewest Legendre modes for the mean over an aperture of the product of two fields.

    Across the aperture, the fields' phases turn by up to `cycles_in` and `cycles_out`. Only the smoother one has to be
    resolved. One mode gives the product of two sinc factors, and all of them the sinc of the summed angles.
    """
    if (smoother := np.pi * min(cycles_in, cycles_out)) > MANY:
        return int(1.1 * smoother)
    order, share = np.arange(int(1.5 * smoother) + 8)[:, None], np.linspace(-1, 1, 33)
    incoming, outgoing = (
        spherical_jn(order, np.pi * cycles * np.abs(share)) * np.sign(share) ** order
        for cycles in (cycles_in, cycles_out)
    )
    sums = np.cumsum((2 * order[..., None] + 1) * incoming[:, :, None] * outgoing[:, None], axis=0)
    return 1 + int(np.argmax(np.sum((sums - sums[-1]) ** 2, axis=(1, 2)) <= error**2 * np.sum(sums[-1] ** 2)))


def resolving_mode_count(cycles: float, error: float) -> int:
    """The fewest Legendre modes that resolve one field, whose phase turns by up to `cycles`."""
    if np.pi * cycles > MANY:
        return int(1.2 * np.pi * cycles)
    order = np.arange(int(1.5 * np.pi * cycles) + 12)[:, None]
    held = np.cumsum((2 * order + 1) * spherical_jn(order, np.pi * cycles * SHARES) ** 2, axis=0).mean(axis=1)
    return 1 + int(np.argmax(1 - held <= error**2))


def _response(frequency: np.ndarray, widths: Any) -> np.ndarray:
    """The share of each spatial frequency that is left after a mean over boxes of all these widths in turn."""
    return np.prod([np.sinc(np.multiply.outer(width, frequency)) for width in widths], axis=0)


def speckle_contrast(*cycles: float) -> float:
    """The contrast that speckle keeps along one axis, after means over boxes that are `cycles` / B wide."""
    return float(np.sqrt(POWER @ _response(SHARES, cycles) ** 2))


def mean_square_frequency(*cycles: float) -> float:
    """Of the speckle that is left after those means, as a share of B²."""
    left = POWER * _response(SHARES, cycles) ** 2
    return float(left @ SHARES**2 / left.sum())


def sampling_rate(error: float, *cycles: float) -> float:
    """The evenly spaced samples to each 1/B that `lattice_weights` needs, for boxes that are `cycles` / B wide.

    Under 2, frequencies alias in pairs. Wide boxes respond so little to either that it does not matter.
    """
    for rate in np.arange(1.0, 2.0, 0.05):
        alias = rate - SHARES
        its_power = np.maximum(0, 1 - alias) / np.sum(1 - SHARES)
        responses = _response(SHARES, cycles) ** 2 + _response(alias, cycles) ** 2
        if np.sum(POWER * its_power / (POWER + its_power) * responses) <= error**2:
            return float(rate)
    return 2.1


def lattice_weights(samples: np.ndarray, band: float, centres: np.ndarray, *widths: np.ndarray) -> np.ndarray:
    """Least-squares weights on evenly spaced samples of an intensity, for its mean over boxes.

    Args:
      samples: the positions, which should reach several samples past the boxes.
      band: B, in cycles for each unit of position.
      centres: of the boxes.
      *widths: of each box. With two, the mean is over the sum of two positions, each uniform within its width.

    Returns:
      Weights of shape (boxes, samples). Those beside a box are small, and some are negative.
    """
    count = int(3 * band * np.ptp(samples)) + 32
    frequency = band * (np.arange(count) + 0.5) / count
    power = 2 * (1 - frequency / band) / count
    at_samples, at_boxes = (np.exp(2j * np.pi * np.outer(at, frequency)) for at in (samples, centres))
    covariance = toeplitz((at_samples @ (power * at_samples[0].conj())).real) + 1e-7 * np.eye(len(samples))
    with_boxes = ((at_boxes * _response(frequency, widths) * power) @ at_samples.conj().T).real
    return solve(covariance, with_boxes.T, assume_a="pos").T
