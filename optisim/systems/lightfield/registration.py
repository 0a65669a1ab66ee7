"""Finding a light field's screen on a larger camera, from the shadow of a few closed cells."""

from collections.abc import Callable

import numpy as np
from scipy.ndimage import gaussian_filter, map_coordinates

from optisim.errors import OptisimError
from optisim.hardware.camera import REGISTRATION, Camera
from optisim.hardware.protocol import Shapes
from optisim.hardware.registration import Binned, PlaneMap, fit_map
from optisim.hardware.view import View, mean_over
from optisim.physics.grids import centred
from optisim.physics.lightfield import Bench

# Where the small lamps are on the display, as shares of its side from the middle.
LAMPS = 0.28 * np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1], [1, 1], [-1, 1], [1, -1], [-1, -1]])
REMEDY = "Check the light and the exposure, that the camera sees the whole screen, and that the cells respond"


def register(
    bench: Bench, neuron_um: np.ndarray, shapes: Shapes, ideal: Callable, camera: Camera, pixel_um: float
) -> View:
    """The shadow moves against a small lamp, which gives the turn, mirror and scale. The light gives the middle.

    Shifted panels move the shadow too, so it cannot give that. `ideal` is the nominal optics.
    """
    shape, side, colours = tuple(camera.hardware.output_shape), bench.side, shapes.input_shape[2:]
    if len(shape) < 2 or shape[2:] != colours or min(shape[:2]) < side:
        wanted = f"(rows, columns{', 3' * len(colours)}), of at least {side} pixels a side"
        raise OptisimError(f"the hardware's output_shape is {shape}, but a camera's frames must be {wanted}")
    cell = np.moveaxis(np.indices((side, side)), 0, -1) - (side - 1) / 2
    lamps = np.abs(cell - side * LAMPS[:, None, None]).max(axis=-1) <= max(0.75, side / 20)
    inputs = np.concatenate([lamps, np.zeros((1, side, side)), np.full((1, side, side), 0.15)])
    inputs = np.broadcast_to(inputs.reshape(*inputs.shape, *(1,) * len(colours)), (len(inputs), *shapes.input_shape))
    # The shadow of cells nearer the camera stays on the screen, even if their panel is shifted.
    depth_um = neuron_um[np.abs(neuron_um[:, 2] - 0.62 * bench.depth_um).argmin(), 2]
    near = np.linalg.norm((neuron_um - [0, 0, depth_um]) * [1, 1, 0.7], axis=1) < max(1.2, side / 11) * bench.pitch_um
    clear = np.ones(shapes.control_shape, np.float32)
    closed = (clear.reshape(len(near), -1) * ~near[:, None]).reshape(clear.shape)

    binned = Binned(shape)
    lit = binned(camera.unchecked(f"{REGISTRATION}-clear", inputs, clear))
    shadowed = binned(camera.unchecked(f"{REGISTRATION}-closed", inputs[: len(lamps)], closed))
    flood = np.maximum(lit[-1] - lit[-2], 0)
    screen_pixels = binned.bin * np.sqrt(max(1, np.sum(flood > 0.4 * np.quantile(flood, 0.99))))
    seen = _shadows(binned, lit[: len(lamps)] - lit[-2], shadowed - lit[-2], screen_pixels)
    plane = Binned((side, side))
    ideal_lit, ideal_shadowed = (plane(np.asarray(ideal(inputs[: len(lamps)], one))) for one in (clear, closed))
    expected = _shadows(plane, ideal_lit, ideal_shadowed, side)
    known = np.isfinite(expected).all(axis=1)
    if known.sum() < 4:
        raise OptisimError(
            "this design has too few cells in its middle to cast the shadow that registers a larger camera: raise "
            "image_side, or let the driver return frames of that side"
        )
    place_um = (expected[known] - (side - 1) / 2) * bench.pitch_um
    found = _centred(fit_map(place_um, seen[known], screen_pixels / 25, REMEDY), binned, flood, cell * bench.pitch_um)

    within = centred(points := int(np.ceil(1.5 * bench.pitch_um / found.pixel_um)) + 2, 1 / points)
    offsets = np.stack(np.meshgrid(within, within), axis=-1).reshape(-1, 2)
    weights = mean_over(found.to_camera((cell.reshape(-1, 1, 2) + offsets) * bench.pitch_um), shape)
    return View.of(weights, shape, shapes.output_shape, {"camera": found.figures(shape, pixel_um)}, *colours)


def _shadows(binned: Binned, lit: np.ndarray, shadowed: np.ndarray, screen_pixels: float) -> np.ndarray:
    """The middle of each frame's shadow, from the share of the light that is lost."""
    lost, lit = (gaussian_filter(one, screen_pixels / binned.bin / 50, axes=(1, 2)) for one in (lit - shadowed, lit))
    share = lost / np.maximum(lit, 0.4 * lit.max(axis=(1, 2), keepdims=True) + 1e-30)
    # On a small screen the shadow is much of the frame, and so stands out less.
    return np.array([binned.spot(one, screen_pixels / 9, least=2) for one in share])


def _centred(found: PlaneMap, binned: Binned, flood: np.ndarray, cell_um: np.ndarray) -> PlaneMap:
    """The map, made square and moved to where the plane takes in the most light."""
    turn, scales, back = np.linalg.svd(found.coefficients[1:3])
    found = PlaneMap(np.vstack([[0, 0], scales.mean() * turn @ back, np.zeros((5, 2))]), found.unit_um)
    around, centre = found.to_camera(cell_um).reshape(-1, 2), np.tensordot(flood, binned.place) / flood.sum()
    pitch_pixels = np.linalg.norm(around[1] - around[0])
    smooth, steps = gaussian_filter(flood, 0.3 * pitch_pixels / binned.bin), np.indices((7, 7)).reshape(2, -1).T - 3
    for step in (1, 1 / 3, 1 / 9):
        tried = centre + step * pitch_pixels * steps
        at = ((tried[:, None] + around - (binned.bin - 1) / 2) / binned.bin).T
        centre = tried[map_coordinates(smooth, at, order=1).sum(axis=0).argmax()]
    return found.centred_on(centre)
