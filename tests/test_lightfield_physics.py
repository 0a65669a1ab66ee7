import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from references import central_difference, relative_error

from optisim import LightFieldConfig
from optisim.physics import lightfield
from optisim.physics import polarization as pol

pytestmark = pytest.mark.optimised

BENCH = lightfield.Bench(side=5, width_um=10.0, depth_um=9.0)


def traced_rays(neuron_um, controls, share, shared_polarizers=False):
    """Every ray past every neuron, one at a time. `share` is how much of a ray a cell takes, by their distance."""
    cells = [(x, y) for y in range(-4, 5, 2) for x in range(-4, 5, 2)]
    matrix = np.zeros((2, 25, 25))
    for (i, start), (o, end) in itertools.product(enumerate(np.array(cells)), repeat=2):
        angle = math.atan2(math.dist(start, end), 9.0)
        taken = np.prod(share(np.abs(start + neuron_um[:, 2:] / 9 * (end - start) - neuron_um[:, :2]) / 2), axis=1)
        passed = np.sin(np.pi / 2 * (taken @ controls)) ** 2
        if not shared_polarizers:
            planes = [(taken > 0) & (neuron_um[:, 2] == z) for z in np.unique(neuron_um[taken > 0, 2])]
            passed = np.prod([taken[plane] @ np.sin(np.pi / 2 * controls[plane]) ** 2 for plane in planes])
        matrix[:, i, o] = np.array([passed, 1]) * math.cos(angle) ** 4 * (angle <= math.radians(35))
    return matrix[0] / matrix[1].sum(axis=0).max()


@pytest.mark.parametrize(("panels", "shared"), [(2, False), (3, False), (2, True)])
def test_panels_match_rays_traced_one_by_one(rng, panels, shared):
    controls = rng.uniform(size=(panels, 5, 5))
    ours = lightfield.transfer_matrix(lightfield.plan_panels(BENCH, panels, shared_polarizers=shared), controls)
    expected = traced_rays(BENCH.panel_neurons(panels), controls.ravel(), lambda d: np.maximum(0, 1 - d), shared)
    assert relative_error(ours, expected) < 1e-5


@pytest.mark.parametrize("shared", [False, True])
def test_loose_neurons_match_rays_traced_one_by_one(rng, shared):
    neuron_um, controls = BENCH.uniform_neurons(rng, 60), rng.uniform(size=60)
    ours = lightfield.transfer_matrix(lightfield.plan_loose(BENCH, neuron_um, shared_polarizers=shared), controls)
    assert relative_error(ours, traced_rays(neuron_um, controls, lambda d: d < 0.5, shared)) < 1e-5


def test_gradients_match_finite_differences_and_closed_cells_stay_finite(x64, rng):
    weights = rng.normal(size=(25, 25))
    for array, shape in (
        (lightfield.plan_panels(BENCH, 2), (2, 5, 5)),
        (lightfield.plan_loose(BENCH, BENCH.normal_neurons(rng)), (75,)),
    ):
        total = jax.jit(lambda controls, array=array: jnp.sum(weights * lightfield.transfer_matrix(array, controls)))
        controls, direction = rng.uniform(0.1, 0.9, shape), rng.normal(size=shape)
        assert np.vdot(jax.grad(total)(controls), direction) == pytest.approx(
            central_difference(total, controls, direction), rel=1e-6
        )
        assert np.isfinite(jax.grad(total)(0 * controls)).all()


def test_the_folded_readout_equals_summing_the_frames(rng):
    optics = LightFieldConfig(image_side=5).optics(colours=3)
    inputs, controls, weights = (jnp.asarray(rng.uniform(size=s)) for s in ((4, 5, 5, 3), (2, 5, 5, 3), (5, 5, 3, 7)))
    expected = np.einsum("byxc,yxck->bk", optics.light(inputs, controls), weights)
    assert relative_error(optics.weighted_sums(inputs, controls, weights), expected) < 1e-5


def test_x_activation_subtracts_the_turned_frame():
    assert lightfield.x_activation(jnp.array([[[5.0, 1], [2, 3]]])).tolist() == [[[2, -1], [1, -2]]]


@given(st.floats(0, 1), st.floats(0, 1), st.floats(0, 0.2))
def test_malus_matches_jones_and_mueller_calculus(first, second, leakage):
    elements = (pol.rotator(np.pi / 2 * first), pol.rotator(np.pi / 2 * second), pol.polarizer(np.pi / 2, leakage))
    expected = pytest.approx(float(pol.malus(first + second, leakage)), abs=2e-6)
    assert pol.stokes(pol.chain(*elements)[:, 0])[0] == expected
    assert (pol.chain(*map(pol.mueller, elements)) @ jnp.array([1.0, 1, 0, 0]))[0] == expected


def test_wave_plates_and_polarisers_give_textbook_results():
    along_x = jnp.array([1.0 + 0j, 0])
    np.testing.assert_allclose(pol.stokes(pol.retarder(np.pi, np.pi / 8) @ along_x), [1, 0, 1, 0], atol=1e-6)
    np.testing.assert_allclose(
        np.abs(pol.stokes(pol.retarder(np.pi / 2, np.pi / 4) @ along_x)), [1, 0, 0, 1], atol=1e-6
    )
    crossed = pol.mueller(pol.chain(pol.polarizer(0.0, 0.01), pol.polarizer(np.pi / 2, 0.01)))
    assert crossed[0, 0] == pytest.approx(0.01, rel=1e-4)


def test_a_twisted_cell_is_a_stack_of_thin_retarders_and_obeys_gooch_tarry():
    slices = np.asarray(pol.retarder(4.0 / 200, np.pi / 2 * (1 + (np.arange(200) + 0.5) / 200)))
    np.testing.assert_allclose(pol.twisted_nematic(4.0), np.linalg.multi_dot(slices[::-1]), atol=1e-3)
    u = 4.0 / np.pi
    assert abs(pol.twisted_nematic(4.0)[0, 0]) ** 2 == pytest.approx(
        np.sin(np.pi / 2 * np.hypot(1, u)) ** 2 / (1 + u**2), abs=1e-6
    )


def test_voltage_closes_a_cell_only_above_threshold():
    control = np.asarray(pol.control_from_voltage(jnp.linspace(0, 8, 33)))
    np.testing.assert_allclose(control[:5], 1, atol=2e-3)
    assert (np.diff(control[5:]) <= 1e-6).all()
    assert control[-1] < 1e-3
