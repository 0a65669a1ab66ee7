"""What a GPU or a TPU would run: it lowers for them, and on this CPU it gives what the CPU's own way does."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from references import relative_error

from optisim import LightFieldConfig, MetasurfaceConfig, MicroringConfig, NonNegativeConfig, PercolationConfig
from optisim.learning.loop import Step
from optisim.learning.model import trainer_for
from optisim.physics import bitstreams, percolation, resistor_grid
from optisim.physics.numerics import phasor
from optisim.physics.platforms import on_cpu, tuned_for
from optisim.runs.building import build

TINY = {"image_side": 8, "batch_size": 8}
CONFIGS = {
    "points": MetasurfaceConfig.preset("paper-differential", **TINY, apertures=256, shift_pixels=0),
    "areas": MetasurfaceConfig.preset(**TINY, apertures=576, thickness_error_rad=0.1),
    "modulator": MetasurfaceConfig.preset("slm-head", **TINY, apertures=1024, photons=0),
    "lightfield": LightFieldConfig.preset(**TINY, layers=2),
    "microring": MicroringConfig.preset(**TINY, kernels=(4,)),
    "nonnegative": NonNegativeConfig.preset("scratch", **TINY, architecture="cnn", hidden=(2,)),
    "percolation": PercolationConfig.preset(**TINY, voters=2, grid_rows=3, grid_columns=3),
}


@pytest.fixture(scope="module", params=CONFIGS)
def problem(request, few_digits):
    """The stage that runs through the optics."""
    network, data = build(CONFIGS[request.param].replace(data=few_digits))
    model, trainer = network.model, trainer_for(network, data)
    if request.param == "microring":
        return model.problem_on_banks(trainer, model.first_problem(trainer).params)
    if request.param == "nonnegative":
        return model.problem_without_signs(trainer, model.start(trainer), 1)
    return model.first_problem(trainer)


def test_a_step_lowers_for_gpus_and_tpus_with_no_callback_and_no_float64(problem):
    optimisation = problem.optimisation()
    carry = optimisation.start(problem.params, problem.statistics), jnp.zeros(2)
    arguments, shape = jax.tree.flatten((carry, problem.tables, problem.data, problem.batches(0), problem.key, 0, 1))
    steps = jax.jit(lambda *leaves: jax.tree.leaves(optimisation.steps(*shape.unflatten(leaves))))
    with tuned_for("cuda"):
        module = jax.export.export(steps, platforms=("cuda", "tpu"))(*arguments).mlir_module()
    assert "stablehlo.while" in module
    assert not re.search(r"custom_call @\w*callback|stablehlo\.(send|recv|infeed|outfeed)|[<x]f64>", module)
    for product in re.findall(r"stablehlo\.(?:dot_general|convolution).*", module):
        assert "HIGHEST" in product


@pytest.mark.slow
def test_an_accelerators_way_gives_the_same_loss_and_gradient(problem):
    step = Step(problem.key, jnp.zeros(()), problem.statistics)
    gradient, found = jax.jit(jax.value_and_grad(problem.loss, has_aux=True)), []
    for platform in ("cpu", "cuda"):
        with tuned_for(platform):
            (loss, _), by_params = gradient(problem.params, problem.tables, problem.data.take(slice(8)), step)
        found.append((float(loss), np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(by_params)])))
    assert found[1][0] == pytest.approx(found[0][0], rel=1e-4)
    assert relative_error(found[1][1], found[0][1]) < 2e-3


def test_grids_fire_alike_in_an_accelerators_chunks(rng):
    cells = bitstreams.pack(rng.random((90, 5, 5, 600)) < 0.5)
    fired = []
    for platform in ("cpu", "tpu"):
        with tuned_for(platform):
            assert on_cpu() == (platform == "cpu")
            analog = resistor_grid.analog_neuron(bitstreams.Stream(cells.words[:3], 600), 14.0, 0.3)
            fired.append(np.concatenate([percolation.digital_neuron(cells, connectivity=4).words, analog.words]))
    assert fired[0].any() and np.array_equal(*fired)
    with pytest.raises(ValueError, match="cpu, cuda"):
        tuned_for("CPU")


@pytest.mark.parametrize("reach", [1e-3, 7, 1e4])
def test_a_phasor_is_the_cosine_and_the_sine_to_rounding(reach, rng):
    phase = np.float32(rng.uniform(-reach, reach, 10_000))
    (cos, sin), slopes = jax.jit(lambda phase: jax.jvp(phasor, (phase,), (jnp.ones_like(phase),)))(phase)
    exact = np.exp(1j * np.float64(phase))
    np.testing.assert_allclose([cos, sin, *slopes], [exact.real, exact.imag, -exact.imag, exact.real], 0, 2.5e-7)
