"""The physics-shaped surrogate of a light-field rig: the nominal optics, with corrections that start at zero.

Each correction is multiplied by the size that it is expected to have, so one Adam rate suits them all.
"""

from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from optisim.hardware.camera import Camera
from optisim.hardware.record import Capture
from optisim.hardware.surrogate import Surrogate, ceiling_of, piecewise_linear, sensor_frames
from optisim.layers.lightfield import each_colour
from optisim.physics.grids import centred
from optisim.physics.lightfield import Bench, crossing_weights, rays_to_matrix, sample_panel
from optisim.physics.numerics import matmul
from optisim.systems.lightfield.surrogates.alignment import ORIENTATIONS, Mounting, bad_pixels, fine_detail, oriented

KNOTS = 9
ANGLE_KNOTS = 17
STRAY_PATTERNS = 4


class LightFieldSurrogate(Surrogate):
    """Sources, angular falloff and camera. A subclass says what the neurons between them do.

    Colours have their own `z`, and share the tables.
    """

    learning_rate = 0.09
    caution = 0.6
    warm_up_share = 0.25
    frames_per_setting = 4
    any_brightness = True

    def __init__(self, bench: Bench, colours: int, captures: int) -> None:
        self.bench, self.colours, self.captures = bench, colours, captures

    @abstractmethod
    def neuron_shapes(self) -> dict[str, tuple[int, ...]]: ...

    @abstractmethod
    def planes(self, z: PyTree, mounting: Mounting, controls: Array) -> Array:
        """What the neurons do, as maps on planes across the beam."""

    @abstractmethod
    def along_rays(self, z: PyTree, planes: Array) -> Array: ...

    @abstractmethod
    def locate(self, commanded: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
        """The shift, and any panels' orientations, that best align the controls' perturbations with those seen."""

    def plan(self, tables: PyTree) -> PyTree:
        return tables | {"mounting": Mounting(*tables["mounting"])}

    def __call__(self, z: PyTree, tables: PyTree, inputs: Array, controls: Array) -> Array:
        def shine(colour: int, inputs: Array, controls: Array) -> Array:
            frames = self._frames(z[colour], tables, inputs, self.planes(z[colour], tables["mounting"], controls))
            return oriented(frames, tables["mounting"].camera)

        return each_colour(shine, self.colours, inputs, controls) * tables["live"] + tables["hot"]

    def _frames(self, z: PyTree, tables: PyTree, inputs: Array, planes: Array) -> Array:
        side = self.bench.side
        level = inputs + sum(
            0.3 * bend * inputs * (1 - inputs) * shape
            for bend, shape in zip(z["source_curve"], (3, 2 * inputs - 1), strict=True)
        )
        shown = (level * jnp.exp(0.1 * z["source_gain"]) + 0.01 * z["source_black"]).reshape(len(inputs), -1)

        smooth = crossing_weights(np.linspace(-1, 1, 2 * side - 1) * (ANGLE_KNOTS - 1) / 2, ANGLE_KNOTS)
        by_angle = tables["by_angle"] + 0.5 * sample_panel(z["angle_coarse"], smooth, smooth) + 0.2 * z["angle_fine"]
        gain = sample_panel(by_angle, tables["angle_of_pair"], tables["angle_of_pair"])
        light = matmul(shown, rays_to_matrix(gain * self.along_rays(z, planes))) * tables["exposure"]
        stray = matmul(matmul(shown, (tables["stray"] + z["stray_from"]) / side**2), 0.1 * z["stray_to"])
        light = (light * jnp.exp(z["gain"]) + stray * tables["peak"]).reshape(inputs.shape)

        # A small displacement of each pixel, to first order, covers a turned camera and its lens's distortion.
        coarse = crossing_weights(np.linspace(-2, 2, side), 5)
        for axis, (flow, blur) in enumerate(zip(z["flow"], z["blur"], strict=True), start=1):
            padded = jnp.pad(light, [(2 * (i == axis),) * 2 for i in range(3)])
            taps = [jax.lax.slice_in_dim(padded, k, k + side, axis=axis) for k in range(5)]
            light += 0.15 * sample_panel(flow, coarse, coarse) * (taps[3] - taps[1])
            light += 0.1 * sum(blur[k] * (taps[k] - taps[2]) for k in (0, 1, 3, 4))

        signal = light * jnp.exp(0.1 * z["pixel_gain"]) / tables["peak"]
        return sensor_frames(z, tables, signal, 0.01 * z["black"] + 0.003 * z["pixel_black"])

    def penalty(self, z: PyTree) -> Array:
        fine = ("source_gain", "pixel_black", "angle_fine", "cell_offset", "cell_gain", "cell_floor")
        return 2e-4 * jnp.array([jnp.abs(colour[name]).mean() for colour in z for name in fine]).sum()

    def start(self, key: PRNGKeyArray, camera: Camera, captures: list[Capture]) -> tuple[PyTree, PyTree]:
        side, plane = self.bench.side, (self.bench.side,) * 2
        shapes = {
            **{"source_curve": (2,), "source_gain": plane, "source_black": (), "gain": ()},
            **{"angle_coarse": (ANGLE_KNOTS,) * 2, "angle_fine": (2 * side - 1,) * 2},
            **{"stray_from": (side**2, STRAY_PATTERNS), "stray_to": (STRAY_PATTERNS, side**2)},
            **{"flow": (2, 5, 5), "blur": (2, 5), "pixel_gain": plane, "pixel_black": plane},
            **{"camera_gamma": (), "camera_toe": (), "black": (), "curve": (KNOTS,), **self.neuron_shapes()},
        }
        z = {name: np.zeros(shape, jnp.result_type(float)) for name, shape in shapes.items()}
        source, detector = self.bench.pairs()
        frames = np.stack([capture.frames for capture in captures])
        peak, offsets = frames.max(), centred(2 * side - 1)
        tables: dict[str, Any] = {
            "by_angle": self.bench.gain(offsets[:, None], offsets),
            "angle_of_pair": (detector - source)[:, None] == offsets,
            "stray": np.random.default_rng(0).uniform(0, 2, shapes["stray_from"]),
            "exposure": 1.0,
            "peak": peak,
            "ceiling": 1e30,
        }
        tables["live"], tables["hot"] = bad_pixels(frames.reshape(-1, *frames.shape[2:]))
        ceiling = ceiling_of(frames * tables["live"])
        captures = [capture._replace(frames=capture.frames - tables["hot"]) for capture in captures]
        grey = [Capture(*(part if self.colours == 1 else part[..., 1] for part in capture)) for capture in captures]
        z, tables = self._align(z, jax.tree.map(lambda table: np.asarray(table, z["gain"].dtype), tables), grey)
        return jax.device_put([z] * self.colours), tables | {"ceiling": ceiling}

    def _align(self, z: PyTree, tables: PyTree, captures: list[Capture]) -> tuple[PyTree, PyTree]:
        """Find the exposure, the camera's orientation and the neurons' shift, which gradient descent would miss."""
        to_planes = jax.jit(self.planes)
        planes = np.stack([to_planes(z, Mounting(), capture.controls) for capture in captures])
        typical, frames = planes.mean(axis=0), np.stack([capture.frames for capture in captures])
        predict = jax.jit(self._frames)
        nominal = np.stack([predict(z, tables, capture.inputs, typical) for capture in captures])

        def varying(stack: np.ndarray) -> np.ndarray:
            relative = stack / np.maximum(stack.mean(axis=(2, 3), keepdims=True), 1e-9)
            return relative - relative.mean(axis=(0, 1))

        predicted, captured = varying(nominal), varying(frames)
        orientation = max(ORIENTATIONS, key=lambda o: np.vdot(oriented(predicted, o), captured))
        tables = tables | {"exposure": np.asarray(frames.mean() / nominal.mean())}

        @jax.jit
        def back_projected(inputs: Array, frames: Array, tables: PyTree) -> Array:
            expected, pull_back = jax.vjp(
                lambda planes: oriented(self._frames(z, tables, inputs, planes), orientation), typical
            )
            level = expected.mean(axis=(1, 2), keepdims=True) + 1e-3 * tables["peak"]
            return pull_back((frames - expected) / level**2)[0]

        seen = np.stack([back_projected(capture.inputs, capture.frames, tables) for capture in captures])
        shift, panels = self.locate(fine_detail(planes), fine_detail(seen))
        return z | {"shift": shift.astype(z["shift"].dtype)}, tables | {"mounting": (orientation, panels)}

    def cells(self, z: PyTree, controls: Array, curve: Array) -> Array:
        """Each cell's transmission. Gain and floor together can describe a dead cell."""
        drive = jnp.clip(controls + 0.1 * z["cell_offset"], 0, 1)
        response = jnp.sin(jnp.pi / 2 * drive) ** 2 + 0.3 * piecewise_linear(drive, curve)
        return response * (1 + 0.3 * z["cell_gain"]) + 0.2 * z["cell_floor"]
