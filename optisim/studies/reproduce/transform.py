"""An arbitrary intensity transform from layers of phases, after Rahman et al. (Light: Science & Applications, 2023)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from optisim.learning.checkpoint import Checkpoints
from optisim.learning.loop import Problem, Step, Training
from optisim.physics.freespace import FreeSpace
from optisim.physics.grids import grid_points
from optisim.physics.real_light import LightPlan, plan_light, transfer_matrix
from optisim.physics.regions import pixels
from optisim.physics.spectrum import lines
from optisim.studies.reproduce import independent

WAVELENGTH_UM, PITCH_UM, APERTURE_UM, LAYERS, PORTS = 0.532, 20.0, 2.0, 4, 8
SIDES = (16, 23, 32, 45, 64)
STEPS_PER_EPOCH = 100
TRAINING = Training(epochs=20, batch_size=1, learning_rate=0.2)


def bench(side: int) -> FreeSpace:
    """Layers of side² phases between planes of gapless pixels, each about as wide as a speckle.

    The apertures are narrow, so that each lights all of the next layer evenly. The gaps are the longest across which
    the next layer still tells neighbouring apertures apart.
    """
    gap_um, plane = side * PITCH_UM**2 / WAVELENGTH_UM, pixels((PORTS, PORTS), PITCH_UM)
    return FreeSpace(plane, (side, side), PITCH_UM, APERTURE_UM, plane, (gap_um,) * (LAYERS + 1))


def error(transfer: Any, target: np.ndarray) -> float:
    """The mean squared difference from the target, after the one gain that suits best."""
    transfer = np.float64(transfer) / np.max(transfer)
    return float(np.mean((transfer * np.sum(transfer * target) / np.sum(transfer**2) - target) ** 2))


def trained_phases(
    space: FreeSpace, target: np.ndarray, training: Training, checkpoints: Checkpoints, samples: int = 1
) -> Array:
    """Phases for which the bench's transfer matrix is proportional to the target."""

    def loss(params: Any, plan: LightPlan, _: Any, step: Step) -> tuple[Array, float]:
        # The product of two independent draws' errors has the true squared error as its mean.
        masks = jnp.exp(1j * params["phase_rad"])
        drawn = jnp.stack([transfer_matrix(plan, masks, key)[0] for key in jax.random.split(step.key)])
        drawn /= jax.lax.stop_gradient(drawn.mean())
        first, second = drawn * target.mean() / drawn.mean() - target
        return jnp.mean(first * second), np.nan

    start = {
        "phase_rad": jax.random.uniform(jax.random.key(training.seed), (1, LAYERS, *space.shape), maxval=2 * np.pi)
    }
    plan, steps = plan_light(space, lines(WAVELENGTH_UM), samples=samples), np.zeros(STEPS_PER_EPOCH)
    problem = Problem(loss, start, steps, training, lambda _: {}, plan, stage=f"side-{space.shape[0]}")
    return problem.solve(checkpoints)["phase_rad"]


def matrices(space: FreeSpace, phase_rad: Array) -> tuple[Any, np.ndarray]:
    """The bench's transfer matrix by optisim's test, and by the independent sum."""
    gap_um = space.gaps_um[0]
    design = {
        "source_um": grid_points((PORTS, PORTS), PITCH_UM, -gap_um),
        "aperture_um": grid_points(space.shape, PITCH_UM),
        "detector_um": grid_points((PORTS, PORTS), PITCH_UM, gap_um),
        "phase_rad": np.float64(phase_rad),
        "surface_shape": space.shape,
        "wavelength_um": WAVELENGTH_UM,
        "layer_spacing_um": gap_um,
        "point_apertures": False,
        "aperture_width_um": APERTURE_UM,
        **dict.fromkeys(("pitch_um", "source_width_um", "detector_width_um"), PITCH_UM),
    }
    own = jax.jit(transfer_matrix)(plan_light(space, lines(WAVELENGTH_UM)), jnp.exp(1j * phase_rad))[0]
    return own, independent.transfer_matrix({name: np.asarray(value) for name, value in design.items()})
