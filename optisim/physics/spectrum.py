"""A source's spectrum, and a few wavelengths that stand for it."""

from typing import Any, Literal, NamedTuple

import numpy as np

from optisim.physics.grids import centred

LineShape = Literal["flat", "gaussian"]
LINE_SAMPLES, MOST_LINES = 2001, 8192
# A Gaussian line is followed this many half-maximum widths to either side, which holds 99.9% of its power.
GAUSSIAN_REACH = 1.4


class Spectrum(NamedTuple):
    """Wavelengths in micrometres, and each one's share of the power. `lines` makes one."""

    wavelength_um: np.ndarray
    weight: np.ndarray

    @property
    def span_per_um(self) -> float:
        """The range of 1/λ."""
        return float(np.ptp(1 / self.wavelength_um))

    def binned(self, count: int) -> "Spectrum":
        """At most `count` wavelengths: the centroids of even bins. Lines that have a bin to themselves stay exact."""
        wavenumber = 1 / self.wavelength_um
        bins = np.minimum((wavenumber.max() - wavenumber) / (self.span_per_um or 1) * count, count - 1).astype(int)
        weight, moment = (np.bincount(bins, values) for values in (self.weight, self.weight * self.wavelength_um))
        return Spectrum(moment[weight > 0] / weight[weight > 0], weight[weight > 0])

    def gauss_rule(self, count: int) -> "Spectrum":
        """At most `count` wavelengths that have the spectrum's first 2·count moments in 1/λ (Golub and Welsch)."""
        if len(self.weight) > MOST_LINES:
            return self.binned(MOST_LINES).gauss_rule(count)
        if len(self.weight) <= count:
            return self
        # Lanczos iteration: polynomials that are orthonormal under the spectrum, at its wavelengths.
        wavenumber, basis = 1 / self.wavelength_um, np.zeros((count, len(self.weight)))
        basis[0], centred_wavenumber = np.sqrt(self.weight), wavenumber - wavenumber.mean()
        for order in range(1, count):
            following = centred_wavenumber * basis[order - 1]
            for _ in range(2):
                following -= basis[:order] @ following @ basis[:order]
            basis[order] = following / np.linalg.norm(following)
        nodes, vectors = np.linalg.eigh(basis * wavenumber @ basis.T)
        return Spectrum(1 / nodes[::-1], vectors[0, ::-1] ** 2)


def lines(wavelength_um: Any, weights: Any = 1.0, bandwidth: float = 0.0, shape: LineShape = "flat") -> Spectrum:
    """The spectrum of one or more lines. A measured spectrum is many sharp ones.

    Args:
      wavelength_um: each line's centre, in micrometres.
      weights: each line's power, in any unit.
      bandwidth: each line's full width at half its maximum, as a share of its wavelength. 0 is sharp.
      shape: of each line.
    """
    centre, power = np.broadcast_arrays(np.ravel(wavelength_um).astype(float), np.ravel(weights).astype(float))
    offset, profile = np.zeros(1), np.ones(1)
    if bandwidth:
        offset = centred(LINE_SAMPLES, (2 * GAUSSIAN_REACH if shape == "gaussian" else 1) / LINE_SAMPLES)
        profile = 16.0 ** -(offset**2 * (shape == "gaussian"))
    wavelength, weight = np.outer(centre, 1 + bandwidth * offset).ravel(), np.outer(power, profile).ravel()
    if not (np.all(wavelength > 0) and np.all(weight >= 0) and weight.any() and np.isfinite(wavelength + weight).all()):
        raise ValueError("a spectrum needs positive wavelengths, and weights that are not negative or all zero")
    distinct, index = np.unique(wavelength[weight > 0], return_inverse=True)
    return Spectrum(distinct, np.bincount(index, weight[weight > 0]) / weight.sum())
