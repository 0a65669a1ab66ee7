"""A simulated light-field rig with misalignment, uneven gains and camera noise.

Rays are traced in three dimensions here, and none of this code is used by a surrogate. The panels' tilt, the
ghost reflection, the flicker and the drive's steps have no term in any surrogate.
"""

import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, PyTree
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from optisim.hardware.protocol import Shapes
from optisim.hardware.simulated import SimulatedRig, in_steps, sensed
from optisim.layers.lightfield import each_colour
from optisim.physics.grids import grid_points
from optisim.physics.lightfield import Bench, plan_loose, rays_to_matrix
from optisim.physics.numerics import einsum, matmul
from optisim.physics.ray_bundles import as_interpolated

# Full scale is a quarter of the light that arrives with every source on and every cell open.
EXPOSURE = 4.0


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

        source = grid_points((side, side), bench.pitch_um)
        detector = grid_points((side, side), bench.pitch_um, bench.depth_um)
        direction = detector - source[:, None]
        sin_squared = 1 - direction[..., 2] ** 2 / np.sum(direction**2, axis=-1)
        lambertian = np.asarray(rays_to_matrix(jnp.asarray(bench.ray_gain())))
        faults = {
            "light": EXPOSURE * lambertian * (1 - sin_squared) ** (0.5 * severity),  # narrower than Lambertian
            "leak": 0.002 + 0.04 * severity * sin_squared,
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
            depths = bench.panel_depths(shapes.control_shape[0])
            faults["crossing"] = np.stack([self._crossings(rng, t, source, direction) for t in depths])
        else:
            centre = np.array([0, 0, bench.depth_um / 2])
            turn, shift = self._pose(rng)
            jitter = spread(0.1 * bench.pitch_um, neuron_um.shape)
            faults["neurons"] = plan_loose(bench, turn.apply(neuron_um - centre) + centre + shift + jitter)  # type: ignore[assignment]
        self.faults = {name: value if name == "neurons" else jnp.asarray(value) for name, value in faults.items()}

    def _pose(self, rng: np.random.Generator) -> tuple[Rotation, np.ndarray]:
        """A tilt, a turn about the axis, and a shift of `severity` cells sideways with an axial error."""
        heading = rng.uniform(0, 2 * np.pi)
        shift = np.array([np.cos(heading), np.sin(heading), 0.15 * rng.uniform(-1, 1)])
        angles = self.severity * np.radians([0.4, 0.4, 0.8]) * rng.uniform(-1, 1, 3)
        return Rotation.from_rotvec(angles), self.severity * self.bench.pitch_um * shift

    def _crossings(
        self, rng: np.random.Generator, depth: float, source: np.ndarray, direction: np.ndarray
    ) -> np.ndarray:
        """The row and column at which to interpolate a misplaced panel, for its mean over each bundle of rays."""
        turn, shift = self._pose(rng)
        axes = turn.as_matrix()
        start, heading = (source - shift - [0, 0, depth * self.bench.depth_um]) @ axes, direction @ axes
        hit = start[:, None, :2] - (start[:, None, 2] / heading[..., 2])[..., None] * heading[..., :2]
        index = np.moveaxis(hit[..., ::-1], -1, 0) / self.bench.pitch_um + (self.bench.side - 1) / 2
        return as_interpolated(index, depth, self.bench.pixel_fill)

    def expected(self, faults: PyTree, inputs: Array, controls: Array) -> Array:
        drive = jnp.clip(in_steps(controls, 8) + faults["cell_offset"], 1e-4, 1) ** faults["cell_gamma"]
        cells = faults["cell_gain"] * jnp.sin(jnp.pi / 2 * jnp.where(faults["dead"], faults["stuck_at"], drive)) ** 2
        shown = faults["source_gain"] * (in_steps(inputs, 8) + 1e-4) ** faults["source_gamma"]

        def shine(colour: int, shown: Array, cells: Array) -> Array:
            transfer = faults["light"]
            if self.loose:
                transfer *= rays_to_matrix(faults["neurons"].product(0.01 + 0.99 * cells))
            else:
                for panel, crossing in zip(cells, faults["crossing"], strict=True):
                    # Outside its cells, a panel is an opaque frame.
                    passed = map_coordinates(panel, list(crossing), order=1, mode="constant")
                    transfer *= faults["leak"] + (1 - faults["leak"]) * passed
            light = matmul(shown.reshape(len(shown), -1), transfer).reshape(shown.shape)
            return einsum("yh,bhw,xw->byx", faults["blur"], light, faults["blur"])

        light = each_colour(shine, self.colours, shown, cells)
        ghost = 0.01 * self.severity * jnp.roll(light[:, ::-1], 3, axis=2)
        return jnp.minimum(faults["pixel_gain"] * (light + ghost) + 0.002, 1) ** self._camera_gamma

    @property
    def _camera_gamma(self) -> float:
        return 1 / (1 + 0.05 * self.severity)

    def add_noise(self, rng: np.random.Generator, frames: np.ndarray) -> np.ndarray:
        flicker = 1 + 0.002 * self.severity * rng.standard_normal((len(frames),) + (1,) * (frames.ndim - 1))
        light = flicker * frames ** (1 / self._camera_gamma)
        return sensed(rng, light, full_well=20_000, read_noise=8, bits=12) ** self._camera_gamma
