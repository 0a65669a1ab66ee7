"""The surrogate of a modulator between points: their diffraction, with a response curve and smooth phase errors."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from optisim.hardware.camera import Camera
from optisim.hardware.record import Capture
from optisim.hardware.surrogate import Surrogate, piecewise_linear
from optisim.physics.lightfield import crossing_weights
from optisim.physics.numerics import einsum, matmul, power
from optisim.physics.stack import moved, plan_stack, stack_field

KNOTS = 9
MAP_KNOTS = (3, 9)  # the flatness error is fitted on a coarse and a fine grid at once


class PointSurrogate(Surrogate):
    """Fits the phase response curve, a flatness map, and each detector's position, gain and black level."""

    frames_per_setting = 32

    def __init__(
        self,
        surfaces: int,
        source_um: np.ndarray,
        aperture_um: np.ndarray,
        detector_um: np.ndarray,
        wavelength_um: float,
    ) -> None:
        self.surfaces, self.detectors = surfaces, len(detector_um)
        self.stack = plan_stack(source_um, aperture_um, detector_um, wavelength_um)
        self.across = aperture_um[:, :2] / max(np.ptp(aperture_um[:, 0]), wavelength_um)

    def __call__(self, z: PyTree, tables: PyTree, inputs: Array, controls: Array) -> Array:
        phase = 2 * jnp.pi * controls + piecewise_linear(controls, z["curve"])
        for knots, (in_x, in_y) in zip(z["flatness"], tables["weights"], strict=True):
            phase += jnp.sum(einsum("ny,syx->snx", in_y, knots) * in_x, axis=-1)
        stack = moved(tables["stack"], None, 0.3 * z["detector_move"] * tables["stack"].wavelength_um)
        transfer = power(stack_field(stack, phase[:, None])).swapaxes(0, 1).reshape(inputs[0].size, -1)
        light = matmul(inputs.reshape(len(inputs), -1), transfer * tables["exposure"])
        return light * jnp.exp(0.3 * z["gain"]) + 0.01 * z["black"] * tables["level"]

    def start(self, key: PRNGKeyArray, camera: Camera, captures: list[Capture]) -> tuple[PyTree, PyTree]:
        z = {
            "curve": jnp.zeros(KNOTS),
            "flatness": [jnp.zeros((self.surfaces, n, n)) for n in MAP_KNOTS],
            "detector_move": jnp.zeros((self.detectors, 2)),
            **{name: jnp.zeros(self.surfaces * self.detectors) for name in ("gain", "black")},
        }
        level = jnp.asarray(np.mean([capture.frames for capture in captures]))
        predict, tables = jax.jit(self), self.plan({"level": level, "exposure": jnp.ones(())})
        nominal = np.mean([predict(z, tables, capture.inputs, capture.controls) for capture in captures])
        return z, {"level": level, "exposure": level / nominal}

    def plan(self, tables: PyTree) -> PyTree:
        weights = [crossing_weights(self.across.T * (n - 1), n) for n in MAP_KNOTS]
        return tables | {"stack": self.stack, "weights": weights}
