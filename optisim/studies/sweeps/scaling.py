"""Fitting `error = floor + a·N^(−b)`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.special import stdtrit

FEWEST_SIZES = 4


class Estimate(NamedTuple):
    """A fitted value and its confidence interval."""

    value: float
    low: float  # the 95% interval; not a number with one seed
    high: float


class ScalingLaw(NamedTuple):
    """The fitted power law, error = floor + a·N^(−b), for a size N."""

    floor: Estimate
    a: Estimate
    b: Estimate
    misfit: float  # the root mean square of the relative residuals

    def error_at(self, size: np.ndarray) -> np.ndarray:
        return self.floor.value + self.a.value * size**-self.b.value


def fit_scaling_law(seeds: Sequence[tuple[np.ndarray, np.ndarray]]) -> ScalingLaw:
    """Fit each seed's (sizes, errors) alone. The law is the mean of the fits, with Student's interval over them."""
    fits = np.array([_fit(*curve) for curve in seeds])
    spread = np.full(3, np.nan)
    if len(fits) > 1:
        spread = stdtrit(len(fits) - 1, 0.975) * fits.std(axis=0, ddof=1) / np.sqrt(len(fits))
    mean = fits.mean(axis=0)
    floor, log_a, b = np.stack([mean, mean - spread, mean + spread], axis=1)
    law = ScalingLaw(Estimate(*floor.clip(0, 1).tolist()), Estimate(*np.exp(log_a).tolist()), Estimate(*b.tolist()), 0)
    misses = np.concatenate([law.error_at(sizes) / _positive(errors) - 1 for sizes, errors in seeds])
    return law._replace(misfit=float(np.sqrt(np.mean(misses**2))))


def _positive(errors: np.ndarray) -> np.ndarray:
    return np.maximum(errors, 1e-6)


def _fit(sizes: np.ndarray, errors: np.ndarray) -> tuple[float, float, float]:
    """The floor, log a and b, by least squares on the logarithm of the error."""
    smallest, errors = sizes.min(), _positive(errors)

    def miss(law: np.ndarray) -> np.ndarray:
        return np.log((law[0] + np.exp(law[1]) * (sizes / smallest) ** -law[2]) / errors)

    start = 0.9 * errors.min(), np.log(errors.max() - 0.9 * errors.min()), 0.7
    floor, log_first, b = least_squares(miss, start, bounds=([0, -30, 0], [1, 5, 10]), x_scale="jac").x
    return floor, log_first + b * np.log(smallest), b
