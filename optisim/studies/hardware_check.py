"""Checking hardware with a run's own inputs, before that run."""

from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter

from optisim.errors import OptisimError
from optisim.hardware import Hardware
from optisim.hardware.camera import FRAMES_PER_CALL
from optisim.hardware.checkup import Checkup, check_driver
from optisim.hardware.protocol import SIMULATED, check_protocol
from optisim.learning.capture_plan import plan_captures
from optisim.learning.config import Config, ModelConfig
from optisim.learning.drivers import Drivers, load_factory, surrogate_for
from optisim.runs import building

TYPICAL_INPUTS = 6
# With no settings to go by, the time is that of this many frames in training and in the test.
USUAL_CAPTURES, USUAL_TEST, USUAL_FRAMES_PER_SETTING = 2048, 10_000, 16


def check_hardware(hardware: Drivers, config: Config | None = None, *, model: Any = None, task: Any = None) -> Checkup:
    """Take about 25 frames, and measure the exposure, noise, repeatability, latency and the controls' effect.

    Args:
      hardware: one driver, as `train` or `fit` takes it.
      config: the settings of the run to come. They give the inputs and the run's length, and the shapes are checked
        against them. Without them, the inputs are random blobs and the run is one of 2,048 captures and 10,000 tests.
      model, task: for a model of your own, as `fit` takes them.

    Returns:
      The figures, with `problems` and a `report()`.
    """
    if config is None and model is None:
        return _check_alone(hardware)
    given = building.Given(model, task, hardware).loaded()
    settings: Any = building.with_hardware(config or ModelConfig.preset(**given.usual_settings), hardware)
    settings.check_effects()
    network, data = building.build(settings, given)
    network = building.connect(network, hardware)
    if len(network.drivers) > 1:
        raise OptisimError(f"check one driver at a time: give only one of {', '.join(network.drivers)}")
    ((label, driver),), params = network.drivers.items(), network.initial_params()
    sample = data.train.inputs[np.random.default_rng(0).permutation(data.train.size)[:64]]
    # Only what reaches the hardware is wanted, so its own frames may as well be blank.
    blank = {label: lambda inputs, controls: np.zeros((len(inputs), *network.optics[label].output_shape), np.float32)}
    passes = [call for call in network.calls(params, sample, blank) if call.optics == label]
    plan, tests = (
        plan_captures(settings, surrogate_for(network, label, params), len(passes)),
        len(passes) * data.test.size,
    )
    inputs, controls = np.asarray(passes[0].inputs[:TYPICAL_INPUTS]), np.asarray(passes[0].controls)
    return check_driver(driver, inputs, controls, plan.total + tests, sum(plan.settings) + tests // FRAMES_PER_CALL)


def _check_alone(hardware: Any) -> Checkup:
    if hardware == SIMULATED:
        raise OptisimError("a simulated rig belongs to a system: name one, as in check-hardware lightfield")
    driver: Hardware = load_factory(hardware, "hardware") if isinstance(hardware, str) else hardware
    check_protocol(driver)
    rng = np.random.default_rng(0)
    noise = gaussian_filter(rng.random((TYPICAL_INPUTS, *driver.input_shape)), (0, *np.divide(driver.input_shape, 20)))
    inputs = noise > np.quantile(noise, 0.85 if noise[0].size > 50 else 0.5)
    calls = USUAL_CAPTURES // USUAL_FRAMES_PER_SETTING + USUAL_TEST // FRAMES_PER_CALL
    return check_driver(
        driver, 1.0 * inputs, rng.uniform(0.1, 0.9, driver.control_shape), USUAL_CAPTURES + USUAL_TEST, calls
    )
