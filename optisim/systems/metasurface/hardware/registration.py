"""Finding a whole camera's pose from spots that the modulator steers, and choosing the regions to read."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import optimize, sparse
from scipy.ndimage import map_coordinates, maximum_filter, uniform_filter

from optisim.errors import OptisimError
from optisim.hardware.camera import REGISTRATION, Camera
from optisim.hardware.health import ABOVE_FULL_SCALE
from optisim.hardware.protocol import Shapes
from optisim.hardware.registration import Binned, PlaneMap, fit_map
from optisim.hardware.view import View, mean_over
from optisim.physics.grids import centred
from optisim.physics.small_angles import MOST_SEPARATE
from optisim.systems.metasurface.hardware.steering import Steering
from optisim.systems.metasurface.layout import Layout

FIRST_SPOTS, FIELD_SPOTS_A_SIDE = 8, 4
UNLIT_FRAMES = 4  # of which the first may still hold a slow display's last image
LEVELS = (1.0, 0.4, 0.15)
# Regions move away from places that are this many times as bright as is usual behind random phases.
GLARE = 4.0
REMEDY = "Run optisim check-hardware, and check camera_pixel_um and the bench's distances and lens"
# (name, inputs, one surface's controls) -> binned frames
Show = Callable[[str, np.ndarray, np.ndarray], np.ndarray]


def register(layout: Layout, shapes: Shapes, camera: Camera, pixel_um: float, *, as_designed: bool) -> View:
    """Each surface is registered alone. Several may share one camera, or have frames that are stacked."""
    frame_shape, surfaces = tuple(camera.hardware.output_shape), layout.config.surfaces
    if len(frame_shape) < 2 or frame_shape[:-2] not in ((), (1,), (surfaces,)) or min(frame_shape[-2:]) < 8:
        raise OptisimError(
            f"the hardware's output_shape is {frame_shape}, but with camera_pixel_um it must be the (rows, columns) of "
            "a grey camera"
        )
    shape, stacked = frame_shape[-2:], math.prod(frame_shape[:-2]) > 1
    binned, weights, found = Binned(shape), [], dict[str, Any](surfaces=[], camera={})
    for surface in range(surfaces):

        def show(name: str, inputs: np.ndarray, own: np.ndarray, surface: int = surface) -> np.ndarray:
            controls = np.random.default_rng(0).random((surfaces, *own.shape))
            controls[surface] = own
            frames = camera.unchecked(
                f"{REGISTRATION}-{surface}-{name}", inputs, controls.reshape(shapes.control_shape)
            )
            if frames.max() > 1.001:
                raise OptisimError(ABOVE_FULL_SCALE)
            return binned(frames.reshape(len(inputs), -1, *shape)[:, surface * stacked])

        spots = _Spots(layout, show, binned, shape, pixel_um)
        plane = spots.plane_map()
        places_um = spots.designed_um if as_designed else _chosen(spots, plane)
        own, places_um, sides_um = _regions(plane, places_um, spots.sides_um, shape, snap=not as_designed)
        if outside := np.sum(own.sum(axis=1) == 0):
            raise OptisimError(f"{outside} of the design's {len(places_um)} detectors lie outside the camera")
        weights.append(own)
        found["surfaces"].append({"place_um": places_um, "side_um": sides_um, "display": spots.display(plane)})
        found["camera"] = found["camera"] or plane.figures(shape, pixel_um)
    joined = sparse.block_diag(weights) if stacked else sparse.vstack(weights)
    view = View.of(joined, frame_shape, shapes.output_shape, found)
    # Scores are ratios of readings, which a black level flattens and a hot pixel upsets.
    unlit, rough = np.zeros((UNLIT_FRAMES, *shapes.input_shape)), np.random.default_rng(0).random(shapes.control_shape)
    return replace(view, dark=view(camera.unchecked(f"{REGISTRATION}-dark", unlit, rough))[1:].mean(axis=0))


class _Spots:
    """Steers the light of single display pixels, and finds it on the camera."""

    def __init__(self, layout: Layout, show: Show, binned: Binned, shape: tuple[int, ...], pixel_um: float) -> None:
        self.layout, self.show, self.binned, self.shape, self.steering = layout, show, binned, shape, Steering(layout)
        self.designed_um = layout.detector_um[:, 1::-1]
        self.sides_um = np.broadcast_to(layout.detector_width_um, self.designed_um.shape)[:, ::-1]
        self.middle = np.array(layout.image_shape) // 2
        self.source_um = (self.middle - np.subtract(layout.image_shape, 1) / 2) * layout.source_pitch_um
        image_um = max(layout.speckle_um, abs(self.steering.magnification) * layout.source_width_um)
        # Gentle gratings are efficient even on a poor modulator, and their spots land on a camera that is off centre.
        self.circle_um = min(max(0.35 * np.abs(self.designed_um).max(), 6 * image_um), 0.3 * min(shape) * pixel_um)
        self.radius = max(self.circle_um / 9, image_um / 2) / pixel_um
        self.first_um = self.circle_um * _ring(FIRST_SPOTS)
        tried = self._added("level", list(map(self._lit, LEVELS)), self.first_um[0])
        unclipped = (level for level, frame in zip(LEVELS, tried, strict=True) if frame.max() < 0.8)
        self.level = next(unclipped, LEVELS[-1])

    def _lit(self, level: float, offset: Any = (0, 0)) -> np.ndarray:
        image = np.zeros(self.layout.image_shape)
        image[*(self.middle + offset)] = level
        return image

    def _towards(self, place_um: np.ndarray) -> np.ndarray:
        return self.steering.controls(self.source_um, place_um)

    def _added(self, name: str, inputs: list[np.ndarray], place_um: np.ndarray) -> np.ndarray:
        """What each input adds to a dark one. The display's other pixels are not quite black, and are steered too."""
        frames = self.show(name, np.stack([self._lit(0), *inputs]), self._towards(place_um))
        return frames[1:] - frames[0]

    def _frames(self, name: str, places_um: np.ndarray) -> np.ndarray:
        """A spot at each place, less their median, which takes out the unmodulated light."""
        frames = np.concatenate(
            [self._added(f"{name}{i}", [self._lit(self.level)], at) for i, at in enumerate(places_um)]
        )
        return frames - np.median(frames, axis=0)

    def plane_map(self) -> PlaneMap:
        """First from a circle of spots, and then from a grid of them over all that is to be read."""
        seen = np.array([self.binned.spot(frame, self.radius) for frame in self._frames("circle", self.first_um)])
        rough = fit_map(self.first_um, seen, max(1.5, 0.6 * self.radius), REMEDY)
        fitted = within_camera(rough, self.designed_um, self.shape, min(3 * self.radius, min(self.shape) / 5))
        y, x = np.linspace(fitted.min(axis=0), fitted.max(axis=0), FIELD_SPOTS_A_SIDE).T
        grid_um = np.stack(np.meshgrid(y, x), axis=-1).reshape(-1, 2)
        frames = zip(self._frames("field", grid_um), rough.to_camera(grid_um), strict=True)
        more = [self.binned.spot(frame, self.radius, near) for frame, near in frames]
        return fit_map(np.vstack([self.first_um, grid_um]), np.vstack([seen, more]), max(2, 1.5 * self.radius), REMEDY)

    def display(self, plane: PlaneMap) -> np.ndarray:
        """The matrix from a display pixel's (row, column) to where the modulator sees it, in nominal pixels."""
        pixel_um = self.steering.magnification * self.layout.source_pitch_um
        steps = min(int(0.7 * self.circle_um / abs(pixel_um)), min(self.layout.image_shape) // 2 - 1)
        if steps < 1:
            return np.eye(2)
        inputs = [self._lit(self.level, steps * way) for way in np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])]
        # Two places that are not opposite, since a grating's other orders are.
        one, other = (self._added(f"display{i}", inputs, self.first_um[i]) for i in (0, 3))
        moves = []
        for frames in (one - other, other - one):
            seen_um = plane.to_plane(np.array([self.binned.spot(frame, self.radius) for frame in frames]))
            moves.append((seen_um[:2] - seen_um[2:]) / (2 * steps * pixel_um))
        most_stretch = 1.4**self.layout.config.layers
        square = [move for move in moves if np.isfinite(move).all() and np.linalg.cond(move) < most_stretch]
        found = np.mean(square, axis=0) if square else np.eye(2)
        if self.layout.config.layers == 1:
            return found
        # A later layer's aberration stretches the image too, so only mirroring and quarter turns are the display's.
        is_upright = np.abs(np.diag(found)).sum() > np.abs(found).sum() / 2
        return np.sign(found) * (np.eye(2) if is_upright else 1 - np.eye(2))

    def glare(self, plane: PlaneMap) -> Callable[[np.ndarray], np.ndarray]:
        """A test of which places get unmodulated light, or other light that no phase can steer."""
        noise = np.random.default_rng(1).random((len(self.steering.modulators), len(self.steering.site)))
        dark, flood = self.show("glare", np.stack([self._lit(0), self._lit(0) + 0.5]), noise)
        size = max(1, round(self.sides_um.max() / plane.pixel_um / self.binned.bin))
        light = maximum_filter(uniform_filter(flood - dark, size + 2), size + 2)

        def at(place_um: np.ndarray) -> np.ndarray:
            index = (plane.to_camera(place_um) - (self.binned.bin - 1) / 2) / self.binned.bin
            return map_coordinates(light, index.T, order=0, mode="nearest")

        usual = np.median(at(within_camera(plane, self.designed_um, self.shape, 1)))
        return lambda place_um: at(place_um) > GLARE * usual if usual > 0 else np.zeros(len(place_um), bool)


def _ring(count: int) -> np.ndarray:
    """Points at uneven angles and two radii, so that a grating's opposite order is never another's first."""
    angle, radius = 2.4 * np.arange(count) + 0.3, np.where(np.arange(count) % 3 == 2, 0.65, 1)
    return radius[:, None] * np.stack([np.sin(angle), np.cos(angle)], axis=1)


def within_camera(plane: PlaneMap, places_um: np.ndarray, shape: tuple[int, ...], margin: float) -> np.ndarray:
    """The places, shrunk along each axis and moved as little as brings them all a margin inside the camera."""
    middle_um = (places_um.min(axis=0) + places_um.max(axis=0)) / 2
    spread, unit_um = places_um - middle_um, max(np.abs(places_um).max(), plane.pixel_um)
    low, high = np.full(2, margin), np.subtract(shape, 1 + margin)
    # The unknowns: both scales, their minimum, and the move along each axis as the difference of two positive parts.
    moves = np.broadcast_to(unit_um * plane.linear.T, (len(spread), 2, 2))
    rows = np.concatenate([spread[:, None] * plane.linear.T, 0 * moves[..., :1], moves, -moves], axis=-1).reshape(-1, 7)
    fitted = places_um
    for _ in range(3):  # distortion is taken from the last answer
        fixed = plane.to_camera(fitted) - (fitted - middle_um) @ plane.linear
        limits = np.vstack([rows, -rows, [-1, 0, 1, 0, 0, 0, 0], [0, -1, 1, 0, 0, 0, 0]])
        bounds = np.concatenate([(high - fixed).ravel(), (fixed - low).ravel(), [0, 0]])
        best = optimize.linprog([-1, -1, -2, *[0.1] * 4], limits, bounds, bounds=[(0.01, 1)] * 3 + [(0, None)] * 4).x
        if best is None:
            raise OptisimError(f"a camera of {shape} pixels is too small for the detectors")
        fitted = middle_um + best[:2] * spread + unit_um * (best[3:5] - best[5:])
    return fitted


def _chosen(spots: _Spots, plane: PlaneMap) -> np.ndarray:
    """The designed places, fitted into the camera. Those in glare go to the widest gaps between the others."""
    places_um = within_camera(plane, spots.designed_um, spots.shape, 0.75 * spots.sides_um.max() / plane.pixel_um + 1)
    if len(places_um) > MOST_SEPARATE:
        return places_um
    in_glare, (y, x) = spots.glare(plane), np.linspace(places_um.min(axis=0), places_um.max(axis=0), 43).T
    free_um = np.stack(np.meshgrid(y, x), axis=-1).reshape(-1, 2)
    pixel, blinded = plane.to_camera(free_um), in_glare(places_um)
    lowest, highest = plane.to_camera(places_um).min(axis=0), plane.to_camera(places_um).max(axis=0)
    free_um = free_um[~in_glare(free_um) & ((lowest <= pixel) & (pixel <= highest)).all(axis=1)]
    for region in np.flatnonzero(blinded) if len(free_um) else ():
        room_um = np.linalg.norm(free_um[:, None] - places_um[~blinded], axis=-1).min(axis=1)
        if room_um.max() > 2 * spots.sides_um.max():
            # Of gaps about as wide, the one nearest the axis gets the most light.
            places_um[region] = free_um[np.argmax(room_um - 0.2 * np.linalg.norm(free_um, axis=1))]
            blinded[region] = False
    return places_um


def _regions(
    plane: PlaneMap, places_um: np.ndarray, sides_um: np.ndarray, shape: tuple[int, ...], *, snap: bool
) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
    """The regions' weights, places and sides. If they are few and may `snap`, each is a block of whole pixels."""
    if not snap or len(places_um) > MOST_SEPARATE:
        within = centred(points := int(np.ceil(2 * sides_um.max() / plane.pixel_um)) + 3, 1 / points)
        offsets = np.stack(np.meshgrid(within, within), axis=-1).reshape(-1, 2)
        weights = mean_over(plane.to_camera(places_um[:, None] + sides_um[:, None] * offsets), shape)
        return weights, places_um, np.hypot(sides_um, plane.pixel_um)
    axes = slice(None, None, 1 if abs(plane.linear[0, 0]) > abs(plane.linear[0, 1]) else -1)
    sizes = np.maximum(1, np.rint(sides_um[:, axes] / plane.pixel_um)).astype(int)
    corners = np.rint(plane.to_camera(places_um) - (sizes - 1) / 2)
    blocks = [corner + np.indices(size).reshape(2, -1).T for corner, size in zip(corners, sizes, strict=True)]
    weights = sparse.vstack([mean_over(block[None], shape) for block in blocks])
    return weights, plane.to_plane(corners + (sizes - 1) / 2), sizes[:, axes] * plane.pixel_um
