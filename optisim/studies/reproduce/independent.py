"""A check on real-light results: an exported `.npz` summed again in plain NumPy, with none of optisim's physics.

From each Gauss point of each detector, the exact spherical wave goes back to Gauss points of every aperture, and on to
Gauss points of every pixel. It takes incoherent grey light, one surface of phases or pillars, and square detectors.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import reduce

import numpy as np
from scipy import fft

Design = Mapping[str, np.ndarray]
# Points along one axis: the centres of some cells, the offsets within each, and the offsets' weights.
Points = tuple[np.ndarray, np.ndarray, np.ndarray]
# A gap is crossed one axis at a time if that leaves out less phase than this, at its far corners.
SEPARABLE_RAD = 0.02
# Of a smooth spectrum in the file, one wavelength in so many is enough.
WAVELENGTH_STEP = 5


def _points(centre_um: np.ndarray, width_um: float, cycles: float) -> Points:
    nodes, weights = np.polynomial.legendre.leggauss(2 + int(np.ceil(1.3 * cycles)) if width_um else 1)
    return np.unique(centre_um), nodes * width_um / 2, weights / 2


def _flat(points: Points) -> np.ndarray:
    return np.add.outer(points[1], points[0]).ravel()


def _wave(dy: np.ndarray, dx: np.ndarray, z: float, wavelength: float, obliquity: bool) -> np.ndarray:
    """The phase is reduced in float64, and the rest is in single precision."""
    r = np.sqrt(dy**2 + (dx**2 + z**2))
    cycles = r / wavelength
    angle, near = (2 * np.pi * (cycles - np.rint(cycles))).astype(np.float32), (z / r).astype(np.float32)
    return (np.cos(angle) + 1j * np.sin(angle)) * (near**2 if obliquity else near)


def _along_axes(
    start: list[Points], end: list[Points], z: float, wavelength: float, obliquity: bool
) -> list[np.ndarray]:
    """A matrix for y and one for x, if the gap can be crossed one axis at a time."""
    offsets = [np.subtract.outer(_flat(b), _flat(a)) for a, b in zip(start, end, strict=True)]
    left_out = np.pi * np.prod([np.abs(offset).max() ** 2 for offset in offsets]) / (2 * wavelength * z**3)
    return [_wave(offset, np.zeros(()), z, wavelength, obliquity) for offset in offsets if left_out < SEPARABLE_RAD]


def _gap(start: list[Points], end: list[Points], z: float, wavelength: float, obliquity: bool) -> Callable:
    """From a field on the points of one plane, by (y, x), to that on another's."""
    if matrices := _along_axes(start, end, z, wavelength, obliquity):
        return lambda field: matrices[0] @ field @ matrices[1].T

    lags, picks = [], []
    for (centre, within, _), (target, target_within, _) in zip(start, end, strict=True):
        pitch = centre[1] - centre[0]
        picks.append(np.rint((target - target[0]) / pitch).astype(int))
        if not np.allclose(target[0] + pitch * picks[-1], target):
            raise ValueError("at wide angles, this check needs pixels that are a whole number of apertures apart")
        lag = np.arange(fft.next_fast_len(len(centre) + picks[-1][-1]))
        lag = np.where(lag > picks[-1][-1], lag - len(lag), lag) * pitch + target[0] - centre[0]
        lags.append(lag + np.subtract.outer(target_within, within)[..., None])
    kernel = np.stack(
        [fft.fft2(_wave(dy[:, None, :, None], lags[1][:, None, :, None], z, wavelength, obliquity)) for dy in lags[0]]
    )

    def convolve(field: np.ndarray) -> np.ndarray:
        by_node = field.reshape(len(start[0][1]), len(start[0][0]), len(start[1][1]), -1).swapaxes(1, 2)
        arrived = fft.ifft2(np.einsum("pqabyx,abyx->pqyx", kernel, fft.fft2(by_node, kernel.shape[-2:])))
        return arrived[:, :, picks[0]][..., picks[1]].swapaxes(1, 2).reshape(len(_flat(end[0])), -1)

    return convolve


def _from_all_points(
    mask: np.ndarray, matrices: list[np.ndarray], offsets: tuple, within: np.ndarray, z: float, wavelength: float
) -> Iterable[np.ndarray]:
    """At small angles, the wave from a detector's point is that from its centre times a factor along each axis."""
    tilted = []
    for matrix, offset in zip(matrices, offsets, strict=True):
        moved, centred = (
            _wave(offset.ravel() - by, np.zeros(()), z, wavelength, True) for by in (within[:, None], np.zeros(()))
        )
        tilted.append(np.concatenate(matrix * (moved / centred)[:, None]))
    fields = tilted[0] @ (_wave(offsets[0], offsets[1], z, wavelength, True) * mask) @ tilted[1].T
    return (field for row in np.split(fields, len(within)) for field in np.split(row, len(within), axis=1))


def transfer_matrix(design: Design) -> np.ndarray:
    """The light on each detector from each pixel, up to one common factor."""
    design_um, (rows, columns) = float(design["wavelength_um"]), design["surface_shape"]
    phases, detector_um = design["phase_rad"].reshape(-1, rows, columns), design["detector_um"]
    gaps = [
        -design["source_um"][0, 2],
        *np.resize(design.get("layer_spacing_um", 0), len(phases) - 1),
        detector_um[0, 2],
    ]
    lenses = [1 / f if f else 0 for f in design.get("focal_length_um", np.zeros(len(phases)))]
    side_um = max(rows, columns) * design["pitch_um"]

    def cone(z: float) -> float:
        return float(side_um / np.hypot(z, side_um / 2) / design_um)

    def sine(reach_um: float, z: float) -> float:
        return float((reach_um + side_um / 2) / np.hypot(z, reach_um + side_um / 2))

    reaches = [
        np.abs(design["source_um"][:, :2]).max(),
        *[side_um / 2] * (len(phases) - 1),
        np.abs(detector_um[:, :2]).max(),
    ]
    steepest = np.convolve(list(map(sine, reaches, gaps)), [1, 1], "valid").max()
    width_um, pixel_um, size_um = (float(design[f"{name}_width_um"]) for name in ("aperture", "source", "detector"))
    width_um *= not design["point_apertures"]
    layer = [_points(design["aperture_um"][:, k], width_um, width_um * steepest / design_um) for k in (1, 0)]
    image = [_points(design["source_um"][:, k], pixel_um, pixel_um * cone(gaps[0])) for k in (1, 0)]
    _, within, shares = _points(np.zeros(1), size_um, size_um * cone(gaps[-1]))
    y, x = _flat(layer[0])[:, None], _flat(layer[1])
    area = np.outer(*(np.repeat(weights, len(centre)) for centre, _, weights in layer))

    spectrum_um, power = np.ravel(design.get("spectrum_um", design_um)), np.ravel(design.get("spectrum_weight", 1))
    total = np.zeros((len(design["source_um"]), len(detector_um)))
    every = slice(WAVELENGTH_STEP // 2, None, WAVELENGTH_STEP) if len(power) > 1 else slice(None)
    for i in range(len(power))[every]:
        wavelength, share = float(spectrum_um[i]), power[i]
        made = np.exp(1j * phases * design_um / wavelength)
        made = design["element_transmission"][i, design["element"]].reshape(made.shape) if "element" in design else made
        tiled = np.tile(made, (1, len(layer[0][1]), len(layer[1][1])))
        masks = [
            (area * mask * np.exp(-1j * np.pi * lens * (x**2 + y**2) / wavelength)).astype(np.complex64)
            for mask, lens in zip(tiled, lenses, strict=True)
        ]
        weight = share * (design_um / wavelength) ** (2 * len(phases))  # each layer's A/(iλ)
        at_once = len(phases) == 1 and _along_axes(layer, image, gaps[0], wavelength, False)
        carries = [_gap(layer, layer if i else image, z, wavelength, i > 0) for i, z in enumerate(gaps[:-1])]
        for d, centre in enumerate(detector_um):
            offsets, z = (y - centre[1], x - centre[0]), centre[2]
            if (
                at_once
                and np.pi * within[-1] * np.abs(np.append(*offsets)).max() ** 3 / (wavelength * z**3) < SEPARABLE_RAD
            ):
                fields = _from_all_points(masks[0], at_once, offsets, within, z, wavelength)
            else:
                starts = (
                    _wave(offsets[0] - dy, offsets[1] - dx, z, wavelength, True) for dy in within for dx in within
                )
                steps = list(zip(masks, carries, strict=True))[::-1]
                fields = (reduce(lambda field, step: step[1](field * step[0]), steps, start) for start in starts)
            for field, part in zip(fields, np.outer(shares, shares).ravel(), strict=True):
                intensity = (
                    np.abs(field).astype(float).reshape(len(image[0][1]), -1, len(image[1][1]), len(image[1][0])) ** 2
                )
                total[:, d] += weight * part * np.einsum("a,aybx,b->yx", image[0][2], intensity, image[1][2]).ravel()
    return total


def readings(transfer: np.ndarray, images: np.ndarray, photons: float = 0) -> np.ndarray:
    """Each image's light on the detectors or, with `photons` for each image, a Poisson count of them."""
    light = images.reshape(len(images), -1) @ transfer
    return np.random.default_rng(0).poisson(photons * light / light.sum(axis=1, keepdims=True)) if photons else light


def classes(design: Design, light: np.ndarray) -> np.ndarray:
    """The class of each row of readings, by the file's detector pairs or its digital head."""
    if "plus" in design:
        plus, minus = light[:, design["plus"]], light[:, design["minus"]]
        return ((plus - minus) / np.maximum(plus + minus, 1e-300) if minus.size else plus).sum(axis=2).argmax(axis=1)
    signal, depth = light / light.mean(axis=1, keepdims=True) - 1, sum(name.endswith("_kernel") for name in design)
    for i in range(depth):
        signal = (np.maximum(signal, 0) if i else signal) @ design[f"head_{i}_kernel"] + design[f"head_{i}_bias"]
    return signal.argmax(axis=1)


def with_errors(design: Design, levels: int, error_rad: float) -> Design:
    """The design with its phases rounded to levels, and one draw of Gaussian errors."""
    step, phase = 2 * np.pi / levels, design["phase_rad"]
    made = np.rint(phase / step) % levels * step + np.random.default_rng(0).normal(0, error_rad, phase.shape)
    return {**design, "phase_rad": made}
