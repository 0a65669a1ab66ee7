"""The simulator with the imperfections that tolerances sweep and that training can be made to meet."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from optisim.experiments.light_budget import PHOTONS
from optisim.experiments.lightfield.config import LightFieldConfig
from optisim.experiments.recipe import Errors, Imperfection
from optisim.layers.device import Device, LinearDevice
from optisim.physics import lightfield
from optisim.physics.numerics import is_on, rounded, salted, stuck


def imperfections(config: LightFieldConfig) -> dict[str, Imperfection]:
    shifts = Imperfection([config.bench.pitch_um * cells for cells in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)])
    return {
        **({"misalignment_um": shifts} if config.panels else {}),
        "stuck_fraction": Imperfection((0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1)),
        "drive_bits": Imperfection((8, 6, 5, 4, 3, 2, 1), random=False),
        "photons": PHOTONS,
    }


def imperfect_device(
    config: LightFieldConfig, array: lightfield.NeuronArray, images: Array, key: PRNGKeyArray, errors: Errors
) -> Device:
    """One draw of the device, for one batch of images. Every layer passes through the same one."""
    placing, sticking, counting = jax.random.split(key, 3)
    if isinstance(array, lightfield.Panels) and is_on(errors["misalignment_um"]):
        angle = jax.random.uniform(placing, (config.panels,), maxval=2 * jnp.pi)
        shift_um = errors["misalignment_um"] * jnp.stack([jnp.cos(angle), jnp.sin(angle)], axis=1)
        array = lightfield.shifted_panels(array, config.bench, shift_um)

    def transfer(controls: Array) -> Array:
        if is_on(errors["drive_bits"]):
            controls = rounded(controls, 1 / (2.0 ** errors["drive_bits"] - 1))
        return lightfield.transfer_matrix(array, stuck(sticking, controls, errors["stuck_fraction"], 0, 1))

    optics = LinearDevice(transfer, images.shape[-1])
    if not is_on(errors["photons"]):
        return optics

    def counted(inputs: Array, controls: Array) -> Array:
        nonlocal counting
        counting, exposure = jax.random.split(counting)
        return config.measured(exposure, optics(inputs, controls), errors["photons"])

    counting = salted(counting, images)
    return counted
