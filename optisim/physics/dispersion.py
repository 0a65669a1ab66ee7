"""The nine dispersion formulas of the refractiveindex.info database (Polyanskiy, Scientific Data 11, 94, 2024)."""

import numpy as np
from numpy.typing import ArrayLike


def refractive_index(formula: int, coefficients: ArrayLike, wavelength_um: np.ndarray) -> np.ndarray:
    """The index n by one of the database's formulas. Coefficients that are left out are zero.

    Examples:
      Fused silica by Sellmeier's formula, with Malitson's coefficients.

      >>> silica = [0, 0.6961663, 0.0684043, 0.4079426, 0.1162414, 0.8974794, 9.896161]
      >>> refractive_index(1, silica, np.array([0.5876])).round(4).tolist()
      [1.4585]
    """
    c, um = np.append(coefficients, np.zeros(18)), np.asarray(wavelength_um, float)
    square = um**2

    def pairs(start: int) -> list[tuple[float, float]]:
        return [(a, b) for a, b in zip(c[start::2], c[start + 1 :: 2], strict=False) if a]

    def powers(start: int) -> np.ndarray:
        return sum((a * um**b for a, b in pairs(start)), 0 * um)

    match formula:
        case 1 | 2:  # Sellmeier, with the poles as wavelengths or as their squares
            return np.sqrt(1 + c[0] + sum((a * square / (square - b ** (3 - formula)) for a, b in pairs(1)), 0 * um))
        case 3:  # polynomial
            return np.sqrt(c[0] + powers(1))
        case 4:
            poles = sum(c[i] * um ** c[i + 1] / (square - c[i + 2] ** c[i + 3]) for i in (1, 5) if c[i])
            return np.sqrt(c[0] + poles + powers(9))
        case 5:  # Cauchy
            return c[0] + powers(1)
        case 6:  # gases
            return 1 + c[0] + sum((a / (b - 1 / square) for a, b in pairs(1)), 0 * um)
        case 7:  # Herzberger
            pole = 1 / (square - 0.028)
            return c[0] + c[1] * pole + c[2] * pole**2 + c[3] * square + c[4] * square**2 + c[5] * square**3
        case 8:  # Lorentz–Lorenz
            ratio = c[0] + c[1] * square / (square - c[2]) + c[3] * square
            return np.sqrt((1 + 2 * ratio) / (1 - ratio))
        case 9:
            return np.sqrt(c[0] + c[1] / (square - c[2]) + c[3] * (um - c[4]) / ((um - c[4]) ** 2 + c[5]))
    raise ValueError(f"there is no dispersion formula {formula}")
