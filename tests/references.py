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


def area_nodes(centres, widths, count):
    """Gauss points (rectangles, count², 2) and their weights, for rectangles of (x, y) centres and widths."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    within = np.stack(np.meshgrid(nodes, nodes), axis=-1).reshape(-1, 2) / 2
    sides = np.broadcast_to(widths, (len(centres), 2))
    return np.asarray(centres)[:, None, :2] + sides[:, None] * within, np.outer(weights, weights).ravel() / 4


def bench_fields(sources, apertures, detectors, gaps, wavelength, masks, counts, focal=None, area=None):
    """The direct sum from Gauss points of each source through those of each aperture to those of each detector.

    The first three are (centres, widths). It gives the fields by (source, point, detector, point), and the weights.
    """
    (source, by_source), (aperture, by_aperture), (detector, by_detector) = (
        area_nodes(*rectangles, count)
        for rectangles, count in zip((sources, apertures, detectors), counts, strict=True)
    )
    planes = [points.reshape(-1, 2) for points in (source, *[aperture] * len(masks), detector)]

    def wave(i):
        r = np.sqrt(sum(np.subtract.outer(planes[i][:, k], planes[i + 1][:, k]) ** 2 for k in (0, 1)) + gaps[i] ** 2)
        return np.exp(2j * np.pi * r / wavelength) / r * (gaps[i] / r if i else 1)

    field = wave(0)
    for i, mask in enumerate(masks):
        lens = np.exp(-1j * np.pi * (planes[1] ** 2).sum(1) / (wavelength * focal[i])) if focal and focal[i] else 1
        gain = (area or apertures[1] ** 2) / (1j * wavelength) if i else 1
        field = (field * (gain * lens * np.outer(mask, by_aperture).ravel())) @ wave(i + 1)
    return field.reshape(*source.shape[:2], *detector.shape[:2]), by_source, by_detector


def bench_transfer(*arguments, **options):
    field, by_source, by_detector = bench_fields(*arguments, **options)
    return np.einsum("sapb,a,b->sp", abs(field) ** 2, by_source, by_detector)
