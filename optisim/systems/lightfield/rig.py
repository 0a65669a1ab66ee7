"""A simulated light-field rig with misalignment, uneven gains and camera noise.

Rays are traced in three dimensions here, by code that no surrogate uses. The panels' tilt, their viewing angle, the
ghost reflection, the sensor's smear, the flicker and the drive's steps have no term in any surrogate's physics.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from scipy.ndimage import gaussian_filter1d, map_coordinates
from scipy.spatial.transform import Rotation

from optisim.hardware.protocol import Shapes
from optisim.hardware.simulated import CameraPose, SimulatedRig, in_steps, rng_for, sensed
from optisim.layers.lightfield import each_colour
from optisim.physics.lightfield import Bench, plan_loose, rays_to_matrix
from optisim.physics.numerics import einsum, matmul

# Full scale is a quarter of the light that arrives with every source on and every cell open.
EXPOSURE = 4.0
# A panel is looked up on a grid of so many points to a cell, and a pixel is sampled at so many along a side.
FINE, ACROSS_PIXEL = 16, 12


class LightFieldRig(SimulatedRig):
    """Panels, or loose neurons if `neuron_um` is given. Severity 1 is mild, and 3 is harsh."""

    def __init__(
        self, bench: Bench, shapes: Shapes, neuron_um: np.ndarray | None = None, *, seed: int = 0, severity: float = 1.0
    ) -> None:
        super().__init__(shapes, seed)
        self.bench, self.severity, self.loose = bench, severity, neuron_um is not None
        self.colours = shapes.input_shape[2] if len(shapes.input_shape) == 3 else 1
        rng, side = np.random.default_rng(seed), bench.side

        def spread(size: float, shape: tuple[int, ...] = ()) -> np.ndarray:
            return np.asarray(severity * size * rng.normal(size=shape))

        row, column = np.divmod(np.arange(side**2), side)
        source = (np.c_[column - (side - 1) / 2, row - (side - 1) / 2, 0 * row] * bench.pitch_um).astype("f4")
        direction = source + np.array([0, 0, bench.depth_um], "f4") - source[:, None]
        sines = direction[..., :2] / np.sqrt(np.einsum("sdk,sdk->sd", direction, direction))[..., None]
        sin_squared = sines[..., 0] ** 2 + sines[..., 1] ** 2
        lambertian = self._falloff()[np.abs(row[:, None] - row), np.abs(column[:, None] - column)]
        lambertian /= lambertian.sum(axis=0).max()
        faults = {
            "light": EXPOSURE * lambertian * (1 - sin_squared) ** (0.5 * severity),  # narrower than Lambertian
            "leak": 0.002 + 0.04 * severity * sin_squared,
            "skew": 0.1 * severity * sines[..., 1],  # mid greys are lighter from above and darker from below
            "source_gain": np.exp(spread(0.04, shapes.input_shape)),
            "source_gamma": np.asarray(1 + 0.1 * severity),
            "cell_gamma": np.exp(spread(0.08) + spread(0.05, shapes.control_shape)),
            "cell_offset": spread(0.015, shapes.control_shape),
            "cell_gain": 1 - np.minimum(np.abs(spread(0.04, shapes.control_shape)), 0.9),
            "dead": rng.random(shapes.control_shape) < 0.01 * severity,
            "stuck_at": rng.integers(0, 2, shapes.control_shape).astype(float),
            "blur": gaussian_filter1d(np.eye(side), 0.15 + 0.2 * severity, mode="constant"),
            "pixel_gain": np.exp(spread(0.03, shapes.output_shape)),
        }
        if neuron_um is None:
            depths = np.arange(1, shapes.control_shape[0] + 1) / (shapes.control_shape[0] + 1)
            faults["crossing"] = np.stack([self._crossings(rng, t, source, direction) for t in depths])
            faults["footprint"] = np.stack(list(map(self._footprints, depths)))
        else:
            centre = np.array([0, 0, bench.depth_um / 2])
            turn, shift = self._pose(rng)
            jitter = spread(0.1 * bench.pitch_um, neuron_um.shape)
            faults["neurons"] = plan_loose(bench, turn.apply(neuron_um - centre) + centre + shift + jitter)  # type: ignore[assignment]
        self.faults = {name: value if name == "neurons" else jnp.asarray(value) for name, value in faults.items()}

    @property
    def _within_pixel(self) -> np.ndarray:
        return (np.arange(ACROSS_PIXEL) + 0.5) / ACROSS_PIXEL - 0.5

    def _falloff(self) -> np.ndarray:
        """The mean of cos⁴θ inside the cone, between pixels that are so many rows and columns apart."""
        bench, aside = self.bench, np.subtract.outer(self._within_pixel[1::3], self._within_pixel).ravel()
        tangent = np.add.outer(np.arange(bench.side), bench.pixel_fill * aside) * bench.pitch_um / bench.depth_um
        cos_squared = 1 / (1 + np.add.outer(tangent**2, tangent**2))
        return np.mean(cos_squared**2 * (cos_squared >= np.cos(bench.field_of_view_rad / 2) ** 2), axis=(1, 3))

    def _footprints(self, depth: float) -> np.ndarray:
        """For each fine point along a panel, the share of a bundle of rays around it that goes through each cell."""
        fill, within, side = self.bench.pixel_fill, self._within_pixel, self.bench.side
        aside = fill * np.add.outer((1 - depth) * within, depth * within).ravel() if fill else within
        cell = np.floor(np.add.outer((np.arange(FINE * (side + 2)) + 0.5) / FINE - 1, aside))
        return np.mean(cell[..., None] == np.arange(side), axis=1)  # outside its cells, a panel is an opaque frame

    def _pose(self, rng: np.random.Generator) -> tuple[Rotation, np.ndarray]:
        """A tilt, a turn about the axis, and a shift of `severity` cells sideways with an axial error."""
        heading = rng.uniform(0, 2 * np.pi)
        shift = np.array([np.cos(heading), np.sin(heading), 0.15 * rng.uniform(-1, 1)])
        angles = self.severity * np.radians([0.4, 0.4, 0.8]) * rng.uniform(-1, 1, 3)
        return Rotation.from_rotvec(angles), self.severity * self.bench.pitch_um * shift

    def _crossings(
        self, rng: np.random.Generator, depth: float, source: np.ndarray, direction: np.ndarray
    ) -> np.ndarray:
        """The fine point, in row-major order, at which each central ray meets a misplaced panel."""
        (turn, shift), points = self._pose(rng), FINE * (self.bench.side + 2)
        axes = turn.as_matrix().astype("f4")
        start, heading = (source - shift - [0, 0, depth * self.bench.depth_um]).astype("f4") @ axes, direction @ axes
        along = start[:, None, 2] / heading[..., 2]
        x, y = (start[:, None, k] - along * heading[..., k] for k in (0, 1))
        row, column = (
            np.clip(at * FINE / self.bench.pitch_um + points / 2, 0, points - 1).astype(np.int32) for at in (y, x)
        )
        return row * points + column

    def expected(self, faults: PyTree, inputs: Array, controls: Array) -> Array:
        drive = jnp.clip(in_steps(controls, 8) + faults["cell_offset"], 1e-4, 1) ** faults["cell_gamma"]
        cells = faults["cell_gain"] * jnp.sin(jnp.pi / 2 * jnp.where(faults["dead"], faults["stuck_at"], drive)) ** 2
        shown = faults["source_gain"] * (in_steps(inputs, 8) + 1e-4) ** faults["source_gamma"]

        def shine(colour: int, shown: Array, cells: Array) -> Array:
            transfer = faults["light"]
            if self.loose:
                transfer *= rays_to_matrix(faults["neurons"].product(0.01 + 0.99 * cells))
            else:
                for panel, crossing, shares in zip(cells, faults["crossing"], faults["footprint"], strict=True):
                    passed = matmul(shares, matmul(panel, shares.T)).ravel()[crossing]
                    passed += faults["skew"] * passed * (1 - passed)
                    transfer *= faults["leak"] + (1 - faults["leak"]) * passed
            light = matmul(shown.reshape(len(shown), -1), transfer).reshape(shown.shape)
            return einsum("yh,bhw,xw->byx", faults["blur"], light, faults["blur"])

        light = each_colour(shine, self.colours, shown, cells)
        stray = 0.01 * self.severity * (jnp.roll(light[:, ::-1], 3, axis=2) + light.mean(axis=1, keepdims=True))
        return jnp.minimum(faults["pixel_gain"] * (light + stray) + 0.002, 1) ** self._camera_gamma

    @property
    def _camera_gamma(self) -> float:
        return 1 / (1 + 0.05 * self.severity)

    def add_noise(self, rng: np.random.Generator, frames: np.ndarray) -> np.ndarray:
        flicker = 1 + 0.002 * self.severity * rng.standard_normal((len(frames),) + (1,) * (frames.ndim - 1))
        light = flicker * frames ** (1 / self._camera_gamma)
        return sensed(rng, light, full_well=20_000, read_noise=8, bits=12) ** self._camera_gamma


class WatchedScreen:
    """A simulated rig whose screen fills only a part of a larger camera, which is askew."""

    def __init__(self, rig: LightFieldRig, pixel_um: float) -> None:
        bench, self.rig, self.input_shape, self.control_shape = rig.bench, rig, rig.input_shape, rig.control_shape
        pose = CameraPose(np.full(2, bench.width_um / 2), pixel_um, rig.seed, rig.severity)
        self.output_shape = *pose.shape, *rig.output_shape[2:]
        self.cell = np.moveaxis(pose.place_um() / bench.pitch_um + (bench.side - 1) / 2, -1, 0)
        self.on_screen = (np.abs(self.cell - (bench.side - 1) / 2) < bench.side / 2).all(axis=0)

    def capture(self, inputs: np.ndarray, controls: np.ndarray) -> np.ndarray:
        screens = np.moveaxis(self.rig.noiseless(inputs, controls).reshape(*inputs.shape[:3], -1), -1, 1)
        seen = [[map_coordinates(plane, self.cell, order=1, mode="nearest") for plane in own] for own in screens]
        frames = np.moveaxis(np.array(seen) * self.on_screen, 1, -1).reshape(len(inputs), *self.output_shape)
        return self.rig.add_noise(rng_for(self.rig.seed, inputs, controls), frames)
