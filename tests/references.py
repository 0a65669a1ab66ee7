"""Plain float64 formulas that share no code with optisim."""

import numpy as np


def metasurface_terms(source, aperture, detector, wavelength):
    """The factors of each source and of each detector at each aperture."""
    r_in = np.linalg.norm(source[:, None] - aperture, axis=-1)
    r_out = np.linalg.norm(aperture[:, None] - detector, axis=-1)
    height = detector[:, 2] - aperture[:, 2:]
    kappa = 2 * np.pi / wavelength
    return np.exp(1j * kappa * r_in) / r_in, height / r_out**2 * np.exp(1j * kappa * r_out)


def metasurface_intensity(images, source, aperture, detector, wavelength, phase, coherence="incoherent"):
    incoming, outgoing = metasurface_terms(source, aperture, detector, wavelength)
    if coherence == "fully-incoherent":
        return images @ abs(incoming) ** 2 @ abs(outgoing) ** 2
    field = (incoming * np.exp(1j * np.float64(phase))) @ outgoing
    return abs(np.sqrt(images) @ field) ** 2 if coherence == "coherent" else images @ abs(field) ** 2


def relative_error(ours, reference):
    return np.abs(np.asarray(ours) - reference).max() / np.abs(reference).max()


def central_difference(function, point, direction, step=1e-6):
    return np.asarray(function(point + step * direction) - function(point - step * direction)) / (2 * step)
