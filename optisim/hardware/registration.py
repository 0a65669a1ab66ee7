"""Finding where a bench's plane lies on a whole camera, from spots of light whose places in the plane are known."""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from jaxtyping import Float
from scipy.ndimage import gaussian_filter

from optisim.errors import OptisimError

# Spots are looked for in frames that are binned to about this many pixels a side.
SEARCH_PIXELS = 256
# A spot must stand this many standard deviations of the noise above the rest.
LEAST_SIGNAL = 8.0
FEWEST_SPOTS, FEWEST_FOR_DISTORTION = 4, 14


class Binned:
    """Shrinks a camera's frames for a search. Places are still given as (row, column) of the whole frame."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.bin = max(1, round(math.sqrt(shape[0] * shape[1]) / SEARCH_PIXELS))
        self.shape = shape[0] // self.bin, shape[1] // self.bin
        self.place = np.moveaxis(np.indices(self.shape), 0, -1) * self.bin + (self.bin - 1) / 2

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """Means over blocks of (frames, rows, columns), and over any colours."""
        (rows, columns), size = self.shape, self.bin
        blocks = frames[:, : rows * size, : columns * size].reshape(len(frames), rows, size, columns, size, -1)
        return blocks.mean(axis=(2, 4, 5))

    def spot(
        self, frame: np.ndarray, radius_pixels: float, near: np.ndarray | None = None, least: float = LEAST_SIGNAL
    ) -> np.ndarray:
        """The centre of the brightest spot of about this radius, anywhere or `near` a place. NaN if there is none."""
        radius = max(radius_pixels, 1.2 * self.bin)
        smooth = gaussian_filter(frame, radius / self.bin, mode="constant")
        noise = 1.48 * np.median(np.abs(smooth - np.median(smooth)))
        allowed = smooth if near is None else smooth * (np.linalg.norm(self.place - near, axis=-1) < 3 * radius)
        if not allowed.max() - np.median(smooth) > least * noise:
            return np.full(2, np.nan)
        centre, light = self.place[np.unravel_index(allowed.argmax(), self.shape)], np.maximum(frame, 0)
        for _ in range(8):  # mean shift, to a fraction of a pixel
            weight = light * np.exp(-0.5 * np.sum((self.place - centre) ** 2, axis=-1) / (1.3 * radius) ** 2)
            centre = np.tensordot(weight, self.place) / weight.sum()
        return centre


def _terms(places: np.ndarray) -> np.ndarray:
    y, x = np.moveaxis(places, -1, 0)
    return np.stack([1 + 0 * y, y, x, y * y, y * x, x * x, y * (y * y + x * x), x * (y * y + x * x)], axis=-1)


@dataclass(frozen=True, eq=False)
class PlaneMap:
    """From (y, x) in a plane, in µm, to (row, column) on a camera: affine, with keystone and radial distortion.

    Attributes:
      coefficients: of 1, y, x, y², yx, x², y·r² and x·r², with lengths in units of `unit_um`.
    """

    coefficients: Float[np.ndarray, "8 2"]
    unit_um: float

    @property
    def linear(self) -> Float[np.ndarray, "2 2"]:
        """Pixels for each µm on the axis, to multiply a row vector."""
        return self.coefficients[1:3] / self.unit_um

    @property
    def pixel_um(self) -> float:
        """The side of a camera pixel in the plane."""
        return float(abs(np.linalg.det(self.linear)) ** -0.5)

    def to_camera(self, place_um: np.ndarray) -> np.ndarray:
        return _terms(np.asarray(place_um) / self.unit_um) @ self.coefficients

    def to_plane(self, pixel: np.ndarray) -> np.ndarray:
        place_um, inverse = np.zeros(np.shape(pixel)), np.linalg.inv(self.linear)
        for _ in range(12):
            place_um = place_um + (pixel - self.to_camera(place_um)) @ inverse
        return place_um

    def centred_on(self, pixel: np.ndarray) -> "PlaneMap":
        return PlaneMap(np.vstack([pixel, self.coefficients[1:]]), self.unit_um)

    def figures(self, shape: tuple[int, ...], stated_pixel_um: float) -> dict[str, float | bool]:
        """The camera's pose: where the axis meets it, from its middle, and its turn, mirroring and scale."""
        (down, right), mirrored = self.coefficients[0] - np.subtract(shape[:2], 1) / 2, np.linalg.det(self.linear) < 0
        (a, b), (c, d) = self.linear * [1, -1 if mirrored else 1]
        scale = {"scale": float(stated_pixel_um / self.pixel_um)} if stated_pixel_um else {}
        pose = {"offset_rows": float(down), "offset_columns": float(right), "turn_rad": math.atan2(c - b, a + d)}
        return pose | {"mirrored": bool(mirrored), "found_pixel_um": self.pixel_um} | scale


def fit_map(place_um: np.ndarray, pixel: np.ndarray, tolerance_pixels: float, remedy: str) -> PlaneMap:
    """The map that most spots agree on, within a tolerance. Lost spots are NaN, and stray ones are passed over."""
    unit_um, seen = float(np.abs(place_um).max()), np.isfinite(pixel).all(axis=1)
    terms, pixel = _terms(place_um[seen] / unit_um), pixel[seen]
    agree = np.zeros(len(pixel), bool)
    for three in map(list, combinations(range(len(pixel)), 3)):
        if abs(np.linalg.det(terms[three, :3])) > 0.02:
            affine = np.linalg.solve(terms[three, :3], pixel[three])
            wide, narrow = np.linalg.svd(affine[1:], compute_uv=False)
            close = np.linalg.norm(terms[:, :3] @ affine - pixel, axis=1) < tolerance_pixels
            if narrow > max(wide / 2, 2 * tolerance_pixels) and close.sum() > agree.sum():
                agree = close
    if agree.sum() < FEWEST_SPOTS:
        raise OptisimError(
            f"the camera could not be registered: of {len(seen)} spots of light, {seen.sum()} were seen and "
            f"{agree.sum()} fit together. {remedy}"
        )
    # Distortion is drawn towards zero, and left out unless there are spots enough to measure it.
    prior = np.diag([0, 0, 0, *[0.1 if agree.sum() >= FEWEST_FOR_DISTORTION else 1e6] * 5])
    weight = agree.astype(float)
    for _ in range(4):
        rows, wanted = (
            np.vstack([weight[:, None] * terms, prior]),
            np.vstack([weight[:, None] * pixel, 0 * prior[:, :2]]),
        )
        coefficients = np.linalg.lstsq(rows, wanted)[0]
        miss = np.linalg.norm(terms @ coefficients - pixel, axis=1)
        weight = (miss < tolerance_pixels) / np.sqrt(1 + (miss / (2 * np.median(miss[agree]) + 1e-9)) ** 2)
    return PlaneMap(coefficients, unit_um)
