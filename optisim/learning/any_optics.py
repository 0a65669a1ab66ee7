"""A surrogate and a simulated rig for any `Optics`, both made from its own physics."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from optisim.hardware.camera import Camera
from optisim.hardware.protocol import Shapes
from optisim.hardware.record import Capture
from optisim.hardware.simulated import SimulatedRig, in_steps, sensed
from optisim.hardware.surrogate import Surrogate, piecewise_linear
from optisim.physics.numerics import matmul

KNOTS = 9
MOST_OUTPUTS_TO_MIX = 256
# (the optics' tables, inputs, controls) -> the ideal frames
Light = Callable[[PyTree, Array, Array], Array]


class FittedPhysics(Surrogate):
    """The device's own physics, with corrections that start at zero:

        frames = gain · light(input gain · curve(inputs), control gain · curve(controls)) + crosstalk + offset

    Each correction is multiplied by the size that it is expected to have, so that one learning rate suits them all.
    """

    def __init__(self, light: Light, tables: PyTree, shapes: Shapes) -> None:
        self.light, self.tables, self.shapes = light, tables, shapes

    def probes(self, rng: np.random.Generator, inputs: np.ndarray) -> np.ndarray:
        """Half are typical, and half light a random fifth of the inputs, which tells neighbours apart."""
        half = len(inputs) // 2
        scattered = (rng.random(inputs[:half].shape) < 0.2) * rng.uniform(0.3, 1, inputs[:half].shape)
        return np.concatenate([scattered * min(1, 8 * inputs.mean()), inputs[half:]])

    def __call__(self, z: PyTree, tables: PyTree, inputs: Array, controls: Array) -> Array:
        inputs = jnp.clip(inputs, 0, 1)
        shown = (inputs + inputs * (1 - inputs) * z["input_curve"]) * jnp.exp(0.1 * z["input_gain"])
        response = (controls + 0.5 * piecewise_linear(controls, z["curve"])) * jnp.exp(0.05 * z["control_gain"])
        light = self.light(tables["optics"], shown, response).reshape(len(inputs), -1) * tables["exposure"]
        light += matmul(light, 0.03 * z["crosstalk"]) if z["crosstalk"].size else 0
        frames = light * jnp.exp(z["exposure"] + 0.3 * z["gain"]) + (z["black"] + 0.1 * z["offset"]) * tables["level"]
        return frames.reshape(len(inputs), *self.shapes.output_shape)

    def penalty(self, z: PyTree) -> Array:
        parts = z["control_gain"], z["input_gain"], z["crosstalk"]
        return jnp.asarray(1e-3) * sum(jnp.abs(part).sum() / max(1, part.size) for part in parts)

    def start(self, key: PRNGKeyArray, camera: Camera, captures: list[Capture]) -> tuple[PyTree, PyTree]:
        outputs = math.prod(self.shapes.output_shape)
        mixed = outputs * (outputs <= MOST_OUTPUTS_TO_MIX)
        shapes = {"input_curve": (), "input_gain": self.shapes.input_shape, "control_gain": self.shapes.control_shape}
        shapes |= {"curve": (KNOTS,), "crosstalk": (mixed, mixed), "gain": (outputs,), "offset": (outputs,)}
        z = {name: jnp.zeros(shape) for name, shape in (shapes | {"exposure": (), "black": ()}).items()}
        ideal = jax.jit(self.light)
        light = np.ravel([ideal(self.tables, capture.inputs, capture.controls) for capture in captures])
        frames = np.ravel([capture.frames for capture in captures])
        exposure, black = np.polyfit(light / (np.abs(light).mean() + 1e-30), frames, 1)
        exposure = exposure if exposure > 0 else frames.std()  # a control that darkens is found by the curve
        tables = {"exposure": exposure / (np.abs(light).mean() + 1e-30), "level": frames.std()}
        z["black"] += black / (frames.std() + 1e-30)
        return z, {name: jnp.asarray(value, float) for name, value in tables.items()}

    def plan(self, tables: PyTree) -> PyTree:
        return tables | {"optics": self.tables}


class FaultyCopy(SimulatedRig):
    """The device's own physics behind a bent 8-bit drive, uneven gains, dead controls and a noisy 12-bit camera."""

    def __init__(self, light: Light, tables: PyTree, shapes: Shapes, seed: int, severity: float) -> None:
        super().__init__(shapes, seed)
        self.light, self.severity, rng = light, severity, np.random.default_rng(seed)
        lit = jax.jit(light)(tables, np.ones((1, *shapes.input_shape)), rng.uniform(0.5, 1, shapes.control_shape))
        faults: dict[str, Any] = {
            "input_gain": np.exp(0.05 * severity * rng.normal(size=shapes.input_shape)),
            "gain": np.exp(0.1 * severity * rng.normal(size=shapes.output_shape)) / (np.abs(lit).max() + 1e-30),
            "offset": 0.02 * severity * rng.random(shapes.output_shape),
            "alive": rng.random(shapes.control_shape) >= 0.01 * severity,
        }
        self.faults = jax.tree.map(jnp.asarray, faults) | {"optics": tables}

    def expected(self, faults: PyTree, inputs: Array, controls: Array) -> Array:
        drive = faults["alive"] * (in_steps(controls, 8) + 1e-4) ** (1 + 0.4 * self.severity)
        light = self.light(faults["optics"], faults["input_gain"] * inputs, drive)
        return jnp.clip(faults["gain"] * light + faults["offset"], 0, 1)

    def add_noise(self, rng: np.random.Generator, frames: np.ndarray) -> np.ndarray:
        return sensed(rng, frames, full_well=1e6, read_noise=30, bits=12)
