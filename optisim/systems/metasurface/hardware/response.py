"""A modulator's phase against its drive, from masks of two grey levels.

Whatever the mask, each reading is then A + B·sin²(Δφ/2), where Δφ is the phase between the two levels. A fit of the
whole bench would not find this curve alone: wrong curves that other faults make up for trap it.
"""

import numpy as np

from optisim.hardware.camera import Camera
from optisim.systems.metasurface.hardware.steering import Steering

PAIRS = np.array([(0, level) for level in np.arange(9) / 8] + [(0.5, level) for level in (0.2, 0.35, 0.65, 0.8, 1)])
RANGES, GAMMAS, BENDS = np.geomspace(0.3, 2.5, 50), np.geomspace(0.4, 3, 30), np.linspace(-0.1, 0.1, 9)


def turns_of(drive: np.ndarray, span: np.ndarray, gamma: np.ndarray, bend: np.ndarray) -> np.ndarray:
    """The phase over 2π: a power law, with an S-shaped bend."""
    return span * drive**gamma + bend * np.sin(2 * np.pi * drive)


def measure_response(steering: Steering, camera: Camera, image: np.ndarray) -> list[tuple[float, float, float]]:
    """The span, gamma and bend of `turns_of` for each modulator. Parallel surfaces are taken to be alike."""
    targets_um, config = steering.layout.detector_um[:, 1::-1], steering.layout.config
    # Near the axis the gratings are coarse, and crosstalk between pixels matters least.
    nearest = np.argsort(np.linalg.norm(targets_um, axis=1))[: max(4, len(targets_um) // 4)]
    masks, found = steering.mosaic(np.random.default_rng(0), targets_um[nearest], across=5), []
    span, gamma, bend = (grid.reshape(-1, 1, 1) for grid in np.meshgrid(RANGES, GAMMAS, BENDS))
    efficiency = np.sin(np.pi * np.diff(turns_of(PAIRS, span, gamma, bend))[..., 0]) ** 2
    efficiency -= efficiency.mean(axis=1, keepdims=True)
    # Of curves that fit about as well, the one nearest the nominal is taken.
    plausible = 1 - 0.003 * (np.log(span) ** 2 + np.log(gamma) ** 2 + 100 * bend**2).ravel()
    for modulator, mask in enumerate(masks):
        readings = []
        for i, levels in enumerate(PAIRS):
            controls = np.where(np.arange(len(masks))[:, None] == modulator, np.where(mask < 0.5, *levels), masks)
            controls = np.reshape([controls] * config.surfaces, camera.hardware.control_shape)
            readings.append(camera.unchecked(f"response-{modulator}-{i:02d}", image[None], controls).ravel())
        light = np.array(readings)
        light = light[:, np.sum(light == light.max(), axis=0) < 2]  # saturated readings would flatten the curve
        light = (light - light.mean(axis=0)) / np.sqrt(np.abs(light).mean(axis=0) + 1e-30)
        explained = np.sum((efficiency @ light) ** 2, axis=1) / np.sum(efficiency**2, axis=1)
        best = np.argmax(plausible * explained)
        found.append((span[best].item(), gamma[best].item(), bend[best].item()))
    return found
